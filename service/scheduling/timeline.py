"""When a request waited and ran. It is recorded for every request, and added up only when someone asks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

# `load` is the wait for a version to load.
Phase: TypeAlias = Literal["parse", "load", "queue", "run", "encode"]


@dataclass(slots=True, eq=False, weakref_slot=True)
class Run:
    """One batch's time on a slot, which its requests share. That includes any audit, and the retries of a failure."""

    device: str
    rows: int
    requests: int
    # By time.perf_counter. The end is infinite while it runs.
    started: float
    ended: float = math.inf
    # For an inline batch: when its inputs had been converted.
    ready: float = math.inf
    # How often the session ran, not counting an audit.
    count: int = 1
    # Its model and version, which for a step are not the request's. An inline batch leaves them out.
    owner: tuple[str, int] | None = None


class Timeline:
    """A request begins in the phase `parse`. It may have many jobs, as texts do, and a job may have many runs."""

    __slots__ = ("_jobs", "devices", "marks", "runs")

    def __init__(self) -> None:
        # When each phase began. `run` is never marked: it is the part of `queue` that `runs` cover.
        self.marks: list[tuple[float, Phase]] = []
        # Threads add to it too.
        self.runs: list[Run] = []
        # Those of the answer, once there is one.
        self.devices: tuple[str, ...] = ()
        self._jobs = 0

    @property
    def phase(self) -> Phase:
        return self.marks[-1][1] if self.marks else "parse"

    def enter(self, phase: Phase) -> None:
        self.marks.append((time.perf_counter(), phase))

    def job_queued(self) -> None:
        if not self._jobs:
            if self.phase == "encode":
                # The time since the last job went into preparing this one.
                self.marks[-1] = self.marks[-1][0], "parse"
            self.enter("queue")
        self._jobs += 1

    def job_ended(self, then: Phase = "encode") -> None:
        self._jobs -= 1
        if not self._jobs:
            self.enter(then)

    def joined(self, run: Run) -> None:
        if not self.runs or self.runs[-1] is not run:
            self.runs.append(run)


# The timeline of the request that this task works for. The scheduler records that request's jobs in it.
current_timeline = ContextVar[Timeline | None]("current_timeline", default=None)


@contextmanager
def waiting() -> Iterator[None]:
    """Counts the current request's wait for a place in the queue as time in the queue."""
    timeline = current_timeline.get() or Timeline()
    timeline.job_queued()
    try:
        yield
    finally:
        timeline.job_ended("parse")
