"""The keys of a store: paths in a folder, and object names in a bucket. See docs/store.md."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable

from service.core.errors import StartupError
from service.store.records import FORMAT, Content

MARKER = "ortserve-store.json"
MARKER_CONTENT = json.dumps({"format": FORMAT}).encode()
JOURNAL = "changed"
ASSETS, BLOBS, MODELS, VERDICTS = "assets", "blobs", "models", "verdicts"
NEEDS, REPLIES, RESERVE, SPARES = "needs", "replies", "reserve", "spares"
ROLLOUTS = "rollouts"

# This also matches `FOLDER/`, the key of a folder that cannot be listed.
_RECORD = re.compile(rf"({MODELS}/[^/]+)/(?:([0-9]+)\.json)?")
_FILE = re.compile(rf"(?:{BLOBS}|{ASSETS})/[0-9a-f]{{64}}")
_REPORT = re.compile(rf"{ROLLOUTS}/([^/]+)/([0-9]+)\.[0-9a-f]+\.json")
_SPARE = re.compile(rf"{SPARES}/(?:({ASSETS})/)?([0-9a-f]{{64}})/[0-9a-f]+")


def require_format(marker: bytes, location: str) -> None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if json.loads(marker)["format"] == FORMAT:
            return
    raise StartupError(f"{location}/{MARKER} does not name store format {FORMAT}; a newer ortserve may be needed")


def foreign_files(location: str) -> StartupError:
    """The error for a location that holds other files, which would be collected as garbage."""
    return StartupError(f"{location} holds other files than a store's; name a new place with --store")


def blob(digest: str) -> str:
    return f"{BLOBS}/{digest}"


def asset(digest: str) -> str:
    # Not among the blobs, where a release that knows no assets would collect them.
    return f"{ASSETS}/{digest}"


def files(*contents: Content) -> set[str]:
    """Returns the keys of all the files of these versions."""
    blobs = {blob(digest) for content in contents for digest in content.digests}
    return blobs | {asset(digest) for content in contents for digest in content.assets.values()}


def is_file(key: str) -> bool:
    """Whether the key is of a blob or an asset, or of a spare copy of one."""
    return _FILE.fullmatch(original_of(key)) is not None


def digest_of(key: str) -> str:
    return key.rpartition("/")[2]


def original_of(key: str) -> str:
    """Returns the file's key for the key of a spare copy, and any other key unchanged."""
    found = _SPARE.fullmatch(key)
    return f"{found[1] or BLOBS}/{found[2]}" if found else key


def spares(key: str) -> str:
    return f"{SPARES}/{key.removeprefix(f'{BLOBS}/')}"


def model_folder(name: str, repository: str | None = None, is_apart: bool = False) -> str:
    """Returns a model's folder. A Triton repository's models have their own, which only its servers serve.

    A release that knows only ONNX empties the record of a model that it cannot serve. It never writes to one apart.
    """
    # `Iris` and `iris` are two models, also where the file system ignores case.
    folder = f"{MODELS}/{name}-{_short_hash(name)}"
    return folder if repository is None else f"{folder}.triton{'2' if is_apart else ''}.{_short_hash(repository)}"


def model_name(folder: str, repository: str | None = None, is_apart: bool = False) -> str | None:
    name = folder.removeprefix(f"{MODELS}/").rpartition("-")[0]
    return name if model_folder(name, repository, is_apart) == folder else None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def record(folder: str, revision: int) -> str:
    return f"{folder}/{revision}.json"


def needs(folder: str, revision: int) -> str:
    return f"{NEEDS}/{folder.removeprefix(f'{MODELS}/')}.{revision}"


def reply(key_digest: str) -> str:
    return f"{REPLIES}/{key_digest}"


def report(name: str, rollout: int, process: str) -> str:
    # Not beside the records, where a release that knows no rollouts would look for revisions.
    return f"{ROLLOUTS}/{model_folder(name).removeprefix(f'{MODELS}/')}/{rollout}.{process}.json"


def reported(key: str) -> tuple[str, int] | None:
    """Returns the model's folder and the rollout's id for the key of a report."""
    return (f"{MODELS}/{found[1]}", int(found[2])) if (found := _REPORT.fullmatch(key)) else None


def newest_revisions(keys: Iterable[str]) -> dict[str, int]:
    """Returns the newest revision in each model's folder, or 0 for a folder that cannot be listed."""
    newest: dict[str, int] = {}
    for found in filter(None, map(_RECORD.fullmatch, keys)):
        newest[found[1]] = max(newest.get(found[1], 0), int(found[2] or 0))
    return newest


def analysis_stem(content: Content) -> str:
    digest = hashlib.sha256(f"{content.runnable} {content.samples or ''}".encode()).hexdigest()
    return f"{VERDICTS}/{digest}"


def analysis(content: Content, checks: str) -> str:
    return f"{analysis_stem(content)}-{checks}.json"
