"""The messages between a worker and a Python model's process.

A frame has two lengths, a JSON header, and the tensors' bytes. A message has one item for each request of its batch.
Neighbours whose tensors have the same types and shapes travel stacked, as one block, at about the cost of one.
"""

from __future__ import annotations

import json
import math
import struct
from itertools import groupby
from typing import Any, Callable, Iterable, Iterator, NamedTuple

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
# An item with a larger tensor has a block of its own, since stacking would copy it.
_MOST_STACKED_NUMBERS, _MOST_STACKED_STRINGS = 2**14, 2**7
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Item(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Any]


class Packed(NamedTuple):
    name: str
    data_type: str
    # Of one item.
    shape: list[int]
    # Of all the block's items.
    data: Any


class Block(NamedTuple):
    # Of each item.
    fields: list[dict[str, Any]]
    tensors: list[Packed]


def note(**fields: Any) -> list[Block]:
    """A message of one item without tensors."""
    return [Block([fields], [])]


def type_name(dtype: np.dtype[Any]) -> str | None:
    """Returns Triton's name for the type, or None if it has none."""
    return STRING if dtype.kind in "SU" else _TYPE_NAMES.get(dtype)


def alike(items: Iterable[Item | Block]) -> Iterator[list[Any]]:
    """Yields the neighbours that can share a block. A block that has been packed already comes alone."""
    for _, group in groupby(items, _layout):
        yield list(group)


def _layout(item: Item | Block) -> object:
    if isinstance(item, Block):
        return object()
    layout = []
    for name, array in item.tensors.items():
        if array.size > _MOST_STACKED_STRINGS and (array.size > _MOST_STACKED_NUMBERS or array.dtype.kind in "OSU"):
            return object()
        layout.append((name, array.dtype, array.shape))
    return layout


def pack(items: list[Item]) -> Block:
    """The numbers of a lone item are not copied if they are contiguous."""
    tensors = []
    for name, first in items[0].tensors.items():
        data_type = type_name(first.dtype)
        assert data_type is not None
        data: Any
        if data_type == STRING:
            data = join_strings([each for item in items for each in item.tensors[name].ravel().tolist()])
        elif len(items) == 1:
            data = first.ravel().view(np.uint8).data
        else:
            data = b"".join([item.tensors[name].tobytes() for item in items])
        tensors.append(Packed(name, data_type, first.shape, data))
    return Block([item.fields for item in items], tensors)


def unpack(block: Block, element: Callable[[bytes], object] | None = None) -> dict[str, Any]:
    """Returns the tensors with a first axis for the items. Raises ValueError if the bytes do not fit a shape.

    Numbers are views of the message. Strings are `bytes`, or what `element` makes of those.
    """
    stacked = {}
    for name, data_type, shape, data in block.tensors:
        if data_type == STRING:
            strings = split_strings(data, len(block.fields) * math.prod(shape))
            array = np.array(strings if element is None else list(map(element, strings)), object)
        else:
            array = np.frombuffer(data, NUMPY_TYPES[data_type])
        stacked[name] = array.reshape(len(block.fields), *shape)
    return stacked


def join_strings(strings: Iterable[object]) -> bytes:
    """Writes each after its length. As in Triton, what is not `bytes` is written as its `str`."""
    parts: list[bytes] = []
    for each in strings:
        data = each if isinstance(each, bytes) else str(each).encode("utf-8", "surrogateescape")
        parts += (_STRING_LENGTH.pack(len(data)), data)
    return b"".join(parts)


def split_strings(data: Any, most: float = math.inf) -> list[bytes]:
    view, end, size = memoryview(data), 0, len(data)
    strings: list[bytes] = []
    while end + 4 <= size and len(strings) < most:
        start = end + 4
        end = start + _STRING_LENGTH.unpack_from(view, end)[0]
        strings.append(view[start:end].tobytes())
    if end != size:
        raise ValueError("the strings do not fill their bytes")
    return strings


def write_frame(kind: str, blocks: list[Block]) -> list[Any]:
    """Returns the buffers to send, in order."""
    buffers: list[Any] = []
    described, size = [], 0
    for fields, tensors in blocks:
        described.append((fields, [(name, data_type, shape, len(data)) for name, data_type, shape, data in tensors]))
        for tensor in tensors:
            padding = -len(tensor.data) % _ALIGNMENT
            buffers += (tensor.data, bytes(padding))
            size += len(tensor.data) + padding
    header = _to_json((kind, described)).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    buffers.insert(0, LENGTHS.pack(len(header), size) + header)
    return [b"".join(buffers)] if size <= _MOST_JOINED_BYTES else [each for each in buffers if len(each)]


def read_frame(body: memoryview, header_size: int) -> tuple[str, list[Block]]:
    """`body` is all that follows the lengths."""
    kind, described = json.loads(str(body[:header_size], "ascii"))
    blocks, start = [], header_size
    for fields, specs in described:
        tensors = []
        for name, data_type, shape, size in specs:
            tensors.append(Packed(name, data_type, shape, body[start : start + size]))
            start += size + -size % _ALIGNMENT
        blocks.append(Block(fields, tensors))
    return kind, blocks


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray, it is not filled with zeros first."""
    return np.empty(size, np.uint8).data
