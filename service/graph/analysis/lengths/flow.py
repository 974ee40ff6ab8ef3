"""Walks a probed graph and shows, node by node, that neither the padding nor the length reaches a real position.

The probes are one row at one, two and three times a prime length, so the length is followed as the row count is.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from service.core.tensors import Tensor
from service.graph.analysis.lengths import refusals, shifts
from service.graph.analysis.lengths.attention import follow_attention
from service.graph.analysis.lengths.crossing import ENDING, KEEPING, Condition, note_triangle
from service.graph.analysis.lengths.masking import Masking
from service.graph.analysis.lengths.positions import Positions
from service.graph.analysis.rows import counts
from service.graph.analysis.rows.axes import RULES
from service.graph.analysis.rows.flow import RESHAPES
from service.graph.analysis.rows.observed import NotProven, Observations, Step
from service.graph.files import Model
from service.graph.walk import bodies, label, main_opset, needed_nodes, reads

# The one input of each operator through which the length may pass, since it decides only where the result ends.
_EXTENT_INPUT = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Slice": 2, "Range": 1}


def follow_lengths(model: Model, length: int, observations: Observations, masking: Masking) -> None:
    """Fills in `masking.axes`, for each value that padding must not change. Raises NotProven where one may change."""
    flow = _Flow(length, masking.axes, masking, Positions(masking))
    opset = main_opset(model)
    nodes, outputs = needed_nodes(model.graph), [output.name for output in model.graph.output]
    used = {name for node in nodes for name in reads(node)}.union(outputs)
    for node in nodes:
        for position, name in enumerate(node.output):
            if name in used:
                flow.visit(Step(node, opset, observations, flow.axes, set(), position), name)
    if leaked := [name for name in outputs if name in flow.degrees or name in flow.prefixed]:
        raise NotProven(f"the length reaches the output {leaked[0][-80:]!r}; remove that output with `extract`")


@dataclass
class _Flow:
    length: int
    # For values that have a length axis or follow from a request's contents.
    axes: dict[str, tuple[int, ...]]
    masking: Masking
    positions: Positions
    # Only for values that are computed from the length.
    degrees: counts.Degrees = field(default_factory=dict)
    # Those among them whose elements are each a multiple of the length plus a constant.
    linear_sizes: set[str] = field(default_factory=set)
    # Values with a few entries before their positions, and the axis that has them.
    prefixed: dict[str, int] = field(default_factory=dict)

    def visit(self, step: Step, name: str) -> None:
        used = reads(step.node)
        is_followed = any(each in self.axes for each in used)
        has_axes, has_count = any(self.axes.get(each) for each in used), any(each in self.degrees for each in used)
        if not self.prefixed.keys().isdisjoint(used):
            self._follow_shift(step, name)
        elif (has_axes or has_count) and any(bodies(step.node)):
            raise NotProven(
                f"the body of {label(step.node)} depends on the length; export the model without that branch or loop"
            )
        elif step.operator in ("Shape", "Size"):
            if has_axes:
                self._note_count(name, np.sum([counts.degrees_of_shape(step, at) for at in self.axes[used[0]]], 0))
        elif not has_count and (axis := shifts.prefixed_axis(step, self.axes)) is not None:
            self.prefixed[name] = axis
            self.masking.intervals.note(step, is_along_length=False)
            self.positions.note_if_linear(step, used, (axis,))
        elif has_axes or (has_count and step.operator in _EXTENT_INPUT and self._length_axes(step)):
            self._follow_positions(step, name)
        elif has_count:
            if is_followed:
                raise refusals.leak(step)
            self._follow_count(step, name)
        elif is_followed:
            self.axes[name] = ()
            self.masking.intervals.note(step, is_along_length=False)
            self.positions.note(step, used)

    def _follow_count(self, step: Step, name: str) -> None:
        used = reads(step.node)
        fixed = [self.masking.intervals.of(each) for each in used if each not in self.degrees]
        # An index into flattened rows adds the length times the row's number, which is 0 here.
        if step.operator == "Mul" and step.observations.dtypes[name].kind == "i" and any(not b.size for b in fixed):
            return
        try:
            degrees = counts.degrees_of_output(step, self.degrees)
        except NotProven:
            raise refusals.leak(step) from None
        # A quotient that is not a multiple of the length may be rounded at other lengths.
        is_rounded = (degrees > 0) & (step.observations.contents[1][name] % self.length != 0)
        self._note_count(name, np.where(is_rounded, np.nan, degrees))
        sizes = [each for each in used if each in self.degrees]
        if step.operator in ("Add", "Sub", *counts.MOVES) and self.linear_sizes.issuperset(sizes):
            self.linear_sizes.add(name)

    def _note_count(self, name: str, degrees: Tensor) -> None:
        if (degrees != 0).any():
            self.degrees[name] = np.asarray(degrees)
            self.masking.intervals.note_sizes(name)
            if np.isin(degrees, (0, 1)).all():
                self.linear_sizes.add(name)

    def _follow_shift(self, step: Step, name: str) -> None:
        axis = self.prefixed.get(step.node.input[0])
        if axis is None or not shifts.cuts_to_length(step, axis, self.length, self.degrees, self.linear_sizes):
            raise refusals.uneven(step)
        self.axes[name] = (axis,)
        self.masking.intervals.note(step, is_along_length=False)
        self.positions.note(step, step.node.input[:1])

    def _follow_positions(self, step: Step, name: str) -> None:
        self._require_length_in_extent_only(step)
        masking, kind = self.masking, step.operator
        self.axes[name] = axes = tuple(self._length_axes(step))
        if kind == "Attention" and self.axes.get(step.node.input[0]) != (0,):
            follow_attention(step, masking)
            return
        gathered = self.positions.gathered_axes(step)
        landings, kept, is_along_length = self._landings(step, axes, gathered)
        is_new = bool(set(axes).difference(kept, *landings.values()))
        if is_new and kind not in _EXTENT_INPUT:
            raise refusals.leak(step)
        masking.intervals.note(step, is_along_length)
        # An extent decides only where the result ends, and so do the indices of a gather from each own position.
        inputs = step.node.input[:1] if gathered or kind in ("Slice", "CastLike") else step.node.input
        sources = [each for at, each in enumerate(inputs) if each and at != _EXTENT_INPUT.get(kind)]
        if kind == "Softmax" and kept:
            masking.note_softmax(step, kept[0])
        elif kind == "Trilu" and kept:
            note_triangle(step, masking)
        elif not is_along_length:
            masking.note_separate(step, landings, None if is_new and kind in ("Range", "Slice") else sources)
        if not (is_new and kind == "Slice"):
            self.positions.note(step, sources)

    def _landings(
        self, step: Step, axes: tuple[int, ...], gathered: Mapping[int, int]
    ) -> tuple[dict[int, list[int]], list[int], bool]:
        """Returns where the inputs' length axes land, those that are crossed but kept, and whether any is crossed."""
        landings: dict[int, list[int]] = {}
        kept, is_along_length = [], False
        for index, given in enumerate(reads(step.node) if step.operator == "CastLike" else step.node.input):
            for axis in self.axes.get(given, ()):
                landed = gathered[axis] if index == 0 and axis in gathered else self._landing(step, index, axis)
                if landed is not None and landed in axes:
                    landings.setdefault(index, []).append(landed)
                elif landed is None and axis in axes and self._crosses(KEEPING, step, index, axis):
                    kept.append(axis)
                elif landed is not None or not self._crosses(ENDING, step, index, axis):
                    raise refusals.along_length(step)
                is_along_length |= landed is None
        return landings, kept, is_along_length

    def _crosses(self, conditions: Mapping[str, Condition], step: Step, index: int, axis: int) -> bool:
        return step.operator in conditions and conditions[step.operator](step, index, axis, self.masking)

    def _landing(self, step: Step, index: int, axis: int) -> int | None:
        """Returns the output axis that this axis becomes, if the operator treats its positions separately."""
        if step.operator == "RotaryEmbedding" and axis > 0:
            # The angles have the positions on their second axis, unless a fourth input picks them from a table.
            along = step.rank(0) - 2 if index == 0 else 1 if index == 3 or not step.has(3) else None
            return step.rank(0) - 2 if axis == along else None
        if step.operator not in RESHAPES:
            rule = RULES.get(step.operator)
            return rule(step, index, axis) if rule else None
        # A reshape keeps the distance in memory from one position to the next.
        stride = math.prod(step.shape(0)[axis + 1 :])
        return next((at for at in self._length_axes(step) if math.prod(step.output_shape[at + 1 :]) == stride), None)

    def _require_length_in_extent_only(self, step: Step) -> None:
        extent = _EXTENT_INPUT.get(step.operator)
        if extent is not None:
            for index in range(0 if step.operator in ("Range", "ConstantOfShape") else 1, len(step.node.input)):
                if step.has(index):
                    step.operand(index)
        for index, name in enumerate(step.node.input):
            if name in self.degrees and (index != extent or not np.isin(self.degrees[name], (0, 1)).all()):
                raise refusals.leak(step)
        if step.operator == "Slice" and step.has(2) and (ends := self.degrees.get(step.node.input[2])) is not None:
            # An end beyond a fixed axis cuts nothing in the probes, but it may at another length.
            cut = {axis for axis, degree in zip(counts.sliced_axes(step), ends, strict=True) if degree}
            if not cut.issubset(self._length_axes(step)):
                raise refusals.leak(step)

    def _length_axes(self, step: Step) -> list[int]:
        """Returns the output axes that are as long as the input. Raises if another axis changes with the length."""
        name, length = step.node.output[step.output], self.length
        shapes = {times: step.observations.shape(name, times) for times in step.observations.shapes}
        if len({len(shape) for shape in shapes.values()}) == 1:
            axes = range(step.output_rank)
            growing = [axis for axis in axes if len({shape[axis] for shape in shapes.values()}) > 1]
            if all(shape[axis] == length * times for axis in growing for times, shape in shapes.items()):
                return growing
        raise refusals.uneven(step)
