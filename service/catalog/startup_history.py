"""Remembers a model's earlier start-up files, so that a replica that restarts with one does not bring it back."""

from collections.abc import Callable, Mapping

from service.core.names import LIVE
from service.store.records import Content, ModelRecord

MOST_STARTUP_FILES = 100


def same_files(left: Content, right: Content) -> bool:
    """Compares without samples: a start-up file has none, though its version may have inherited some."""
    return same_model(left, right) and left.assets == right.assets


def same_model(left: Content, right: Content) -> bool:
    return (left.model, left.weights) == (right.model, right.weights)


def old_content(
    record: ModelRecord, is_the_model: Callable[[Content], bool], assets: Mapping[str, str]
) -> Content | None:
    """Returns the files' content if they were start-up files before, or are of a version older than the live one."""
    if not assets:
        return _old_content(record, is_the_model)
    found = _old_content(record, lambda content: content.assets == assets and is_the_model(content))
    if found or any(is_the_model(record.versions[number].content) for number in record.aliases.get(LIVE, {})):
        return found
    # A model that `live` has left must not come back only because it has gained assets.
    return _old_content(record, lambda content: not content.assets and is_the_model(content))


def _old_content(record: ModelRecord, is_the_file: Callable[[Content], bool]) -> Content | None:
    if found := next(filter(is_the_file, startup_files_of(record)), None):
        return found
    live = record.aliases.get(LIVE, {})
    if any(is_the_file(record.versions[number].content) for number in live):
        return None
    older = (version.content for number, version in record.versions.items() if number < max(live))
    return next(filter(is_the_file, older), None)


def startup_files_of(record: ModelRecord) -> list[Content]:
    """Returns the model's start-up files, the newest first."""
    return [*filter(None, [record.seed]), *record.past_seeds]


def with_startup_file(record: ModelRecord, content: Content) -> ModelRecord:
    past = [each for each in startup_files_of(record) if not same_files(each, content)]
    return record.model_copy(update={"seed": content, "past_seeds": past[: MOST_STARTUP_FILES - 1]})


def with_past_startup_file(record: ModelRecord, content: Content) -> ModelRecord:
    """Records an old start-up file, so that it is still recognized once its version has been deleted."""
    if not record.versions or any(same_files(each, content) for each in startup_files_of(record)):
        return record
    return record.model_copy(update={"past_seeds": [content, *record.past_seeds][: MOST_STARTUP_FILES - 1]})
