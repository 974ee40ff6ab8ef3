"""Each change to a model, as a pure function from its record to the next one."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from service.core.errors import Conflict, Stale, listing, quote
from service.core.names import LIVE, ROLLOUT, without_rollout
from service.core.settings import Overrides
from service.models.registry import select
from service.store.records import ModelRecord, VersionRecord


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def add_version(record: ModelRecord, version: VersionRecord) -> ModelRecord:
    number = record.last_version + 1
    return _with(record, last_version=number, versions={**record.versions, number: version})


def add_live_variant(record: ModelRecord, parent: int, **fields: Any) -> ModelRecord:
    """Adds a version that has its parent's files and these fields, and makes it live."""
    history = {"parent": f"{record.name}:{parent}", "created": timestamp(), "edits": []}
    record = add_version(record, record.versions[parent].model_copy(update=fields | history))
    return set_alias(record, LIVE, {record.last_version: 1})


def set_alias(record: ModelRecord, alias: str, weights: Mapping[int, float]) -> ModelRecord:
    for number in weights:
        select(record.name, record.versions, record.aliases, number)
    return _with(record, aliases={**record.aliases, alias: dict(sorted(weights.items()))})


def remove_alias(record: ModelRecord, alias: str) -> ModelRecord:
    select(record.name, record.versions, without_rollout(record.aliases), alias)
    if alias == LIVE:
        raise Conflict("alias_required", "`live` is what the bare name means; move it, or delete the whole model")
    return _with(record, aliases={name: weights for name, weights in record.aliases.items() if name != alias})


def remove_version(record: ModelRecord, number: int) -> ModelRecord:
    select(record.name, record.versions, record.aliases, number)
    if number in record.aliases.get(ROLLOUT, ()):
        raise Conflict(
            "version_in_use",
            f"version {number} of {quote(record.name)} is part of a running rollout; "
            f"wait for its end, or cancel it with `ortserve rollout {record.name} --cancel`",
        )
    if naming := [alias for alias, weights in record.aliases.items() if number in weights]:
        raise Conflict(
            "version_in_use",
            f"version {number} of {quote(record.name)} is named by the alias {listing(naming)}; "
            "move or delete the alias first",
        )
    return _with(record, versions={n: version for n, version in record.versions.items() if n != number})


def override(record: ModelRecord, values: Overrides) -> ModelRecord:
    return _with(record, settings=merged(record.settings, values))


def merged(stored: Overrides, values: Overrides) -> Overrides:
    """Applies `values` to the stored overrides. None removes one, so that the server's default applies again."""
    return {key: value for key, value in (stored | values).items() if value is not None}


def prune(record: ModelRecord, keep: int | str) -> ModelRecord:
    if not isinstance(keep, int):
        return record
    kept = record.aliased | set(sorted(record.versions)[-keep:])
    return _with(record, versions={n: version for n, version in record.versions.items() if n in kept})


def has_same_files(left: ModelRecord, right: ModelRecord, number: int) -> bool:
    """Whether both records have this version with the same files. They can differ only in a Triton repository."""
    one, other = left.versions.get(number), right.versions.get(number)
    return one is not None and other is not None and one.content == other.content


def summary(before: ModelRecord, after: ModelRecord) -> dict[str, object]:
    """What a change did, for the log. An alias or a setting that was removed is None."""
    added = {
        number: {"sha256": version.content.model, "parent": version.parent, "settings": version.settings}
        for number, version in after.versions.items()
        if not has_same_files(before, after, number)
    }
    parts: dict[str, object] = {
        "added": added,
        "removed": sorted(before.versions.keys() - after.versions.keys()),
        "aliases": _differences(without_rollout(before.aliases), without_rollout(after.aliases)),
        "settings": _differences(before.settings, after.settings),
    }
    switched = {"unloaded": after.unloaded} if before.unloaded != after.unloaded else {}
    return {**{key: value for key, value in parts.items() if value}, **switched}


def _differences(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, object]:
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def require_writable(record: ModelRecord) -> None:
    if record.repository is not None:
        raise Conflict(
            "model_read_only",
            f"{quote(record.name)} is served from the Triton repository as it is; "
            "change its folder there and load it again, or use another name; to delete it, remove that folder first",
        )


def require_not_unloaded(record: ModelRecord) -> None:
    if record.unloaded:
        raise Conflict(
            "model_unloaded",
            f"{quote(record.name)} has been unloaded; load it with POST /v2/repository/models/{record.name}/load",
        )


def etag(record: ModelRecord) -> str:
    return f'"r{record.revision}"'


def require_match(record: ModelRecord, alias: str | None, if_match: str | None) -> None:
    """Raises Stale unless If-Match is absent, the model's ETag, the version that the alias names, or `*`."""
    if if_match is None:
        return
    weights = {} if alias is None else record.aliases.get(alias, {})
    exists = alias is None or bool(weights)
    current = {etag(record).strip('"'), *(["*"] if exists else []), *(map(str, weights) if len(weights) == 1 else [])}
    if current.isdisjoint(tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")):
        raise Stale(
            "precondition_failed",
            f"{quote(record.name)} has changed since If-Match was read (its ETag is now {etag(record)}); "
            "read it again before you change it",
        )


def _with(record: ModelRecord, **fields: Any) -> ModelRecord:
    return record.model_copy(update=fields)
