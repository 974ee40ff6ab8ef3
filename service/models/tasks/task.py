"""What all tasks share: they turn each item into a request of one row, and reduce its output."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any, ClassVar

from service.core.errors import CallerGone, Unavailable, deadline_passed
from service.core.tensors import Feeds, Signature, Tensor, Value
from service.models.onnx import OnnxServable
from service.scheduling.execution import Answer
from service.scheduling.timeline import waiting

# For each slot, a request has at most so many positions queued or running. That fills the slots' batches, and is all
# that a later request waits for.
_POSITIONS_ON_CPU, _POSITIONS_ON_GPU = 512, 2**15
_RETRY_SECONDS = 0.02
_MOST_REMEMBERED_BYTES = 2**22
# Requests that fill their window so many times need a permit.
_WINDOWS_OF_LARGE = 8


class Task(ABC):
    """It is shaped like a Servable. One is made for each request, since a cycle would keep the sessions alive."""

    signature: ClassVar[Signature]

    def __init__(self, servable: OnnxServable) -> None:
        self.servable, self.plan = servable, servable.task.plan
        # What the model itself was given for the first items, if it keeps requests.
        self.model_feeds: list[Feeds] = []
        self._bytes_to_remember = _MOST_REMEMBERED_BYTES if servable.settings.keep_requests else 0

    @abstractmethod
    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        """Returns the answer to feeds that fit `signature`. Raises a ServiceError, or CallerGone."""

    async def run_rows(
        self,
        order: Sequence[int],
        sizes: Sequence[int],
        feeds_of: Callable[[int], Awaitable[Feeds]],
        reduce: Callable[[int, Tensor], Value],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Answer:
        """Runs the items in this order, and returns what `reduce` makes of each one's row of the output, by index.

        Each is a request of its own, so only the scheduler merges and pads them, as far as that is proven.
        `sizes` are their positions. `reduce` must not keep a view, which would keep the whole batch's output.
        """
        servable, names = self.servable, (self.plan.output,)
        whole = Answer([None] * len(sizes), ())

        async def run(index: int) -> None:
            feeds = await feeds_of(index)
            if self._bytes_to_remember > 0:
                self.model_feeds.append(feeds)
                self._bytes_to_remember -= sum(value.nbytes for value in feeds.values())
            while True:
                try:
                    answer = await servable.predict(feeds, names, deadline, is_gone)
                    break
                except Unavailable as error:
                    # A request that has been let in waits for room, so that its work so far is not lost.
                    if error.code != "queue_full" or index == order[0]:
                        raise
                with waiting():
                    await asyncio.sleep(_RETRY_SECONDS)
                require_wanted(deadline, is_gone)
            whole.outputs[index] = reduce(index, answer.outputs[0][0])
            whole.fallback = whole.fallback or answer.fallback
            if answer.devices != whole.devices:
                whole.devices = tuple(sorted({*whole.devices, *answer.devices}))

        if len(order) == 1:
            await run(order[0])
        else:
            is_large = sum(sizes) > _WINDOWS_OF_LARGE * self._most_positions
            async with self._permit(deadline) if is_large else nullcontext():
                await self._run_in_window(run, order, sizes)
        return whole

    @property
    def _most_positions(self) -> int:
        pool = self.servable.pool
        return pool.slots * (_POSITIONS_ON_CPU if pool.on_cpu else _POSITIONS_ON_GPU)

    @asynccontextmanager
    async def _permit(self, deadline: float) -> AsyncIterator[None]:
        """Waits for at most half of the time that is left, so that the work has the other half."""
        permits = self.servable.task.large_permits
        try:
            async with asyncio.timeout((deadline - time.perf_counter()) / 2):
                with waiting():
                    await permits.acquire()
        except TimeoutError:
            text = "the model is busy with other large requests; try again shortly, or raise timeout_ms"
            raise Unavailable("queue_full", text) from None
        try:
            yield
        finally:
            permits.release()

    async def _run_in_window(self, run: Callable[[int], Any], order: Sequence[int], sizes: Sequence[int]) -> None:
        pool, settings, most_positions = self.servable.pool, self.servable.settings, self._most_positions
        most_rows = max(1, min(2 * pool.slots * settings.max_batch_rows, settings.max_queue_rows // 4))
        running: dict[asyncio.Task[None], int] = {}
        ended = asyncio.Queue[asyncio.Task[None]]()
        positions = 0
        try:
            for index in order:
                while len(running) >= most_rows or (positions >= most_positions and len(running) > pool.slots):
                    (task := await ended.get()).result()
                    positions -= running.pop(task)
                (task := asyncio.create_task(run(index))).add_done_callback(ended.put_nowait)
                running[task] = sizes[index]
                positions += sizes[index]
            while running:
                (task := await ended.get()).result()
                del running[task]
        finally:
            for task in running:
                # Retrieve the exception, or asyncio would log it.
                if not task.cancel() and not task.cancelled():
                    task.exception()

    @staticmethod
    def answer(values: Mapping[str, Value], outputs: tuple[str, ...], ran: Answer) -> Answer:
        return Answer([values[name] for name in outputs], ran.devices, ran.fallback)


def require_wanted(deadline: float, is_gone: Callable[[], bool]) -> None:
    if is_gone():
        raise CallerGone
    if time.perf_counter() > deadline:
        raise deadline_passed()
