"""Moves one version's requests from its queue to its pool."""

import asyncio
import time
from collections.abc import Callable

from service.codecs.limits import least_total_bytes, output_bytes, output_too_large
from service.core.tensors import Feeds
from service.scheduling import tuning
from service.scheduling.cost import Returns
from service.scheduling.deadlines import Deadlines
from service.scheduling.execution import Answer, device_unavailable, join_answers
from service.scheduling.executors import Batch, Executor, InlineExecutor, ThreadExecutor
from service.scheduling.policy import next_batch
from service.scheduling.queue import Job, Piece, Queue, queue_full
from service.scheduling.room import require_room
from service.scheduling.runner import Runner
from service.scheduling.timeline import current_timeline
from service.schemas.queue_policy import DEFAULT_POLICY, QueuePolicy

# How long inline runs may keep the event loop before it reads its sockets again.
_MOST_BLOCKING_SECONDS = 0.002


class Scheduler:
    """Used on the event loop only, but for `follow`."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._pool = runner, runner.pool
        self._loop = asyncio.get_running_loop()
        self._queue = Queue(runner.meter)
        self.inline, self._threads = InlineExecutor(runner), ThreadExecutor(runner)
        self._deadlines = Deadlines(self._queue, self._threads)
        self._returns = Returns()
        self._pool.schedulers.add(self)
        self._is_scheduled = False
        self._wait_timer: asyncio.TimerHandle | None = None

    def submit(
        self,
        feeds: Feeds,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
        policy: QueuePolicy = DEFAULT_POLICY,
    ) -> asyncio.Future[Answer]:
        """Queues a request, or raises Unavailable if there is no room. `deadline` is by time.perf_counter."""
        settings = self._runner.settings
        plan = self._runner.planner.plan(feeds, outputs, settings.max_batch_rows, self._pool.session_count)
        if plan.divisible and plan.piece_rows < plan.rows and self._pool.on_cpu:
            runs = tuning.runs_in_a_piece(plan, self._runner.fit.cost, self._pool.slots)
            plan = plan._replace(piece_rows=runs * settings.max_batch_rows) if runs > 1 else plan
        now = time.perf_counter()
        job = Job(feeds, outputs, *plan, now, deadline, is_gone, self._loop.create_future(), policy)
        with self._queue.lock:
            if self._threads.running:
                self.require_room(policy.rank)
            if not self._queue.add(job, settings.max_queue_rows):
                raise queue_full()
            self._returns.arrived(now)
            if (timeline := current_timeline.get()) is not None:
                job.timeline = timeline
                timeline.job_queued()
        self._deadlines.new_jobs.append(job)
        self._schedule()
        return job.result

    @property
    def inline_rows(self) -> int:
        """An inline batch would run before all that is queued, so none is made while more urgent work waits."""
        ranked = self._queue.ranked
        if ranked:
            with self._queue.lock:
                if min(ranked, default=0) < 0:
                    return 0
        return self.inline.most_rows()

    def require_room(self, rank: int = 0) -> None:
        """Raises Unavailable if the queue would refuse every request of this rank."""
        runner = self._runner
        require_room(self._queue, self._threads.backlog, runner.settings, runner.resources.max_queue_wait_s, rank)

    def _schedule(self) -> None:
        # Not at once, so that the requests which arrive in the same iteration of the loop can join the batch.
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self.dispatch)

    def dispatch(self) -> None:
        self._is_scheduled, queue, pool, began = False, self._queue, self._pool, time.perf_counter()
        if self._wait_timer is not None:
            self._wait_timer.cancel()
        if pool.failure is not None:
            with queue.lock:
                for job in list(queue):
                    queue.settle(job, device_unavailable(pool.failure))
        while queue and pool.has_free_slot:
            if (now := time.perf_counter()) - began > _MOST_BLOCKING_SECONDS:
                self._schedule()
                break
            with queue.lock:
                if not (pieces := self._choose(now)):
                    self._wake_later(now)
                    break
                wanted = [piece for piece in pieces if piece.job.is_wanted(now)]
                for job in {piece.job for piece in pieces}.difference(piece.job for piece in wanted):
                    self._deadlines.end(job)
                batch = self._take(wanted, pool.cpu_runs + 1, now) if wanted else None
            if batch is not None:
                is_short = pool.on_cpu and 0 < batch.size <= self._runner.short_runs.most_size
                executor: Executor = self.inline if is_short else self._threads
                executor.start(batch, self)
        self._deadlines.watch()

    def follow(self, ended: Batch) -> Batch | None:
        now, pool, execution = time.perf_counter(), self._pool, ended.execution
        self._returns.answered(sum(start + rows == job.rows for job, start, rows in ended.pieces), now)
        # The event loop chooses among several slots or versions, and acts on a lost device or an audit.
        has_news = execution.fatal is not None or execution.audit is not None or not pool.has(execution.slot)
        if has_news or pool.has_free_slot or len(pool.schedulers) > 1:
            return None
        pieces = self._choose(now)
        # A split job goes on only once the event loop has seen from its first piece that its outputs will fit.
        may_run = pieces and all(job.is_wanted(now) and (job.parts or not start) for job, start, _ in pieces)
        return self._take(pieces, pool.cpu_runs, now) if may_run else None

    def _choose(self, now: float) -> list[Piece]:
        runner, queue = self._runner, self._queue
        if not queue:
            return []
        # Jobs that were queued before an audit stopped the merging are still in their groups.
        rows = runner.settings.max_batch_rows if runner.planner.merges else 0
        wait, cost, lengths_vary = runner.settings.max_wait_ms, runner.fit.cost, runner.planner.lengths_vary
        return next_batch(queue, tuning.batch_limits(queue, self._load(now), cost, rows, wait, lengths_vary, now))

    def _load(self, now: float) -> tuning.Load:
        pool, running = self._pool, self._threads.running
        if pool.on_cpu:
            is_filled = pool.shares_threads and any(each.execution.session is each.execution.slot for each in running)
        else:
            is_filled = len(running) >= len(pool.devices)
        return tuning.Load(
            pool.on_cpu,
            pool.slots,
            len(running),
            sum(batch.total_rows for batch in running),
            is_filled,
            not pool.shares_threads or pool.single_threaded.session is not None,
            self._returns.expected(now),
            self._returns.gap,
            self._returns.come_in_bursts,
        )

    def _take(self, pieces: list[Piece], cpu_runs: int, now: float) -> Batch:
        for piece in pieces:
            self._queue.take(piece)
        batch = Batch(pieces, self._runner.rules.row_inputs, now)
        # Only requests that may be merged are known to stand a change in rounding.
        if self._pool.shares_threads and pieces[0].job.divisible and self._runner.settings.batching == "auto":
            waiting = self._queue.rows + self._returns.expected(now)
            batch.is_busy = tuning.is_busy(self._pool.slots, cpu_runs, batch.total_rows, waiting)
        return batch

    def _wake_later(self, now: float) -> None:
        """Dispatches again when the wait for more requests is over. An arrival or the end of a run does so sooner."""
        if not self._queue:
            return
        wait_ms, oldest = self._runner.settings.max_wait_ms, self._queue.oldest
        if wait_ms != "auto":
            until = oldest.arrived + wait_ms / 1000
        else:
            until = oldest.arrived + tuning.longest_wait(self._runner.fit.cost, oldest.length)
            until = min(until, self._returns.until) if self._returns.expected(now) else until
        self._wait_timer = self._loop.call_later(max(until - now, 0.001), self._schedule)

    def deliver(self, piece: Piece, result: Answer | Exception) -> None:
        if isinstance(result, Answer) and result.fallback is not None:
            self._pool.note_rescue(result.fallback)
            self._runner.report_fallback(result.fallback)
        is_part = piece.rows < piece.job.rows
        whole = self._add_part(piece, result) if is_part and isinstance(result, Answer) else result
        if whole is not None:
            self._queue.settle(piece.job, whole)

    def _add_part(self, piece: Piece, answer: Answer) -> Answer | Exception | None:
        """Records one piece's answer. Returns the split job's result, or None while pieces are missing."""
        job, limit = piece.job, self._runner.resources.max_output_bytes
        job.parts[piece.start] = answer
        job.parts_bytes += sum(map(output_bytes, answer.outputs))
        # Rows are joined only if their outputs are of one size, so the first piece tells the size of all.
        if max(job.parts_bytes, least_total_bytes(answer.outputs, piece.rows, job.rows)) > limit:
            return output_too_large(limit)
        if len(job.parts) * job.piece_rows < job.rows:
            return None
        return join_answers([job.parts[start] for start in sorted(job.parts)], self._runner.rules.axes_of(job.outputs))
