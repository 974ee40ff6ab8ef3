"""A loaded version of a model."""

import copy
from collections.abc import Awaitable, Callable

from service.core.columns import with_columns
from service.core.settings import Settings
from service.core.state import with_state
from service.core.tensors import Feeds
from service.models.dimensions import Dimensions
from service.models.output_limit import OutputLimit
from service.models.tasks.loaded import LoadedTask
from service.scheduling.background import BackgroundRuns, Mode
from service.scheduling.execution import Answer
from service.scheduling.runner import Runner
from service.scheduling.scheduler import Scheduler


class Servable:
    """Answers all that it accepts, even once it is replaced. Its sessions are freed with the last reference to it.

    Feeds must fit `signature`, and deadlines are by time.perf_counter. Used on the event loop only.
    """

    def __init__(self, runner: Runner, task: LoadedTask | None = None) -> None:
        self.task, self.max_output_bytes = task or LoadedTask(), runner.resources.max_output_bytes
        self.analysis, self.pool, self.meter, state = runner.analysis, runner.pool, runner.meter, runner.settings.state
        self.signature = with_columns(with_state(self.analysis.signature, state), runner.settings.columns)
        # When a caller last asked for this version by its number, or a sequence used it.
        self.last_pinned = -float("inf")
        self._dimensions = Dimensions(self.analysis)
        self._output_limit = OutputLimit(self.analysis, self.max_output_bytes, state.values())
        self._runner, self._scheduler = runner, Scheduler(runner)
        self._runs: Scheduler | BackgroundRuns = self._scheduler
        # How long the runs of the last request in the background took.
        self.background_seconds = 0.0

    def in_background(self, mode: Mode) -> tuple["Servable", BackgroundRuns]:
        """Returns a copy whose `predict` bypasses the queue and the metrics, and the runs that it makes."""
        other = copy.copy(self)
        other._runs = runs = BackgroundRuns(self._runner, mode)
        return other, runs

    @property
    def settings(self) -> Settings:
        return self._runner.settings

    def change_limits(self, settings: Settings) -> None:
        """Applies settings that differ only in the queue's limits. Any other change needs a new Servable."""
        self._runner.settings = settings

    @property
    def merges(self) -> bool:
        return self._runner.planner.merges

    def deadline(self, started: float, timeout_ms: float | None) -> float:
        return started + (timeout_ms or self._runner.settings.timeout_ms) / 1000

    def require_room(self) -> None:
        """Raises Unavailable if any request would be refused now."""
        self._runs.require_room()

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        """Queues the request and returns its answer. Raises a ServiceError, or CallerGone."""

        def run(feeds: Feeds) -> Awaitable[Answer]:
            self._output_limit.check(feeds, outputs)
            return self._runs.submit(feeds, outputs, deadline, is_gone)

        return await self._dimensions.answer(feeds, outputs, run)

    @property
    def inline_rows(self) -> int:
        """How many rows are worth stacking on the first axis for `predict_inline` now. 0 unless the model is quick."""
        return self._scheduler.inline.most_rows()

    def predict_inline(self, feeds: Feeds, outputs: tuple[str, ...], sizes: list[int]) -> Answer | None:
        """Answers at once, for stacked requests of these row counts, or for one request if `sizes` is empty.

        Gives None if that fails or would take too long. Each request then needs `predict`, which gives its own error.
        """
        if self._dimensions.may_drop(feeds):
            return None
        return self._scheduler.inline.run_stacked(feeds, outputs, sizes)
