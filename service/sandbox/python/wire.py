"""The messages between a worker and a Python model's process.

A frame has two lengths, a JSON header, and the tensors' bytes. A message has one item for each request of its batch.
"""

from __future__ import annotations

import json
import math
import struct
from typing import Any, NamedTuple

import numpy as np

# The sizes of the header and of the tensors that follow it.
LENGTHS = struct.Struct("<QQ")
STRING = "TYPE_STRING"
# In the order of their numbers in Triton, from 1.
NUMPY_TYPES: dict[str, Any] = {
    "TYPE_BOOL": np.bool_,
    **{f"TYPE_UINT{bits}": getattr(np, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"TYPE_INT{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    STRING: np.object_,
}
_TYPE_NAMES = {np.dtype(kind): name for name, kind in NUMPY_TYPES.items()}
_STRING_LENGTH = struct.Struct("<I")
_ALIGNMENT = 16
# Smaller frames are joined, since one write costs less than several.
_MOST_JOINED_BYTES = 2**16
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Packed(NamedTuple):
    name: str
    data_type: str
    shape: list[int]
    data: Any


class Item(NamedTuple):
    fields: dict[str, Any]
    tensors: list[Packed]


def type_name(dtype: np.dtype[Any]) -> str | None:
    """Returns Triton's name for the type, or None if it has none."""
    return STRING if dtype.kind in "SU" else _TYPE_NAMES.get(dtype)


def pack(name: str, array: np.ndarray[Any, Any]) -> Packed:
    """Numbers are not copied if they are contiguous."""
    data_type = type_name(array.dtype)
    assert data_type is not None
    if data_type == STRING:
        return Packed(name, STRING, list(array.shape), join_strings(array))
    return Packed(name, data_type, list(array.shape), array.ravel().view(np.uint8).data)


def unpack(packed: Packed) -> np.ndarray[Any, Any]:
    """Numbers are a view of the message. Raises ValueError if the bytes do not fit the shape."""
    if packed.data_type != STRING:
        return np.frombuffer(packed.data, NUMPY_TYPES[packed.data_type]).reshape(packed.shape)
    return np.array(split_strings(packed.data, math.prod(packed.shape)), object).reshape(packed.shape)


def join_strings(array: np.ndarray[Any, Any]) -> bytes:
    """Writes each element after its length. As in Triton, what is not `bytes` is written as its `str`."""
    parts: list[bytes] = []
    for each in array.ravel().tolist():
        data = each if isinstance(each, bytes) else str(each).encode("utf-8", "surrogateescape")
        parts += (_STRING_LENGTH.pack(len(data)), data)
    return b"".join(parts)


def split_strings(data: Any, most: float = math.inf) -> list[bytes]:
    view, end = memoryview(data), 0
    strings: list[bytes] = []
    while end + _STRING_LENGTH.size <= len(view) and len(strings) < most:
        start = end + _STRING_LENGTH.size
        end = start + _STRING_LENGTH.unpack_from(view, end)[0]
        strings.append(view[start:end].tobytes())
    if end != len(view):
        raise ValueError("the strings do not fill their bytes")
    return strings


def write_frame(kind: str, items: list[Item]) -> list[Any]:
    """Returns the buffers to send, in order."""
    buffers: list[Any] = []
    described, size = [], 0
    for fields, tensors in items:
        described.append((fields, [(name, data_type, shape, len(data)) for name, data_type, shape, data in tensors]))
        for tensor in tensors:
            padding = -len(tensor.data) % _ALIGNMENT
            buffers += (tensor.data, bytes(padding))
            size += len(tensor.data) + padding
    header = _to_json((kind, described)).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    buffers.insert(0, LENGTHS.pack(len(header), size) + header)
    return [b"".join(buffers)] if size <= _MOST_JOINED_BYTES else [each for each in buffers if len(each)]


def read_frame(body: memoryview, header_size: int) -> tuple[str, list[Item]]:
    """`body` is all that follows the lengths."""
    kind, described = json.loads(str(body[:header_size], "ascii"))
    items, start = [], header_size
    for fields, specs in described:
        tensors = []
        for name, data_type, shape, size in specs:
            tensors.append(Packed(name, data_type, shape, body[start : start + size]))
            start += size + -size % _ALIGNMENT
        items.append(Item(fields, tensors))
    return kind, items


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray, it is not filled with zeros first."""
    return np.empty(size, np.uint8).data
