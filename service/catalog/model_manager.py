"""Keeps the registry in step with the store: loads and warms new versions, publishes them, and drops old ones."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias
from weakref import WeakValueDictionary

from service.catalog import changes, receipts
from service.catalog.analyses import require_onnx
from service.catalog.loader import Loader
from service.catalog.opener import Opened, Opener, newly_named
from service.catalog.rollouts import transitions
from service.catalog.states import States, is_due
from service.catalog.task_checks import Tasks
from service.catalog.triton.left_out import LeftOut
from service.core import logs
from service.core.errors import Conflict, NotFound, ServiceError, Unavailable, as_service_error
from service.core.names import LIVE, Ref
from service.core.settings import Settings
from service.core.tensors import Signature
from service.models.calls import ModelCalls
from service.models.registry import FailedRevision, ModelState, Registry
from service.models.servable import Servable
from service.store.records import ModelRecord
from service.store.store import Blobs, Store, is_damage, is_outage

# May refuse a change, given the record before and after. It runs under the model's lock.
Check: TypeAlias = Callable[[ModelRecord, ModelRecord], Awaitable[None]]


@dataclass(eq=False)
class ModelManager:
    _store: Store
    _loader: Loader
    _opener: Opener
    states: States
    tasks: Tasks
    _registry: Registry
    _left_out: LeftOut
    # Lets the server's other workers apply a change before it is acknowledged.
    _announce: Callable[[str], Awaitable[object]]
    _locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    # Set when some files may no longer belong to any version.
    has_garbage = False

    def __post_init__(self) -> None:
        self.calls = ModelCalls(self._registry, self)

    def settings(self, record: ModelRecord, number: int | None = None, signature: Signature | None = None) -> Settings:
        return self._opener.settings(record, number, signature)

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
                opened = await self._opener.open_all(wanted, self._opener.affected(current, wanted))
                if await self._store.commit(wanted, current):
                    logs.info("model changed", model=name, revision=wanted.revision, **changes.summary(current, wanted))
                    transitions.log(current, wanted)
                    if self.states.refusal(name):
                        # The record may still name the version that failed here, which must not get the traffic.
                        with contextlib.suppress(Unavailable):
                            await self._take_over(wanted, opened)
                    else:
                        self.states.publish(wanted, opened)
                    self.has_garbage |= not all(changes.has_same_files(current, wanted, n) for n in current.versions)
                    return current, wanted

    async def refresh(self, name: str) -> ModelRecord:
        """Returns the stored record, after applying any change that another process has made."""
        record = await self._store.read(name)
        if not self.is_behind(record):
            return record
        async with self._lock(name):
            return await self._catch_up(name)

    async def explained(self, name: str, error: NotFound) -> NotFound:
        return await self._left_out.explained(name, error)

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
            if error is None or is_due(when):
                try:
                    opened = await self._opener.open(record, version, in_background)
                except (ServiceError, OSError) as failure:
                    if is_outage(error := _as_error(failure)):
                        raise error from None
                    # Another replica may have deleted the version, and its files with it.
                    await self._catch_up(name)
                    self.states.fail(self._having(name, version), version, error)
                else:
                    return self.states.add(state, record, version, opened)
            code = "device_unavailable" if isinstance(error, Conflict) else "model_unavailable"
            error = self._registry.with_usable_remedy(name, error)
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
                async with self._opener.free_room(record, number) as fits:
                    if fits:
                        await self.load(name, number, in_background=True)
                if not fits and number in state.failures and is_due(state.failures[number][1]):
                    # It will be tried on its next use. Until then, an old failure must not keep the server unready.
                    del state.failures[number]

    async def fetch(self, blobs: Blobs, record: ModelRecord, number: int) -> dict[str, Path]:
        """Returns a version's files after checking their digests, for any use but serving."""
        require_onnx(content := record.versions[number].content)
        try:
            await blobs.fetch_assets(content)
            return await blobs.fetch(content.digests)
        except Unavailable as error:
            if not is_damage(error):
                raise
            await self.refresh(record.name)
            state = self._having(record.name, number)
            self.states.fail(state, number, _as_error(error))
            raise self._registry.with_usable_remedy(record.name, error) from None

    async def tidy(self) -> None:
        self.states.unload_idle()
        await self._loader.keep_gpu_budgets()
        await self._loader.return_memory()

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _having(self, name: str, version: int) -> ModelState:
        state = self._registry.get(Ref(name, version))
        state.weights(version)
        return state

    async def _catch_up(self, name: str) -> ModelRecord:
        record = await self._store.read(name)
        refusal = self.states.refusal(name)
        is_refused = refusal and refusal.revision == record.revision and not is_due(refusal.when)
        if self.is_behind(record) and not is_refused:
            await self._take_over(record, {})
        return record

    async def _take_over(self, record: ModelRecord, opened: dict[int, Opened]) -> None:
        """Serves a stored record, or goes on as before if what it needs does not load."""
        state = self._registry.find(record.name)
        # A model with nothing loaded has no traffic to protect, and loads on first use.
        if state is None or not state.loaded or record.unloaded:
            self.states.publish(record, opened)
            return
        needed = newly_named(state.aliases, record) | (record.aliased & state.loaded.keys())
        missing = self._opener.missing(record, needed - opened.keys())
        try:
            self.states.publish(record, opened | await self._opener.open_all(record, missing))
        except (ServiceError, OSError) as failure:
            error = _as_error(failure)
            moved = [alias for alias, weights in state.aliases.items() if record.aliases.get(alias) != weights]
            stale = {number for alias in moved or [LIVE] for number in state.aliases[alias]}
            # An outage may be over at the next try.
            when = -math.inf if is_outage(error) else time.monotonic()
            self.states.set_refusal(state, FailedRevision(record.revision, error, when, stale))
            if is_outage(error):
                raise _as_error(error) from None
            # The aliases stay as they were, but new versions can be asked for by number.
            state.versions = {*state.versions, *record.versions}
            logs.error("a change in the store was not taken over", model=record.name, reason=error.message)


def _as_error(failure: ServiceError | OSError) -> ServiceError:
    if isinstance(failure, OSError):
        return as_service_error(failure)
    # Copy the error, since it is stored and its traceback would keep the failed attempt's sessions alive.
    return failure.within()
