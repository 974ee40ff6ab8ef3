"""The two places where a batch can run: on the event loop if it is short, and otherwise on a thread."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Protocol

from service.codecs.limits import output_bytes
from service.core import logs
from service.core.tensors import Feeds
from service.runtime.devices import CPU
from service.runtime.session import Cancellation, Session
from service.scheduling.cost import Backlog, input_size
from service.scheduling.execution import Answer, Execution
from service.scheduling.queue import Piece, Queue
from service.scheduling.rows import count_rows, cut, of_one_row
from service.scheduling.runner import Runner
from service.scheduling.timeline import Run

# Encoding larger outputs would block the event loop for too long.
_MOST_INLINE_BYTES = 2**18
# For a second after any version has run inline, a thread's results go out two for each iteration of the loop.
_PACING_SECONDS, _PACED_RESULTS = 1, 2


class Batch:
    """Pieces that share a run."""

    execution: Execution
    results: Sequence[Answer | Exception]

    def __init__(self, pieces: list[Piece], row_inputs: dict[str, int], taken: float) -> None:
        self.pieces, self.rows, self.taken = pieces, [piece.rows for piece in pieces], taken
        self.feeds = [
            job.feeds if rows == job.rows else cut(job.feeds, row_inputs, start, start + rows)
            for job, start, rows in pieces
        ]
        lengths = [piece.job.length for piece in pieces]
        self._longest = longest = lengths.index(max(lengths))
        self.total_rows = sum(self.rows)
        # The size and the positions that the batch will have after padding.
        self.size = input_size(self.feeds[longest]) * max(1, self.total_rows) // max(1, self.rows[longest])
        self.positions = lengths[longest] * self.total_rows
        # Whether it should keep to one core.
        self.is_busy = False

    def begin(self, runner: Runner, slot: Session, cancellation: Cancellation | None) -> None:
        first, single, self._owner = self.pieces[0].job, runner.pool.single_threaded, runner.owner
        session = single.session_for(shape := self._row_shape(runner)) if self.is_busy else None
        self.execution = runner.begin(
            slot, session or slot, first.outputs, len(self.pieces), first.divisible, cancellation
        )
        if session is not None and single.must_compare(shape):
            self.execution.audited = self._longest

    def _row_shape(self, runner: Runner) -> Hashable:
        feeds, axes = self.feeds[self._longest], runner.rules.row_inputs
        return self.pieces[0].job.outputs, *(of_one_row(feeds[name].shape, axes.get(name)) for name in sorted(feeds))

    def report_start(self, runner: Runner) -> None:
        arrivals = [piece.job.arrived for piece in self.pieces if not piece.start]
        runner.meter.queue_seconds.observe_spans(arrivals, self.taken)

    def run(self) -> None:
        run = Run(self.execution.slot.device, self.total_rows, len(self.pieces), time.perf_counter(), owner=self._owner)
        for piece in self.pieces:
            if (timeline := piece.job.timeline) is not None:
                timeline.joined(run)
        try:
            self.results = self.execution.answer(self.feeds, self.rows)
        except Exception as error:
            # A bug must still free the slot and reach the callers.
            self.results = [error] * len(self.pieces)
        # A large piece takes several runs of the session.
        run.rows = max((rows for _, rows, _ in self.execution.runs), default=run.rows)
        run.count = len(self.execution.runs) or 1
        run.ended = time.perf_counter()

    def end(self, runner: Runner) -> None:
        execution, results = self.execution, self.results
        runner.end(execution, self.size, type(results[0]) is Answer)
        if self.is_busy:
            single = runner.pool.single_threaded
            single.wanted_seconds, single.last_wanted = single.wanted_seconds + execution.seconds, self.taken
            if execution.session is not execution.slot and execution.audit and not execution.audit.mismatch:
                single.note_agreement(self._row_shape(runner))
        if answered := [piece for piece, result in zip(self.pieces, results, strict=True) if type(result) is Answer]:
            requests, rows = sum(not piece.start for piece in answered), sum(piece.rows for piece in answered)
            most, seconds = runner.settings.max_batch_rows, execution.seconds
            if rows <= most or not answered[0].job.divisible:
                runner.meter.computed(len(answered), requests, rows, seconds)
                return
            # Each run of a large piece is a batch.
            for start in range(0, rows, most):
                own = min(most, rows - start)
                runner.meter.computed(len(answered), 0 if start else requests, own, seconds * own / rows)


class Source(Protocol):
    """Where batches come from, and where their results go."""

    def deliver(self, piece: Piece, result: Answer | Exception) -> None:
        """Called on the event loop."""

    def follow(self, ended: Batch) -> Batch | None:
        """Takes the batch that the same slot should run next, if any. Called on its thread, under the queue's lock."""


class Executor(Protocol):
    def start(self, batch: Batch, source: Source) -> None:
        """Runs the batch on a free slot of the pool, and delivers each piece's result."""


