"""Runs requests that no caller waits for. They take no slot and no place in the queue, and no metric counts them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from service.codecs.limits import output_bytes, output_too_large
from service.core.errors import ServiceError
from service.core.tensors import Feeds
from service.runtime.idle_time import idle_thread
from service.runtime.session import Cancellation, Session
from service.scheduling.execution import Answer, Execution, device_unavailable
from service.scheduling.planning import Plan
from service.scheduling.pool import Pool
from service.scheduling.runner import Runner
from service.schemas.queue_policy import DEFAULT_POLICY, QueuePolicy

# Cold caches can double a run up to this length, and only a version that has callers is warm. It is timed twice.
_COLD_SECONDS = 0.005

_thread = ThreadPoolExecutor(1, "background")


class Mode(NamedTuple):
    """Two versions' times are comparable if they ran in the same mode."""

    # The runs use `one_core_session`, and are timed by the CPU's clock, which no other work affects.
    on_one_core: bool = False
    at_idle_priority: bool = False


def one_core_session(pool: Pool) -> Session | None:
    if not pool.on_cpu:
        return None
    return pool.single_threaded.session if pool.threads else pool.cpu


class BackgroundRuns:
    """Stands in for a version's `Scheduler`, for one request. Used on the event loop only."""

    def __init__(self, runner: Runner, mode: Mode) -> None:
        self._runner, self._mode = runner, mode
        self._one_core = one_core_session(runner.pool) if mode.on_one_core else None
        self._cancellation = Cancellation(runner.settings.timeout_ms / 1000)
        # How long the request's runs take, and the time of one core that it took to find that out.
        self.seconds = self.spent_seconds = 0.0

    def require_room(self, rank: int = 0) -> None:
        """There is no queue to be full."""

    def cancel(self) -> None:
        self._cancellation.request()

    async def submit(
        self,
        feeds: Feeds,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
        policy: QueuePolicy = DEFAULT_POLICY,
    ) -> Answer:
        runner, pool = self._runner, self._runner.pool
        if pool.failure is not None:
            raise device_unavailable(pool.failure)
        plan = runner.planner.plan(feeds, outputs, runner.settings.max_batch_rows, 1)
        session, is_split = self._one_core or pool.first_slot, plan.piece_rows < plan.rows
        execution = Execution(
            session,
            session,
            runner.rules,
            outputs,
            plan.divisible or is_split,
            plan.piece_rows,
            self._cancellation,
            None,
        )
        thread = idle_thread if self._mode.at_idle_priority else _thread
        try:
            result, seconds = await asyncio.wrap_future(thread.submit(self._run, execution, feeds, plan))
        finally:
            self.spent_seconds += execution.cpu_seconds * (1 if self._one_core else 1 + pool.threads)
        if execution.fatal is not None:
            runner.lose_device(session.device, execution.fatal)
        if isinstance(result, ServiceError):
            raise result.within()
        if sum(map(output_bytes, result.outputs)) > runner.resources.max_output_bytes:
            raise output_too_large(runner.resources.max_output_bytes)
        self.seconds += seconds
        return result

    def _run(self, execution: Execution, feeds: Feeds, plan: Plan) -> tuple[Answer | ServiceError, float]:
        def timed() -> tuple[Answer | ServiceError, float]:
            wall, cpu = execution.seconds, execution.cpu_seconds
            (result,) = execution.answer([feeds], [plan.rows])
            return result, execution.cpu_seconds - cpu if self._one_core else execution.seconds - wall

        result, seconds = timed()
        # A GPU may also have compiled its kernels for this shape.
        if isinstance(result, Answer) and (seconds < _COLD_SECONDS or not self._runner.pool.on_cpu):
            seconds = min(seconds, timed()[1])
        return result, seconds
