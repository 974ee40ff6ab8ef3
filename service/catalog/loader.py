"""Opens a version's sessions from checked files, within the memory budget."""

import asyncio
import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from service.catalog.analyses import Analyses
from service.catalog.gpu_copies import GpuCopies
from service.catalog.task_checks import Tasks
from service.codecs.inputs import feeds_from_arrays
from service.codecs.npy import read_npz
from service.core import logs
from service.core.columns import check_columns
from service.core.settings import Settings
from service.core.state import check_state
from service.core.tensors import Feeds, Signature
from service.models import budget
from service.models.budget import Footprint, Resident
from service.models.dependencies import needed_with
from service.models.loading import Loading
from service.models.onnx import OnnxServable
from service.models.placement import cpu_layout, open_pool, planned_gpus, within_threads
from service.models.registry import Registry
from service.models.tasks.loaded import LoadedTask
from service.runtime.devices import CPU
from service.runtime.memory import resident_bytes, return_freed_memory
from service.runtime.session import Runtime
from service.sandbox.launcher import Sandbox
from service.scheduling.pool import Pool
from service.schemas.analysis import Analysis
from service.schemas.jobs.job import Source
from service.store.records import Content
from service.store.store import Blobs, Store

# Memory growth below this during a load could be due to other models' requests.
_NOISE_BYTES = 2**25


class Sessions(NamedTuple):
    analysis: Analysis
    pool: Pool
    task: LoadedTask


