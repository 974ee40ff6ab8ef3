"""What is counted, in plain arithmetic on the event loop, and how the counts of several workers add up."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(13))
# Batches are counted by their exact size up to here.
_MOST_LISTED_ROWS = 1024
# The key for requests that never reached a version. Names that callers make up must not become metric labels.
UNATTRIBUTED = ("", 0)
SHADOW_RESULTS = ("agreed", "disagreed", "failed", "dropped")


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def observe_spans(self, starts: Sequence[float], end: float) -> None:
        counts, bounds = self.counts, self.bounds
        for start in starts:
            counts[bisect_left(bounds, end - start)] += 1
            self.sum += end - start

    def add(self, other: "Histogram") -> None:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        self.sum += other.sum


class Work:
    """The batches that gave answers."""

    def __init__(self) -> None:
        self.batches = self.requests = self.rows = 0
        # Each request is charged the whole time of the runs that it shared.
        self.request_seconds = 0.0
        # When the last one ended, by time.time.
        self.last = 0.0
        self.batches_by_rows = defaultdict[int, int](int)
        self.seconds_by_rows = defaultdict[int, float](float)

    def add(self, other: "Work") -> None:
        self.batches += other.batches
        self.requests += other.requests
        self.rows += other.rows
        self.request_seconds += other.request_seconds
        self.last = max(self.last, other.last)
        for rows, seconds in other.seconds_by_rows.items():
            self.batches_by_rows[rows] += other.batches_by_rows[rows]
            self.seconds_by_rows[rows] += seconds


class ShadowMeter:
    """What became of the copies of live's requests that a version got as a shadow."""

    def __init__(self) -> None:
        # Each copy has one of SHADOW_RESULTS.
        self.results = Counter[str]()
        # These count the copies that disagreed in that way.
        self.changed_labels = self.new_nans = 0
        self.seconds = Histogram()

    def add(self, other: "ShadowMeter") -> None:
        self.results.update(other.results)
        self.changed_labels += other.changed_labels
        self.new_nans += other.new_nans
        self.seconds.add(other.seconds)


class VersionMeter:
    def __init__(self) -> None:
        self.queue_rows = 0
        self.queue_requests = 0
        self.failure_seconds = 0.0
        self.work = Work()
        self.sequences = 0
        self.state_bytes = 0
        # 1 while this version answers in place of a change that could not be loaded.
        self.stale = 0
        self.expired_sequences = 0
        self.nan_answers = 0
        self.shadow = ShadowMeter()
        self.statuses = Counter[int]()
        self.fallbacks = Counter[str]()
        self.audits = Counter[str]()
        # A Python model's processes that were replaced, by reason.
        self.python_restarts = Counter[str]()
        self.request_seconds = Histogram()
        self.queue_seconds = Histogram()
        self.run_seconds = defaultdict[str, Histogram](Histogram)
        self.batch_rows = Histogram(_ROWS)

    @property
    def success_seconds(self) -> float:
        return max(0, self.request_seconds.sum - self.failure_seconds)

    def answered(self, status: int, starts: Sequence[float], ended: float) -> None:
        """Records requests that ended together. The times are by time.perf_counter."""
        self.statuses[status] += len(starts)
        self.request_seconds.observe_spans(starts, ended)
        if status != 200:
            self.failure_seconds += sum(ended - start for start in starts)

    def ran(self, device: str, rows: int, seconds: float) -> None:
        self.run_seconds[device].observe(seconds)
        self.batch_rows.observe(rows)

    def computed(self, pieces: int, requests: int, rows: int, seconds: float) -> None:
        """Records a batch: its answered pieces, how many of them begin a request, their rows, and its run time."""
        work = self.work
        work.batches += 1
        work.requests += requests
        work.rows += rows
        work.request_seconds += pieces * seconds
        work.last = time.time()
        if rows <= _MOST_LISTED_ROWS:
            work.batches_by_rows[rows] += 1
            work.seconds_by_rows[rows] += seconds

    def add(self, other: "VersionMeter") -> None:
        self.queue_rows += other.queue_rows
        self.queue_requests += other.queue_requests
        self.failure_seconds += other.failure_seconds
        self.work.add(other.work)
        self.sequences += other.sequences
        self.state_bytes += other.state_bytes
        self.stale += other.stale
        self.expired_sequences += other.expired_sequences
        self.nan_answers += other.nan_answers
        self.shadow.add(other.shadow)
        self.statuses.update(other.statuses)
        self.fallbacks.update(other.fallbacks)
        self.audits.update(other.audits)
        self.python_restarts.update(other.python_restarts)
        self.request_seconds.add(other.request_seconds)
        self.queue_seconds.add(other.queue_seconds)
        self.batch_rows.add(other.batch_rows)
        for device, seconds in other.run_seconds.items():
            self.run_seconds[device].add(seconds)


class RolloutEnd(NamedTuple):
    model: str
    id: int
    outcome: str


@dataclass
class Readings:
    """A copy of the counts, which may go to another thread or process."""

    meters: defaultdict[tuple[str, int], VersionMeter] = field(default_factory=lambda: defaultdict(VersionMeter))
    # The gauges that add up over processes, by metric name.
    gauges: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    cpu_seconds: float = 0
    # A set, since every worker sees the same rollout end.
    rollout_ends: set[RolloutEnd] = field(default_factory=set)
    restarts: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Readings") -> None:
        for key, meter in other.meters.items():
            self.meters[key].add(meter)
        for name, value in other.gauges.items():
            self.gauges[name] += value
        self.cpu_seconds += other.cpu_seconds
        self.rollout_ends |= other.rollout_ends

    def counters(self) -> "Readings":
        """Returns a copy without the gauges, which is what still counts once the process has ended."""
        left = Readings()
        left.add(self)
        left.gauges.clear()
        for meter in left.meters.values():
            meter.queue_rows = meter.queue_requests = meter.sequences = meter.state_bytes = meter.stale = 0
        return left
