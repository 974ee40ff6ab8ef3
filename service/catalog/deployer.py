"""Makes the registry follow the store: load and warm the new, publish it, and let go of the old."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from service import logs
from service.catalog import changes
from service.catalog.verdicts import Verdicts
from service.errors import Conflict, ServiceError, Unavailable
from service.names import LIVE, Ref
from service.runtime.session import Runtime
from service.serving.batcher import Batcher, Worker
from service.serving.observer import Observer
from service.serving.placement import POOL_SETTINGS, open_pool
from service.serving.pool import Pool
from service.serving.registry import Deployment, Registry
from service.settings import Settings
from service.state import check_state, fitting
from service.store.folder import FolderStore
from service.store.records import ModelRecord
from service.tensors import Signature
from service.verdict import Verdict
from service.wire.inputs import feeds_from_arrays
from service.wire.npy import read_npz

# Until then, a version that failed to load answers with the same error at once.
RETRY_SECONDS = 10


class _Opened(NamedTuple):
    verdict: Verdict
    pool: Pool


class Deployer:
    def __init__(
        self,
        *,
        store: FolderStore,
        verdicts: Verdicts,
        registry: Registry,
        runtime: Runtime,
        worker: Worker,
        observer: Observer,
        defaults: Settings,
        idle_seconds: float,
        announce: Callable[[str], Awaitable[object]],
    ) -> None:
        # Lets the server's other workers take a change over before it is acknowledged.
        self._announce = announce
        self._store = store
        self._verdicts = verdicts
        self._registry = registry
        self._runtime = runtime
        self._worker = worker
        self._observer = observer
        self._defaults = defaults
        self._idle_seconds = idle_seconds
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # By model, why its stored record could not be taken over.
        self._refused: dict[str, ServiceError] = {}
        # Set when files may have lost their last version; also at start, for what a killed process left.
        self.has_garbage = True

    def settings(self, record: ModelRecord, number: int | None = None, signature: Signature | None = None) -> Settings:
        """Given the version's signature, the default `state` keeps only the pairs that fit it."""
        own = {} if number is None else record.versions[number].settings
        if signature is not None:
            own = {"state": fitting(self._defaults.state, signature)} | own
        return self._defaults.model_copy(update=record.settings | own)

    async def change(
        self, name: str, transform: Callable[[ModelRecord], ModelRecord]
    ) -> tuple[ModelRecord, ModelRecord]:
        """The record before and after. What the change needs is loaded first, so a failure changes nothing."""
        before, after = await self._change(name, transform)
        await self._announce(name)
        return before, after

    async def _change(
        self, name: str, transform: Callable[[ModelRecord], ModelRecord]
    ) -> tuple[ModelRecord, ModelRecord]:
        async with self._lock(name):
            while True:
                current = await self._catch_up(name)
                wanted = transform(current)
                wanted = changes.prune(wanted, self.settings(wanted).keep_versions)
                if wanted == current:
                    return current, current
                wanted = wanted.model_copy(update={"revision": current.revision + 1})
                opened = await self._open_all(wanted, self._affected(current, wanted))
                if await asyncio.to_thread(self._commit, wanted):
                    self._publish(wanted, opened)
                    self.has_garbage |= not current.versions.keys() <= wanted.versions.keys()
                    return current, wanted

    async def refresh(self, name: str) -> ModelRecord:
        """The stored record, after taking over what another process may have changed."""
        record = await asyncio.to_thread(self._store.read, name)
        if not self.is_behind(record):
            return record
        async with self._lock(name):
            return await self._catch_up(name)

    def is_behind(self, record: ModelRecord) -> bool:
        deployment = self._registry.find(record.name)
        return bool(record.versions) if deployment is None else deployment.revision < record.revision

    async def load(self, name: str, version: int) -> Batcher:
        """A version that is not loaded yet, on first use."""
        async with self._lock(name):
            record = await self._catch_up(name)
            deployment = self._registry.get(Ref(name, version))
            deployment.weights(version)
            if version in deployment.loaded:
                return deployment.loaded[version]
            error, when = deployment.failures.get(version, (None, 0))
            if error is None or time.monotonic() - when > RETRY_SECONDS:
                try:
                    opened = await self._open(record, version)
                except (ServiceError, OSError) as failure:
                    error = _as_error(failure)
                    deployment.failures[version] = (error, time.monotonic())
                    logs.error("version failed to load", model=name, version=version, reason=error.message)
                else:
                    deployment.failures.pop(version, None)
                    deployment.loaded[version] = self._batcher(record, version, opened)
                    return deployment.loaded[version]
            code = "device_unavailable" if isinstance(error, Conflict) else "model_unavailable"
            raise Unavailable(code, f"{name}:{version} cannot be loaded: {error.message}")

    def has_failed(self, name: str, version: int) -> bool:
        deployment = self._registry.find(name)
        return deployment is not None and version in deployment.failures

    def retry_failed(self, name: str) -> None:
        """Lets the next use try again at once, since the cause may have been mended."""
        if (deployment := self._registry.find(name)) is not None:
            deployment.failures = {number: (error, -math.inf) for number, (error, _) in deployment.failures.items()}

    def unload_idle(self, deployment: Deployment) -> None:
        """Keeps what an alias names, and what callers still ask for by number."""
        aliased = deployment.aliased
        for number, batcher in list(deployment.loaded.items()):
            if number not in aliased and time.perf_counter() - batcher.last_pinned > self._idle_seconds:
                del deployment.loaded[number]
                logs.info("version unloaded", model=deployment.name, version=number)

    def unload(self, name: str, number: int) -> None:
        """Its next use loads it again, or tells why it cannot."""
        if (deployment := self._registry.find(name)) is not None and deployment.loaded.pop(number, None):
            logs.info("version unloaded", model=name, version=number)

    def live_problems(self) -> list[str]:
        problems = [f"{name}: {error.message}" for name, error in self._refused.items() if isinstance(error, Conflict)]
        for deployment in self._registry:
            for number in deployment.aliases[LIVE]:
                batcher = deployment.loaded.get(number)
                failure = deployment.failures.get(number)
                # A damaged file fails on every replica alike, and taking them all out would help nobody.
                is_local = failure is not None and isinstance(failure[0], Conflict)
                reason = batcher.pool.failure if batcher else failure[0].message if failure and is_local else None
                if reason is not None:
                    problems.append(f"{deployment.name}:{number}: {reason}")
        return problems

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _commit(self, record: ModelRecord) -> bool:
        with self._store.hold():
            return self._store.commit(record)

    async def _catch_up(self, name: str) -> ModelRecord:
        record = await asyncio.to_thread(self._store.read, name)
        if not self.is_behind(record):
            return record
        # A model that is new to this process has no traffic to protect, and loads on first use.
        needed = set[int]()
        if (deployment := self._registry.find(name)) is not None:
            needed = _newly_named(deployment.aliases, record) | (record.aliased & deployment.loaded.keys())
        try:
            self._publish(record, await self._open_all(record, [n for n in needed if not self._reusable(record, n)]))
        except (ServiceError, OSError) as failure:
            self._refused[name] = error = _as_error(failure)
            logs.error("a change in the store was not taken over", model=name, reason=error.message)
        return record

    def _affected(self, current: ModelRecord, wanted: ModelRecord) -> set[int]:
        """The versions that must load for a change to go ahead. One that was broken before is not among them."""
        numbers = (wanted.versions.keys() - current.versions.keys()) | _newly_named(current.aliases, wanted)
        if not _same_pool(self.settings(current), self.settings(wanted)):
            numbers |= wanted.aliased
        return {number for number in numbers if not self._reusable(wanted, number)}

    def _reusable(self, record: ModelRecord, number: int) -> Batcher | None:
        deployment = self._registry.find(record.name)
        batcher = deployment.loaded.get(number) if deployment else None
        return batcher if batcher and _same_pool(batcher.settings, self.settings(record, number)) else None

    async def _open_all(self, record: ModelRecord, numbers: Collection[int]) -> dict[int, _Opened]:
        return {number: await self._open(record, number) for number in sorted(numbers)}

    async def _open(self, record: ModelRecord, number: int) -> _Opened:
        if number not in record.versions:
            raise Unavailable("model_unavailable", "the version has been deleted; use another")
        content = record.versions[number].content
        verdict = await self._verdicts.get(content)
        settings = self.settings(record, number, verdict.signature)
        check_state(settings.state, verdict.signature)

        def open_blocking() -> Pool:
            example = None
            if verdict.example is not None:
                arrays = read_npz(self._store.blob(verdict.example).read_bytes(), sys.maxsize)
                example = feeds_from_arrays(arrays, verdict.signature)
            model = self._store.blob(content.runnable)
            return open_pool(self._runtime, model, verdict, example, settings, self._worker.on_poisoned)

        return _Opened(verdict, await asyncio.to_thread(open_blocking))

    def _publish(self, record: ModelRecord, opened: dict[int, _Opened]) -> None:
        previous = self._registry.find(record.name)
        deployment = Deployment(record.name, record.revision, frozenset(record.versions), record.aliases)
        deployment.timeout_ms = record.settings.get("timeout_ms") or self._defaults.timeout_ms
        for number in record.versions:
            if number in opened:
                deployment.loaded[number] = self._batcher(record, number, opened[number])
            elif (batcher := self._reusable(record, number)) is not None:
                batcher.settings = self.settings(record, number, batcher.verdict.signature)
                deployment.loaded[number] = batcher
            elif previous is not None and number in previous.failures:
                deployment.failures[number] = previous.failures[number]
        for number in opened.keys() - record.aliased:
            deployment.loaded[number].last_pinned = time.perf_counter()
        self.unload_idle(deployment)
        self._registry.put(deployment)
        self._refused.pop(record.name, None)
        self.retry_failed(record.name)
        self._observer.retain(record.name, record.versions)

    def _batcher(self, record: ModelRecord, number: int, opened: _Opened) -> Batcher:
        logs.info("version loaded", model=record.name, version=number, devices=opened.pool.devices)
        meter = self._observer.meter(record.name, number)
        settings = self.settings(record, number, opened.verdict.signature)
        return Batcher(record.name, number, *opened, settings, meter, self._worker)


def _newly_named(aliases: Mapping[str, Mapping[int, float]], record: ModelRecord) -> set[int]:
    return {n for alias, weights in record.aliases.items() for n in weights if n not in aliases.get(alias, {})}


def _as_error(failure: ServiceError | OSError) -> ServiceError:
    if isinstance(failure, OSError):
        return Unavailable("store_unavailable", f"the store cannot be used ({failure.strerror}); check its folder")
    # It is kept, and its traceback would keep the sessions of the failed attempt with it.
    return type(failure)(failure.code, failure.message)


def _same_pool(left: Settings, right: Settings) -> bool:
    return all(getattr(left, key) == getattr(right, key) for key in POOL_SETTINGS)
