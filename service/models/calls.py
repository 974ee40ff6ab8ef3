"""The one way in which a model calls another: an ensemble's step, or a Python model's own request."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from service.codecs.limits import output_bytes
from service.core.errors import CALLER_GONE, CallerGone, Invalid, NotFound, ServiceError, status_of
from service.core.names import LIVE, Ref
from service.core.request_context import current_request
from service.core.tensors import Feeds, Signature, Tensor
from service.core.waiting import until
from service.models.adapters import Adapter
from service.models.registry import ModelState, Registry, heaviest
from service.models.servable import Servable, Stack
from service.scheduling.execution import Answer
from service.scheduling.pool import Fallback
from service.scheduling.timeline import waiting
from service.schemas.triton_config import TritonConfig

# How many calls may be inside each other. It also ends Python models that call each other in a cycle.
MOST_NESTING = 8

_depth = ContextVar("depth", default=0)


class Source(Protocol):
    """Supplies the models that the registry does not know or has not loaded."""

    async def refresh(self, name: str) -> object: ...

    async def load(self, name: str, version: int) -> Servable: ...

    async def explained(self, name: str, error: NotFound) -> NotFound:
        """Adds why the model is not served, if more is known."""


class Turn(Protocol):
    """One turn of a sequence, which adds the sequence's state and controls to the feeds."""

    servable: Servable
    signature: Signature

    async def run(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer: ...


@dataclass(slots=True)
class Callee:
    """A loaded version. It stays usable even if its model changes meanwhile."""

    ref: Ref
    version: int
    servable: Servable

    def note_use(self, when: float) -> None:
        self.servable.note_use(when)
        if self.ref.selector != LIVE:
            self.servable.last_pinned = when


@dataclass(slots=True)
class Reply:
    # Without those that the model left out.
    outputs: dict[str, Tensor]
    devices: tuple[str, ...]
    fallback: Fallback | None = None

    @property
    def size(self) -> int:
        return sum(map(output_bytes, self.outputs.values()))


# The versions that one request of an ensemble uses.
Held = Mapping[Ref, Callee]


def is_nested() -> bool:
    """Whether the current request is a model's call to another."""
    return _depth.get() > 0


def triton_ref(name: str, version: int) -> Ref:
    """Triton writes -1 for the version that a caller gets without naming one."""
    return Ref(name, LIVE if version == -1 else version)


class ModelCalls:
    """Tensors have the shapes that Triton's clients use. Used on the event loop only."""

    # Waits for the current request's turn. The application sets it, since sequences are kept in a higher layer.
    turn: Callable[[Callee, float, Callable[[], bool]], AbstractAsyncContextManager[Turn]]
    # Takes a name and a version, which may be empty. The application sets it too.
    is_ready: Callable[[str, str], Awaitable[bool]]

    def __init__(self, registry: Registry, source: Source) -> None:
        self._registry, self._source = registry, source

    def loaded(self, ref: Ref) -> Callee | None:
        try:
            state, version = self._resolve(ref)
        except NotFound:
            return None
        servable = state.loaded.get(version)
        return None if servable is None else Callee(ref, version, servable)

    def triton_config(self, ref: Ref) -> TritonConfig:
        """It is empty for a version that does not exist."""
        try:
            state, version = self._resolve(ref)
        except NotFound:
            return TritonConfig()
        return state.triton_config(version)

    async def acquire(self, ref: Ref, deadline: float) -> Callee:
        """Loads the version, for which `loaded` has given None."""
        with waiting():
            # Shielded, since one caller's deadline must not abort a load that others wait for.
            await until(deadline, asyncio.shield(self._source.refresh(ref.name)))
            try:
                version = self._resolve(ref)[1]
            except NotFound as error:
                raise await self._source.explained(ref.name, error) from None
            servable = await until(deadline, asyncio.shield(self._source.load(ref.name, version)))
        return Callee(ref, version, servable)

    async def infer(
        self,
        ref: Ref,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply:
        """Like `call`, for the version that the ref names now."""
        callee = self.loaded(ref) or await self.acquire(ref, deadline)
        callee.note_use(time.perf_counter())
        return await self.call(callee, dict(inputs), tuple(outputs), deadline, is_gone)

    async def call(
        self,
        callee: Callee,
        inputs: dict[str, Tensor],
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply:
        """Sends a request, and counts it in that model's metrics. No `outputs` means all of them.

        Await it in the outer request's `contextvars` context. Raises a ServiceError, or CallerGone.
        """
        if (depth := _depth.get()) >= MOST_NESTING:
            raise Invalid("nested_too_deeply", f"models call each other over {MOST_NESTING} deep; remove any cycle")
        # The status stays so if the task is cancelled.
        started, status, token = time.perf_counter(), CALLER_GONE, _depth.set(depth + 1)
        servable = callee.servable
        try:
            # An ensemble leaves the sequence to its steps.
            if current_request.get().sequence_id and servable.keeps_sequences and not servable.depends_on:
                async with self.turn(callee, deadline, is_gone) as turn:
                    servable = turn.servable
                    adapter = Adapter(servable.triton_config, turn.signature, inputs, outputs)
                    answer = await turn.run(adapter.feeds(inputs), adapter.names, deadline, is_gone)
                    values = adapter.shown(answer.outputs)
            else:
                adapter = servable.adapters.of(servable.triton_config, inputs, outputs)
                answer = await servable.predict(adapter.feeds(inputs), adapter.names, deadline, is_gone)
                values = adapter.shown(answer.outputs)
            status = 200
        except Exception as error:
            status = status_of(error)
            raise
        finally:
            _depth.reset(token)
            servable.meter.answered(status, (started,), time.perf_counter())
        return Reply(values, answer.devices, answer.fallback)

    async def call_stack(
        self,
        callee: Callee,
        stack: Stack,
        inputs: Feeds,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply | list[Reply | ServiceError] | None:
        """Like `call` for each request of a stack. The result has the forms of `Servable.predict_stack`."""
        servable, count = callee.servable, len(stack.requests)
        if servable.keeps_sequences:
            return None
        try:
            adapter = servable.adapters.of(servable.triton_config, first := _first_request(stack, inputs), outputs)
            if not adapter.takes_stacks(first):
                return None
        except ServiceError:
            return None
        started, token = time.perf_counter(), _depth.set(_depth.get() + 1)
        try:
            answers = await servable.predict_stack(stack, inputs, adapter.names, deadline, is_gone)
        except ServiceError as error:
            answers = [error.within()] * count
        except CallerGone:
            servable.meter.answered(CALLER_GONE, [started] * count, time.perf_counter())
            raise
        finally:
            _depth.reset(token)
        if answers is None:
            return None
        if isinstance(answers, Answer):
            if isinstance(reply := _reply(adapter, answers), Reply):
                servable.meter.answered(200, [started] * count, time.perf_counter())
                return reply
            # The error must quote each request's own shape.
            parts = stack.split(dict(zip(adapter.names, answers.outputs, strict=True)))
            answers = [Answer(list(part.values()), answers.devices) for part in parts]
        replies = [_reply(adapter, each) if isinstance(each, Answer) else each for each in answers]
        for each in replies:
            servable.meter.answered(200 if isinstance(each, Reply) else status_of(each), [started], time.perf_counter())
        return replies

    def _resolve(self, ref: Ref) -> tuple[ModelState, int]:
        """A canary gets no share of these calls, since its rollout would not see how they went."""
        state = self._registry.get(ref)
        weights = state.weights(ref.selector)
        return state, heaviest(weights) if len(weights) > 1 else next(iter(weights))


def _first_request(stack: Stack, inputs: Feeds) -> Feeds:
    return {name: array[: stack.rows] for name, array in inputs.items()}


def _reply(adapter: Adapter, answer: Answer) -> Reply | ServiceError:
    try:
        return Reply(adapter.shown(answer.outputs), answer.devices)
    except ServiceError as error:
        # A copy, without the frames.
        return error.within()
