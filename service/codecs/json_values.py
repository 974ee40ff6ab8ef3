"""Converts parsed JSON to a model's values, with explicit checks because numpy would round, wrap and coerce."""

import json
import math
import re
import struct
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from service.codecs.json_numbers import Numbers
from service.codecs.limits import MAX_RANK, check_declared_shape
from service.codecs.narrow import carrier, narrowed
from service.core.errors import Invalid, ServiceError, quote
from service.core.tensors import NARROW_DTYPES, NUMPY_DTYPES, Tensor, Value, kind_of, map_types, sequence_element

# struct refuses a number that its type cannot hold.
_STRUCT_CODES = {
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    **{name: "d" if carrier(name) == "float64" else "q" for name in NARROW_DTYPES},
}
_KINDS = {name: kind_of(dtype) for name, dtype in NUMPY_DTYPES.items()}
_NON_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_PLAIN_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "u": {int}, "b": {bool}, "O": {str}}
# From here on, a float may be the rounded form of another integer.
_EXACT_FLOATS = 2**53
# Between slices, the thread that converts a large input lets the event loop run.
_ITEMS_AT_ONCE = 2**16
_INTEGER_KEY = re.compile(r"-?[0-9]{1,19}")


def is_shaped_data(data: Any) -> bool:
    return type(data) is dict and data.keys() == {"shape", "data"}


def decode_value(data: Any, dtype: str, name: str) -> Value:
    """The value of the input `name`. Raises a ServiceError if the data does not fit the type exactly."""
    try:
        return _tensor(data, dtype) if dtype in NUMPY_DTYPES else decode_unnamed(data, dtype)
    except ServiceError as error:
        raise error.within(f"input {quote(name)}") from None


def decode_unnamed(data: Any, dtype: str) -> Value:
    """As `decode_value`, but the caller gives each error its subject, with `within`."""
    if dtype in NUMPY_DTYPES:
        return _tensor(data, dtype)
    if type(data) is Numbers:
        data = data.as_lists()
    if (element := sequence_element(dtype)) is not None:
        if element not in NUMPY_DTYPES:
            raise _unfeedable(dtype)
        if type(data) is not list:
            raise Invalid("invalid_value", "is a sequence; send an array of its items")
        return [decode_unnamed(item, element) for item in data]
    types = map_types(dtype)
    if types is None or types[1] != "float32":
        raise _unfeedable(dtype)
    return _map(data, *types)


def _unfeedable(dtype: str) -> Invalid:
    return Invalid(
        "unsupported_dtype",
        f"is a {dtype}, which onnxruntime cannot take from Python; "
        "export the model with a tensor, a sequence of tensors or a map to float32 in its place",
    )


def _map(data: Any, key_type: str, value_type: str) -> dict[Any, Any]:
    if type(data) is not dict:
        raise Invalid("invalid_value", "is a map; send a JSON object")
    if not data:
        raise Invalid("invalid_value", "is an empty map, which onnxruntime refuses; add an entry")
    keys: list[Any] = list(data)
    if key_type != "string":
        keys = [int(key) if _INTEGER_KEY.fullmatch(key) else key for key in keys]
    keys = _flat_tensor(keys, key_type).tolist()
    if len(set(keys)) != len(keys):
        raise Invalid("invalid_value", "spells one key in two ways; keep one")
    try:
        values = _flat_tensor(list(data.values()), value_type).tolist()
    except Invalid as error:
        if error.code != "invalid_shape":
            raise
        raise Invalid("invalid_value", "is a map; give each key one number") from None
    return dict(zip(keys, values, strict=True))


def _tensor(data: Any, dtype: str) -> Tensor:
    if type(data) is dict:
        return _shaped_tensor(data, dtype)
    if type(data) is Numbers:
        array = _cast(data.array, dtype)
        return _tensor(data.as_lists(), dtype) if array is None else array
    shape, items = _flatten(data)
    return _flat_tensor(items, dtype).reshape(shape)


def _shaped_tensor(data: dict[str, Any], dtype: str) -> Tensor:
    shape = data["shape"] if is_shaped_data(data) else None
    if type(shape) is not list or not all(type(size) is int and size >= 0 for size in shape):
        raise Invalid(
            "invalid_value", 'is a tensor; send an array, or {"shape": [...], "data": [...]} with sizes of 0 or more'
        )
    check_declared_shape(shape)
    if type(values := data["data"]) is Numbers:
        if values.array.shape in (tuple(shape), (math.prod(shape),)):
            return _tensor(values, dtype).reshape(shape)
        values = values.as_lists()
    nesting, items = _flatten(values)
    if len(items) != math.prod(shape) or (len(nesting) > 1 and items and nesting != shape):
        raise Invalid(
            "invalid_shape",
            f"declares the shape {quote(shape)} but its data has the shape {nesting}; "
            "send as many values as the shape holds",
        )
    return _flat_tensor(items, dtype).reshape(shape)


