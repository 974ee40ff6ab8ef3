"""Checks that the proof of merging covers a request's shapes and the magnitude of its values."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import islice

import numpy as np

from service.core.tensors import Feeds, has_equal_sizes, widened
from service.scheduling.rows import of_one_row
from service.schemas.analysis import Analysis, Shapes

# Returns a result for each entry. A shorter list means that the next entry crashed the sandbox.
ShapeProver = Callable[[list[Shapes]], Awaitable[list[bool] | None]]

_MOST_SHAPES = 2**14
_MOST_AT_ONCE = 256
# After a round of proofs, the next waits this many times as long as that one took.
_PAUSE = 4
_RETRY_SECONDS = 10


class Coverage:
    def __init__(self, analysis: Analysis, prover: ShapeProver | None) -> None:
        assert analysis.row_axes is not None
        self._row_axes = [(spec.name, analysis.row_axes.inputs.get(spec.name)) for spec in analysis.signature.required]
        self._equal_sizes = analysis.equal_sizes
        self._largest = [(name, np.array(magnitudes)) for name, magnitudes in analysis.largest.items()]
        self._most_row_size = analysis.most_row_size
        self._prover = prover
        self._proven: dict[Shapes, bool] = {}
        self._seen_once: set[Shapes] = set()
        self._wanted: dict[Shapes, None] = {}
        self._proving: asyncio.Task[None] | None = None

    @property
    def is_total(self) -> bool:
        return self._equal_sizes == [] and not self._largest and self._most_row_size is None

    def is_within_range(self, feeds: Feeds, rows: int) -> bool:
        most = self._most_row_size
        if most and sum(feeds[name].size for name, axis in self._row_axes if axis is not None) > rows * most:
            return False
        for name, largest in self._largest:
            value = widened(feeds[name])
            # NaN is within no range.
            if not ((value <= largest) & (value >= -largest)).all():
                return False
        return True

    def has_proven_shapes(self, feeds: Feeds) -> bool:
        """Whether the shapes are proven. Those seen twice are proven in the background, and run alone until then."""
        if self._equal_sizes is not None and has_equal_sizes(feeds, self._equal_sizes):
            return True
        shapes = tuple(of_one_row(feeds[name].shape, axis) for name, axis in self._row_axes)
        if (is_proven := self._proven.get(shapes)) is not None:
            return is_proven
        if shapes not in self._seen_once:
            if len(self._seen_once) >= _MOST_SHAPES:
                self._seen_once.clear()
            self._seen_once.add(shapes)
        elif self._prover is not None and len(self._proven) + len(self._wanted) < _MOST_SHAPES:
            self._wanted[shapes] = None
            self._proving = self._proving or asyncio.create_task(self._prove(self._prover))
        return False

    async def _prove(self, prover: ShapeProver) -> None:
        try:
            while self._wanted:
                shapes, started = list(islice(self._wanted, _MOST_AT_ONCE)), time.monotonic()
                if (results := await prover(shapes)) is None:
                    # It could not try. The shapes are asked for again when they next arrive.
                    self._wanted.clear()
                    return await asyncio.sleep(_RETRY_SECONDS)
                for each, is_proven in zip(shapes, [*results, False], strict=False):
                    self._proven[each] = is_proven
                    del self._wanted[each]
                await asyncio.sleep(_PAUSE * (time.monotonic() - started))
        finally:
            self._proving = None
