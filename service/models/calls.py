"""The one way in which a model calls another: an ensemble's step, or a Python model's own request."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from service.codecs.oip.classification import as_tensor
from service.codecs.oip.shapes import Shapes
from service.codecs.oip.tensors import passed_input
from service.core.errors import CALLER_GONE, Invalid, NotFound, quote, status_of, suggest
from service.core.names import LIVE, Ref
from service.core.tensors import Tensor
from service.core.waiting import until
from service.models.registry import ModelState, Registry, heaviest
from service.models.servable import Servable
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


class Callee(NamedTuple):
    """A loaded version. It stays usable even if its model changes meanwhile."""

    name: str
    version: int
    servable: Servable
    triton_config: TritonConfig

    def note_use(self, ref: Ref, when: float) -> None:
        self.servable.note_use(when)
        if ref.selector != LIVE:
            self.servable.last_pinned = when


class Reply(NamedTuple):
    # Without those that the model left out.
    outputs: dict[str, Tensor]
    devices: tuple[str, ...]
    fallback: Fallback | None = None


def triton_ref(name: str, version: int) -> Ref:
    """Triton writes -1 for the version that a caller gets without naming one."""
    return Ref(name, LIVE if version == -1 else version)


class ModelCalls:
    """Tensors have the shapes that Triton's clients use. Used on the event loop only."""

    def __init__(self, registry: Registry, source: Source) -> None:
        self._registry, self._source = registry, source

    def loaded(self, ref: Ref) -> Callee | None:
        try:
            state, version = self._resolve(ref)
        except NotFound:
            return None
        servable = state.loaded.get(version)
        return None if servable is None else Callee(ref.name, version, servable, state.triton_config(version))

    def triton_config(self, ref: Ref) -> TritonConfig:
        state, version = self._resolve(ref)
        return state.triton_config(version)

    def why_unusable(self, ref: Ref) -> str | None:
        """What is known against the version itself, apart from the models that it depends on."""
        try:
            state, version = self._resolve(ref)
        except NotFound as error:
            return error.cause
        if state.record.unloaded:
            return "it has been unloaded"
        if (servable := state.loaded.get(version)) is not None:
            return None if servable.depends_on else servable.failure
        return state.failures[version][0].message if version in state.failures else None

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
        return Callee(ref.name, version, servable, self._registry.get(ref).triton_config(version))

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
        callee.note_use(ref, time.perf_counter())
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
        try:
            reply, status = await self._answer(callee, inputs, outputs, deadline, is_gone), 200
        except Exception as error:
            status = status_of(error)
            raise
        finally:
            _depth.reset(token)
            callee.servable.meter.answered(status, (started,), time.perf_counter())
        return reply

    async def _answer(
        self,
        callee: Callee,
        inputs: dict[str, Tensor],
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply:
        _, _, servable, triton_config = callee
        signature = servable.signature
        names, known = outputs or triton_config.outputs or signature.output_names, signature.output_by_name
        for name in names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
        shapes = Shapes(triton_config, signature, {name: array.shape for name, array in inputs.items()}, as_triton=True)
        answer = await servable.predict(shapes.feeds(inputs, passed_input), names, deadline, is_gone)
        values = {
            name: shapes.shown(name, as_tensor(value, known[name].classes) if known[name].classes else value)
            for name, value in zip(names, answer.outputs, strict=True)
            if value is not None
        }
        return Reply(values, answer.devices, answer.fallback)

    def _resolve(self, ref: Ref) -> tuple[ModelState, int]:
        """A canary gets no share of these calls, since its rollout would not see how they went."""
        state = self._registry.get(ref)
        weights = state.weights(ref.selector)
        return state, heaviest(weights) if len(weights) > 1 else next(iter(weights))
