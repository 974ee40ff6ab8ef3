"""Follows integers that are linear in their own positions, as the indices and comparisons of attention masks are.

The operators show that a value is linear at every length. One probe then gives its coefficients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from service.core.tensors import Tensor
from service.graph.analysis.lengths.bounds import CASTS, COMPARISONS, COPIES, ZERO, Bounds, compare
from service.graph.analysis.lengths.cases import Cases, window
from service.graph.analysis.lengths.masking import Masking
from service.graph.analysis.rows.observed import Step
from service.schemas.analysis import LONGEST_PADDED

_GATHERS = ("Gather", "GatherND")
_LINEAR = COPIES | CASTS | {"Range", "ConstantOfShape", "Concat", "Slice", "Add", "Sub", "Neg", "Mul", *_GATHERS}
_TYPES = (np.dtype(np.int64), np.dtype(np.int32))
_END = LONGEST_PADDED
# The corners of the positions that each case covers, by its number of axes and its order. A linear value peaks there.
_CORNERS: dict[tuple[int, int], list[tuple[int, ...]]] = {
    (0, 0): [()],
    (1, 0): [(0,), (_END,)],
    (2, 0): [(0, 0), (_END, _END)],
    (2, 1): [(0, 1), (0, _END), (_END - 1, _END)],
    (2, -1): [(1, 0), (_END, 0), (_END, _END - 1)],
}


@dataclass
class Positions:
    masking: Masking
    _linear: set[str] = field(default_factory=set)

    def note(self, step: Step, sources: Sequence[str]) -> None:
        """Follows an operator whose elements come from `sources`, and not from a table that is cut to the length."""
        name, probe = step.node.output[step.output], self.masking.intervals.probe
        if not all(map(self._is_linear, sources)):
            return
        if step.operator in COMPARISONS:
            gaps = self._cases(np.asarray(probe[sources[0]].astype(float) - probe[sources[1]]), self.masking.axes[name])
            self.masking.note_cases(name, {case: compare(step.operator, gap, ZERO) for case, gap in gaps.items()})
        elif self.note_if_linear(step, sources, self.masking.axes[name]):
            self.masking.note_cases(name, self._cases(probe[name], self.masking.axes[name]))

    def note_if_linear(self, step: Step, sources: Sequence[str], axes: Sequence[int]) -> bool:
        name, kind, intervals = step.node.output[step.output], step.operator, self.masking.intervals
        varying = [each in intervals.varying for each in sources]
        if kind not in _LINEAR or (kind == "Mul" and all(varying)) or (kind in _GATHERS and any(varying[1:])):
            return False
        if not all(map(self._is_linear, sources)) or (value := intervals.probe[name]).dtype not in _TYPES:
            return False
        origin, slopes = _coefficients(value, axes)
        line = origin + sum(slope * _numbers(value, axis) for axis, slope in zip(axes, slopes, strict=True))
        # It must not overflow either, at any length.
        if (line != value).any() or (abs(origin) + _END * sum(map(abs, slopes)) >= 2**31).any():
            return False
        self._linear.add(name)
        return True

    def gathered_axes(self, step: Step) -> dict[int, int]:
        """For a gather that takes each element from its own position: where the data's indexed length axes land."""
        if step.operator not in _GATHERS or step.node.input[1] not in self._linear or step.attribute("batch_dims", 0):
            return {}
        data_axes, own_axes = (self.masking.axes.get(name, ()) for name in step.node.input)
        indices = self.masking.intervals.probe[step.node.input[1]]
        first = step.axis(0) if step.operator == "Gather" else 0
        found = {}
        for axis, part in enumerate([indices] if step.operator == "Gather" else np.moveaxis(indices, -1, 0), first):
            if any(own >= part.ndim for own in own_axes):
                return {}
            matching = [own for own in own_axes if (part == _numbers(part, own)).all()]
            if axis in data_axes and matching:
                found[axis] = first + matching[0]
            elif axis in data_axes or any(slope.any() for slope in _coefficients(part, own_axes)[1]):
                return {}
        return found if len(set(found.values())) == len(found) else {}

    def _is_linear(self, name: str) -> bool:
        intervals = self.masking.intervals
        if name in intervals.varying:
            return name in self._linear
        return name in intervals.probe and intervals.probe[name].dtype in _TYPES and intervals.of(name).size < 2**31

    def _cases(self, value: Tensor, axes: Sequence[int]) -> Cases:
        origin, slopes = _coefficients(value, axes)
        found = {}
        for case in self.masking.cases(len(axes)) if value.size else ():
            ends = [origin + sum(map(np.multiply, slopes, corner)) for corner in _CORNERS[len(axes), case.order]]
            found[case] = Bounds(float(np.min(ends)), float(np.max(ends)))
        return found


def _coefficients(value: Tensor, axes: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """The elements at position 0, and what one step along each axis adds to them."""
    value = np.asarray(value, float)
    origin = value[window(axes, [0] * len(axes))]
    return origin, [value[window(axes, [axis == each for each in axes])] - origin for axis in axes]


def _numbers(value: Tensor, axis: int) -> Tensor:
    """The positions on this axis, shaped to broadcast against the value."""
    return np.arange(value.shape[axis]).reshape(-1, *[1] * (value.ndim - axis - 1))
