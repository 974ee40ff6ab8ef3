"""Counts a model's nodes by stepping over its protobuf fields, since parsing it would hold all its weights."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

_GRAPH_IN_MODEL, _NODE_IN_GRAPH = 7, 1
_VARINT, _SIZED = 0, 2


def has_more_nodes(model: Path | bytes, limit: int) -> bool:
    """In its main graph. Whether the file is sound is for onnxruntime to say."""
    with model.open("rb") if isinstance(model, Path) else io.BytesIO(model) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        nodes = (True for end in _fields(file, size, _GRAPH_IN_MODEL) for _ in _fields(file, end, _NODE_IN_GRAPH))
        return any(islice(nodes, limit, None))


def _fields(file: BinaryIO, end: int, wanted: int) -> Iterator[int]:
    """Where each field of that number ends, while the file stands at its start."""
    while file.tell() < end:
        number, kind = divmod(_varint(file), 8)
        value = _varint(file)
        if not number or kind not in (_VARINT, _SIZED):
            return
        if kind == _SIZED:
            after = min(file.tell() + value, end)
            if number == wanted:
                yield after
            file.seek(after)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
