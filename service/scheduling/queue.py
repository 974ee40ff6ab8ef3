"""The requests that wait for one version."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from service.core.counters import VersionMeter
from service.core.tensors import Feeds
from service.scheduling.execution import Answer
from service.scheduling.timeline import Timeline

# Other jobs run between the pieces of a split one, so it delays them by no more than a few pieces.
_MOST_PIECES_COUNTED = 16


@dataclass(slots=True, eq=False)
class Job:
    """A queued request. The fields from `rows` to `may_be_padded` are its `Plan`."""

    feeds: Feeds
    outputs: tuple[str, ...]
    rows: int
    group: Hashable | None
    piece_rows: int
    divisible: bool
    length: int
    may_be_padded: bool
    arrived: float
    deadline: float
    is_gone: Callable[[], bool]
    result: asyncio.Future[Answer]
    timer: asyncio.TimerHandle | None = None
    rows_taken: int = 0
    # The answers of its pieces so far, by first row.
    parts: dict[int, Answer] = field(default_factory=dict)
    parts_bytes: int = 0
    # Its request's, until the job has ended.
    timeline: Timeline | None = None

    def is_wanted(self, now: float) -> bool:
        return now <= self.deadline and not self.result.done() and not self.is_gone()


class Piece(NamedTuple):
    """The rows of a job that go into one run."""

    job: Job
    start: int
    rows: int


class Queue:
    """Threads take batches from it too. Whoever reads it must hold `lock`, and only the event loop settles jobs."""

    # One for all queues, since a draining version shares its pool and its gauges with its successor.
    lock = threading.RLock()

    def __init__(self, meter: VersionMeter) -> None:
        self.rows = 0
        # What counts against the limit: see `add`.
        self.load = 0
        # About how many pieces a new job would wait for.
        self.pieces = 0
        # The queue adds to the gauges and never sets them, since a draining version shares them with its successor.
        self._meter = meter
        self._loads: OrderedDict[Job, int] = OrderedDict()
        self._groups: dict[Hashable, OrderedDict[Job, None]] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._loads)

    @property
    def oldest(self) -> Job:
        return next(iter(self._loads))

    def group_of(self, job: Job) -> Collection[Job]:
        """The jobs that may share a run with this one, itself included, oldest first."""
        return self._groups.get(job.group, (job,))

    def add(self, job: Job, max_rows: int) -> bool:
        """Returns False if the queue is full. A job counts as at most half the limit, so a huge one leaves room."""
        load = max(1, min(job.rows, max_rows // 2))
        if self.load + load > max_rows:
            return False
        self._loads[job] = load
        self._count(job, load, 1)
        if job.group is not None:
            if job.group not in self._groups:
                self._groups[job.group] = OrderedDict()
            self._groups[job.group][job] = None
        return True

    def take(self, piece: Piece) -> None:
        job = piece.job
        if piece.start + piece.rows == job.rows:
            self._discard(job)
            return
        job.rows_taken += piece.rows
        self.rows -= piece.rows
        self._meter.queue_rows -= piece.rows
        # Small requests run between the pieces of a large one.
        self._loads.move_to_end(job)

    def settle(self, job: Job, result: Answer | Exception) -> None:
        """Ends a job, be it queued or running. Only its first result counts."""
        with self.lock:
            self._discard(job)
        if job.timer is not None:
            job.timer.cancel()
        if job.timeline is not None:
            job.timeline.job_ended()
            job.timeline = None
        if job.result.done():
            return
        if isinstance(result, Answer):
            job.result.set_result(result)
        else:
            job.result.set_exception(result)

    def _discard(self, job: Job) -> None:
        if (load := self._loads.pop(job, None)) is None:
            return
        self._count(job, load, -1)
        if job.group is not None:
            group = self._groups[job.group]
            del group[job]
            if not group:
                del self._groups[job.group]

    def _count(self, job: Job, load: int, sign: int) -> None:
        rows = sign * (job.rows - job.rows_taken)
        self.load += sign * load
        self.pieces += sign * (min(-(-job.rows // job.piece_rows), _MOST_PIECES_COUNTED) if job.rows else 1)
        self.rows += rows
        self._meter.queue_rows += rows
        self._meter.queue_requests += sign
