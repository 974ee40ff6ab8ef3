"""Parses the long arrays of a body piece by piece.

One call of a parser holds the interpreter's lock to its end, even on a thread. For a large body that would keep the
event loop from every other request, and from this one's deadline.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from service.codecs.json_numbers import Numbers, parse_numbers, parse_short_numbers
from service.codecs.limits import MAX_RANK
from service.core.errors import ServiceError

PIECE_BYTES = 2**16

_Parse = Callable[[bytes], Any]

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_MOST_STRINGS = 10_000
# Stands in for an array while the rest is parsed. No reply ever holds it, so no caller can send it.
_MARKER = secrets.token_hex(16)
_QUOTED_MARKER = b'"%b"' % _MARKER.encode()


class _Unusual(Exception):
    """The body is malformed, or its bulk is something other than arrays of numbers."""


def parse_in_pieces(body: bytes, parse: _Parse, piece_bytes: int = PIECE_BYTES, as_numbers: bool = False) -> Any:
    """Equals `parse(body)`, errors included. With `as_numbers`, a field's value may be `Numbers`."""
    try:
        return _parse_around_arrays(body, parse, piece_bytes, as_numbers)
    except (_Unusual, ServiceError, RecursionError):
        pass
    return parse(body)


def parse_around_one_array(body: bytes, parse: _Parse) -> dict[str, Any] | None:
    """A fast path for the commonest body, an object with one array of numbers. Returns None for any other."""
    start, end = body.find(b"["), body.rfind(b"]") + 1
    if not 0 <= start < end or b'"' in (text := body[start:end]) or (array := parse_short_numbers(text)) is None:
        return None
    arrays: dict[str, list[Any] | Numbers] = {_MARKER: Numbers(array, partial(parse, text))}
    try:
        document = _filled(parse(b"".join((body[:start], _QUOTED_MARKER, body[end:]))), arrays)
    except (ServiceError, RecursionError):
        return None
    return document if type(document) is dict and not arrays else None


def _parse_around_arrays(body: bytes, parse: _Parse, piece_bytes: int, as_numbers: bool) -> Any:
    arrays: dict[str, list[Any] | Numbers] = {}
    frame, position = [], 0
    for start, end in list(_long_arrays(body, piece_bytes)):
        marker = secrets.token_hex(16)
        as_lists = partial(_parse_array, body, start, end, parse, piece_bytes)
        numbers = parse_numbers(body, start, end, 2 * piece_bytes) if as_numbers else None
        arrays[marker] = as_lists() if numbers is None else Numbers(numbers, as_lists)
        frame += [body[position:start], b'"%b"' % marker.encode()]
        position = end
    if not arrays:
        raise _Unusual
    document = _filled(parse(b"".join([*frame, body[position:]])), arrays)
    # A marker is left if its array stood where only a key may.
    if arrays:
        raise _Unusual
    return document.as_lists() if type(document) is Numbers else document


def _long_arrays(body: bytes, piece_bytes: int) -> Iterator[tuple[int, int]]:
    """Yields the span from the first bracket to the last in each long stretch between two strings."""
    position = 0
    for _ in range(_MOST_STRINGS):
        stretch_end = quote if (quote := body.find(b'"', position)) >= 0 else len(body)
        start, end = body.find(b"[", position, stretch_end), body.rfind(b"]", position, stretch_end) + 1
        if start >= 0 and end - start > piece_bytes:
            yield start, end
        if quote < 0:
            return
        if (string := _STRING.match(body, quote)) is None:
            break
        position = string.end()
    raise _Unusual


def _parse_array(body: bytes, start: int, end: int, parse: _Parse, piece_bytes: int) -> list[Any]:
    """Cuts at commas. Each piece gets the brackets that are open at its two ends, and is joined on at that depth."""
    whole: list[Any] = []
    depth = 0
    while start < end:
        cut = comma if (comma := body.find(b",", start + piece_bytes, end)) >= 0 else end
        piece = body[start:cut]
        left_open = depth + piece.count(b"[") - piece.count(b"]")
        if b"{" in piece or not (left_open == 0 if cut == end else 0 < left_open <= MAX_RANK):
            raise _Unusual
        part = parse(b"".join((b"[" * depth, piece, b"]" * left_open)))
        if depth:
            _join(whole, part, depth)
        else:
            whole = part
        start, depth = cut + 1, left_open
    return whole


def _join(whole: list[Any], part: list[Any], depth: int) -> None:
    # A comma needs a value on both sides.
    if not whole or not part:
        raise _Unusual
    if depth > 1:
        _join(whole[-1], part.pop(0), depth - 1)
    whole += part


def _filled(value: Any, arrays: dict[str, list[Any] | Numbers]) -> Any:
    if type(value) is dict:
        for key, item in value.items():
            value[key] = _filled(item, arrays)
        return value
    if type(value) is list:
        items = (_filled(item, arrays) for item in value)
        return [item.as_lists() if type(item) is Numbers else item for item in items]
    return arrays.pop(value, value) if type(value) is str else value
