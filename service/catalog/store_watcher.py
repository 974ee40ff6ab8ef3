"""The background work of a server: load at start, notice other writers, unload the idle, collect garbage."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial

from service.catalog.model_manager import ModelManager
from service.core import logs
from service.core.errors import ServiceError, StartupError
from service.core.names import LIVE
from service.models.registry import Registry
from service.store import journal
from service.store.store import Store

_POLL_SECONDS = 0.5
_CHORE_SECONDS = 1
# The journal misses a writer that was killed just after its commit.
_RESCAN_SECONDS = 60
# Another process may have been killed before it collected its garbage.
_COLLECT_SECONDS = 3600
_MODELS_AT_ONCE = 16
_TRIES = 3


class StoreWatcher:
    """Each model is followed by a task of its own, so that neither a poll nor another model waits for a load."""

    def __init__(self, store: Store, registry: Registry, manager: ModelManager) -> None:
        self.store_is_up = True
        self._store = store
        self._registry = registry
        self._manager = manager
        self._journal = b""
        # The revision of each model at the last scan that led to it being read.
        self._scanned: dict[str, int] = {}
        self._next_scan = 0.0
        self._following = set[str]()
        self._changed_again = set[str]()
        # Models whose aliased versions may be worth loading, in order.
        self._to_warm: dict[str, None] = {}
        self._tasks = set[asyncio.Task[None]]()
        self._bug: BaseException | None = None

    async def read_store(self) -> None:
        """Registers every stored model, without loading any."""
        try:
            self._journal = await self._store.journal()
            revisions = await self._store.revisions()
        except ServiceError as error:
            raise StartupError(error.message) from None
        self._next_scan = time.monotonic() + _RESCAN_SECONDS

        async def read(name: str) -> None:
            try:
                await self._manager.refresh(name)
                self._scanned[name] = revisions[name]
            except ServiceError as error:
                logs.error("a model was skipped", model=name, reason=error.message)

        await _for_each(revisions, read)

    async def load_aliased(self) -> None:
        """Loads the aliased versions that fit the budget, live ones first. It keeps polling the store meanwhile."""
        polling = asyncio.create_task(self._keep_polling())
        try:
            names = sorted(state.name for state in self._registry)
            await _for_each(names, partial(self._manager.warm, alias=LIVE))
            await _for_each(names, self._manager.warm)
        finally:
            polling.cancel()

    async def collect(self) -> bool:
        """Deletes unused files. Returns False if it should be tried again."""
        self._manager.has_garbage = False
        try:
            return await self._store.collect()
        except ServiceError as error:
            # This happens on a read-only volume, whose models can still be served.
            logs.warning("unused files were not collected", reason=error.message)
            return False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self._keep_polling, self._keep_tidy, self._keep_warm, self._keep_collecting):
                group.create_task(work())

    async def _keep_polling(self) -> None:
        while self._bug is None:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._poll()
            except ServiceError as error:
                if self.store_is_up:
                    logs.error("the store cannot be read; loaded models still answer", reason=error.message)
                self.store_is_up, self._next_scan = False, 0
            else:
                if not self.store_is_up:
                    logs.info("the store answers again")
                    self._to_warm |= dict.fromkeys(state.name for state in self._registry)
                self.store_is_up = True
        raise self._bug

    async def _poll(self) -> None:
        entries = await self._store.journal()
        names = journal.changed_since(self._journal, entries)
        self._journal = entries
        for name in names or ():
            # An announcement without a new revision says that a file was mended.
            self._manager.states.retry_failed(name)
            self._follow(name)
        if names is None or time.monotonic() > self._next_scan:
            self._next_scan = time.monotonic() + _RESCAN_SECONDS
            self._start(self._scan())

    async def _scan(self) -> None:
        try:
            revisions = await self._store.revisions()
        except ServiceError as error:
            logs.error("the store's models cannot be listed", reason=error.message)
            self._next_scan = min(self._next_scan, time.monotonic() + 5)
            return
        for name, revision in revisions.items():
            state = self._registry.find(name)
            if revision != (state.record.revision if state else self._scanned.get(name)):
                self._scanned[name] = revision
                self._follow(name)

    def _follow(self, name: str) -> None:
        self._changed_again.add(name)
        if name not in self._following:
            self._following.add(name)
            self._start(self._catch_up(name))

    async def _catch_up(self, name: str) -> None:
        failures = 0
        while name in self._changed_again:
            self._changed_again.remove(name)
            try:
                await self._manager.refresh(name)
                self._to_warm[name] = None
            except ServiceError as error:
                if (failures := failures + 1) < _TRIES:
                    self._changed_again.add(name)
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    self._scanned.pop(name, None)
                    logs.error("a model was skipped", model=name, reason=error.message)
        self._following.remove(name)

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            for name in self._manager.states.due_for_retry() if self.store_is_up else ():
                self._follow(name)
            await self._manager.tidy()

    async def _keep_warm(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            while self._to_warm:
                del self._to_warm[name := next(iter(self._to_warm))]
                await self._manager.warm(name)

    async def _keep_collecting(self) -> None:
        # The first collection comes early, since a writer may have blocked the one at start.
        pause, due = _CHORE_SECONDS, time.monotonic() + _RESCAN_SECONDS
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            if not self.store_is_up:
                continue
            with contextlib.suppress(ServiceError):
                await self._store.announce()
            if self._manager.has_garbage or time.monotonic() > due:
                pause = _CHORE_SECONDS if self._manager.has_garbage else min(2 * pause, _RESCAN_SECONDS * 10)
                due = time.monotonic() + (_COLLECT_SECONDS if await self.collect() else pause)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        # A server that has stopped following would serve old versions for ever, so a bug ends it.
        if not task.cancelled():
            self._bug = self._bug or task.exception()


async def _for_each(names: Iterable[str], work: Callable[[str], Awaitable[None]]) -> None:
    """Runs `work` on several names at a time, since most of it is waiting for the store."""
    remaining = iter(names)

    async def work_through() -> None:
        for name in remaining:
            await work(name)

    await asyncio.gather(*(work_through() for _ in range(_MODELS_AT_ONCE)))
