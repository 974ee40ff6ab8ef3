"""A loaded version of a Python model."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Hashable

from service.core.counters import VersionMeter
from service.core.errors import Invalid
from service.core.request_context import RequestContext, current_request
from service.core.settings import Settings
from service.core.tensors import Feeds
from service.models.budget import Footprint
from service.models.interface import signature_of
from service.models.python.dispatcher import Dispatcher
from service.models.python.job import PythonJob
from service.models.python.questions import END_FLAG, START_FLAG
from service.models.python.tensors import is_slow_to_pack, packed
from service.models.servable import Servable
from service.runtime.devices import CPU
from service.sandbox.python.wire import Block, Item
from service.scheduling.execution import Answer
from service.scheduling.planning import Plan
from service.schemas.triton_config import TritonConfig


class PythonServable(Servable):
    """As in Triton, an output has the type and shape that the model gave it. One that it left out is None."""

    def __init__(self, triton_config: TritonConfig, meter: VersionMeter, dispatcher: Dispatcher) -> None:
        super().__init__(signature_of(triton_config), dispatcher.settings, meter)
        self.triton_config, config = triton_config, triton_config.config
        self._dispatcher, self._most_rows = dispatcher, config.get("max_batch_size", 0)
        self._merges = self._most_rows > 0 and ("dynamic_batching" in config or "sequence_batching" in config)
        self._ragged = {name for name, port in triton_config.listed_inputs.items() if port.get("allow_ragged_batch")}

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        rows, request = self._count_rows(feeds), current_request.get()
        if request.sequence_slot is None and self.keeps_sequences:
            # It would run in another sequence's slot.
            raise Invalid(
                "invalid_request", "the model answers only sequences; send a sequence's id, and its start first"
            )
        plain = Item(_fields(outputs, request), feeds)
        item: Item | Block = await packed(plain) if is_slow_to_pack(feeds) else plain
        result: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        plan = Plan(rows, self._group(feeds), rows, False)
        job = PythonJob(feeds, outputs, *plan, time.perf_counter(), deadline, is_gone, result, self.queue_policy())
        job.item, job.request, job.context = item, request, contextvars.copy_context()
        self._dispatcher.submit(job)
        try:
            answer = await result
        except asyncio.CancelledError:
            self._dispatcher.drop(job)
            raise
        finally:
            # An error's traceback holds this frame. Without the cycle, a replaced version's processes end at once.
            del job, result
        received, index = answer.outputs
        arrays = await received.arrays(index) if received.is_slow else received.arrays_now(index)
        answer.outputs, answer.order = list(map(arrays.get, outputs)), tuple(arrays)
        return answer

    def require_room(self) -> None:
        self._dispatcher.require_room(self.triton_config.queue_policies.first_rank)

    def change_limits(self, settings: Settings) -> None:
        self.settings = self._dispatcher.settings = settings

    @property
    def merges(self) -> bool:
        return self._merges

    @property
    def footprint(self) -> Footprint:
        return {CPU: sum(instance.memory for instance in self._dispatcher.instances)}

    @property
    def failure(self) -> str | None:
        return self._dispatcher.failure

    def _count_rows(self, feeds: Feeds) -> int:
        if not self._most_rows:
            return 1
        counts: set[int] = {len(array) for array in feeds.values() if array.ndim} or {1}
        if len(counts) > 1 or not 1 <= min(counts) <= self._most_rows:
            raise Invalid(
                "invalid_shape",
                f"the inputs have {' and '.join(map(str, sorted(counts)))} rows; "
                f"send one number of rows, from 1 to the model's max_batch_size of {self._most_rows}",
            )
        return min(counts)

    def _group(self, feeds: Feeds) -> Hashable | None:
        """A model may stack its requests, so they share an `execute` only if their inputs are alike."""
        if not self._merges:
            return None
        return frozenset((name, None if name in self._ragged else array.shape[1:]) for name, array in feeds.items())


def _fields(outputs: tuple[str, ...], request: RequestContext) -> dict[str, object]:
    fields: dict[str, object] = {"outputs": outputs}
    if request.id:
        fields["id"] = request.id
    if request.timeout_microseconds:
        fields["timeout"] = request.timeout_microseconds
    if request.parameters:
        fields["parameters"] = dict(request.parameters)
    if request.sequence_id or request.sequence_start or request.sequence_end:
        fields["sequence"] = request.sequence_id
        fields["flags"] = START_FLAG * request.sequence_start | END_FLAG * request.sequence_end
    return fields
