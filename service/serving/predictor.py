"""A prediction, from a ref to an answer, for any transport."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from service.errors import NotFound, ServiceError
from service.names import Ref, parse_ref
from service.serving.batcher import Batcher, deadline_passed
from service.serving.observer import Meter, Observer
from service.serving.registry import Registry

_Item = TypeVar("_Item")


class Source(Protocol):
    """Where models come from when the registry does not have them at hand."""

    async def refresh(self, name: str) -> object: ...

    async def load(self, name: str, version: int) -> Batcher: ...


@dataclass(slots=True)
class Call:
    """One request. It learns its version as it goes, so that even a failure is counted in the right place."""

    started: float
    meter: Meter
    model: str = ""
    version: int = 0


@dataclass(slots=True)
class Dealt(Generic[_Item]):
    """The requests that fall to one version. It has no batcher unless it is loaded."""

    model: str
    version: int
    batcher: Batcher | None
    items: list[_Item]


class Predictor:
    def __init__(self, registry: Registry, source: Source, observer: Observer, default_model: str | None) -> None:
        self._registry = registry
        self._source = source
        self._observer = observer
        self._default_model = default_model

    def ref(self, model: str | None) -> Ref:
        return parse_ref((self._default_model or self._registry.only_model()) if model is None else model)

    async def lease(self, call: Call, model: str | None, timeout_ms: float | None, drawn: int = 0) -> Batcher:
        """The batcher of the version that answers this call. It stays usable whatever changes meanwhile."""
        ref = self.ref(model)
        try:
            batcher = self._choose(call, ref, drawn)
        except NotFound:
            batcher = None
        if batcher is None:
            if timeout_ms is None and (deployment := self._registry.find(ref.name)) is not None:
                timeout_ms = deployment.timeout_ms
            remaining = None if timeout_ms is None else call.started + timeout_ms / 1000 - time.perf_counter()
            try:
                async with asyncio.timeout(remaining):
                    batcher = await self._fetch(call, ref)
            except TimeoutError:
                raise deadline_passed() from None
        _note_use(batcher, ref, call.started)
        return batcher

    def loaded(self, call: Call, model: str | None) -> Batcher | None:
        """As `lease`, if the version is at hand."""
        try:
            return self._choose(call, self.ref(model))
        except ServiceError:
            return None

    def deal(self, model: str | None, items: list[_Item], now: float) -> list[Dealt[_Item]]:
        """As `loaded`, for several requests with one ref. Nothing is dealt for a ref that is not known here."""
        try:
            ref = self.ref(model)
            deployment = self._registry.get(ref)
            weights = deployment.weights(ref.selector)
        except ServiceError:
            return []
        shares = dict.fromkeys(weights, items)
        if len(weights) > 1:
            shares = defaultdict(list)
            for version, item in zip(random.choices([*weights], [*weights.values()], k=len(items)), items, strict=True):
                shares[version].append(item)
        dealt = []
        for version, share in shares.items():
            if (batcher := deployment.loaded.get(version)) is not None:
                _note_use(batcher, ref, now)
            dealt.append(Dealt(ref.name, version, batcher, share))
        return dealt

    def renew(self, call: Call, name: str, version: int, held: Batcher) -> Batcher:
        """The version's present batcher, with its present settings; if it has none any more, the one that is held."""
        deployment = self._registry.find(name)
        batcher = deployment.loaded.get(version, held) if deployment else held
        # A Triton repository can put another model under the same number, which the sequence's state may not fit.
        if batcher is not held and (batcher.verdict, batcher.settings.state) != (held.verdict, held.settings.state):
            batcher = held
        call.model, call.version, call.meter = name, version, batcher.meter
        batcher.last_pinned = batcher.pool.last_used = call.started
        return batcher

    def _choose(self, call: Call, ref: Ref, drawn: int = 0) -> Batcher | None:
        deployment = self._registry.get(ref)
        call.model, call.version = ref.name, drawn if drawn in deployment.versions else deployment.draw(ref.selector)
        call.meter = self._observer.meter(ref.name, call.version)
        return deployment.loaded.get(call.version)

    async def _fetch(self, call: Call, ref: Ref) -> Batcher:
        # Shielded: one caller's deadline must not abort a load that others wait for.
        if call.version:
            # The version may be deleted before it loads, once the alias has moved on.
            with contextlib.suppress(NotFound):
                return await asyncio.shield(self._source.load(ref.name, call.version))
        await asyncio.shield(self._source.refresh(ref.name))
        return self._choose(call, ref) or await asyncio.shield(self._source.load(ref.name, call.version))


def _note_use(batcher: Batcher, ref: Ref, now: float) -> None:
    batcher.pool.last_used = now
    if type(ref.selector) is int:
        batcher.last_pinned = now
