"""JSON text to Python objects."""

import json
import math
import re
from typing import Any

import orjson

from service.codecs.json_pieces import PIECE_BYTES, parse_around_one_array, parse_in_pieces
from service.codecs.tables.formats import ARROW, PARQUET
from service.core.errors import Invalid, Unreadable, quote

# For shorter bodies, the ordinary parser is faster than parsing straight to numpy.
_FEW_NUMBERS_BYTES = 2**12
_BINARY_BODIES = {
    b"\x93NUMPY": "application/x-npy",
    b"PK\x03\x04": "application/x-npz",
    b"PAR1": PARQUET,
    b"ARROW1": ARROW,
    b"\xff\xff\xff\xff": ARROW,
}
_CSV_HEADER = re.compile(rb"[^{\[\n,;]++[,;][^{\[\n]*+\n")


def parse_data(body: bytes, as_numbers: bool = False) -> Any:
    """Parses JSON that holds tensors. It accepts the NaN and Infinity tokens that Python's clients send."""
    if len(body) <= _FEW_NUMBERS_BYTES:
        return _parse_fast(body)
    if len(body) > 2 * PIECE_BYTES:
        return parse_in_pieces(body, _parse_fast, as_numbers=as_numbers)
    if as_numbers and (document := parse_around_one_array(body, _parse_fast)):
        return document
    return _parse_fast(body)


def _parse_fast(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        return _parse(body)


def parse_document(body: bytes, is_file: bool = False) -> Any:
    """Parses a small control body or file, and refuses a key that is given twice."""
    return _parse(body, is_file, object_pairs_hook=_unique_keys)


def _parse(body: bytes, is_file: bool = False, **hooks: Any) -> Any:
    try:
        return json.loads(body, parse_float=_finite_float, **hooks)
    except (RecursionError, ValueError) as error:
        subject, send = ("the file", "use") if is_file else ("the body", "send")
        raise Unreadable("invalid_json", _explain(body, error, subject, send)) from None


def _explain(body: bytes, error: Exception, subject: str, send: str) -> str:
    if isinstance(error, RecursionError):
        return f"the JSON is nested too deeply; {send} a flatter body"
    if not body.strip():
        return f"{subject} is empty; {send} a JSON object"
    for magic, media_type in _BINARY_BODIES.items():
        if body.startswith(magic):
            return f"{subject} is not JSON; to {send} this file, set Content-Type: {media_type}"
    if subject == "the body" and _CSV_HEADER.match(body, 0, 4096):
        return f"{subject} is not valid JSON; to {send} a CSV to /predict, set Content-Type: text/csv"
    return f"{subject} is not valid JSON ({str(error)[:200]}); correct it and {send} it again"


def _finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise Invalid("invalid_value", f'{quote(text)} is out of range; write "Infinity" if that is meant')
    return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise Invalid("invalid_request", f"the key {quote(key)} is given twice; keep one of the two")
        found[key] = value
    return found
