"""Tracks what a mask does to padded positions, whatever the other inputs hold, by bounding each case by itself.

Padding is harmless to a sum where it is zero, and to a softmax or a maximum where it is "sunk": so far below
some real score that it gets no weight.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from service.core.tensors import kind_of
from service.graph.analysis.lengths.bounds import ZERO, Bounds, Scale, of_tensor, of_type, weights
from service.graph.analysis.lengths.cases import MOST_AXES, Case, Cases, examples, window
from service.graph.analysis.lengths.intervals import Intervals
from service.graph.analysis.rows.observed import Step
from service.schemas.analysis import MustBeOn

# For each input of an operator, by position: the output axis that each of its length axes becomes.
Landings = Mapping[int, Sequence[int]]

# A score this far below another gets a weight of zero in float32.
_DEPTH = 128
# Nearer than this share of their size, two scores may round to the same number in float16.
_RESOLUTION = 0.01
_BY_STRICTNESS: tuple[MustBeOn, ...] = get_args(MustBeOn)


@dataclass
class Masking:
    intervals: Intervals
    # The mask in the probe that `intervals` holds, which shows every case. Without a mask, the padding is on too.
    mask: tuple[bool, ...]
    # The length axes of the values that have some or follow from a request's contents.
    axes: dict[str, tuple[int, ...]]
    # What the proof has had to assume of a request's mask so far.
    must_be_on: MustBeOn = "any"
    _cases: dict[str, Cases] = field(default_factory=dict)
    # Values that follow from an element's case and nothing else that varies, so that the probe shows all they hold.
    _exact: set[str] = field(default_factory=set)

    def start(self, mask: str | None, largest_float: float) -> None:
        """Bounds floats by `largest_float`, above which no request is padded, and integers by their type."""
        for name in self.axes:
            dtype = self.intervals.probe[name].dtype
            floats = Bounds(-largest_float, largest_float, Scale.REQUEST)
            self.intervals.varying[name] = floats if kind_of(dtype) == "f" else of_type(dtype)
        if mask is not None:
            self._note_exact(mask)

    def cases(self, axes: int) -> Iterable[Case]:
        return examples(self.mask, axes) if axes <= MOST_AXES else ()

    def of(self, name: str, case: Case) -> Bounds:
        return self._cases[name][case] if name in self._cases else self.intervals.of(name)

    def note_separate(self, step: Step, landings: Landings, sources: Iterable[str] | None) -> None:
        """Follows an operator that treats positions separately.

        `sources` are the inputs that its elements follow from, or None if they also follow from their positions.
        """
        name, given = step.node.output[step.output], step.node.input
        axes = self.axes[name]
        if len(axes) > MOST_AXES:
            return
        if sources is not None and all(map(self._is_exact, sources)):
            self._note_exact(name)
        elif not self._cases.keys().isdisjoint(given):
            slots = {index: [axes.index(axis) for axis in found] for index, found in landings.items()}

            def operand(index: int, case: Case) -> Bounds:
                if index in slots:
                    return self.of(given[index], case.select(slots[index]))
                return self.intervals.of(given[index]) if given[index] else ZERO

            operands = {case: [operand(index, case) for index in range(len(given))] for case in self.cases(len(axes))}
            self.note_cases(name, {case: self.intervals.of_part(step, each) for case, each in operands.items()})

    def note_cases(self, name: str, found: Cases) -> None:
        whole = self.intervals.of(name)
        if found and all(self._is_one_integer(name, each) for each in found.values()):
            self._note_exact(name)
        elif any((each.low, each.high) != (whole.low, whole.high) and not each.may_be_nan for each in found.values()):
            self._cases[name] = found

    def note_softmax(self, step: Step, axis: int) -> None:
        """Follows a Softmax along the length, whose padding is sunk."""
        name, slots = step.node.output[0], self._key_last(step.node.input[0], axis)
        scores = self._scores(step.node.input[0], axis)
        if self.has_finite_maximum(scores):
            self.intervals.varying[name] = weights(step)
        found = {
            case.select(slots): ZERO if _is_deep(score.high, self._maximum(scores, case)) else self.intervals.of(name)
            for case, score in scores.items()
        }
        self.note_cases(name, found)

    def is_zero(self, name: str, axis: int, beside_real_only: bool) -> bool:
        """Whether the padding on this axis is zero: at the real positions of any other length axis, or at all."""
        if axis not in self.axes.get(name, ()) or not (found := self._scores(name, axis)):
            return False
        padded = self._padded(found) if beside_real_only else (case for case in found if case.on[-1] == self.mask[-1])
        return all(found[case].low == found[case].high == 0 for case in padded)

    def is_sunk(self, name: str, axis: int) -> bool:
        return self.intervals.probe[name].dtype.kind == "f" and self.sinks_padding(self._scores(name, axis))

    def sinks_padding(self, scores: Cases) -> bool:
        """Whether the padded keys are sunk, if need be by assuming more of the mask. The key is each case's last."""
        before = self.must_be_on
        if scores and all(score.high < math.inf for score in scores.values()):
            for self.must_be_on in _BY_STRICTNESS[_BY_STRICTNESS.index(before) :]:
                if all(_is_deep(scores[case].high, self._maximum(scores, case)) for case in self._padded(scores)):
                    return True
        self.must_be_on = before
        return False

    def has_finite_maximum(self, scores: Cases) -> bool:
        """Whether every query, padded or not, has a finite score, without which its softmax is NaN."""
        return all(math.isfinite(self._maximum(scores, case)) for case in scores)

    def _maximum(self, scores: Cases, case: Case) -> float:
        """A lower bound on the greatest score of this case's query, from keys that are real if the query is."""
        query = case.on[:-1]
        # Some key is on, but it may be anywhere.
        lows = [min(score.low for each, score in scores.items() if each.on == (*query, True))]
        if query:
            lows.append(scores[Case(query * 2)].low)
        if query == (False,) and self.must_be_on != "any":
            lows.append(scores[Case((False, True), -1)].low)
        return max(lows)

    def _padded(self, cases: Iterable[Case]) -> list[Case]:
        """The cases of a padded key beside a real query, which comes before it."""
        return [
            case
            for case in cases
            if case.on[-1] == self.mask[-1]
            and (len(case.on) == 1 or (case.order > 0 and (case.on[0] or self.must_be_on != "all")))
        ]

    def _scores(self, name: str, axis: int) -> Cases:
        """The value's cases, turned so that this axis is the last."""
        slots = self._key_last(name, axis)
        return {case.select(slots): self.of(name, case) for case in self.cases(len(slots))}

    def _key_last(self, name: str, axis: int) -> list[int]:
        axes = self.axes[name]
        return sorted(range(len(axes)), key=lambda slot: axes[slot] == axis)

    def _is_exact(self, name: str) -> bool:
        varying = self.intervals.varying
        return name in self._exact or name not in varying or self._is_one_integer(name, varying[name])

    def _is_one_integer(self, name: str, bounds: Bounds) -> bool:
        # The bounds of a float say nothing of its rounding, or of the sign of a zero.
        return bounds.low == bounds.high and self.intervals.probe[name].dtype.kind in "biu"

    def _note_exact(self, name: str) -> None:
        probed, axes = self.intervals.probe[name], self.axes[name]
        if isinstance(probed, np.ndarray):
            self._exact.add(name)
            self.intervals.varying[name] = of_tensor(probed)
            places = examples(self.mask, len(axes))
            self._cases[name] = {case: of_tensor(np.asarray(probed[window(axes, at)])) for case, at in places.items()}


def _is_deep(padding: float, real: float) -> bool:
    return math.isfinite(real) and real - padding >= _DEPTH + _RESOLUTION * abs(real)
