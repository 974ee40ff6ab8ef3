"""Chooses the version that answers a call, and has it loaded."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

from service.core.errors import NotFound, ServiceError
from service.core.names import LIVE, Ref, parse_ref
from service.core.waiting import until
from service.inference.call import Call, Prediction
from service.inference.traffic_split import choose_versions
from service.models.calls import Source
from service.models.onnx import OnnxServable
from service.models.registry import ModelState, Registry, heaviest
from service.models.servable import Servable
from service.telemetry.collection import Metrics


class Router:
    """Chooses once for each call. Choosing again would shift an alias's traffic to its quickest version."""

    def __init__(self, registry: Registry, source: Source, metrics: Metrics, default_model: str | None) -> None:
        self._registry = registry
        self._source = source
        self._metrics = metrics
        self._default_model = default_model

    def ref(self, model: str | None) -> Ref:
        return parse_ref((self._default_model or self._registry.only_model()) if model is None else model)

    def with_usable_remedy(self, call: Call[Any], error: Exception) -> Exception:
        return self._registry.with_usable_remedy(call.model, error) if isinstance(error, ServiceError) else error

    def names_live(self, model: str | None) -> bool:
        """For a ref that has been resolved already."""
        ref = model or self._default_model
        return ref is None or parse_ref(ref).selector == LIVE

    def only_reads_sequence(self, model: str | None) -> bool:
        """Whether it is a Python model or an ensemble that keeps no sequences. Its code may still use their ids."""
        with contextlib.suppress(NotFound):
            state = self._registry.get(ref := self.ref(model))
            if state.record.kind != "onnx":
                version = heaviest(state.weights(ref.selector))
                if (servable := state.loaded.get(version)) is not None:
                    return not servable.keeps_sequences
                # Waiting for the load could change the order of turns.
                return state.record.kind == "python" and "sequence_batching" not in state.triton_config(version).config
        return False

    def split(self, group: list[Prediction[Any]]) -> list[tuple[Servable | None, list[Prediction[Any]]]]:
        """Chooses for new predictions that share a ref, and groups them by servable. None is for one not loaded."""
        try:
            ref = self.ref(group[0].model)
            state = self._registry.get(ref)
            weights = state.weights(ref.selector)
        except ServiceError:
            return [(None, group)]
        shares: dict[int, list[Prediction[Any]]]
        if len(weights) == 1:
            shares = {next(iter(weights)): group}
        else:
            shares = defaultdict(list)
            keys = [prediction.call.routing_key for prediction in group]
            for prediction, version in zip(group, choose_versions(ref.name, weights, keys), strict=True):
                shares[version].append(prediction)
        found = []
        for version, share in shares.items():
            name, meter = ref.name, self._metrics.meter(ref.name, version)
            for prediction in share:
                call = prediction.call
                call.model, call.version, call.meter = name, version, meter
            found.append((_used(state.loaded.get(version), ref, call), share))
        return found

    def loaded(self, call: Call[Any], ref: Ref) -> Servable | None:
        """Chooses the call's version and returns its servable, or None if it is unknown or not loaded."""
        with contextlib.suppress(NotFound):
            return self._choose(ref, call).loaded.get(call.version)
        return None

    async def acquire(self, call: Call[Any], model: str | None, timeout_ms: float | None) -> Servable:
        """Returns the call's version, loading it if needed. It stays usable even if the model changes meanwhile."""
        ref = self.ref(model)
        if (servable := self.loaded(call, ref)) is None:
            if timeout_ms is None and (state := self._registry.find(ref.name)) is not None:
                timeout_ms = state.timeout_ms
            call.enter("load")
            servable = await until(timeout_ms and call.started + timeout_ms / 1000, self._load(call, ref))
        _used(servable, ref, call)
        return servable

    def renew(self, call: Call[Any], name: str, version: int, held: Servable) -> Servable:
        """Returns a sequence's version with its current settings, or `held` if that version has been unloaded."""
        state = self._registry.find(name)
        servable = state.loaded.get(version, held) if state else held
        # A Triton repository can put another model under the same number, which the sequence's state may not fit.
        if servable is not held and _identity(servable) != _identity(held):
            servable = held
        call.model, call.version, call.meter = name, version, servable.meter
        _used(servable, Ref(name, version), call)
        return servable

    def _choose(self, ref: Ref, call: Call[Any]) -> ModelState:
        state = self._registry.get(ref)
        weights = state.weights(ref.selector)
        if call.version not in state.versions:
            (version,) = choose_versions(ref.name, weights, [call.routing_key]) if len(weights) > 1 else weights
            call.model, call.version, call.meter = ref.name, version, self._metrics.meter(ref.name, version)
        return state

    async def _load(self, call: Call[Any], ref: Ref) -> Servable:
        # Shielded, since one caller's deadline must not abort a load that others wait for.
        if call.version:
            # The version may be deleted before it loads, once the alias has moved on.
            with contextlib.suppress(NotFound):
                return await asyncio.shield(self._source.load(ref.name, call.version))
        await asyncio.shield(self._source.refresh(ref.name))
        try:
            servable = self._choose(ref, call).loaded.get(call.version)
        except NotFound as error:
            raise await self._source.explained(ref.name, error) from None
        return servable or await asyncio.shield(self._source.load(ref.name, call.version))


def _identity(servable: Servable) -> object:
    """What a sequence's state depends on."""
    return servable.analysis if isinstance(servable, OnnxServable) else servable.signature, servable.settings.state


def _used(servable: Servable | None, ref: Ref, call: Call[Any]) -> Servable | None:
    if servable is not None:
        servable.note_use(call.started)
        if type(ref.selector) is int:
            servable.last_pinned = call.started
    return servable
