"""The requests that wait for one version, and the rule for which of them run next."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

from service.serving.execution import Answer
from service.tensors import Feeds

# Others take turns with a split job's pieces, so it holds them up by no more than a few.
_MOST_TURNS = 16
# How many of a group's oldest jobs are searched for near lengths, so that a long queue costs no more.
_MOST_SEARCHED = 256


@dataclass(slots=True, eq=False)
class Job:
    feeds: Feeds
    outputs: tuple[str, ...]
    rows: int
    # Jobs of one group may share a run. None shares with nobody.
    group: Hashable | None
    # The rows in each run; fewer than `rows` for a job that is split.
    piece_rows: int
    divisible: bool
    # Its length if it may be padded, else 0.
    length: int
    arrived: float
    deadline: float
    is_gone: Callable[[], bool]
    result: asyncio.Future[Answer]
    timer: asyncio.TimerHandle | None = None
    rows_taken: int = 0
    # The answers of its pieces so far, by first row.
    parts: dict[int, Answer] = field(default_factory=dict)
    parts_bytes: int = 0

    @property
    def turns(self) -> int:
        return min(-(-self.rows // self.piece_rows), _MOST_TURNS)


class Piece(NamedTuple):
    job: Job
    start: int
    rows: int


class Queue:
    def __init__(self) -> None:
        self.rows = 0
        # What counts against the limit: see `add`.
        self.load = 0
        # The turns that split jobs take beyond their first.
        self._further_turns = 0
        self._loads: OrderedDict[Job, int] = OrderedDict()
        self._groups: dict[Hashable, OrderedDict[Job, None]] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._loads)

    @property
    def turns(self) -> int:
        return len(self._loads) + self._further_turns

    @property
    def oldest(self) -> Job:
        return next(iter(self._loads))

    def add(self, job: Job, max_rows: int) -> bool:
        """False if it is full. A job counts as at most half, so a huge one gets in and leaves room."""
        load = max(1, min(job.rows, max_rows // 2))
        if self.load + load > max_rows:
            return False
        self._loads[job] = load
        self.load += load
        if job.piece_rows < job.rows:
            self._further_turns += job.turns - 1
        self.rows += job.rows
        if job.group is not None:
            if job.group not in self._groups:
                self._groups[job.group] = OrderedDict()
            self._groups[job.group][job] = None
        return True

    def discard(self, job: Job) -> None:
        load = self._loads.pop(job, None)
        if load is None:
            return
        self.load -= load
        if job.piece_rows < job.rows:
            self._further_turns -= job.turns - 1
        self.rows -= job.rows - job.rows_taken
        if job.group is not None:
            group = self._groups[job.group]
            del group[job]
            if not group:
                del self._groups[job.group]

    def first_ready(self, max_rows: int, waited_since: float) -> Job | None:
        """The oldest job that has waited long enough, or whose batch no wait could make larger."""
        growing: set[Hashable] = set()
        for job in self._loads:
            if job.group is None or job.arrived <= waited_since:
                return job
            if job.group not in growing:
                if any(rows >= max_rows for rows in accumulate(other.rows for other in self._groups[job.group])):
                    return job
                growing.add(job.group)
        return None

    def take(self, first: Job, max_rows: int) -> list[Piece]:
        """The oldest job of a group, with as many of that group as fit; or its next piece, if it is split."""
        if first.piece_rows < first.rows:
            return [self._next_piece(first)]
        pieces: list[Piece] = []
        rows = 0
        for job in self._groups.get(first.group, (first,)):
            rows += job.rows
            if rows > max_rows and pieces:
                break
            pieces.append(Piece(job, 0, job.rows))
        for piece in pieces:
            self.discard(piece.job)
        return pieces

    def take_near(self, first: Job, max_rows: int, max_positions: float, most_waste: float) -> list[Piece]:
        """A job that may be padded, with those nearest in length, while padding is at most that share of the run."""
        waiting = islice(self._groups.get(first.group, ()), max(_MOST_SEARCHED, max_rows))
        pieces = [Piece(first, 0, first.rows)]
        rows, longest, real = first.rows, first.length, first.rows * first.length
        for job in sorted(waiting, key=lambda job: abs(job.length - first.length)):
            if job is first or rows + job.rows > max_rows:
                continue
            padded = (rows + job.rows) * max(longest, job.length)
            if padded <= max_positions and real + job.rows * job.length >= padded * (1 - most_waste):
                pieces.append(Piece(job, 0, job.rows))
                rows, longest, real = rows + job.rows, max(longest, job.length), real + job.rows * job.length
        for piece in pieces:
            self.discard(piece.job)
        return pieces

    def _next_piece(self, job: Job) -> Piece:
        piece = Piece(job, job.rows_taken, min(job.piece_rows, job.rows - job.rows_taken))
        job.rows_taken += piece.rows
        self.rows -= piece.rows
        if job.rows_taken == job.rows:
            self.discard(job)
        else:
            # Small requests get their turn between the pieces of a large one.
            self._loads.move_to_end(job)
        return piece
