"""A loaded version of an ONNX model."""

import copy
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from service.core.columns import with_columns
from service.core.settings import Settings
from service.core.state import with_state
from service.core.tensors import Feeds
from service.models.budget import Footprint
from service.models.dimensions import Dimensions
from service.models.output_limit import OutputLimit
from service.models.servable import Servable, Stack
from service.models.tasks.loaded import LoadedTask
from service.scheduling.background import BackgroundRuns, Mode
from service.scheduling.execution import Answer
from service.scheduling.rows import RowsMismatch, require_rows
from service.scheduling.runner import Runner
from service.scheduling.scheduler import Scheduler
from service.scheduling.timeline import current_timeline


class OnnxServable(Servable):
    """Its sessions are freed with the last reference to it."""

    def __init__(self, runner: Runner, task: LoadedTask | None = None) -> None:
        self.task, self.max_output_bytes = task or LoadedTask(), runner.resources.max_output_bytes
        self.analysis, self.pool, state = runner.analysis, runner.pool, runner.settings.state
        signature = with_columns(with_state(self.analysis.signature, state), runner.settings.columns)
        super().__init__(signature, runner.settings, runner.meter)
        self._dimensions = Dimensions(self.analysis)
        self._output_limit = OutputLimit(self.analysis, self.max_output_bytes, state.values())
        self._runner, self._scheduler = runner, Scheduler(runner)
        self._runs: Scheduler | BackgroundRuns = self._scheduler
        # How long the runs of the last request in the background took.
        self.background_seconds = 0.0

    def in_background(self, mode: Mode) -> tuple["OnnxServable", BackgroundRuns]:
        """Returns a copy whose `predict` bypasses the queue and the metrics, and the runs that it makes."""
        other = copy.copy(self)
        # Work in the background must not take the callers' permits.
        other.task = replace(self.task)
        other._runs = runs = BackgroundRuns(self._runner, mode)
        return other, runs

    def change_limits(self, settings: Settings) -> None:
        self.settings = self._runner.settings = settings

    @property
    def merges(self) -> bool:
        return self._runner.planner.merges

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(self.pool.devices)

    @property
    def footprint(self) -> Footprint:
        return self.pool.footprint

    @property
    def failure(self) -> str | None:
        return self.pool.failure

    @property
    def last_used(self) -> float:
        # Versions that differ only in their task share a pool.
        return self.pool.last_used

    def note_use(self, when: float) -> None:
        self.pool.last_used = when

    def require_room(self) -> None:
        self._runs.require_room(self.triton_config.queue_policies.first_rank)

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        def run(feeds: Feeds) -> Awaitable[Answer]:
            self._output_limit.check(feeds, outputs)
            return self._runs.submit(feeds, outputs, deadline, is_gone, self.queue_policy())

        return await self._dimensions.answer(feeds, outputs, run)

    async def predict_stack(
        self, stack: Stack, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer | None:
        """Only as an inline batch. Beside a longer run, the cost of each request matters little."""
        if stack.total_rows > self.inline_rows or (now := time.perf_counter()) > deadline:
            return None
        answer = self.predict_inline(feeds, outputs, [stack.rows] * len(stack.requests))
        if answer is None or answer.run is None:
            return None
        try:
            require_rows(answer.outputs, [0] * len(outputs), stack.total_rows)
        except RowsMismatch:
            return None
        answer.run.owner = self._runner.owner
        self.meter.queue_seconds.observe_spans([now] * len(stack.requests), now)
        if (timeline := current_timeline.get()) is not None:
            timeline.joined(answer.run)
        return answer

    @property
    def inline_rows(self) -> int:
        return self._scheduler.inline_rows

    def predict_inline(self, feeds: Feeds, outputs: tuple[str, ...], sizes: list[int]) -> Answer | None:
        if self._dimensions.may_drop(feeds):
            return None
        return self._scheduler.inline.run_stacked(feeds, outputs, sizes)
