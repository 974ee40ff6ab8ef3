"""Follows the bounds of a graph's values from node to node, and where each stopped being finite."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from service.core.tensors import Tensor, Value
from service.graph.analysis.lengths.bounds import ANY, PRODUCTS, Bounds, Scale, of_output, of_tensor, within_type
from service.graph.analysis.rows.observed import Step
from service.graph.walk import label, reads
from service.schemas.analysis import LONGEST_PADDED

# After a normalization, the worst case of a matrix product is thousands of times what it ever gives.
_MARGIN_OVER_PROBE = 16


@dataclass
class Intervals:
    # The values of one probe, and the least and greatest number of each weight that it leaves out.
    probe: Mapping[str, Value]
    extremes: Mapping[str, Tensor]
    # The bounds of the values that differ between requests.
    varying: dict[str, Bounds] = field(default_factory=dict)
    # For each value that may not be finite, the node where that began.
    culprits: dict[str, str] = field(default_factory=dict)

    def of(self, name: str) -> Bounds:
        return self.varying.get(name) or of_tensor(self.probe.get(name, self.extremes.get(name)))

    def note_sizes(self, name: str) -> None:
        """Records the bounds of a value that is computed from the length."""
        probed = of_tensor(self.probe[name])
        self.varying[name] = Bounds(min(0, probed.low * LONGEST_PADDED), max(0, probed.high * LONGEST_PADDED))

    def note(self, step: Step, is_along_length: bool) -> None:
        name = step.node.output[step.output]
        if not isinstance(probed := self.probe[name], np.ndarray):
            self.varying[name] = ANY
            return
        given = [self.of(each) if each else Bounds(0, 0) for each in step.node.input]
        found = of_tensor(probed) if step.operator == "ConstantOfShape" else of_output(step, given, is_along_length)
        if found.scale is Scale.FIXED:
            found = replace(found, scale=max(self.of(each).scale for each in reads(step.node)))
        if step.operator in PRODUCTS and found.scale is Scale.NORMALIZED and all(each.is_finite for each in given):
            most = _MARGIN_OVER_PROBE * max(1, of_tensor(probed).size)
            found = replace(found, low=max(found.low, -most), high=min(found.high, most))
        self.record(step, within_type(found, probed.dtype))

    def record(self, step: Step, found: Bounds) -> None:
        name = step.node.output[step.output]
        self.varying[name] = found
        if not found.is_finite:
            earlier = (each for each in reads(step.node) if each in self.culprits and self.of(each).may_be_nan)
            self.culprits[name] = next(map(self.culprits.__getitem__, earlier), label(step.node))

    def of_part(self, step: Step, given: list[Bounds]) -> Bounds:
        """Bounds those elements of a noted output whose operands have these bounds."""
        name = step.node.output[step.output]
        whole, probed = self.of(name), self.probe[name]
        if not isinstance(probed, np.ndarray):
            return ANY
        plain = [Bounds(each.low, each.high, each.scale) for each in given]
        found = within_type(of_output(step, plain, is_along_length=False), probed.dtype)
        if found.may_be_nan:
            return whole
        low, high = np.fmax(float(found.low), float(whole.low)), np.fmin(float(found.high), float(whole.high))
        if probed.dtype.kind == "f":
            # Rounded as the operator rounds, since a large term that is added and taken away does not cancel.
            with np.errstate(over="ignore"):
                low, high = probed.dtype.type(low), probed.dtype.type(high)
        return Bounds(float(low), float(high), max(each.scale for each in given))
