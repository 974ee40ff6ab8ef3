"""How a request may be run: merged with others, split over the pool, row by row, or whole and alone."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from service.core.settings import Settings
from service.core.state import with_state
from service.core.tensors import Feeds, Signature
from service.runtime.padding import is_paddable
from service.scheduling.coverage import Coverage, ShapeProver
from service.scheduling.rows import count_rows, group_key
from service.schemas.analysis import Analysis, RowAxes

# Fewer rows than this for each session are not worth a split.
_SMALLEST_SHARE = 16


class Plan(NamedTuple):
    rows: int
    # Requests of one group may share a run. A request with None runs alone.
    group: Hashable | None
    # The rows in each run; fewer than `rows` for a request that is split.
    piece_rows: int
    # Whether its rows were shown to be independent, so that it may be halved too.
    divisible: bool
    # A row's length in tokens, frames or pixels, or 1 if the model's rows are all of one size.
    length: int = 1
    # If true, its group may hold requests of other lengths.
    may_be_padded: bool = False


def row_axes(analysis: Analysis, signature: Signature) -> RowAxes:
    """Returns the batch axes: those that were proven, or else the first."""
    if signature.fixed_at_one_row:
        return RowAxes(inputs={spec.name: 0 for spec in signature.required})
    return analysis.row_axes or RowAxes(inputs=dict.fromkeys(signature.row_inputs, 0))


class Planner:
    def __init__(self, analysis: Analysis, settings: Settings, prover: ShapeProver | None = None) -> None:
        signature, batching = with_state(analysis.signature, settings.state), settings.batching
        self._row_by_row = signature.fixed_at_one_row
        self._required = tuple(spec.name for spec in signature.required)
        axes = row_axes(analysis, signature)
        self.row_inputs, self.output_axes = axes.inputs, axes.outputs
        self._shared_inputs = tuple(name for name in self._required if name not in self.row_inputs)
        self._splits = analysis.mergeable and batching != "off" and not self._row_by_row
        can_stack = bool(signature.row_inputs) and all(spec.is_tensor for spec in signature.required)
        self.merges = self._splits or (batching == "force" and can_stack)
        self._is_forced = batching == "force"
        coverage = Coverage(analysis, prover) if self._splits else None
        self._coverage = None if coverage is None or coverage.is_total else coverage
        # Whether requests merge by putting all their inputs, and so all their outputs, end to end.
        has_other_axes = any(self.row_inputs.values()) or any(self.output_axes.values())
        self.stacks_on_first_axis = self.merges and not self._shared_inputs and not has_other_axes
        # A model with state is never padded, since the padding would end up in the state.
        self.padding = analysis.padding if self._splits and not settings.state else None
        free_axes = {
            name: [
                axis
                for axis, size in enumerate(signature.input_by_name[name].shape or ())
                if axis != row_axis and not isinstance(size, int)
            ]
            for name, row_axis in self.row_inputs.items()
        }
        self._free_axes = {name: axes for name, axes in free_axes.items() if axes and self.merges}

    @property
    def lengths_vary(self) -> bool:
        return bool(self._free_axes)

    def stop_merging(self) -> None:
        self.merges = self._splits = self.stacks_on_first_axis = False

    def _length(self, feeds: Feeds) -> int:
        most = 1
        for name, axes in self._free_axes.items():
            most = max(most, math.prod(feeds[name].shape[axis] for axis in axes))
        return most

    def plan(self, feeds: Feeds, outputs: tuple[str, ...], max_batch_rows: int, sessions: int) -> Plan:
        rows, length = count_rows(feeds, self.row_inputs), self._length(feeds)
        if rows is None:
            rows = max((feeds[name].shape[axis] for name, axis in self.row_inputs.items()), default=1)
            return Plan(rows, None, rows, False, length)
        if self._row_by_row:
            return Plan(rows, None, 1, False, length)
        # The probes gave no optional input, so they say nothing of a request that does.
        if not self.merges or not rows or len(feeds) != len(self._required):
            return Plan(rows, None, rows, False, length)
        is_proven = self._splits and self._is_covered(feeds, rows)
        if not (is_proven or self._is_forced):
            return Plan(rows, None, rows, False, length)
        if is_proven and (pieces := _count_pieces(rows, max_batch_rows, sessions)) > 1:
            return Plan(rows, None, math.ceil(rows / pieces), True, length)
        # The length is the only size in which a paddable model's rows can differ.
        may_be_padded = is_proven and self.padding is not None and is_paddable(feeds, self.padding)
        key = group_key(feeds, {} if may_be_padded else self.row_inputs, self._shared_inputs)
        return Plan(rows, None if key is None else (outputs, key), rows, is_proven, length, may_be_padded)

    def _is_covered(self, feeds: Feeds, rows: int) -> bool:
        coverage = self._coverage
        return coverage is None or (coverage.is_within_range(feeds, rows) and coverage.has_proven_shapes(feeds))


def _count_pieces(rows: int, max_batch_rows: int, sessions: int) -> int:
    pieces = math.ceil(rows / max_batch_rows)
    if sessions > 1 and rows >= 2 * _SMALLEST_SHARE:
        sharing = min(sessions, rows // _SMALLEST_SHARE)
        return math.ceil(pieces / sharing) * sharing
    return pieces
