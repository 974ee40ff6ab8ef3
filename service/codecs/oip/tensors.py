"""One tensor of the protocol, as flat values or as raw little-endian bytes."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from service.codecs.inputs import unsupported
from service.codecs.json_numbers import Numbers
from service.codecs.json_values import decode_unnamed, decode_value
from service.codecs.limits import check_declared_shape
from service.codecs.oip.datatypes import DATATYPES
from service.codecs.strings import has_bytes, not_utf8, string_of
from service.core.errors import Invalid, ServiceError, Unreadable, quote
from service.core.tensors import NUMPY_DTYPES, Spec, Tensor

Raw = bytes | memoryview
# A list may be flat or nested, and holds `str` or `bytes` for BYTES.
Data = list[Any] | Numbers | Raw

_LENGTH = struct.Struct("<I")
_BY_DTYPE = {NUMPY_DTYPES[name]: datatype for name, datatype in DATATYPES.items()}


@dataclass(slots=True)
class InferInput:
    name: str
    datatype: str
    shape: list[int]
    data: Data


def decode_input(given: InferInput, spec: Spec) -> Tensor:
    name, wanted = given.name, DATATYPES.get(spec.dtype)
    if wanted is None:
        raise not_carried(spec, "input")
    if given.datatype != wanted:
        raise Invalid("invalid_value", f"input {quote(name)} is sent as {quote(given.datatype)}; send it as {wanted}")
    if not all(type(size) is int and size >= 0 for size in given.shape):
        raise Invalid("invalid_shape", f"input {quote(name)} has the shape {quote(given.shape)}; send sizes from 0")
    check_declared_shape(given.shape, f"input {quote(name)}")
    if not isinstance(data := given.data, list | Numbers):
        return _from_raw(data, given, spec).reshape(given.shape)
    if isinstance(data, list) and data and type(data[0]) is bytes:
        data = [string_of(item, spec) for item in data]
        if spec.takes_bytes and len(data) == math.prod(given.shape):
            return np.array(data, object).reshape(given.shape)
    tensor: Tensor = decode_value({"shape": given.shape, "data": data}, spec.dtype, name)
    return tensor


def passed_input(array: Tensor, spec: Spec) -> Tensor:
    """Checks the type of a tensor that one model gives to another."""
    if spec.dtype not in DATATYPES:
        raise not_carried(spec, "input")
    if array.dtype != NUMPY_DTYPES[spec.dtype]:
        found, wanted = _BY_DTYPE.get(array.dtype, array.dtype.name), DATATYPES[spec.dtype]
        raise Invalid("invalid_value", f"input {quote(spec.name)} is given as {found}; make it {wanted}")
    if spec.dtype == "string" and not spec.takes_bytes and has_bytes(array):
        raise not_utf8(spec)
    return array


def decode_alike(column: list[Any], shape: list[int], spec: Spec) -> Tensor | None:
    """Returns all the values of inputs that differ only in their data from one that `decode_input` has accepted.

    The result may have any shape. None means that they need `decode_input`, which also gives any error.
    """
    count = math.prod(shape)
    if not count:
        return None
    if type(column[0]) is list:
        try:
            array: Tensor = decode_unnamed(column, spec.dtype)
        except ServiceError:
            return None
        return array if array.shape[1:] in ((count,), tuple(shape)) else None
    if spec.dtype == "string" or set(map(len, column)) != {count * NUMPY_DTYPES[spec.dtype].itemsize}:
        return None
    return _numbers(column[0] if len(column) == 1 else b"".join(column), spec.dtype)


def not_carried(spec: Spec, role: str) -> Invalid:
    if not spec.is_supported:
        return unsupported(spec, role)
    return Invalid(
        "unsupported_dtype",
        f"{role} {quote(spec.name)} is {spec.dtype}, for which the protocol has no datatype; use POST /predict",
    )


def datatype_of(array: Tensor) -> str:
    return _BY_DTYPE[array.dtype]


def raw_bytes(array: Tensor) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    # surrogateescape restores the original bytes of a label that is not UTF-8.
    items = (item if type(item) is bytes else item.encode("utf-8", "surrogateescape") for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def raw_rows(array: Tensor) -> list[bytes]:
    """Returns `raw_bytes` of each row of numbers. The array must not be empty."""
    raw, step = array.tobytes(), array.nbytes // len(array)
    return [raw[start : start + step] for start in range(0, len(raw), step)]


def _from_raw(data: Raw, given: InferInput, spec: Spec) -> Tensor:
    count, target = math.prod(given.shape), NUMPY_DTYPES[spec.dtype]
    if spec.dtype == "string":
        return _strings(data, count, given, spec)
    if len(data) != count * target.itemsize:
        raise Invalid(
            "invalid_shape",
            f"input {quote(given.name)} has {len(data)} bytes, but the shape {quote(given.shape)} of "
            f"{given.datatype} takes {quote(count * target.itemsize)}; send as many values as the shape holds",
        )
    return _numbers(data, spec.dtype)


def _numbers(data: Raw, dtype: str) -> Tensor:
    target = NUMPY_DTYPES[dtype]
    if dtype == "bool":
        # onnxruntime would compute with a byte such as 2.
        return np.frombuffer(data, np.uint8).astype(target)
    array = np.frombuffer(data, target)
    return array if array.flags.aligned else array.copy()


def _strings(data: Raw, count: int, given: InferInput, spec: Spec) -> Tensor:
    items: list[str | bytes] = []
    end = 0
    while end < len(data) and len(items) < count:
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise Unreadable(
                "invalid_request",
                f"input {quote(given.name)} ends inside its string {len(items)}; "
                "send each as a 4-byte little-endian length and that many bytes",
            )
        items.append(string_of(data[start:end], spec))
    if end < len(data) or len(items) < count:
        raise Invalid(
            "invalid_shape",
            f"input {quote(given.name)} has {'more' if end < len(data) else 'fewer'} strings than the shape "
            f"{quote(given.shape)} holds; send as many as it holds",
        )
    return np.array(items, dtype=object)