class InlineExecutor:
    """For runs that are known to take less time than a hand-off to a thread."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._most_bytes = int(min(_MOST_INLINE_BYTES, runner.resources.max_output_bytes))
        # The input size and the output bytes of one row, as measured by the last inline run.
        self._row_size = self._row_bytes = 1

    def start(self, batch: Batch, source: Source) -> None:
        runner = self._runner
        runner.resources.last_inline_run = batch.taken
        batch.begin(runner, runner.pool.next_slot, None)
        batch.report_start(runner)
        batch.run()
        batch.end(runner)
        self._row_size = max(1, batch.size // max(1, batch.total_rows))
        if isinstance(first := batch.results[0], Answer):
            self._row_bytes = max(1, sum(map(output_bytes, first.outputs)) // max(1, batch.rows[0]))
        for piece, result in zip(batch.pieces, batch.results, strict=True):
            source.deliver(piece, result)

    def most_rows(self) -> int:
        """How many rows are worth stacking for `run_stacked` now, if any."""
        runner = self._runner
        settings, by_cost = runner.settings, runner.short_runs.most_size // self._row_size
        if not (by_cost and runner.pool.on_cpu and runner.pool.has_free_slot and settings.max_wait_ms in ("auto", 0)):
            return 0
        most = settings.max_batch_rows if runner.planner.stacks_on_first_axis else 1
        return min(most, by_cost, self._most_bytes // self._row_bytes)

    def run_stacked(self, feeds: Feeds, outputs: tuple[str, ...], sizes: list[int]) -> Answer | None:
        """Runs requests of these row counts, or one if `sizes` is empty. None if they must be queued instead."""
        runner, requests, size = self._runner, len(sizes) or 1, input_size(feeds)
        # A single row is neither merged nor split, so it needs no plan.
        if (rows := count_rows(feeds, runner.rules.row_inputs)) != 1 or sizes:
            plan = runner.planner.plan(feeds, outputs, max_rows := runner.settings.max_batch_rows, 1)
            if plan.piece_rows < (rows := plan.rows) or (sizes and (plan.group is None or rows > max_rows)):
                return None
        self._row_size = size // (rows or 1) or 1
        if not 0 < size <= runner.short_runs.most_size:
            return None
        runner.resources.last_inline_run = started = time.perf_counter()
        slot, results = runner.pool.next_slot, None
        execution = runner.begin(slot, slot, outputs, requests, False)
        try:
            results = execution.answer_stacked(feeds, rows, sizes)
        finally:
            runner.end(execution, size, results is not None)
        if results is None:
            return None
        size = sum(map(output_bytes, results))
        self._row_bytes = size // (rows or 1) or 1
        if size > self._most_bytes:
            return None
        runner.meter.computed(requests, requests, rows, execution.seconds)
        return Answer(results, (CPU,), None, Run(CPU, rows, requests, started, time.perf_counter()))


class ThreadExecutor:
    """A thread keeps its slot for as long as batches are ready, so that it never waits for the event loop."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._loop = asyncio.get_running_loop()
        # Under the queue's lock.
        self.running: dict[Batch, Cancellation] = {}
        self.backlog = Backlog()

    def start(self, batch: Batch, source: Source) -> None:
        with Queue.lock:
            self._begin(batch, self._runner.pool.acquire())
        batch.report_start(self._runner)
        self._runner.resources.threads.submit(self._work, batch, source)

    def stop_unwanted(self) -> None:
        """Stops each run whose requests have all expired or left, at its next node."""
        with Queue.lock:
            for batch, cancellation in self.running.items():
                if not cancellation.requested and all(piece.job.result.done() for piece in batch.pieces):
                    cancellation.request()

    def _begin(self, batch: Batch, slot: Session) -> None:
        self.running[batch] = cancellation = Cancellation(self._runner.settings.timeout_ms / 1000)
        batch.begin(self._runner, slot, cancellation)

    def _work(self, batch: Batch | None, source: Source) -> None:
        try:
            while batch is not None:
                batch = self._run(batch, source)
        except Exception as error:
            logs.error("a run failed", error)

    def _run(self, batch: Batch, source: Source) -> Batch | None:
        batch.run()
        following = None
        try:
            with Queue.lock:
                self._measure(batch)
                del self.running[batch]
                if (following := source.follow(batch)) is not None:
                    self._begin(following, batch.execution.slot)
        finally:
            self._loop.call_soon_threadsafe(self._end, batch, following, source)
        return following

    def _measure(self, batch: Batch) -> None:
        execution, pool = batch.execution, self._runner.pool
        if not self.running[batch].requested:
            self.backlog.observe(len(batch.pieces), execution.seconds, len(self.running))
        if type(batch.results[0]) is Answer and len(execution.runs) == 1 and batch.positions:
            has_spread = pool.shares_threads and execution.session is execution.slot
            cores = max(1, pool.slots / max(1, pool.cpu_runs)) if has_spread else 1
            self._runner.fit.observe(batch.positions, execution.seconds, cores)

    def _end(self, batch: Batch, following: Batch | None, source: Source) -> None:
        runner, execution = self._runner, batch.execution
        batch.end(runner)
        if following is None:
            runner.pool.release(execution.slot)
        else:
            following.report_start(runner)
        self._deliver_paced(deque(zip(batch.pieces, batch.results, strict=True)), source)
        for scheduler in runner.pool.schedulers:
            scheduler.dispatch()

    def _deliver_paced(self, results: deque[tuple[Piece, Answer | Exception]], source: Source) -> None:
        """Encoding a whole batch's replies at once would delay the callers of quick models."""
        has_quick_callers = time.perf_counter() - self._runner.resources.last_inline_run < _PACING_SECONDS
        for _ in range(min(len(results), _PACED_RESULTS) if has_quick_callers else len(results)):
            source.deliver(*results.popleft())
        if results:
            self._loop.call_soon(self._deliver_paced, results, source)
