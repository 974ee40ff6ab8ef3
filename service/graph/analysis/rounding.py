"""Finds how large a request's numbers may be before merging changes its answer by more than the tolerance.

Some kernels sum in another order for one row than for several. The difference grows with the terms, while a sum in
which they cancel stays small. Random inputs seldom cancel, so such sums are judged by their absolute difference.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from service.core.tensors import Feeds, kind_of
from service.graph.analysis.rounding_inputs import HUGE, Magnitudes, times
from service.graph.analysis.rounding_runs import Agreement, Case, Sharing, compare
from service.graph.analysis.row_proof import Probed, RowProof
from service.graph.analysis.rows.observed import NotProven
from service.graph.probes import resized
from service.runtime.session import Session, SessionError

# Tried in turn, until one rounds too much.
_MAGNITUDES = tuple(2.0**power for power in (*range(8), *range(8, 22, 2), 24, 32, 40, 64))
# Several magnitudes are tried, since a bias can hide the rounding of small terms, and large terms can overflow.
_MAGNITUDES_FOR_IDENTITY = (4.0, 2.0**20, HUGE)
_FEWEST_ROWS, _MOST_ROWS = 3, 15
_SECONDS_FOR_A_BATCH, _SECONDS_FOR_ONE_TIMING = 0.05, 0.5
_SECONDS = 8
# Free sizes are probed at these too, since a kernel may change its order with them.
_OTHER_LENGTHS = (1, 43, 301)
# Probed only on fast models: a probe keeps every value, and attention's grow with the square of the length.
_LONG = 2107
_MOST_POSITIONS = 2**12
_MOST_SCALED_SINGLY = 4
# Samples are probed at this multiple too, since later requests will exceed them.
_HEADROOM = 2

_AS_THEY_ARE = Sharing(lambda feeds: feeds, lambda name, value, row: value)


class Rounding:
    def __init__(self, proof: RowProof, probed: Probed) -> None:
        self._proof, self._prober = proof, proof.prober
        self._inputs, row = Magnitudes(proof, probed), proof.rows[0]
        self._example = Case(row, probed.layouts, _AS_THEY_ARE, self._rows_for(row))
        # Set by `of_merging`, if longer rows round too much even where their numbers are small.
        self.most_row_size: int | None = None
        # Set by `of_merging`, if any bit differs. A model that takes only ids has no limit even then.
        self.differs = False
        self._long_sizes: set[int] = set()
        # The cases that `of_merging` allowed, and the magnitude up to which it did.
        self._merged, self._most = [self._example], math.inf

    def of_merging(self) -> dict[str, list[float]]:
        """Returns the magnitudes up to which each input, or each feature, may merge. Empty if no limit is needed."""
        on_samples, samples = self._of_samples(self._prober.sample_rows())
        if on_samples is Agreement.DIFFERENT:
            raise NotProven("merged, the outputs round too differently on the samples")
        cases = [self._example]
        if self._inputs.scaled or not self._is_identical(cases):
            cases += self._cases(self._other_sizes(), _AS_THEY_ARE)
        self._merged = cases
        if on_samples is Agreement.IDENTICAL and self._is_identical(cases):
            return {}
        self.differs = True
        if self._example.rows == _MOST_ROWS:
            self._inputs.measure_units()
        self._merged = cases = self._short_enough(cases)
        if not self._inputs.quantities:
            return {}
        self._most = most = self._climb(cases, math.inf)
        if not (most or samples):
            raise NotProven(
                "merged, the outputs round too differently on made-up inputs; upload real ones as `samples`"
            )
        larger = [row | {name: times(row[name], _HEADROOM) for name in self._inputs.scaled} for row in samples]
        on_larger, larger = self._of_samples(larger)
        samples += larger if on_larger else []
        return {name: self._inputs.largest(name, most, samples) for name in self._inputs.quantities}

    def holds_on(self, session: Session) -> bool:
        """Whether what `of_merging` allowed also holds on a session with another number of threads."""
        cases = [case._replace(session=session, rows=rows) for case in self._merged for rows in (1, case.rows)]
        if self._inputs.scaled and self._most == math.inf:
            return self._is_identical(cases)
        # The largest numbers may saturate the outputs, and so hide a difference.
        magnitudes = {1, self._most or 1} if self._inputs.scaled else {1}
        return all(self._at(magnitude, case) for magnitude in magnitudes for case in cases)

    def of_padding(self, shapes: Iterable[Feeds], mask: str, sharing: Sharing, ceiling: float) -> dict[str, float]:
        """Returns the magnitude up to which each input but the mask may be padded. Integers may have no limit."""
        self._inputs.scaled = [name for name in self._inputs.scaled if name != mask]
        limited = [name for name in self._inputs.quantities if name != mask]
        merged = (row for row in shapes if self._row_size(row) <= (self.most_row_size or math.inf))
        cases = list(self._cases(merged, sharing)) if limited else []
        if self._is_identical(cases):
            return {name: ceiling for name in limited if kind_of(self._proof.rows[0][name].dtype) == "f"}
        if not (most := self._climb(cases, ceiling)):
            raise NotProven("padded, the outputs round too differently")
        return {name: min(ceiling, *self._inputs.largest(name, most, [])) for name in limited}

    def _cases(self, rows: Iterable[Feeds], sharing: Sharing) -> Iterator[Case]:
        """Yields a case for each row that can share a run, and stops after a slow one. Rows come in rising sizes."""
        for row in rows:
            with contextlib.suppress(NotProven, SessionError):
                count = self._rows_for(row)
                yield Case(row, self._proof.follow([sharing.extend(row)] * 3).layouts, sharing, count)
                if count == _FEWEST_ROWS:
                    return

    def _short_enough(self, cases: list[Case]) -> list[Case]:
        """Sets `most_row_size` if long rows need a limit, and drops the cases above it. The example always stays."""
        sizes = [self._row_size(case.row) for case in cases]
        longer = (size for size, case in zip(sizes, cases, strict=True) if size > sizes[0] and not self._at(1, case))
        too_long = next(longer, math.inf)
        # Beyond a long probe, merging gains little anyway. A slow model has only short ones, and relies on audits.
        if too_long == math.inf and not (self._inputs.scaled and self._long_sizes.intersection(sizes)):
            return cases
        self.most_row_size = max(size for size in sizes if size < too_long)
        return [case for size, case in zip(sizes, cases, strict=True) if size < too_long]

    def _row_size(self, row: Feeds) -> int:
        return sum(row[name].size for name in self._proof.axes)

    def _rows_for(self, row: Feeds) -> int:
        def seconds() -> float:
            started = time.process_time()
            self._prober.run(row)
            return time.process_time() - started

        # One short run can be slowed by a cold cache or a pause to collect garbage, which must not change the proof.
        quickest = first if (first := seconds()) > _SECONDS_FOR_ONE_TIMING else min(first, seconds(), seconds())
        affordable = _SECONDS_FOR_A_BATCH / max(quickest, 1e-6)
        return int(min(_MOST_ROWS, max(_FEWEST_ROWS, affordable)))

    def _other_sizes(self) -> Iterator[Feeds]:
        row, is_free = self._example.row, {}
        for spec in self._prober.signature.required:
            sizes = enumerate(spec.shape or ())
            is_free[spec.name] = [not isinstance(size, int) and axis >= spec.has_free_rows for axis, size in sizes]
        most_axes = max(map(sum, is_free.values()), default=0)
        for length in (*_OTHER_LENGTHS, _LONG) if most_axes and self._example.rows > _FEWEST_ROWS else ():
            if length**most_axes > _MOST_POSITIONS:
                return
            other = resized(row, {name: np.where(is_free[name], length, row[name].shape).tolist() for name in row})
            with contextlib.suppress(SessionError):
                if length != _LONG or self._rows_for(other) == _MOST_ROWS:
                    self._long_sizes.update([self._row_size(other)] if length >= _OTHER_LENGTHS[-1] else ())
                    yield other

    def _is_identical(self, cases: Sequence[Case]) -> bool:
        magnitudes = _MAGNITUDES_FOR_IDENTITY[: None if self._inputs.scaled else 1]
        return all(self._at(magnitude, case) is Agreement.IDENTICAL for magnitude in magnitudes for case in cases)

    def _climb(self, cases: Sequence[Case], ceiling: float) -> float:
        most, deadline = 0.0, time.monotonic() + _SECONDS
        for magnitude in _MAGNITUDES[: None if self._inputs.scaled else 1]:
            if most >= ceiling or time.monotonic() > deadline or not all(self._at(magnitude, c) for c in cases):
                break
            most = magnitude
        return most

    def _at(self, magnitude: float, case: Case) -> Agreement:
        # Also each by itself among ones, since a large number in a mask can turn everything into NaN.
        scaled = self._inputs.scaled
        singles = [[name] for name in scaled] if 1 < len(scaled) <= _MOST_SCALED_SINGLY else []
        return min(self._with_large(names, magnitude, case) for names in (scaled, *singles))

    def _with_large(self, names: list[str], magnitude: float, case: Case) -> Agreement:
        rows = self._inputs.rows(case.row, case.rows, names, magnitude)
        try:
            return compare(self._proof, self._inputs.sums, rows, case)
        except SessionError:
            return Agreement.DIFFERENT

    def _of_samples(self, rows: Sequence[Feeds]) -> tuple[Agreement, list[Feeds]]:
        """Also returns the rows that were compared: those that the model answers, until the time runs out."""
        found, deadline, size = Agreement.IDENTICAL, time.monotonic() + _SECONDS / 4, self._example.rows
        compared: list[Feeds] = []
        for batch in (list(rows[start : start + size]) for start in range(0, len(rows), size)):
            with contextlib.suppress(SessionError):
                # Filled up, since one row by itself would only be compared with itself.
                found = min(found, compare(self._proof, self._inputs.sums, (batch * size)[:size], self._example))
                compared += batch
            if time.monotonic() > deadline:
                break
        return found, compared


def describe_range(largest: Mapping[str, list[float]]) -> str:
    name, magnitudes = min(largest.items(), key=lambda item: min(item[1]))
    least, most = min(magnitudes), max(magnitudes)
    limit = f"{most:g}" if least == most else f"between {least:g} and {most:g}, by feature,"
    return (
        f"merging rounds differently, so only requests within the probed range share a run "
        f"(up to {limit} in {name[-80:]!r}; `samples` widen it)"
    )
