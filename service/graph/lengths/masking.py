"""Follows what the mask makes of the padding, whatever the other inputs hold.

Padding is harmless to a sum where it is zero, and to a softmax or a maximum where it is sunk: so far below
any real score that it gets no weight.
"""

from collections.abc import Container, Mapping
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from service.graph.files import Model
from service.graph.rows.observed import Step
from service.graph.walk import reads
from service.tensors import Tensor, Value, widened

# A value's name, and one of its length axes.
Place = tuple[str, int]
# For one length axis of an output: the inputs that bring it, by position, with the axis that each has it on.
Sources = Mapping[int, int]

# What the oldest transformers add to a masked score.
SHALLOWEST_MASK = 1e4
# A constant this large may be a second mask. It is well short of what counts as sunk.
_LARGE = SHALLOWEST_MASK / 4

_COPIES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"})
_CASTS = frozenset({"Cast", "CastLike"})
# Their results are on a new scale, whatever went in.
_RESCALERS = frozenset({"Softmax", "Sigmoid", "Tanh", "Sin", "Cos", "LayerNormalization"})
# Elsewhere, a large integer is a size, the end of a slice or a quantized bias.
_INTEGER_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Where", "Gather"})


def weight_extremes(model: Model, weights_folder: Path, probed: Container[str]) -> dict[str, Tensor]:
    """The least and the greatest number in each weight that the probes leave out."""
    extremes = {}
    for weight in model.graph.initializer:
        if weight.name not in probed and weight.data_type != onnx.TensorProto.STRING and all(weight.dims):
            # Reading from a file would leave the contents in the model.
            held = copy(weight) if weight.external_data else weight
            value = widened(onnx.numpy_helper.to_array(held, str(weights_folder)))
            extremes[weight.name] = np.array([np.fmin.reduce(value, None), np.fmax.reduce(value, None)])
    return extremes


@dataclass
class Masking:
    # Every value of one padded probe, whose padding begins at `length`.
    probe: Mapping[str, Value]
    length: int
    # How far below zero a score must be to count as sunk.
    depth: float
    # From `weight_extremes`. A table may sink the score of a token that no probe draws.
    extremes: Mapping[str, Tensor]
    zero: set[Place] = field(default_factory=set)
    sunk: set[Place] = field(default_factory=set)
    # Values that follow from the mask at their own position on this axis, and from nothing else that varies.
    _of_mask_alone: set[Place] = field(default_factory=set)
    # Values that a request's contents or a position have a part in.
    _varying: set[str] = field(default_factory=set)
    # Values that may hold a sunk score where the mask is on. If all real scores sink, the padding gets weight.
    _may_sink: set[str] = field(default_factory=set)

    def start(self, inputs: list[str], mask: Place, bounded: Container[str]) -> None:
        """`bounded` are the floats that serving checks. Any other number is bounded only as an index."""
        self._varying.update(inputs)
        self._may_sink.update(
            name for name in inputs if name != mask[0] and name not in bounded and self.probe[name].dtype.kind != "b"
        )
        self._of_mask_alone.add(mask)
        self._note_observed(mask)

    def note_origin(self, step: Step, numbers_positions: bool) -> None:
        name, used = step.node.output[step.output], reads(step.node)
        if numbers_positions or not self._varying.isdisjoint(used):
            self._varying.add(name)
        # A table of position against position may hold a window or a causal mask beyond the probes' reach.
        is_pair_table = numbers_positions and step.operator == "Slice" and step.output_shape.count(self.length) > 1
        scaled_by = [] if step.operator in _RESCALERS else used[:1] if step.operator == "Gather" else used
        kinds = "fiu" if step.operator in _INTEGER_ARITHMETIC else "f"
        if is_pair_table or any(self._can_sink(each, kinds) for each in scaled_by):
            self._may_sink.add(name)

    def note_axis(self, step: Step, axis: int, sources: Sources) -> None:
        """For an operator that takes each position on that axis of its output by itself."""
        names, kind = step.node.input, step.operator
        place = (step.node.output[step.output], axis)
        given = {index: (names[index], at) for index, at in sources.items()}
        varying = [index for index, name in enumerate(names) if name in self._varying and name in reads(step.node)]
        zero = {index for index in given if given[index] in self.zero}
        sunk = {index for index in given if given[index] in self.sunk}
        if varying and all(given.get(index) in self._of_mask_alone for index in varying):
            self._of_mask_alone.add(place)
            self._note_observed(place)
        elif kind == "Where":
            self._note_choice(step, place, given)
        elif (kind == "Mul" and zero) or (0 in zero and (kind == "Div" or kind in _COPIES | _CASTS)):
            self.zero.add(place)
        elif (0 in sunk and kind in _COPIES | _CASTS) or (
            kind == "Add" and any(not self._can_sink(names[1 - index]) for index in sunk)
        ):
            self._note_if_sunk(place)

    def _note_choice(self, step: Step, place: Place, given: Mapping[int, Place]) -> None:
        names = step.node.input
        if (condition := given.get(0)) in self._of_mask_alone:
            taken = self._padding(condition)
            branches = [index for index, is_taken in ((1, taken.any()), (2, not taken.all())) if is_taken]
        else:
            branches = [1, 2]
        if all(given.get(index) in self.zero or self._is_fixed_zero(names[index]) for index in branches):
            self.zero.add(place)
        elif len(branches) == 1:
            filler, scores = names[branches[0]], names[3 - branches[0]]
            if filler not in self._varying and not self._can_sink(scores):
                self._note_if_sunk(place)

    def _note_observed(self, place: Place) -> None:
        if not self._padding(place).any():
            self.zero.add(place)
        self._note_if_sunk(place)

    def _note_if_sunk(self, place: Place) -> None:
        padding = self._padding(place)
        # Half of the depth is left for the score that was added to it.
        if padding.dtype.kind == "f" and (padding.astype(float) <= -self.depth / 2).all():
            self.sunk.add(place)

    def _padding(self, place: Place) -> Tensor:
        name, axis = place
        return widened(self.probe[name][(*[slice(None)] * axis, slice(self.length, None))])

    def _is_fixed_zero(self, name: str) -> bool:
        return name not in self._varying and name in self.probe and not self.probe[name].any()

    def _can_sink(self, name: str, kinds: str = "f") -> bool:
        if name in self._varying or name in self._may_sink:
            return name in self._may_sink
        value = self.probe.get(name, self.extremes.get(name))
        if not isinstance(value, np.ndarray) or (value := widened(value)).dtype.kind not in kinds:
            return False
        return bool((np.abs(value.astype(float)) >= _LARGE).any())
