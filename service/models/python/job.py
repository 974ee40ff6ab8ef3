"""A request that waits for a Python model, and the requests of one `execute`."""

import time
from collections.abc import Sequence
from contextvars import Context, ContextVar

from service.core.request_context import RequestContext
from service.models.python.questions import Origin
from service.runtime.devices import CPU
from service.sandbox.python.wire import Block, Item
from service.scheduling.queue import Job, Piece
from service.scheduling.timeline import Run

# After its last deadline, a model has this long to notice `is_cancelled` and return.
_GRACE_SECONDS = 1

# The Python models that wait for the current request, outermost first.
callers = ContextVar[tuple[object, ...]]("callers", default=())


class PythonJob(Job):
    """One request, or a stack of them. Its answer holds each one's `Result`, which its own task then converts."""

    __slots__ = ("context", "item", "request")

    # It is packed already if that took a thread.
    item: Item | Block
    request: RequestContext
    context: Context

    @property
    def requests(self) -> int:
        return len(self.item.fields) if isinstance(self.item, Block) else 1


class Batch:
    def __init__(self, owner: object, places: Sequence[PythonJob | Item], least_seconds: float) -> None:
        """`places` may have fillers between its jobs. It never counts as stuck within `least_seconds`."""
        self._owner = owner
        self.items = [each.item if isinstance(each, PythonJob) else each for each in places]
        # Each job by the place of its first request.
        self.jobs: dict[int, PythonJob] = {}
        self.size = requests = 0
        for each in places:
            if isinstance(each, PythonJob):
                self.jobs[self.size] = each
                requests += each.requests
            self.size += each.requests if isinstance(each, PythonJob) else 1
        self.pieces = [Piece(job, 0, job.rows) for job in self.jobs.values()]
        self.run = Run(CPU, sum(piece.rows for piece in self.pieces), requests, time.perf_counter())
        self._deadline = max(piece.job.deadline for piece in self.pieces)
        self.stuck_at = max(self._deadline, self.run.started + least_seconds) + _GRACE_SECONDS
        self._cancelled: set[int] = set()
        self._least_seconds, self._is_split = least_seconds, False

    def split(self) -> bool:
        """Prepares to run each request again alone. Returns False for sequences, whose state may have moved on."""
        if self._is_split or any(job.request.sequence_slot is not None for job in self.jobs.values()):
            return False
        self._is_split = True
        # The last of them may start just before the deadline.
        self.stuck_at = max(self._deadline, time.perf_counter()) + self._least_seconds + _GRACE_SECONDS
        self._cancelled.clear()
        return True

    def newly_cancelled(self) -> list[int]:
        ended = [(first, job) for first, job in self.jobs.items() if job.result.done() and first not in self._cancelled]
        places = [place for first, job in ended for place in range(first, first + job.requests)]
        self._cancelled.update(places)
        return places

    def origin(self) -> Origin:
        """Nothing says which request a model's call is for, so it lasts while any of them is wanted."""
        jobs = self.jobs.values()
        context = max((job.context for job in jobs), key=lambda each: len(each.get(callers, ()))).copy()
        context.run(callers.set, (*context.get(callers, ()), self._owner))
        return Origin(context, self._deadline, lambda: all(job.result.done() or job.is_gone() for job in jobs))
