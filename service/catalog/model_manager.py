"""Keeps the registry in step with the store: loads and warms new versions, publishes them, and drops old ones."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias
from weakref import WeakValueDictionary

from service.catalog import changes, receipts
from service.catalog.loader import Loader, Opened
from service.catalog.rollouts import transitions
from service.catalog.task_checks import Tasks
from service.core import logs
from service.core.errors import Conflict, ServiceError, Unavailable, as_service_error
from service.core.names import LIVE, Ref
from service.core.settings import VERSION_SETTINGS, Settings
from service.core.state import fitting
from service.core.tally import Tally
from service.core.tensors import Signature
from service.models.onnx import OnnxServable
from service.models.placement import same_pool
from service.models.registry import FailedRevision, ModelState, Registry
from service.models.servable import Servable
from service.scheduling.runner import Resources, Runner
from service.schemas.tasks import TASK_SETTINGS
from service.store.records import ModelRecord
from service.store.store import Blobs, Store, is_damage, is_outage
from service.telemetry.collection import Metrics

# For this long, a version that failed to load answers with the same error without another try.
RETRY_SECONDS = 10

# May refuse a change, given the record before and after. It runs under the model's lock.
Check: TypeAlias = Callable[[ModelRecord, ModelRecord], Awaitable[None]]


@dataclass(eq=False)
class ModelManager:
    _store: Store
    _loader: Loader
    tasks: Tasks
    _registry: Registry
    _resources: Resources
    _metrics: Metrics
    _defaults: Settings
    _idle_seconds: float
    # Lets the server's other workers apply a change before it is acknowledged.
    _announce: Callable[[str], Awaitable[object]]
    _locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    # Set when some files may no longer belong to any version.
    has_garbage = False

    def settings(self, record: ModelRecord, number: int | None = None, signature: Signature | None = None) -> Settings:
        """Returns the effective settings. With a signature, the default `state` keeps only the pairs that fit it."""
        own = {} if number is None else record.versions[number].settings
        if signature is not None:
            own = {"state": fitting(self._defaults.state, signature)} | own
        return self._defaults.model_copy(update=record.settings | own)

    def why_stale(self, name: str) -> str | None:
        """Why this process goes on serving the model as it was before a change in the store."""
        return refusal.error.message if (refusal := self._refusal(name)) else None

    async def change(
        self,
        name: str,
        transform: Callable[[ModelRecord], ModelRecord],
        alters_model: bool = True,
        check: Check | None = None,
    ) -> tuple[ModelRecord, ModelRecord]:
        """Commits a change, and returns the record before and after. If it fails to load, nothing changes."""

        def checked(record: ModelRecord) -> ModelRecord:
            if alters_model:
                changes.require_writable(record)
            return transitions.settle(transform(transitions.settle(record)))

        before, after = await self._change(name, checked, self._catch_up, check)
        await self._announce(name)
        return before, after

    async def mirror(self, name: str, transform: Callable[[ModelRecord], ModelRecord]) -> ModelRecord:
        """Like `change`, but on the store's copy of a Triton repository's model. Returns the new record."""
        _, after = await self._change(name, transform, self._store.read_mirrored)
        await self.refresh(name)
        await self._announce(name)
        return after

    async def _change(
        self,
        name: str,
        transform: Callable[[ModelRecord], ModelRecord],
        read: Callable[[str], Awaitable[ModelRecord]],
        check: Check | None = None,
    ) -> tuple[ModelRecord, ModelRecord]:
        async with self._lock(name):
            while True:
                current = await read(name)
                wanted = receipts.apply_once(transform, current)
                wanted = changes.prune(wanted, self.settings(wanted).keep_versions)
                if wanted == current:
                    return current, current
                wanted = wanted.model_copy(update={"revision": current.revision + 1})
                for number in wanted.versions.keys() - current.versions.keys():
                    await self.tasks.check(wanted.versions[number], self.settings(wanted, number), current)
                if check is not None:
                    await check(current, wanted)
                opened = await self._open_all(wanted, self._affected(current, wanted))
                if await self._store.commit(wanted, current):
                    logs.info("model changed", model=name, revision=wanted.revision, **changes.summary(current, wanted))
                    transitions.log(current, wanted)
                    if self._refusal(name):
                        # The record may still name the version that failed here, which must not get the traffic.
                        with contextlib.suppress(Unavailable):
                            await self._take_over(wanted, opened)
                    else:
                        self._publish(wanted, opened)
                    self.has_garbage |= not all(changes.has_same_files(current, wanted, n) for n in current.versions)
                    return current, wanted

    async def refresh(self, name: str) -> ModelRecord:
        """Returns the stored record, after applying any change that another process has made."""
        record = await self._store.read(name)
        if not self.is_behind(record):
            return record
        async with self._lock(name):
            return await self._catch_up(name)

    def is_behind(self, record: ModelRecord) -> bool:
        if (known := self._registry.record(record.name)) is None:
            return bool(record.versions)
        return known.revision < record.revision or known.repository != record.repository

    async def load(self, name: str, version: int, in_background: bool = False) -> Servable:
        """Returns the version's servable, loading it if needed. Raises Unavailable if it cannot be loaded."""
        async with self._lock(name):
            # Callers that waited for the same load need not each read the store.
            if (known := self._registry.find(name)) is not None and version in known.loaded:
                return known.loaded[version]
            record = await self._catch_up(name)
            state = self._having(name, version)
            changes.require_not_unloaded(record)
            if version in state.loaded:
                return state.loaded[version]
            error, when = state.failures.get(version, (None, 0))
            if error is None or _is_due(when):
                try:
                    opened = await self._open(record, version, in_background)
                except (ServiceError, OSError) as failure:
                    if is_outage(error := _as_error(failure)):
                        raise error from None
                    # Another replica may have deleted the version, and its files with it.
                    await self._catch_up(name)
                    self._fail(self._having(name, version), version, error)
                else:
                    state.failures.pop(version, None)
                    state.loaded[version] = servable = self._servable(record, version, opened)
                    self._loader.make_room(name, spared=[version])
                    return servable
            code = "device_unavailable" if isinstance(error, Conflict) else "model_unavailable"
            raise error.within(f"{name}:{version} cannot be loaded:", kind=Unavailable, code=code)

    async def warm(self, name: str, alias: str | None = None) -> None:
        """Loads the versions that this alias names, or that any alias names, as far as the budget has room."""
        if (state := self._registry.find(name)) is None:
            return
        named = set(state.aliases.get(alias, ())) if alias else state.aliased
        for number in sorted(named - state.loaded.keys()):
            # A failed load is logged and kept for /readyz, and an outage is the store watcher's to report.
            with contextlib.suppress(ServiceError):
                record = await self._store.read(name)
                if number not in record.versions or record.unloaded:
                    continue
                content, settings = record.versions[number].content, self.settings(record, number)
                async with self._loader.free_room(content, settings) as fits:
                    if fits:
                        await self.load(name, number, in_background=True)
                if not fits and number in state.failures and _is_due(state.failures[number][1]):
                    # It will be tried on its next use. Until then, an old failure must not keep the server unready.
                    del state.failures[number]

    async def fetch(self, blobs: Blobs, record: ModelRecord, number: int) -> dict[str, Path]:
        """Returns a version's files after checking their digests, for any use but serving."""
        content = record.versions[number].content
        try:
            await blobs.fetch_assets(content)
            return await blobs.fetch(content.digests)
        except Unavailable as error:
            if not is_damage(error):
                raise
            await self.refresh(record.name)
            state = self._having(record.name, number)
            self._fail(state, number, _as_error(error))
            raise

    def retry_failed(self, name: str) -> None:
        """Lets the next use try again at once, since the cause may have been mended."""
        if (state := self._registry.find(name)) is not None:
            state.failures = {number: (error, -math.inf) for number, (error, _) in state.failures.items()}
            state.refusal = state.refusal and state.refusal._replace(when=-math.inf)

    def due_for_retry(self) -> set[str]:
        """Returns the models whose failed loads are worth retrying now. A damaged file is not."""
        failures = [(each.name, each.refusal.error, each.refusal.when) for each in self._registry if each.refusal]
        for each in self._registry:
            if each.failures:
                failures += [(each.name, *each.failures[n]) for n in each.aliased & each.failures.keys()]
        return {name for name, error, when in failures if _is_due(when) and not is_damage(error)}

    async def tidy(self) -> None:
        for state in self._registry:
            self._unload_idle(state)
        await self._loader.keep_gpu_budgets()
        await self._loader.return_memory()

    def unload(self, name: str, number: int) -> None:
        """Unloads a version. Its next use loads it again, or reports why it cannot."""
        if self._registry.unload(name, number):
            logs.info("version unloaded", model=name, version=number)

    def live_problems(self) -> list[str]:
        problems = []
        for state in self._registry:
            if state.refusal and isinstance(state.refusal.error, Conflict):
                problems.append(f"{state.name}: {state.refusal.error.message}")
            for number in state.aliases[LIVE]:
                servable = state.loaded.get(number)
                failure = state.failures.get(number)
                # A damaged file fails on every replica alike, and taking them all out would help nobody.
                is_local = failure is not None and isinstance(failure[0], Conflict)
                reason = servable.failure if servable else failure[0].message if failure and is_local else None
                if reason is not None:
                    problems.append(f"{state.name}:{number}: {reason}")
        return problems

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _having(self, name: str, version: int) -> ModelState:
        state = self._registry.get(Ref(name, version))
        state.weights(version)
        return state

    def _fail(self, state: ModelState, number: int, error: ServiceError) -> None:
        logs.error("version cannot be loaded", model=state.name, version=number, reason=error.message)
        if number not in state.loaded:
            state.failures[number] = (error, time.monotonic())

    def _unload_idle(self, state: ModelState) -> None:
        """Unloads the versions that no alias names and that nobody has lately requested by number."""
        for number in state.loaded.keys() - state.aliased:
            if time.perf_counter() - state.loaded[number].last_pinned > self._idle_seconds:
                del state.loaded[number]
                logs.info("version unloaded", model=state.name, version=number)

    async def _catch_up(self, name: str) -> ModelRecord:
        record = await self._store.read(name)
        refusal = self._refusal(name)
        is_refused = refusal and refusal.revision == record.revision and not _is_due(refusal.when)
        if self.is_behind(record) and not is_refused:
            await self._take_over(record, {})
        return record

    async def _take_over(self, record: ModelRecord, opened: dict[int, Opened]) -> None:
        """Serves a stored record, or goes on as before if what it needs does not load."""
        state = self._registry.find(record.name)
        # A model with nothing loaded has no traffic to protect, and loads on first use.
        if state is None or not state.loaded or record.unloaded:
            self._publish(record, opened)
            return
        needed = _newly_named(state.aliases, record) | (record.aliased & state.loaded.keys())
        missing = [number for number in needed - opened.keys() if not self._reusable(record, number)]
        try:
            self._publish(record, opened | await self._open_all(record, missing))
        except (ServiceError, OSError) as failure:
            error = _as_error(failure)
            moved = [alias for alias, weights in state.aliases.items() if record.aliases.get(alias) != weights]
            stale = {number for alias in moved or [LIVE] for number in state.aliases[alias]}
            # An outage may be over at the next try.
            when = -math.inf if is_outage(error) else time.monotonic()
            self._set_refusal(state, FailedRevision(record.revision, error, when, stale))
            if is_outage(error):
                raise _as_error(error) from None
            # The aliases stay as they were, but new versions can be asked for by number.
            state.versions = {*state.versions, *record.versions}
            logs.error("a change in the store was not taken over", model=record.name, reason=error.message)

    def _refusal(self, name: str) -> FailedRevision | None:
        return state.refusal if (state := self._registry.find(name)) else None

    def _set_refusal(self, state: ModelState, refusal: FailedRevision | None) -> None:
        for each, is_stale in ((state.refusal, 0), (refusal, 1)):
            for number in each.stale if each else ():
                self._metrics.meter(state.name, number).stale = is_stale
        state.refusal = refusal

    def _affected(self, current: ModelRecord, wanted: ModelRecord) -> set[int]:
        """Returns the versions that must load for a change to go ahead. Those that it does not touch are left out."""
        numbers = {number for number in wanted.versions if not changes.has_same_files(current, wanted, number)}
        numbers |= _newly_named(current.aliases, wanted)
        if not same_pool(self.settings(current), self.settings(wanted), self._loader.hardware):
            numbers |= wanted.aliased
        return {number for number in numbers if not self._reusable(wanted, number)}

    def _reusable(self, record: ModelRecord, number: int) -> OnnxServable | None:
        state = self._registry.find(record.name)
        servable = state.loaded.get(number) if state else None
        if not (state and isinstance(servable, OnnxServable) and changes.has_same_files(state.record, record, number)):
            return None
        return servable if same_pool(servable.settings, self.settings(record, number), self._loader.hardware) else None

    async def _open_all(self, record: ModelRecord, numbers: Collection[int]) -> dict[int, Opened]:
        return {number: await self._open(record, number) for number in sorted(numbers)}

    async def _open(self, record: ModelRecord, number: int, in_background: bool = False) -> Opened:
        if number not in record.versions:
            raise Unavailable("model_unavailable", "the version has been deleted; use another")
        content, settings_for = record.versions[number].content, partial(self.settings, record, number)
        if (twin := self._twin(record, number)) is not None:
            return await self._loader.with_task(
                content, twin.analysis, twin.pool, settings_for(twin.analysis.signature)
            )
        return await self._loader.open(record.name, content, settings_for, in_background)

    def _twin(self, record: ModelRecord, number: int) -> OnnxServable | None:
        """Returns a loaded version that differs from this one only in its task, so that they can share sessions."""
        state = self._registry.find(record.name)
        for other in state.loaded.keys() & record.versions.keys() if state else ():
            servable = self._reusable(record, other)
            if servable is not None and record.versions[other].content == record.versions[number].content:
                settings = self.settings(record, number, servable.analysis.signature)
                changed = {key for key, value in settings if value != getattr(servable.settings, key)}
                if changed and changed <= TASK_SETTINGS:
                    return servable
        return None

    def _publish(self, record: ModelRecord, opened: dict[int, Opened]) -> None:
        previous = self._registry.find(record.name)
        state = ModelState(record, frozenset(record.versions), self.settings(record).timeout_ms)
        state.tally = _tally(record, previous)
        if record.unloaded:
            opened = {}
        for number in () if record.unloaded else record.versions:
            if number in opened:
                state.loaded[number] = self._servable(record, number, opened[number])
            elif (servable := self._reusable(record, number)) is not None:
                settings = self.settings(record, number, servable.analysis.signature)
                # A servable reads the version's settings only when it is created, so a change needs a new one.
                if any(getattr(settings, key) != getattr(servable.settings, key) for key in VERSION_SETTINGS):
                    servable = self._servable(record, number, Opened(servable.analysis, servable.pool, servable.task))
                servable.change_limits(settings)
                state.loaded[number] = servable
            elif previous is not None and number in previous.failures:
                state.failures[number] = previous.failures[number]
        for number in opened.keys() - record.aliased:
            state.loaded[number].last_pinned = time.perf_counter()
        self._unload_idle(state)
        self._registry.put(state)
        if opened:
            self._loader.make_room(record.name, spared=opened.keys())
        if previous is not None:
            self._set_refusal(previous, None)
        self.retry_failed(record.name)
        self._metrics.retain(record.name, record.versions)

    def _servable(self, record: ModelRecord, number: int, opened: Opened) -> OnnxServable:
        logs.info("version loaded", model=record.name, version=number, devices=opened.pool.devices)
        meter = self._metrics.meter(record.name, number)
        settings = self.settings(record, number, opened.analysis.signature)
        runner = Runner(record.name, number, opened.analysis, opened.pool, settings, meter, self._resources)
        return OnnxServable(runner, opened.task)


def _newly_named(aliases: Mapping[str, Mapping[int, float]], record: ModelRecord) -> set[int]:
    return {n for alias, weights in record.aliases.items() for n in weights if n not in aliases.get(alias, {})}


def _tally(record: ModelRecord, previous: ModelState | None) -> Tally | None:
    """Each step of a rollout gets a new tally, which it keeps through other changes to the model."""
    if (rollout := record.running_rollout) is None:
        return None
    return previous.tally if previous and previous.record.running_rollout == rollout else Tally()


def _is_due(failed: float) -> bool:
    return time.monotonic() - failed > RETRY_SECONDS


def _as_error(failure: ServiceError | OSError) -> ServiceError:
    if isinstance(failure, OSError):
        return as_service_error(failure)
    # Copy the error, since it is stored and its traceback would keep the failed attempt's sessions alive.
    return failure.within()
