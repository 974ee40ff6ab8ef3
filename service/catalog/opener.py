"""Makes the servable of a record's version, and knows which loaded ones a new record can go on using."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from service.catalog import changes
from service.catalog.loader import Loader, Sessions
from service.core import logs
from service.core.errors import Unavailable
from service.core.settings import VERSION_SETTINGS, Settings
from service.core.state import fitting
from service.core.tensors import Signature
from service.models.onnx import OnnxServable
from service.models.placement import same_pool
from service.models.registry import Registry
from service.models.servable import Servable
from service.scheduling.runner import Resources, Runner
from service.schemas.tasks import TASK_SETTINGS
from service.store.records import ModelRecord
from service.telemetry.collection import Metrics

# A version that could answer, but is not in the registry yet.
Opened: TypeAlias = Sessions | Servable


@dataclass(eq=False)
class Opener:
    _loader: Loader
    _registry: Registry
    _resources: Resources
    _metrics: Metrics
    _defaults: Settings
    # How to open each kind but ONNX. Only a server with a Triton repository can open Python models.
    kinds: dict[str, Callable[[ModelRecord, int], Awaitable[Servable]]] = field(default_factory=dict)

    def settings(self, record: ModelRecord, number: int | None = None, signature: Signature | None = None) -> Settings:
        """Returns the effective settings. With a signature, the default `state` keeps only the pairs that fit it."""
        own = {} if number is None else record.versions[number].settings
        if signature is not None:
            own = {"state": fitting(self._defaults.state, signature)} | own
        return self._defaults.model_copy(update=record.settings | own)

    def affected(self, current: ModelRecord, wanted: ModelRecord) -> set[int]:
        """Returns the versions that must load for a change to go ahead. Those that it does not touch are left out."""
        numbers = {number for number in wanted.versions if not changes.has_same_files(current, wanted, number)}
        numbers |= newly_named(current.aliases, wanted)
        if not same_pool(self.settings(current), self.settings(wanted), self._loader.hardware):
            numbers |= wanted.aliased
        return self.missing(wanted, numbers)

    def missing(self, record: ModelRecord, numbers: Collection[int]) -> set[int]:
        """Those of the versions that must be opened before the record takes effect."""
        return {number for number in numbers if not self._reusable(record, number)}

    def free_room(self, record: ModelRecord, number: int) -> AbstractAsyncContextManager[bool]:
        """The block gets whether the version fits without unloading another."""
        if record.kind == "ensemble":
            return nullcontext(True)
        return self._loader.free_room(record.versions[number].content, self.settings(record, number))

    async def open_all(self, record: ModelRecord, numbers: Collection[int]) -> dict[int, Opened]:
        return {number: await self.open(record, number) for number in sorted(numbers)}

    async def open(self, record: ModelRecord, number: int, in_background: bool = False) -> Opened:
        if number not in record.versions:
            raise Unavailable("model_unavailable", "the version has been deleted; use another")
        content, settings_for = record.versions[number].content, partial(self.settings, record, number)
        if content.kind != "onnx":
            if content.kind not in self.kinds:
                raise Unavailable("model_unavailable", "it is no ONNX model; name its folder with --triton-repository")
            return await self.kinds[content.kind](record, number)
        if (twin := self._twin(record, number)) is not None:
            return await self._loader.with_task(
                content, twin.analysis, twin.pool, settings_for(twin.analysis.signature)
            )
        return await self._loader.open(record.name, content, settings_for, in_background)

    def servable(self, record: ModelRecord, number: int, opened: Opened) -> Servable:
        if isinstance(opened, Sessions):
            meter = self._metrics.meter(record.name, number)
            settings = self.settings(record, number, opened.analysis.signature)
            runner = Runner(record.name, number, opened.analysis, opened.pool, settings, meter, self._resources)
            opened = OnnxServable(runner, opened.task)
        logs.info("version loaded", model=record.name, version=number, devices=opened.devices)
        return opened

    def carried_over(self, record: ModelRecord, number: int) -> Servable | None:
        """Returns the loaded version with the record's settings, or None if it would have to be opened again."""
        servable = self._reusable(record, number)
        # The settings of the other kinds change only with their configuration, and so with their content.
        if not isinstance(servable, OnnxServable):
            return servable
        settings = self.settings(record, number, servable.analysis.signature)
        # A servable reads the version's settings only when it is created, so a change needs a new one.
        if any(getattr(settings, key) != getattr(servable.settings, key) for key in VERSION_SETTINGS):
            servable = self.servable(record, number, Sessions(servable.analysis, servable.pool, servable.task))
        servable.change_limits(settings)
        return servable

    def _reusable(self, record: ModelRecord, number: int) -> Servable | None:
        state = self._registry.find(record.name)
        servable = state.loaded.get(number) if state else None
        if not (state and servable and changes.has_same_files(state.record, record, number)):
            return None
        if not isinstance(servable, OnnxServable):
            return servable
        return servable if same_pool(servable.settings, self.settings(record, number), self._loader.hardware) else None

    def _twin(self, record: ModelRecord, number: int) -> OnnxServable | None:
        """Returns a loaded version that differs from this one only in its task, so that they can share sessions."""
        state = self._registry.find(record.name)
        for other in state.loaded.keys() & record.versions.keys() if state else ():
            servable = self._reusable(record, other)
            if isinstance(servable, OnnxServable) and record.versions[other].content == record.versions[number].content:
                settings = self.settings(record, number, servable.analysis.signature)
                changed = {key for key, value in settings if value != getattr(servable.settings, key)}
                if changed and changed <= TASK_SETTINGS:
                    return servable
        return None


def newly_named(aliases: Mapping[str, Mapping[int, float]], record: ModelRecord) -> set[int]:
    return {n for alias, weights in record.aliases.items() for n in weights if n not in aliases.get(alias, {})}
