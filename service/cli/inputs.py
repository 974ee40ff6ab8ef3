"""The INPUT of `ortserve predict`, as the body of a request."""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import typer

from service.cli.terminal import CliError
from service.codecs.tables.formats import ARROW, CSV, PARQUET
from service.core.errors import ServiceError, Unreadable, quote

NPZ = "application/x-npz"
JSON_LINES = "application/jsonl"

_BINARY_FORMATS = {
    b"\x93NUMPY": "application/x-npy",
    b"PK": NPZ,
    b"PAR1": PARQUET,
    b"\xff\xd8\xff": "image/jpeg",
    b"\x89PNG": "image/png",
    b"RIFF": "image/webp",
}
_TABLE_SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), CSV),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), ARROW),
    **dict.fromkeys((".jsonl", ".ndjson"), JSON_LINES),
}
_FORMATS = "JSON, npy, npz, Parquet, or a JPEG, PNG or WebP image"
_DATA_FIELDS = {"inputs", "text", "images", "records"}
_REQUEST_FIELDS = {"model", "outputs", "timeout_ms", "sequence", "truncate"}


def table_type(path: Path) -> str | None:
    """The media type of a table with this file name. Text may be in gzip."""
    if path.suffix.lower() != ".gz":
        return _TABLE_SUFFIXES.get(path.suffix.lower())
    return inner if (inner := table_type(path.with_suffix(""))) in (CSV, JSON_LINES) else None


def request_body(source: str, overridden: Collection[str]) -> tuple[bytes, str]:
    """The body and its media type. Fields that the command line gives are left out of it."""
    from service.codecs.json_text import parse_data

    content, is_inline = read_argument(source)
    for magic, media_type in _BINARY_FORMATS.items():
        if not is_inline and content.startswith(magic):
            return content, media_type
    try:
        document = parse_data(content)
    except Unreadable as error:
        # Only a binary file has a NUL.
        if not is_inline and b"\0" in content:
            raise CliError(f"{_name(source)} is not {_FORMATS}; convert it to one of those") from None
        raise unreadable(source, is_inline, error) from None
    fields = document if _is_whole_request(document) else {"inputs": document}
    kept = {field: value for field, value in fields.items() if field not in overridden}
    return json.dumps(kept, separators=(",", ":")).encode(), "application/json"


def read_argument(source: str) -> tuple[bytes, bool]:
    """Reads a file, standard input for `-`, or else the argument itself. The flag is true in the last case."""
    if source == "-":
        return sys.stdin.buffer.read(), False
    # Path.exists would raise for inline JSON that is longer than a file's name can be.
    if os.path.exists(source):  # noqa: PTH110
        return Path(source).read_bytes(), False
    return os.fsencode(source), True


def _is_whole_request(document: Any) -> bool:
    """Tells a whole request from bare inputs, one of which may itself be named `inputs`."""
    if not isinstance(document, dict):
        return False
    if "inputs" in document:
        inputs = document["inputs"]
        is_named = isinstance(inputs, dict) and inputs.keys() != {"shape", "data"}
        return is_named or document.keys() <= {"inputs", *_REQUEST_FIELDS}
    records = document.get("records")
    has_records = isinstance(records, list) and any(isinstance(record, dict) for record in records)
    # `text` and `images` are common names of inputs, so alone they stay inputs.
    has_envelope = isinstance(document.get("model"), str) and not _DATA_FIELDS.isdisjoint(document)
    return (has_records or has_envelope) and document.keys() <= _DATA_FIELDS | _REQUEST_FIELDS


def unreadable(source: str, is_inline: bool, error: ServiceError, flag: str = "INPUT") -> Exception:
    if not is_inline:
        return CliError(f"{_name(source)} is not npy or npz, and {error}")
    if source.lstrip().startswith(("{", "[")):
        return typer.BadParameter(error.message, param_hint=flag)
    return typer.BadParameter(f"there is no file {quote(source)}; give a file, - or JSON", param_hint=flag)


def _name(source: str) -> str:
    return "standard input" if source == "-" else source
