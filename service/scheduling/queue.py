"""The requests that wait for one version."""

import asyncio
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NamedTuple

from service.core.counters import VersionMeter
from service.core.errors import Unavailable
from service.core.tensors import Feeds
from service.scheduling.execution import Answer
from service.scheduling.timeline import Timeline
from service.schemas.queue_policy import DEFAULT_POLICY, QueuePolicy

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
    policy: QueuePolicy = DEFAULT_POLICY
    timer: asyncio.TimerHandle | None = None
    # For the policy's timeout.
    queue_timer: asyncio.TimerHandle | None = None
    rows_taken: int = 0
    # The answers of its pieces so far, by first row.
    parts: dict[int, Answer] = field(default_factory=dict)
    parts_bytes: int = 0
    # Its request's, until the job has ended.
    timeline: Timeline | None = None

    def is_wanted(self, now: float) -> bool:
        if self.policy.timeout_seconds and self.has_waited_too_long(now):
            return False
        return now <= self.deadline and not self.result.done() and not self.is_gone()

    def has_waited_too_long(self, now: float) -> bool:
        """Whether its queue policy refuses it now, if it is still queued."""
        _, seconds, delays, _ = self.policy
        return 0 < seconds < now - self.arrived and not (delays or self.rows_taken)


class Piece(NamedTuple):
    """The rows of a job that go into one run."""

    job: Job
    start: int
    rows: int


class Queue:
    """Threads take batches from it too. Whoever reads it must hold `lock`, and only the event loop settles jobs.

    Jobs are in the order of their rank, and within one rank in the order of their arrival.
    """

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
        # The number of jobs of each rank but 0. While it is empty, the queue is simply first in, first out.
        self.ranked = Counter[int]()
        self._loads: OrderedDict[Job, int] = OrderedDict()
        self._groups: dict[Hashable, OrderedDict[Job, None]] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def __contains__(self, job: object) -> bool:
        return job in self._loads

    def __iter__(self) -> Iterator[Job]:
        return iter(self._loads)

    @property
    def oldest(self) -> Job:
        return min(self._loads, key=lambda job: job.arrived) if self.ranked else next(iter(self._loads))

    def ahead_of(self, rank: int, now: float) -> tuple[int, float]:
        """About how many pieces a new job of this rank would wait for, and how long the oldest of them has waited."""
        if not self.ranked and rank >= 0:
            return self.pieces, now - self.oldest.arrived if self._loads else 0
        jobs = list(takewhile(lambda job: job.policy.rank <= rank, self._loads))
        return sum(map(_pieces, jobs)), now - min((job.arrived for job in jobs), default=now)

    def less_urgent_than(self, rank: int) -> Iterator[Job]:
        """The jobs of lower levels that have not begun, the last first. A delayed job is still of its own level."""
        behind = takewhile(lambda job: job.policy.rank > rank + 1, reversed(self._loads))
        return (job for job in behind if not job.rows_taken)

    def group_of(self, job: Job) -> Collection[Job]:
        """The jobs that may share a run with this one, itself included, in the queue's order."""
        return self._groups.get(job.group, (job,))

    def add(self, job: Job, max_rows: int) -> bool:
        """Returns False if the queue is full. A job counts as at most half the limit, so a huge one leaves room."""
        load = max(1, min(job.rows, max_rows // 2))
        if (most := job.policy.most_requests) and self._in_level(job.policy.rank) >= most:
            return False
        if self.load + load > max_rows and not self._make_room(self.load + load - max_rows, job.policy.rank):
            return False
        self._loads[job] = load
        self._count(job, load, 1)
        if job.group is not None:
            if job.group not in self._groups:
                self._groups[job.group] = OrderedDict()
            self._groups[job.group][job] = None
        if self.ranked:
            self._place(job)
        return True

    def delay(self, job: Job) -> None:
        """Moves a job that is still waiting behind the others of its level."""
        if job in self._loads and not job.rows_taken:
            self._count(job, 0, -1)
            job.policy = QueuePolicy(job.policy.rank + 1)
            self._count(job, 0, 1)
            self._place(job)

    def take(self, piece: Piece) -> None:
        job = piece.job
        if piece.start + piece.rows == job.rows:
            self._discard(job)
            return
        job.rows_taken += piece.rows
        self.rows -= piece.rows
        self._meter.queue_rows -= piece.rows
        # Small requests run between the pieces of a large one.
        _move_behind_its_rank(self._loads, job)

    def settle(self, job: Job, result: Answer | Exception) -> None:
        """Ends a job, be it queued or running. Only its first result counts."""
        with self.lock:
            self._discard(job)
        if job.timer is not None:
            job.timer.cancel()
        if job.queue_timer is not None:
            job.queue_timer.cancel()
        if job.timeline is not None:
            job.timeline.job_ended()
            job.timeline = None
        if job.result.done():
            return
        if isinstance(result, Answer):
            job.result.set_result(result)
        else:
            job.result.set_exception(result)

    def _make_room(self, load: int, rank: int) -> bool:
        """Refuses less urgent jobs, if that frees so much. Otherwise a flood of them would shut urgent ones out."""
        refused = []
        for job in self.less_urgent_than(rank):
            refused.append(job)
            if (load := load - self._loads[job]) <= 0:
                for each in refused:
                    self.settle(each, queue_full())
                return True
        return False

    def _in_level(self, rank: int) -> int:
        return (self.ranked[rank] if rank else len(self) - self.ranked.total()) + self.ranked[rank + 1]

    def _place(self, job: Job) -> None:
        _move_behind_its_rank(self._loads, job)
        if job.group is not None:
            _move_behind_its_rank(self._groups[job.group], job)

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
        self.pieces += sign * _pieces(job)
        self.rows += rows
        self._meter.queue_rows += rows
        self._meter.queue_requests += sign
        if rank := job.policy.rank:
            self.ranked[rank] += sign
            if not self.ranked[rank]:
                del self.ranked[rank]


def queue_full() -> Unavailable:
    return Unavailable("queue_full", "the model's queue is full; try again shortly, or raise max_queue_rows")


def _pieces(job: Job) -> int:
    return min(-(-job.rows // job.piece_rows), _MOST_PIECES_COUNTED) if job.rows else 1


def _move_behind_its_rank(jobs: OrderedDict[Job, Any], job: Job) -> None:
    """Only the jobs ahead of it are moved, so a long queue of less urgent work costs nothing."""
    rank = job.policy.rank
    jobs.move_to_end(job)
    if next(islice(reversed(jobs), 1, None), job).policy.rank > rank:
        ahead = list(takewhile(lambda each: each.policy.rank <= rank, jobs))
        for each in reversed([*ahead, job]):
            jobs.move_to_end(each, last=False)
