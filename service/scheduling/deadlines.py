"""Ends the requests of a version whose deadline has passed or whose caller has left."""

import asyncio
import time
import weakref
from itertools import chain

from service.core.errors import CallerGone, deadline_passed
from service.scheduling.executors import ThreadExecutor
from service.scheduling.queue import Job, Queue

# How often a busy version looks for callers that have left. No transport reports that.
_SWEEP_SECONDS = 0.25


class Deadlines:
    def __init__(self, queue: Queue, threads: ThreadExecutor) -> None:
        self._queue, self._threads = queue, threads
        self._loop = asyncio.get_running_loop()
        self.new_jobs: list[Job] = []
        self._is_sweep_planned = False

    def end(self, job: Job) -> None:
        """Ends a job that is no longer wanted."""
        self._queue.settle(job, CallerGone() if job.is_gone() else deadline_passed())

    def watch(self) -> None:
        """Call it after adding to `new_jobs`. A job gets its timer only once the next sweep would come too late."""
        now = time.perf_counter()
        for job in self.new_jobs:
            if job.deadline < now + 2 * _SWEEP_SECONDS and job.timer is None and not job.result.done():
                job.timer = self._loop.call_later(job.deadline - now, self._expire, job)
        self.new_jobs.clear()
        if not self._is_sweep_planned and (self._threads.running or self._queue):
            self._is_sweep_planned = True
            # A weak reference, or the timer would keep a replaced version's sessions alive.
            self._loop.call_later(_SWEEP_SECONDS, _sweep_if_alive, weakref.ref(self))

    def sweep(self) -> None:
        self._is_sweep_planned = False
        with self._queue.lock:
            running = (piece.job for batch in self._threads.running for piece in batch.pieces)
            self.new_jobs += chain(running, self._queue)
        for job in self.new_jobs:
            if job.is_gone():
                self.end(job)
        self._threads.stop_unwanted()
        self.watch()

    def _expire(self, job: Job) -> None:
        self._queue.settle(job, deadline_passed())
        self._threads.stop_unwanted()


def _sweep_if_alive(reference: weakref.ref[Deadlines]) -> None:
    if (deadlines := reference()) is not None:
        deadlines.sweep()
