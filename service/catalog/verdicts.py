"""Admits files into the store, and keeps their verdicts current."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from service import logs
from service.errors import Invalid, Unavailable
from service.lab.launcher import Lab
from service.store.folder import FolderStore
from service.store.records import Content
from service.store.staging import Staging
from service.verdict import CHECKS_REVISION, Verdict


@asynccontextmanager
async def staged(store: FolderStore) -> AsyncIterator[Staging]:
    staging = await asyncio.to_thread(store.stage)
    try:
        yield staging
    finally:
        await asyncio.to_thread(staging.discard)


class Verdicts:
    def __init__(self, store: FolderStore, lab: Lab, runtime_version: str) -> None:
        self._store = store
        self._lab = lab
        self._checks = f"{runtime_version}-{CHECKS_REVISION}"
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def keep(self, staging: Staging, content: Content, verdict: Verdict) -> None:
        """Blocks. The caller holds the store."""
        self._store.add_blobs(staging, content.digests | {*filter(None, [verdict.example])})
        self._store.write_verdict(content, self._checks, verdict)

    async def get(self, content: Content) -> Verdict:
        """Checks the model again if this runtime and these checks have not seen it."""
        # Callers that come during a check wait for it, and do not each start their own.
        async with self._locks.setdefault(content.runnable, asyncio.Lock()):
            verdict = await asyncio.to_thread(self._store.read_verdict, content, self._checks)
            try:
                return verdict or await self._check_again(content)
            except Invalid as error:
                raise Unavailable("model_unavailable", f"the stored version fails now: {error.message}") from None

    async def _check_again(self, content: Content) -> Verdict:
        store = self._store
        if not all(store.blob(digest).exists() for digest in content.digests):
            raise Unavailable("store_unavailable", "the version's files are missing from the store; upload it again")
        logs.info("checking a stored version again", sha256=content.model, checks=self._checks)
        weights = {digest: store.blob(digest) for digest in content.weights.values()}
        samples = store.blob(content.samples) if content.samples else None
        async with staged(store) as staging:
            report = await self._lab.admit(staging.folder, store.blob(content.runnable), weights, samples)
            assert report.verdict is not None
            with await asyncio.to_thread(store.hold):
                await asyncio.to_thread(self.keep, staging, content, report.verdict)
        return report.verdict
