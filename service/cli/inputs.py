"""The INPUT of `ortserve predict`, as the body of a request."""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import typer

from service.cli.terminal import CliError
from service.core.errors import ServiceError, Unreadable, quote

NPZ = "application/x-npz"

_ARRAY_FORMATS = {b"\x93NUMPY": "application/x-npy", b"PK": NPZ}
_REQUEST_FIELDS = {"inputs", "model", "outputs", "timeout_ms", "sequence"}


def request_body(source: str, overridden: Collection[str]) -> tuple[bytes, str]:
    """The body and its media type. Fields that the command line gives are left out of it."""
    from service.codecs.json_text import parse_data

    content, is_inline = read_argument(source)
    for magic, media_type in _ARRAY_FORMATS.items():
        if not is_inline and content.startswith(magic):
            return content, media_type
    try:
        document = parse_data(content)
    except Unreadable as error:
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
    if not isinstance(document, dict) or "inputs" not in document:
        return False
    inputs = document["inputs"]
    return document.keys() <= _REQUEST_FIELDS or (isinstance(inputs, dict) and inputs.keys() != {"shape", "data"})


def unreadable(source: str, is_inline: bool, error: ServiceError, flag: str = "INPUT") -> Exception:
    if not is_inline:
        return CliError(f"{'standard input' if source == '-' else source} is not npy or npz, and {error}")
    if source.lstrip().startswith(("{", "[")):
        return typer.BadParameter(error.message, param_hint=flag)
    return typer.BadParameter(f"there is no file {quote(source)}; give a file, - or JSON", param_hint=flag)