@dataclass(eq=False)
class Loader:
    _store: Store
    _sandbox: Sandbox
    _analyses: Analyses
    _tasks: Tasks
    _registry: Registry
    _runtime: Runtime
    budgets: Footprint
    _on_poisoned: Callable[[], None]
    _watch_load: Callable[[str], contextlib.AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self.hardware = self._runtime.hardware
        # What each load in progress is expected to take.
        self._reserved: list[Footprint] = []
        # What each background load is expected to take, from the moment that it was found to fit.
        self._promised: list[Footprint] = []
        self._background_lock = asyncio.Lock()
        self._loads_begun = 0
        self._has_freed = False
        self._contents = weakref.WeakKeyDictionary[Pool, Content]()

    def used(self) -> Counter[str]:
        total = Counter[str]()
        for footprint in self._footprints():
            total.update(footprint)
        total[CPU] += sum(pool.second_session_bytes for pool in self._pools())
        return total

    @contextlib.asynccontextmanager
    async def free_room(self, content: Content, settings: Settings) -> AsyncIterator[bool]:
        """Yields whether the version fits without unloading another. If it does, its room is reserved for the block."""
        if content.kind == "python":
            expected = budget.estimate_python(settings.sessions if isinstance(settings.sessions, int) else 1)
        else:
            sizes = await self._store.sizes(_loaded_files(content))
            expected = self._estimate(sum(sizes.values()), settings)
        if budget.excess(self.budgets, [expected, *self._promised, *self._footprints()]):
            yield False
            return
        self._promised.append(expected)
        try:
            yield True
        finally:
            self._promised.remove(expected)

    async def open(
        self, name: str, content: Content, settings_for: Callable[[Signature], Settings], in_background: bool = False
    ) -> Sessions:
        """Opens a version's pool. Background loads open one at a time, so that the memory of each can be measured."""
        async with self._store.hold(lasting=False) as blobs:
            files = await blobs.fetch(content.digests)
            analysis, made = await self._analyses.with_files(content, blobs)
            settings = settings_for(analysis.signature)
            check_state(settings.state, analysis.signature)
            check_columns(settings.columns, analysis.signature)
            size = await asyncio.to_thread(lambda: sum(files[each].stat().st_size for each in _loaded_files(content)))
            permit = self._background_lock if in_background else contextlib.nullcontext()
            async with permit, _source(blobs, content, analysis, files | made) as source:
                pool = await self._fit(name, source, size, analysis, made.get(analysis.example or ""), settings)
        self._contents[pool] = content
        return await self.with_task(content, analysis, pool, settings)

    async def with_task(self, content: Content, analysis: Analysis, pool: Pool, settings: Settings) -> Sessions:
        """Loads the task of a version whose pool is open."""
        task = await self._tasks.load(content, analysis, settings)
        pool.task_bytes = max(pool.task_bytes, task.size)
        return Sessions(analysis, pool, task)

    async def open_single_threaded(self, pool: Pool) -> bool:
        """Opens a loaded version's second CPU session, unless the budget has no room for it."""
        if self._excess_with_second_sessions(needed := {CPU: pool.loaded_bytes[CPU]}):
            return False
        # It reserves nothing, but the growth of a load beside it must not be measured.
        self._loads_begun += 1
        self._reserved.append({})
        try:
            async with self._store.hold(lasting=False) as blobs:
                files = await blobs.fetch((content := self._contents[pool]).digests)
                analysis, made = await self._analyses.with_files(content, blobs)
                async with _source(blobs, content, analysis, files | made) as source:
                    session = await asyncio.to_thread(self._runtime.open_cpu, source.model, 1, analysis.node_count)
        finally:
            self._reserved.remove({})
            self._note_freed()
        if fits := not self._excess_with_second_sessions(needed):
            pool.single_threaded.session = session
        return fits

    def close_single_threaded(self, pool: Pool) -> None:
        if pool.single_threaded.session is not None:
            pool.single_threaded.session = None
            self._note_freed()

    async def _fit(
        self, name: str, source: Source, size: int, analysis: Analysis, example: Path | None, settings: Settings
    ) -> Pool:
        threads = sum(pool.threads for pool in self._pools())
        settings = within_threads(settings, size, threads, self.hardware.cpus)
        expected = self._estimate(size, settings)
        if expected.keys() != {CPU}:
            await self._release_working_memory(self._pools(), expected)
        self.make_room(name, expected)
        self._loads_begun += 1
        ordinal, is_alone = self._loads_begun, not self._reserved
        self._reserved.append(expected)
        try:
            feeds = await asyncio.to_thread(_read_example, example, analysis) if example else None
            async with GpuCopies(self._sandbox, source) as copies:
                loading = Loading(
                    runtime=self._runtime,
                    model=source.model,
                    model_bytes=size,
                    analysis=analysis,
                    settings=settings,
                    example=feeds,
                    has_samples=source.samples is not None,
                    copier=copies.write,
                    budgets=self.budgets,
                    on_poisoned=self._on_poisoned,
                )
                with self._watch_load(source.model.name):
                    pool, growth = await asyncio.to_thread(_open, loading)
        finally:
            self._reserved.remove(expected)
            self._note_freed()
        uncapped = self._estimate(size, settings.model_copy(update={"gpu_memory_mb": None}))
        pool.loaded_bytes = {device: each for device, each in uncapped.items() if device in (CPU, *pool.devices)}
        pool.reserved_bytes = expected
        # Folded constants and repacked weights can dwarf the files. On a GPU, the driver's libraries would be counted.
        if is_alone and ordinal == self._loads_begun and expected.keys() == {CPU} and growth > _NOISE_BYTES:
            pool.loaded_bytes[CPU] = max(expected[CPU], growth)
        if over := budget.excess(self.budgets, [pool.footprint]):
            logs.warning("a version is larger than the memory budget", model=name, devices=list(over))
        weakref.finalize(pool, self._note_freed)
        return pool

    async def keep_gpu_budgets(self) -> None:
        """Frees GPU memory if runs have outgrown a budget. The most recently used version is spared."""
        if self.budgets.keys() == {CPU} or not self._excess({}).keys() - {CPU}:
            return
        on_gpus = [
            (servable.last_used, name, number, servable.pool)
            for name, number, servable in self._registry.onnx_versions()
            if not servable.pool.on_cpu
        ]
        if on_gpus:
            _, name, number, newest = max(on_gpus, key=lambda each: each[0])
            await self._release_working_memory([pool for *_, pool in on_gpus if pool is not newest], {})
            self.make_room(name, spared=[number])

    async def _release_working_memory(self, pools: list[Pool], needed: Footprint) -> None:
        """Frees working memory, least recently used first, until `needed` fits. That is far cheaper than unloading."""
        for pool in sorted(pools, key=lambda each: each.last_used):
            if not (over := self._excess(needed).keys() - {CPU}):
                return
            if not over.isdisjoint(pool.devices):
                await asyncio.to_thread(pool.release_memory)

    def make_room(self, name: str, needed: Footprint | None = None, spared: Collection[int] = ()) -> None:
        """Unloads least recently used versions until `needed` fits, except this model's aliased or `spared` ones."""
        # A second session only adds speed, so it goes before any version does.
        with_second = [pool for pool in self._pools() if pool.second_session_bytes]
        for pool in sorted(with_second, key=lambda each: each.single_threaded.last_wanted):
            if self._excess_with_second_sessions(needed or {}):
                self.close_single_threaded(pool)
        if not (over := self._excess(needed or {})):
            return
        state = self._registry.find(name)
        # The aliased versions must keep answering until their successors are warm.
        kept = {(name, number) for number in (*spared, *(state.aliased if state else ()))}
        # Unloading what the same requests need would make each of them load it again.
        kept |= needed_with(self._registry, name)
        candidates = {
            (each.name, number): Resident(servable.last_used, servable.footprint)
            for each in self._registry
            for number, servable in each.loaded.items()
            if (each.name, number) not in kept
        }
        for model, number in budget.victims(over, candidates):
            self._registry.unload(model, number)
            logs.info("version unloaded", model=model, version=number, reason="the memory budget")

    async def return_memory(self) -> None:
        if self._has_freed:
            self._has_freed = False
            await asyncio.to_thread(return_freed_memory)

    def _note_freed(self) -> None:
        self._has_freed = True

    def _excess(self, needed: Footprint) -> dict[str, int]:
        return budget.excess(self.budgets, [needed, *self._reserved, *self._footprints()])

    def _excess_with_second_sessions(self, needed: Footprint) -> bool:
        return CPU in self._excess({CPU: needed.get(CPU, 0) + sum(pool.second_session_bytes for pool in self._pools())})

    def _estimate(self, size: int, settings: Settings) -> dict[str, int]:
        gpus = (gpu.label for gpu in planned_gpus(settings, self.hardware))
        return budget.estimate(size, cpu_layout(settings, self.hardware.cpus).sessions, gpus, settings.gpu_memory_mb)

    def _footprints(self) -> list[Footprint]:
        loaded = (servable for state in self._registry for servable in state.loaded.values())
        others = [servable.footprint for servable in loaded if not isinstance(servable, OnnxServable)]
        return [*(pool.footprint for pool in self._pools()), *others]

    def _pools(self) -> list[Pool]:
        # Versions that differ only in their task share one.
        return list({servable.pool: None for *_, servable in self._registry.onnx_versions()})


@contextlib.asynccontextmanager
async def _source(blobs: Blobs, content: Content, analysis: Analysis, files: dict[str, Path]) -> AsyncIterator[Source]:
    """Yields the files from which sessions are opened. `files` has the version's own and those of its analysis."""
    served = files[analysis.guarded or content.runnable]
    async with blobs.for_sessions(served, content.weights.values()) as own:
        weights = {digest: own[digest] for digest in content.weights.values()}
        yield Source(model=own[served.name], weights=weights, samples=files.get(content.samples or ""))


def _read_example(file: Path, analysis: Analysis) -> Feeds:
    return feeds_from_arrays(read_npz(file.read_bytes(), sys.maxsize), analysis.signature)


def _open(loading: Loading) -> tuple[Pool, int]:
    """Returns the pool, and the bytes by which opening it grew this process."""
    before = resident_bytes()
    pool = open_pool(loading)
    if resident_bytes() - before > _NOISE_BYTES:
        return_freed_memory()
    return pool, resident_bytes() - before


def _loaded_files(content: Content) -> set[str]:
    return {content.runnable, *content.weights.values()}
