"""The JSON body of a load, whose files are in base64."""

import binascii
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from service.codecs.json_text import parse_document
from service.core.errors import Invalid, TooLarge, Unreadable, quote

# The limit on the body, not counting the contents of its files.
MOST_JSON_BYTES = 2**22
_PIECE_BYTES = 2**20
_FILE = "file:"
_FILE_VALUE = re.compile(rb'"file:(?:[^"\\]|\\.){0,4096}+"\s*+:\s*+"')
_LONGEST_ESCAPE = len(r"\u002b")
# Marks the place in the JSON of a file that was taken out. It cannot occur in base64.
_MARK = "#"


class LoadRequest(NamedTuple):
    config: str | None
    files: dict[str, bytes]


def parse_load(body: bytes) -> LoadRequest:
    """Parses a load request; call it on a thread. Files are decoded in pieces, so that the GIL is released often."""
    outline, extents = _without_files(body)
    document = parse_document(outline) if outline.strip() else {}
    parameters = document.get("parameters") or {} if isinstance(document, dict) else None
    if not isinstance(parameters, dict):
        raise _wrong("the body is not a JSON object with an object of `parameters`")
    config, files = None, {}
    for key, value in parameters.items():
        if (key != "config" and not key.startswith(_FILE)) or not key.isprintable():
            raise _wrong(f"a load has no parameter {quote(key)}")
        if not isinstance(value, str):
            raise _wrong(f"the parameter {quote(key)} is not a string")
        if key == "config":
            config = value
        else:
            pieces = _pieces(body, *extents[value]) if value in extents else iter([value])
            files[key.removeprefix(_FILE)] = _decoded(key, pieces)
    return LoadRequest(config, files)


def wants_dependents(parameters: object) -> bool:
    """Reads the parameters of an unload, of which Triton knows only this one."""
    wanted = parameters.get("unload_dependents", False) if isinstance(parameters, dict) else None
    if not isinstance(wanted, bool):
        raise Invalid("invalid_request", 'the parameters are not valid; send {"unload_dependents": true}, or none')
    return wanted


def _without_files(body: bytes) -> tuple[bytes, dict[str, tuple[int, int]]]:
    outline, at = bytearray(), 0
    extents: dict[str, tuple[int, int]] = {}
    while (found := _FILE_VALUE.search(body, at, at + MOST_JSON_BYTES - len(outline))) and (
        end := body.find(b'"', found.end())
    ) >= 0:
        mark = f"{_MARK}{len(extents)}"
        extents[mark] = (found.end(), end)
        outline += body[at : found.end()] + f'{mark}"'.encode()
        at = end + 1
    if found:
        raise Unreadable("invalid_json", "the body ends inside a file; send it whole")
    if len(outline) + len(body) - at > MOST_JSON_BYTES:
        raise TooLarge("body_too_large", f"apart from its files, the body is over {MOST_JSON_BYTES} bytes; send less")
    return bytes(outline) + body[at:], extents


def _pieces(body: bytes, start: int, end: int) -> Iterator[str]:
    """Yields a JSON string in pieces, unescaped, since some JSON writers escape `/`, `+` or `=`."""
    while start < end:
        stop = min(start + _PIECE_BYTES, end)
        if stop < end and (escape := body.rfind(b"\\", stop - _LONGEST_ESCAPE, stop)) >= 0:
            stop = escape
        piece = body[start:stop].decode("ascii")
        yield json.loads(f'"{piece}"') if "\\" in piece else piece
        start = stop


def _decoded(key: str, pieces: Iterator[str]) -> bytes:
    parts, rest = [], ""
    try:
        for piece in pieces:
            text = rest + piece.replace("\n", "").replace("\r", "")
            whole = len(text) - len(text) % 4
            parts.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        parts.append(binascii.a2b_base64(rest, strict_mode=True))
    except ValueError:
        raise _wrong(f"the parameter {quote(key)} is not base64, or is cut off") from None
    return b"".join(parts)


def _wrong(cause: str) -> Invalid:
    return Invalid(
        "invalid_request", f'{cause}; send {{"parameters": {{"config": "JSON TEXT", "file:1/model.onnx": "BASE64"}}}}'
    )
