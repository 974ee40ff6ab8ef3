"""What a rollout is judged by. The request path fills in a tally for each step, and those of all processes add up."""

import math
from collections import Counter
from dataclasses import dataclass, field

# Each bucket of latencies ends 4.4% above the one before.
_BUCKETS_PER_DOUBLING = 16
_LEAST_SECONDS = 1e-6


@dataclass
class Outcomes:
    """The requests of one version. One that the other version refuses too is left out altogether."""

    requests: int = 0
    errors: int = 0
    # How many answers took each time, by bucket.
    latencies: Counter[int] = field(default_factory=Counter)

    def answered(self, seconds: float | None, count: int = 1) -> None:
        """Counts answers. Pass None where there is no time that compares fairly with the other version's."""
        self.requests += count
        if seconds is not None:
            self.latencies[round(_BUCKETS_PER_DOUBLING * math.log2(max(seconds, _LEAST_SECONDS)))] += count

    def failed(self, count: int = 1) -> None:
        self.requests += count
        self.errors += count

    @property
    def error_rate(self) -> float:
        return self.errors / max(self.requests, 1)

    def quantile(self, fraction: float) -> float | None:
        return self.latency(math.ceil(fraction * self.latencies.total())) if self.latencies.total() else None

    def latency(self, rank: int) -> float:
        """Returns the seconds of the answer with this rank, from 1 for the quickest. Past either end, 0 or infinity."""
        if rank < 1:
            return 0
        for bucket, count in sorted(self.latencies.items()):
            if (rank := rank - count) <= 0:
                return math.exp2(bucket / _BUCKETS_PER_DOUBLING)
        return math.inf

    def add(self, other: "Outcomes") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.latencies.update(other.latencies)


@dataclass
class ShadowComparison:
    """How the two versions' answers to the same requests differ. All but `max_abs_diff` count requests."""

    requests: int = 0
    disagreements: int = 0
    changed_labels: int = 0
    new_nans: int = 0
    # Finite, so that it can be written as JSON.
    max_abs_diff: float = 0.0
    # Copies that were not run, to spare the callers.
    dropped: int = 0

    def add(self, other: "ShadowComparison") -> None:
        self.requests += other.requests
        self.disagreements += other.disagreements
        self.changed_labels += other.changed_labels
        self.new_nans += other.new_nans
        self.max_abs_diff = max(self.max_abs_diff, other.max_abs_diff)
        self.dropped += other.dropped


@dataclass
class Tally:
    """One step's counts. They change on the event loop only."""

    baseline: Outcomes = field(default_factory=Outcomes)
    candidate: Outcomes = field(default_factory=Outcomes)
    comparison: ShadowComparison = field(default_factory=ShadowComparison)
    # The candidate's refusals that the baseline has yet to try. They are in no other count.
    unjudged: int = 0
    waiting_copies: int = 0

    def add(self, other: "Tally") -> None:
        self.baseline.add(other.baseline)
        self.candidate.add(other.candidate)
        self.comparison.add(other.comparison)
        self.unjudged += other.unjudged
        self.waiting_copies += other.waiting_copies
