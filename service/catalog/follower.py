"""The background work of a server: load at start, notice other writers, unload the idle, collect garbage."""

import asyncio
import contextlib
import time

from service import logs
from service.catalog.deployer import Deployer
from service.errors import ServiceError
from service.serving.registry import Registry
from service.store.folder import FolderStore

_POLL_SECONDS = 1
# The token misses a writer that was killed just after its commit, and a change that failed to load here.
_RESCAN_SECONDS = 60


class Follower:
    def __init__(self, store: FolderStore, registry: Registry, deployer: Deployer) -> None:
        self._store = store
        self._registry = registry
        self._deployer = deployer
        self._token: bytes | None = None
        self._scanned = 0.0

    async def read_store(self) -> None:
        token = await asyncio.to_thread(self._store.change_token)
        if token == self._token and time.monotonic() - self._scanned < _RESCAN_SECONDS:
            return
        records, unreadable = await asyncio.to_thread(self._store.read_all)
        for error in unreadable:
            logs.error("a model was skipped", reason=error.message)
        for record in records:
            if self._deployer.is_behind(record):
                await self._deployer.refresh(record.name)
        self._token, self._scanned = token, time.monotonic()

    async def load_aliased(self) -> None:
        """Also tries again those that failed."""
        for deployment in self._registry:
            for number in deployment.aliased - deployment.loaded.keys():
                # The deployer has logged the failure, and keeps it for /readyz.
                with contextlib.suppress(ServiceError):
                    await self._deployer.load(deployment.name, number)

    async def collect(self) -> None:
        if not self._deployer.has_garbage:
            return
        self._deployer.has_garbage = False
        try:
            if not await asyncio.to_thread(self._store.collect):
                self._deployer.has_garbage = True
        except OSError as error:
            # As on a volume that is mounted read-only, whose models can be served all the same.
            logs.warning("unused files were not collected", reason=str(error))

    def _unload_idle(self) -> None:
        for deployment in self._registry:
            self._deployer.unload_idle(deployment)

    async def run(self) -> None:
        last_failure = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._unload_idle()
            try:
                await self.read_store()
                await self.load_aliased()
                await self.collect()
                last_failure = None
            except (OSError, ServiceError) as error:
                if str(error) != last_failure:
                    logs.error("the store cannot be read; loaded models still answer", reason=str(error))
                last_failure = str(error)
