"""A loaded version of a Python model."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Hashable

from service.core.counters import VersionMeter
from service.core.errors import Invalid, ServiceError
from service.core.request_context import RequestContext, current_request
from service.core.settings import Settings
from service.core.tensors import Feeds
from service.models.budget import Footprint
from service.models.interface import signature_of
from service.models.python.dispatcher import Dispatcher
from service.models.python.instance import Result
from service.models.python.job import PythonJob
from service.models.python.questions import END_FLAG, START_FLAG
from service.models.python.tensors import is_slow_to_pack, packed
from service.models.servable import Servable, Stack
from service.runtime.devices import CPU
from service.sandbox.python.wire import Block, Item, pack
from service.scheduling.execution import Answer
from service.scheduling.planning import Plan
from service.schemas.queue_policy import DEFAULT_POLICY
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
        (result,) = await self._execute(item, feeds, rows, outputs, deadline, is_gone)
        if isinstance(result, ServiceError):
            raise result.within()
        return await _answer(result, outputs)

    async def predict_stack(
        self, stack: Stack, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer | list[Answer | ServiceError] | None:
        # A queue policy counts and times single requests.
        if not self._merges or self.queue_policy() != DEFAULT_POLICY or stack.total_rows > self._most_rows:
            return None
        if is_slow_to_pack(feeds) or self._dispatcher.would_refuse(stack.total_rows):
            return None
        tensors = [each._replace(shape=[stack.rows, *each.shape[1:]]) for each in pack([Item({}, feeds)]).tensors]
        block = Block([_fields(outputs, request) for request in stack.requests], tensors)
        results = await self._execute(block, feeds, stack.total_rows, outputs, deadline, is_gone)
        if (arrays := _still_stacked(results, stack.rows)) is not None and arrays.keys() >= set(outputs):
            return Answer([arrays[name] for name in outputs], (CPU,))
        answers: list[Answer | ServiceError] = []
        for result in results:
            try:
                answers.append(result if isinstance(result, ServiceError) else await _answer(result, outputs))
            except ServiceError as error:
                answers.append(error.within())
        return answers

    async def _execute(
        self,
        item: Item | Block,
        feeds: Feeds,
        rows: int,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> list[Result | ServiceError]:
        result: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        plan = Plan(rows, self._group(feeds), rows, False)
        job = PythonJob(feeds, outputs, *plan, time.perf_counter(), deadline, is_gone, result, self.queue_policy())
        job.item, job.request, job.context = item, current_request.get(), contextvars.copy_context()
        self._dispatcher.submit(job)
        try:
            return (await result).outputs
        except asyncio.CancelledError:
            self._dispatcher.drop(job)
            raise
        finally:
            # An error's traceback holds this frame. Without the cycle, a replaced version's processes end at once.
            del job, result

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


async def _answer(result: Result, outputs: tuple[str, ...]) -> Answer:
    _, received, index = result
    arrays = await received.arrays(index)
    return Answer(list(map(arrays.get, outputs)), (CPU,), order=tuple(arrays))


def _still_stacked(results: list[Result | ServiceError], rows: int) -> Feeds | None:
    """The outputs joined on their first axis, if all came in one block, and each has as many rows as its request."""
    blocks = {None if isinstance(each, ServiceError) else each[1] for each in results}
    if len(blocks) > 1 or isinstance(results[0], ServiceError):
        return None
    _, received, first = results[0]
    return received.joined(first, len(results), rows)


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
