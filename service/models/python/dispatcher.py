"""Moves one Python model's requests from its queue to its instances."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any, cast

from service.codecs.limits import output_too_large
from service.core.config import Config
from service.core.counters import VersionMeter
from service.core.errors import CallerGone, Invalid, ServiceError, Unavailable
from service.core.settings import Settings
from service.models.python.connection import MALFORMED
from service.models.python.failures import request_failure, text_of
from service.models.python.instance import Instance, Result
from service.models.python.job import Batch, PythonJob, callers
from service.models.python.model_log import ModelLog
from service.models.python.polling import RunPolling
from service.models.python.sequences import SequenceBatches, sequence_lost
from service.runtime.cpus import usable_cpus
from service.runtime.devices import CPU
from service.sandbox.python.wire import Item
from service.scheduling.cost import Backlog
from service.scheduling.deadlines import Deadlines
from service.scheduling.execution import Answer
from service.scheduling.policy import BatchLimits, next_batch
from service.scheduling.queue import Queue, queue_full
from service.scheduling.room import require_room
from service.scheduling.runner import Resources
from service.scheduling.timeline import current_timeline
from service.schemas.triton_config import TritonConfig


class Dispatcher:
    """Used on the event loop only, so it needs none of the queue's locking."""

    def __init__(
        self,
        triton_config: TritonConfig,
        settings: Settings,
        meter: VersionMeter,
        resources: Resources,
        log: ModelLog,
        instance_count: int,
        server: Config,
    ) -> None:
        self.settings = settings
        self.instances: list[Instance] = []
        # Why all instances are down, if they are.
        self.failure: str | None = None
        self._meter, self._resources, self._log, self._stuck_after_s = meter, resources, log, server.stuck_after_s
        self._loop = asyncio.get_running_loop()
        self._queue, self._backlog = Queue(meter), Backlog()
        self._deadlines = Deadlines(self._queue, self)
        self._polling = RunPolling(usable_cpus() // server.workers)
        config = triton_config.config
        has_sequences = "sequence_batching" in config
        self._sequences = SequenceBatches(config, instance_count, server.max_sequences) if has_sequences else None
        self._most_rows = config.get("max_batch_size", 0)
        self._preferred_rows = max(config.get("dynamic_batching", {}).get("preferred_batch_size", [self._most_rows]))
        self._is_scheduled = False
        self._wait_timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> list[Batch]:
        return [instance.batch for instance in self.instances if instance.batch is not None]

    def require_room(self, rank: int) -> None:
        if self.failure is not None:
            raise _down(self.failure)
        if self._queue.load:
            require_room(self._queue, self._backlog, self.settings, self._resources.max_queue_wait_s, rank)

    def would_refuse(self, rows: int) -> bool:
        """Whether the queue lacks room for so many rows, though it may have room for some."""
        return self._queue.load + rows > self.settings.max_queue_rows

    def submit(self, job: PythonJob) -> None:
        if callers.get().count(self) >= len(self.instances):
            raise Invalid(
                "nested_too_deeply",
                "the model is called while all its instances wait for that call; remove the cycle, or add instances",
            )
        self.require_room(job.policy.rank)
        if not self._queue.add(job, self.settings.max_queue_rows):
            raise queue_full()
        if (timeline := current_timeline.get()) is not None:
            job.timeline = timeline
            timeline.job_queued()
        self._deadlines.new_jobs.append(job)
        if job.group is None:
            self.dispatch()
        elif not self._is_scheduled:
            # Not at once, so that the requests which arrive in the same iteration of the loop can join the batch.
            self._is_scheduled = True
            self._loop.call_soon(self.dispatch)

    def drop(self, job: PythonJob) -> None:
        self._queue.settle(job, CallerGone())

    def dispatch(self) -> None:
        self._is_scheduled, now = False, time.perf_counter()
        for index, instance in enumerate(self.instances):
            if instance.failure is not None:
                self._refuse_stranded(index, instance.failure)
            while self._queue and instance.is_free and (places := self._choose(index, now)):
                self._start(instance, places, now)
        self._deadlines.watch()

    def changed(self, instance: Instance) -> None:
        """An instance has come up, or has failed. Jobs that no other can take are then refused."""
        self.failure = instance.failure if all(each.failure for each in self.instances) else None
        self.dispatch()

    def stop_unwanted(self) -> None:
        for instance in self.instances:
            instance.watch(time.perf_counter())

    def finished(self, instance: Instance, batch: Batch, results: list[Result] | ServiceError) -> None:
        run, meter, logged = batch.run, self._meter, None
        run.ended = time.perf_counter()
        seconds = run.ended - run.started
        self._polling.ended(run)
        meter.ran(CPU, run.rows, seconds)
        self._backlog.observe(len(batch.jobs), seconds, len(self.running) + 1)
        requests = rows = 0
        for first, job in batch.jobs.items():
            if isinstance(results, ServiceError):
                self._queue.settle(job, results)
                continue
            own: list[Result | ServiceError] = [*results[first : first + job.requests]]
            answered = len(own)
            for index, (fields, _, _) in enumerate(results[first : first + job.requests]):
                if fields:
                    own[index], logged = self._error(fields, is_logged=fields != logged), fields
                    answered -= 1
            requests, rows = requests + answered, rows + job.rows // len(own) * answered
            if self._sequences is not None:
                self._sequences.note_turn(job, answered > 0)
            self._queue.settle(job, Answer([*own], (CPU,)))
        if requests:
            meter.computed(requests, requests, rows, seconds)
        self.dispatch()

    def lost(self, instance: Instance, reason: str) -> None:
        self._meter.python_restarts[reason] += 1
        if self._sequences is not None:
            self._sequences.forget(self.instances.index(instance))

    def stop(self) -> None:
        for instance in self.instances:
            instance.stop()

    @property
    def _jobs(self) -> Iterable[PythonJob]:
        return cast(Iterable[PythonJob], self._queue)

    def _choose(self, instance: int, now: float) -> list[PythonJob | Item]:
        if self._sequences is not None:
            return self._sequences.next_batch(instance, self._jobs)
        wait_ms = self.settings.max_wait_ms
        wait = 0 if wait_ms == "auto" or self._queue.rows >= self._preferred_rows else wait_ms / 1000
        pieces = next_batch(self._queue, BatchLimits(self._most_rows, arrived_by=now - wait))
        if not pieces:
            delay = self._queue.oldest.arrived + wait - now
            if self._wait_timer is not None:
                self._wait_timer.cancel()
            self._wait_timer = self._loop.call_later(max(delay, 0.001), self.dispatch)
        return [cast(PythonJob, piece.job) for piece in pieces]

    def _start(self, instance: Instance, places: list[PythonJob | Item], now: float) -> None:
        """Runs the batch, unless it ends some of its jobs. Another is then chosen."""
        jobs, waiting = [each for each in places if isinstance(each, PythonJob)], len(self._queue)
        for job in jobs:
            if not job.is_wanted(now):
                self._deadlines.end(job)
            elif self._sequences is not None and self._sequences.is_lost(job):
                self._queue.settle(job, sequence_lost())
        if len(self._queue) < waiting:
            return
        # A caller's short timeout must not be enough to have a process killed.
        batch = Batch(self, places, min(self._stuck_after_s, self.settings.timeout_ms / 1000))
        batch.run.owner = self._log.owner
        for piece in batch.pieces:
            self._queue.take(piece)
            if piece.job.timeline is not None:
                piece.job.timeline.joined(batch.run)
        self._meter.queue_seconds.observe_spans([job.arrived for job in jobs for _ in range(job.requests)], now)
        instance.run(batch)
        self._polling.started(batch.run)

    def _refuse_stranded(self, instance: int, failure: str) -> None:
        """Ends the jobs that wait for an instance which is down, unless another can take them."""
        if self._sequences is not None:
            stranded = self._sequences.of_instance(instance, self._jobs)
        else:
            stranded = list(self._jobs) if self.failure else []
        for job in stranded:
            self._queue.settle(job, _down(failure))

    def _error(self, fields: dict[str, Any], is_logged: bool) -> ServiceError:
        try:
            if "is_too_large" in fields:
                return output_too_large(self._resources.max_output_bytes)
            if is_logged and "exception" in fields:
                kind, traceback = text_of(fields["exception"]), text_of(fields["traceback"])
                self._log.write("warning", "a Python model raised", kind=kind, traceback=traceback)
            return request_failure(fields)
        except MALFORMED:
            return Invalid("run_failed", "the model's process sent a malformed error; check its model.py")


def _down(failure: str) -> Unavailable:
    return Unavailable("python_unavailable", failure)