def _cast(array: Tensor, dtype: str) -> Tensor | None:
    """Casts the array, or returns None if some number may not fit the type."""
    kind, target = _KINDS[dtype], NUMPY_DTYPES[dtype]
    if dtype in NARROW_DTYPES:
        return None
    if kind == "f":
        try:
            with np.errstate(over="raise"):
                return array.astype(np.float64, copy=False).astype(target, copy=False)
        except FloatingPointError:
            return None
    if kind not in "iu" or array.dtype != np.int64:
        return None
    fits = np.iinfo(target).min <= int(array.min()) and int(array.max()) <= np.iinfo(target).max
    return array.astype(target, copy=False) if fits else None


def _flatten(data: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [data]
    while level and type(level[0]) is list:
        size = len(level[0])
        if len(level) == 1:
            level = level[0]
        elif set(map(type, level)) == {list} and set(map(len, level)) == {size}:
            level = list(chain.from_iterable(level))
        else:
            raise _ragged()
        shape.append(size)
        if len(shape) > MAX_RANK:
            check_declared_shape(shape)
    return shape, level


def _flat_tensor(items: list[Any], dtype: str) -> Tensor:
    if len(items) > _ITEMS_AT_ONCE:
        starts = range(0, len(items), _ITEMS_AT_ONCE)
        return np.concatenate([_flat_tensor(items[start : start + _ITEMS_AT_ONCE], dtype) for start in starts])
    if not set(map(type, items)) <= _PLAIN_TYPES[_KINDS[dtype]]:
        items = [_convert(item, dtype) for item in items]
    if dtype == "string":
        return np.array(items, dtype=object)
    try:
        packed = struct.pack(f"={len(items)}{_STRUCT_CODES[dtype]}", *items)
    except (struct.error, OverflowError):
        raise out_of_range(next(item for item in items if not _fits(item, dtype)), dtype) from None
    if dtype in NARROW_DTYPES:
        return narrow_array(np.frombuffer(packed, carrier(dtype)), dtype)
    return np.frombuffer(packed, NUMPY_DTYPES[dtype])


def narrow_array(array: Tensor, dtype: str) -> Tensor:
    converted, is_lost = narrowed(array, dtype)
    if is_lost.any():
        raise out_of_range(array[is_lost].flat[0].item(), dtype)
    return converted


def _fits(item: Any, dtype: str) -> bool:
    try:
        struct.pack("=" + _STRUCT_CODES[dtype], item)
    except (struct.error, OverflowError):
        return False
    return True


def _convert(item: Any, dtype: str) -> Any:
    """Converts an item of another JSON type if that loses nothing, and raises otherwise."""
    kind, found = _KINDS[dtype], type(item)
    if found in _PLAIN_TYPES[kind]:
        return item
    if found in (list, Numbers):
        raise _ragged()
    if kind == "f" and (item is None or found is str) and item in _NON_FINITE:
        return _NON_FINITE[item]
    if kind in "iu" and found is float and item.is_integer():
        if abs(item) < _EXACT_FLOATS:
            return int(item)
        raise Invalid(
            "invalid_value",
            f"holds {quote(item)}, which is out of range or too large to be exact as a float; "
            "write an integer that the type holds, without a point or an exponent",
            (f"is {dtype} but",),
        )
    if kind == "b" and found is int and item in (0, 1):
        return bool(item)
    raise wrong_element(item, dtype)


def wrong_element(item: Any, dtype: str) -> Invalid:
    wanted = {"f": "numbers", "b": "true or false", "O": "strings"}.get(_KINDS[dtype], "integers")
    shown = (
        json.dumps(item) if item is None or type(item) is bool else "an object" if type(item) is dict else quote(item)
    )
    return Invalid("invalid_value", f"holds {shown}; send only {wanted}", (f"is {dtype} but",))


def out_of_range(item: Any, dtype: str) -> Invalid:
    bounds = (ml_dtypes.finfo if _KINDS[dtype] == "f" else ml_dtypes.iinfo)(NUMPY_DTYPES[dtype])
    return Invalid(
        "invalid_value",
        f"holds {quote(item)}, which is out of range for {dtype}; send values from {bounds.min} to {bounds.max}",
    )


def _ragged() -> Invalid:
    return Invalid("invalid_shape", "is ragged; give all arrays at one depth the same length")
