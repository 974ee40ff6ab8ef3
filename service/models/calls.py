"""The one way in which a model calls another: an ensemble's step, or a Python model's own request."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from service.codecs.inputs import checked_feeds
from service.codecs.oip.classification import as_tensor
from service.core.errors import Invalid, quote, suggest
from service.core.names import LIVE, Ref
from service.core.tensors import Tensor
from service.models.registry import Registry, heaviest
from service.models.servable import Servable
from service.schemas.triton_config import TritonConfig

# How many calls may be inside each other. It also ends Python models that call each other in a circle.
MOST_NESTING = 8

_depth = ContextVar("depth", default=0)


class Source(Protocol):
    """Supplies the models that the registry does not know or has not loaded."""

    async def refresh(self, name: str) -> object: ...

    async def load(self, name: str, version: int) -> Servable: ...


class Callee(NamedTuple):
    """A loaded version. It stays usable even if its model changes meanwhile."""

    name: str
    version: int
    servable: Servable
    triton_config: TritonConfig


class Reply(NamedTuple):
    outputs: dict[str, Tensor]
    devices: tuple[str, ...]


def triton_ref(name: str, version: int) -> Ref:
    """Triton writes -1 for the version that a caller gets without naming one."""
    return Ref(name, LIVE if version == -1 else version)


class ModelCalls:
    """Used on the event loop only."""

    def __init__(self, registry: Registry, source: Source) -> None:
        self._registry, self._source = registry, source

    async def acquire(self, ref: Ref) -> Callee:
        """Returns the version, loading it if needed."""
        if self._registry.find(ref.name) is None:
            await asyncio.shield(self._source.refresh(ref.name))
        state = self._registry.get(ref)
        version = heaviest(state.weights(ref.selector))
        servable = state.loaded.get(version) or await asyncio.shield(self._source.load(ref.name, version))
        return Callee(ref.name, version, servable, self._registry.get(ref).triton_config(version))

    async def infer(
        self,
        ref: Ref,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply:
        """Calls a model with tensors in the shapes that Triton's clients use. No `outputs` means all of them.

        Await it in a copy of the outer request's `contextvars` context. Raises a ServiceError, or CallerGone.
        """
        if _depth.get() >= MOST_NESTING:
            raise Invalid("nested_too_deeply", f"models call each other over {MOST_NESTING} deep; remove the circle")
        _, _, servable, config = await self.acquire(ref)
        signature, started = servable.signature, time.perf_counter()
        names, known = tuple(outputs) or config.outputs or signature.output_names, signature.output_by_name
        for name in names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
        feeds = checked_feeds(dict(inputs), signature, lambda array, spec: config.fed(spec.name, array))
        servable.note_use(started)
        token = _depth.set(_depth.get() + 1)
        try:
            answer = await servable.predict(feeds, names, deadline, is_gone)
        finally:
            _depth.reset(token)
        servable.meter.answered(200, [started], time.perf_counter())
        values = {
            name: config.shown(name, as_tensor(value, known[name].classes) if known[name].classes else value)
            for name, value in zip(names, answer.outputs, strict=True)
            if value is not None
        }
        return Reply(values, answer.devices)
