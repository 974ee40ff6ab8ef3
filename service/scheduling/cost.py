"""What a version's runs have shown of its cost, and of its callers."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from service.core.tensors import Feeds

# A run this short takes less time than handing it to a thread.
_SHORT_RUN_SECONDS = 0.0005
# The median of this many runs of a size is not moved by a cold or a preempted one.
_SAMPLES = 5
# The factor between the smallest and the largest run from which a slope is trusted.
_SPREAD = 4
# A run that spreads over n cores is taken to be n to this power times as fast.
_SCALING = 0.75
# A shorter queue never counts as too long, so that a few large requests do not shut the others out.
_FEW_PIECES = 32
# The factor by which earlier runs fade in a moving average.
_MEMORY = 0.9
# Callers that take this many times as long as usual to send their next requests are no longer expected.
_LATE = 3
_LONGEST_RETURN_SECONDS = 0.02
# Requests come in bursts if, after an answer, the gap between them is under this share of the usual one.
_BURST = 0.75


class ShortRuns:
    """Which inputs are small enough to run on the event loop."""

    def __init__(self, is_steady: bool) -> None:
        self._is_steady = is_steady
        self._was_long = False
        # Twice the largest `input_size` whose run is known to be short, so that inline runs can find a higher limit.
        self.most_size = 0

    def observe(self, size: int, cpu_seconds: float, answered: bool) -> None:
        is_long = cpu_seconds > _SHORT_RUN_SECONDS
        # One run that is a little long may only have met cold caches.
        if is_long and (self._was_long or cpu_seconds > 4 * _SHORT_RUN_SECONDS):
            self.most_size = min(self.most_size, size // 4 * 2)
        elif not is_long and answered and self._is_steady and 2 * size > self.most_size:
            self.most_size = 2 * size
        self._was_long = is_long


class Cost(NamedTuple):
    """A run's seconds, as a straight line over its positions. A position is a token, a frame or a row of fixed size."""

    # What any run pays, mostly for reading the weights and starting each node.
    fixed: float = 0
    # 0 until a run has been measured.
    per_position: float = 0
    # While all runs have been of about one size, the line is a guess, and a run of so many positions would test it.
    untried: int = 0


class CostFit:
    """Fits a `Cost` through the shortest runs and the most efficient ones, so that no slow outlier can bend it."""

    def __init__(self) -> None:
        self.cost = Cost()
        # The latest runs for each power of two, as the seconds per position on one core, and the positions.
        self._runs = defaultdict[int, deque[tuple[float, int]]](partial(deque, maxlen=_SAMPLES))
        self._speedup = 0.0

    def observe(self, positions: int, seconds: float, cores: float = 1) -> None:
        """`cores` is the run's share of them. Without it, the number of runs at once would pass for a run's cost."""
        speedup = cores**_SCALING
        self._speedup = _MEMORY * (self._speedup or speedup) + (1 - _MEMORY) * speedup
        self._runs[positions.bit_length()].append((seconds * speedup / positions, positions))
        medians = [sorted(runs)[(len(runs) - 1) // 2] for runs in self._runs.values()]
        (each, size), sizes = min(medians), [size for _, size in medians]
        # The smallest run cannot cost more than a larger one.
        least_seconds, least_size = min(each * size for each, size in medians), min(sizes)
        slope = each / 2 if len(medians) == 1 else each
        if size > least_size:
            # Noise must not make the rows free.
            slope = max(each / 100, (each * size - least_seconds) / (size - least_size))
        untried = _SPREAD * least_size
        self.cost = Cost((each - slope) * size / self._speedup, slope / self._speedup, untried * (max(sizes) < untried))


@dataclass(slots=True)
class _Pace:
    seconds: float = 0
    requests: float = 0

    @property
    def gap(self) -> float:
        return self.seconds / self.requests if self.requests else math.inf

    def fade(self) -> None:
        self.seconds *= _MEMORY
        self.requests *= _MEMORY


class Returns:
    """How soon requests follow answers. Callers that wait for each answer come back in a burst after their batch."""

    def __init__(self) -> None:
        self._expected = 0
        # When the expected requests are given up.
        self.until = 0.0
        self._while_expected, self._overall = _Pace(), _Pace()
        self._counted: float | None = None

    @property
    def gap(self) -> float:
        """The usual seconds between two expected requests."""
        return self._while_expected.gap

    @property
    def come_in_bursts(self) -> bool:
        return self.gap < _BURST * self._overall.gap

    def expected(self, now: float) -> int:
        return self._expected if now < self.until else 0

    def answered(self, requests: int, now: float) -> None:
        if not requests:
            return
        self._count_until(now)
        self._while_expected.fade()
        self._overall.fade()
        # Those of earlier batches count only up to this one's number, or callers that have left would add up.
        self._expected = requests + min(requests, self._expected)
        self.until = now + min(_LONGEST_RETURN_SECONDS, _LATE * self._expected * self.gap)

    def arrived(self, now: float) -> None:
        self._count_until(now)
        self._overall.requests += 1
        if self._expected:
            self._expected -= 1
            self._while_expected.requests += 1

    def _count_until(self, now: float) -> None:
        counted, self._counted = self._counted or now, now
        self._overall.seconds += now - counted
        if self._expected:
            self._while_expected.seconds += max(0, min(now, self.until) - counted)
            self._expected = self.expected(now)


class Backlog:
    """How long the queue will take, judged by the recent runs."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._pieces = 0.0

    def observe(self, pieces: int, seconds: float, slots: int) -> None:
        """Records a run. `slots` is the number of busy slots, including this run's."""
        self._seconds = self._seconds * _MEMORY + seconds / slots
        self._pieces = self._pieces * _MEMORY + pieces

    def exceeds(self, limit: float, pieces: int, waited: float) -> bool:
        """Whether the queue holds over `limit` seconds of work. False until the oldest job has `waited` a little."""
        return pieces > _FEW_PIECES and waited > limit / 10 and pieces * self._seconds > limit * self._pieces


def input_size(feeds: Feeds) -> int:
    """A measure of a run's cost. An empty tensor counts by its other dimensions, which can still cost."""
    total = 0
    for value in feeds.values():
        if type(value) is np.ndarray:
            total += value.size or math.prod(size or 1 for size in value.shape)
    return total
