"""Ends the requests of a version whose deadline has passed or whose caller has left."""

import asyncio
import time
import weakref
from collections.abc import Collection
from itertools import chain
from typing import Protocol

from service.core.errors import CallerGone, DeadlinePassed, deadline_passed
from service.scheduling.queue import Job, Piece, Queue

# How often a busy version looks for callers that have left. No transport reports that.
_SWEEP_SECONDS = 0.25


class _Batch(Protocol):
    pieces: list[Piece]


class Runs(Protocol):
    """Where a version's batches run: on threads, or in a Python model's processes."""

    @property
    def running(self) -> Collection[_Batch]: ...

    def stop_unwanted(self) -> None: ...


class Deadlines:
    def __init__(self, queue: Queue, runs: Runs) -> None:
        self._queue, self._runs = queue, runs
        self._loop = asyncio.get_running_loop()
        self.new_jobs: list[Job] = []
        self._is_sweep_planned = False

    def end(self, job: Job) -> None:
        """Ends a job that is no longer wanted."""
        error = _queue_timeout(job) if job.has_waited_too_long(time.perf_counter()) else deadline_passed()
        self._queue.settle(job, CallerGone() if job.is_gone() else error)

    def watch(self) -> None:
        """Call it after adding to `new_jobs`. A job gets its timer only once the next sweep would come too late."""
        now = time.perf_counter()
        for job in self.new_jobs:
            if job.deadline < now + 2 * _SWEEP_SECONDS and job.timer is None and not job.result.done():
                job.timer = self._loop.call_later(job.deadline - now, self._expire, job)
            if (seconds := job.policy.timeout_seconds) and job.queue_timer is None and not job.result.done():
                job.queue_timer = self._loop.call_later(job.arrived + seconds - now, self._time_out, job)
        self.new_jobs.clear()
        if not self._is_sweep_planned and (self._runs.running or self._queue):
            self._is_sweep_planned = True
            # A weak reference, or the timer would keep a replaced version's sessions alive.
            self._loop.call_later(_SWEEP_SECONDS, _sweep_if_alive, weakref.ref(self))

    def sweep(self) -> None:
        self._is_sweep_planned = False
        with self._queue.lock:
            running = (piece.job for batch in self._runs.running for piece in batch.pieces)
            self.new_jobs += chain(running, self._queue)
        for job in self.new_jobs:
            if job.is_gone():
                self.end(job)
        self._runs.stop_unwanted()
        self.watch()

    def _time_out(self, job: Job) -> None:
        """A queue policy's timeout never ends a run."""
        with self._queue.lock:
            if job.policy.delays:
                self._queue.delay(job)
            elif job in self._queue and not job.rows_taken:
                self._queue.settle(job, _queue_timeout(job))

    def _expire(self, job: Job) -> None:
        self._queue.settle(job, deadline_passed())
        self._runs.stop_unwanted()


def _queue_timeout(job: Job) -> DeadlinePassed:
    return DeadlinePassed(
        "deadline_exceeded",
        f"the request waited for over {job.policy.timeout_seconds * 1000:g} ms, which is its `timeout` or that of "
        "the model's queue policy; try again shortly",
    )


def _sweep_if_alive(reference: weakref.ref[Deadlines]) -> None:
    if (deadlines := reference()) is not None:
        deadlines.sweep()
