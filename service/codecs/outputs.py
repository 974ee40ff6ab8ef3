"""A run's outputs as strict JSON or npz."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from service.codecs.npy import write_npz
from service.codecs.strings import require_text
from service.core.errors import NotAcceptable, quote
from service.core.tensors import Signature, Value, widened

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_BYTES_FOR_A_SEARCH = 1024
_SPELLINGS = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)


def encode_json(envelope: dict[str, Any], outputs: dict[str, Value]) -> bytes:
    """Returns the JSON of `envelope`, with the outputs added under "outputs"."""
    try:
        # orjson asks for `_native` only where it cannot write a value itself.
        if not has_null(encoded := orjson.dumps({**envelope, "outputs": outputs}, _native, _OPTIONS)):
            return encoded
    except orjson.JSONEncodeError:
        for name, value in outputs.items():
            require_text(name, value)
    return _dump(envelope | {"outputs": {name: _spell_non_finite(each) for name, each in outputs.items()}})


def dump_strictly(document: Callable[[Callable[[Value], Any]], Any]) -> bytes:
    """Serializes `document(convert)` as strict JSON. `document` must pass each model output through `convert`."""
    encoded = _dump(document(_native))
    return _dump(document(_spell_non_finite)) if has_null(encoded) else encoded


def has_null(text: bytes) -> bool:
    """orjson writes NaN and infinity as null, and searching its text is cheaper than scanning every array."""
    start = 0
    # Among numbers, a search for one letter is a hundred times as fast as one for the word.
    for _ in range(len(text) // _BYTES_FOR_A_SEARCH):
        if not (start := text.find(b"u", start) + 1):
            return False
        if text[start - 2 : start + 2] == b"null":
            return True
    return text.find(b"null", start) >= 0


def require_npz_outputs(names: tuple[str, ...], signature: Signature) -> None:
    for name in names:
        spec = signature.output_by_name[name]
        if not spec.is_tensor:
            raise NotAcceptable(
                "not_acceptable",
                f"output {quote(name)} is a {spec.dtype}, which npz cannot hold; "
                "ask for JSON, or name only tensors in `outputs`",
            )


def encode_npz(outputs: dict[str, Value]) -> bytes:
    return write_npz({name: value for name, value in outputs.items() if value is not None})


def _dump(document: Any) -> bytes:
    try:
        return orjson.dumps(document, option=_OPTIONS)
    except orjson.JSONEncodeError:
        return orjson.dumps(_escaped(document), option=_OPTIONS)


def _escaped(value: Any) -> Any:
    """An echoed string may hold half of a surrogate pair, which JSON can escape but UTF-8 cannot hold."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return orjson.Fragment(json.dumps(value)) if isinstance(value, str) and not value.isascii() else value


def _native(value: Value) -> Any:
    if type(value) is np.ndarray:
        if value.dtype.kind == "O":
            return value.tolist()
        value = widened(value)
        if value.ndim:
            return np.ascontiguousarray(value)
        # orjson knows neither 0-d arrays nor the scalar type of onnxruntime's 64-bit integers.
        return value[()] if value.dtype.kind == "f" else value.item()
    if type(value) is list and value and type(value[0]) is np.ndarray:
        return [_native(item) for item in value]
    return value


def _spell_non_finite(value: Value) -> Any:
    if isinstance(value, np.ndarray):
        value = widened(value)
        if value.dtype.kind != "f" or np.isfinite(value).all():
            return _native(value)
        if not value.ndim:
            return _spell_non_finite(value.item())
        # Replaced in the JSON text, since a Python object for each element would take many times the array's memory.
        odd = value[~np.isfinite(value)]
        words = _SPELLINGS[(odd > 0) + np.uint8(2) * (odd < 0)]
        text = orjson.dumps(_native(value), option=_OPTIONS).replace(b"null", b"%b")
        return orjson.Fragment(text % tuple(words))
    if isinstance(value, list):
        return [_spell_non_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
