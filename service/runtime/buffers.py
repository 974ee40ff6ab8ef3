"""One IOBinding with the memory that it names: a block for all inputs and one for all outputs, on each side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from service.runtime.staging import Staging
from service.tensors import Feeds, Tensor, Value, is_narrow

# That of cudaMalloc, which kernels count on.
_ALIGNMENT = 256


class Slot(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    # The axis that was rounded up to a bucket.
    row_axis: int | None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def can_bind(value: Value) -> bool:
    if type(value) is not np.ndarray or not value.size:
        return False
    return value.dtype.kind in "biuf" and value.dtype.isnative and not is_narrow(value)


def slot_for(name: str, value: Tensor, row_axis: int | None, bucket: int) -> Slot:
    shape = value.shape if row_axis is None else (*value.shape[:row_axis], bucket, *value.shape[row_axis + 1 :])
    return Slot(name, value.dtype, shape, row_axis)


def bytes_for(slots: Sequence[Slot]) -> int:
    return sum(math.ceil(slot.size / _ALIGNMENT) * _ALIGNMENT for slot in slots)


class _Mirror:
    """The same tensors on the host and on the device."""

    def __init__(self, staging: Staging, slots: Sequence[Slot]) -> None:
        self.host, self.device = staging.on_host(bytes_for(slots)), staging.on_device(bytes_for(slots))
        self.views: list[tuple[Slot, Tensor]] = []
        # What IOBinding's bind_input and bind_output take.
        self.bindings: list[tuple[Any, ...]] = []
        memory, start = self.host.as_bytes(), 0
        for slot in slots:
            self.views.append((slot, memory[start : start + slot.size].view(slot.dtype).reshape(slot.shape)))
            place = (staging.kind, staging.index)
            self.bindings.append((slot.name, *place, slot.dtype, slot.shape, self.device.address + start))
            start += bytes_for([slot])
        # An output that the run leaves unwritten then shows as NaN, and not as what the memory held before.
        memory.fill(0xFF)
        staging.copy(self.device, self.host)


class BufferSet:
    """For one run at a time."""

    def __init__(self, session: Any, staging: Staging, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> None:
        self._session = session
        self._staging = staging
        self._inputs, self._outputs = _Mirror(staging, inputs), _Mirror(staging, outputs)
        self._binding = session.io_binding()
        for arguments in self._outputs.bindings:
            self._binding.bind_output(*arguments)

    def run(self, feeds: Feeds, rows: int, options: Any, is_replay: bool) -> list[Value]:
        """Writes every element of every input, and gives arrays that share nothing with the buffers."""
        for slot, view in self._inputs.views:
            if slot.row_axis is None:
                view[...] = feeds[slot.name]
            else:
                target, source = view.swapaxes(0, slot.row_axis), feeds[slot.name].swapaxes(0, slot.row_axis)
                target[:rows], target[rows:] = source, source[-1:]
        self._staging.copy(self._inputs.device, self._inputs.host)
        if not is_replay:
            # Each time: binding takes a copy of an input that a node on another device reads.
            for arguments in self._inputs.bindings:
                self._binding.bind_input(*arguments)
        self._session.run_with_iobinding(self._binding, options)
        self._staging.copy(self._outputs.host, self._outputs.device)
        return [
            (view if slot.row_axis is None else view[(*[slice(None)] * slot.row_axis, slice(rows))]).copy()
            for slot, view in self._outputs.views
        ]
