"""Arrays to and from the messages of a Python model's process."""

import asyncio
import math

import numpy as np

from service.codecs.limits import check_declared_shape, output_bytes, output_too_large
from service.core.errors import Invalid, ServiceError, quote
from service.core.tensors import Feeds
from service.models.python.connection import MALFORMED
from service.sandbox.python.wire import STRING, Block, Item, pack, unpack

# More strings than these are converted on a thread.
_MOST_INLINE_STRINGS = 4096


def is_slow_to_pack(arrays: Feeds) -> bool:
    return any(array.size > _MOST_INLINE_STRINGS and array.dtype.hasobject for array in arrays.values())


async def packed(item: Item) -> Block:
    return await asyncio.to_thread(pack, [item]) if is_slow_to_pack(item.tensors) else pack([item])


class Received:
    """A block from a process. It is checked and converted once, for the first of its requests that asks."""

    def __init__(self, block: Block, most_bytes: float) -> None:
        """Raises one of MALFORMED if it is."""
        self._block, self._most_bytes, strings = block, most_bytes, 0
        for _, data_type, shape, _ in block.tensors:
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("not a shape")
            strings += math.prod(shape) if data_type == STRING else 0
        self.is_slow = strings > _MOST_INLINE_STRINGS
        self._stacked: Feeds | None = None
        # Whether all its items together are within the limit.
        self._fits = False

    async def arrays(self, index: int = 0) -> Feeds:
        return await asyncio.to_thread(self.arrays_now, index) if self.is_slow else self.arrays_now(index)

    def arrays_now(self, index: int) -> Feeds:
        """Raises a ServiceError if they are too large, or do not fit their shapes."""
        if self._stacked is None:
            self._stacked = self._unpacked()
        arrays = {name: array[index, ...] for name, array in self._stacked.items()}
        if not self._fits and sum(map(output_bytes, arrays.values())) > self._most_bytes:
            raise output_too_large(self._most_bytes)
        return arrays

    def joined(self, first: int, count: int, rows: int) -> Feeds | None:
        """The tensors of neighbouring items, joined on their first axis. None unless that has so many rows in each."""
        if self.is_slow or any(each.shape[:1] != [rows] for each in self._block.tensors):
            return None
        try:
            self._stacked = stacked = self._stacked or self._unpacked()
        except ServiceError:
            return None
        if not self._fits:
            return None
        return {
            name: array[first : first + count].reshape(count * rows, *array.shape[2:])
            for name, array in stacked.items()
        }

    def _unpacked(self) -> Feeds:
        try:
            for name, _, shape, _ in self._block.tensors:
                check_declared_shape(shape, f"the tensor {quote(name)}")
            stacked = unpack(self._block, _text_if_possible)
        except MALFORMED:
            raise Invalid("run_failed", "the model's process sent a malformed tensor; check its model.py") from None
        self._fits = sum(map(output_bytes, stacked.values())) <= self._most_bytes
        # onnxruntime would compute with a byte such as 2.
        return {name: each.view(np.uint8) != 0 if each.dtype == bool else each for name, each in stacked.items()}


def _text_if_possible(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
