"""The store as the catalog uses it, from the event loop. Every failure is a ServiceError. See docs/store.md."""

import os
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from service.core.config import Config, mebibytes
from service.core.errors import ServiceError, StartupError, Unavailable, without_extra
from service.schemas.analysis import Analysis
from service.store import layout, replies, reports
from service.store.backend import Backend, Hold
from service.store.cache import Cache
from service.store.calls import Calls
from service.store.folder import Folder
from service.store.garbage import Garbage
from service.store.ledger import Ledger
from service.store.private_copies import copy_privately
from service.store.records import Content, ModelRecord, parsed
from service.store.replies import StoredReply
from service.store.reports import Report
from service.store.retries import THROTTLED_SECONDS
from service.store.s3_address import find_address
from service.store.staging import Staging

_READ_SECONDS = THROTTLED_SECONDS + 10
# A transfer may fill the link and so delay the pings itself.
_TRANSFER_SILENCE_SECONDS = 10


def is_damage(error: BaseException) -> bool:
    return isinstance(error, ServiceError) and error.code == "file_damaged"


def is_outage(error: BaseException) -> bool:
    return isinstance(error, ServiceError) and error.code == "store_unavailable"


def open_store(config: Config, server: str = "") -> "Store":
    """Opens the configured store, or raises StartupError. It blocks."""
    repository = None if config.triton_repository is None else str(config.triton_repository)
    if "://" not in config.store:
        return Store(Folder(config.store), repository, server)
    address = find_address(config, os.environ)
    try:
        from service.store.bucket import Bucket
    except ModuleNotFoundError:
        raise StartupError(without_extra("an s3:// store needs obstore", "s3")) from None
    cache = Cache(config.cache_dir, mebibytes(config.cache_mb))
    return Store(Bucket(address, cache, config.read_only), repository, server)


def _by_name(revisions: dict[str, int], repository: str | None) -> dict[str, int]:
    return {
        name: revision
        for is_apart in (False, True)
        for folder, revision in revisions.items()
        if (name := layout.model_name(folder, repository, is_apart))
    }


class Store:
    def __init__(self, backend: Backend, repository: str | None = None, server: str = "") -> None:
        self.location = backend.location
        # Identifies this start of the server, and is the same in all its workers.
        self.server = server
        self.cannot_collect = False
        self._repository = repository
        self._backend = backend
        self._ledger = Ledger(backend)
        self._garbage = Garbage(backend, self._ledger)
        self._calls = Calls(backend.ping)

    async def read(self, name: str) -> ModelRecord:
        """Returns a model's record, preferring the Triton repository's. An unknown model has an empty one."""
        mirrored = None if self._repository is None else await self.read_mirrored(name)
        if mirrored is not None and mirrored.versions and self.server not in mirrored.left_out_by:
            return mirrored
        return await self.read_uploaded(name)

    async def read_uploaded(self, name: str) -> ModelRecord:
        return await self._calls.run(lambda: self._ledger.read(name), limit=_READ_SECONDS)

    async def read_mirrored(self, name: str) -> ModelRecord:
        return await self._calls.run(lambda: self._ledger.read(name, self._repository), limit=_READ_SECONDS)

    async def mirrored_names(self) -> list[str]:
        return list(_by_name(await self._calls.run(self._ledger.revisions), self._repository))

    async def commit(self, record: ModelRecord, before: ModelRecord | None = None) -> bool:
        """Returns False if another writer took this revision first. The caller must hold the files `before` lacks."""
        new_files = layout.files(*record.contents) - layout.files(*before.contents) if before else ()
        is_committed = await self._calls.run(lambda: self._ledger.commit(record, new_files))
        if is_committed and before and before.versions and record.is_apart and not before.is_apart:
            # The ONNX model that it replaces would keep its files for ever.
            emptied = before.emptied().model_copy(update={"revision": record.revision})
            await self._calls.run(lambda: self._ledger.commit(emptied))
        return is_committed

    async def delete_damaged(self, name: str) -> bool:
        """Deletes a model whose record cannot be read. False if it can."""
        return await self._calls.run(lambda: self._ledger.delete_damaged(name))

    async def announce(self, *names: str) -> None:
        """Makes other processes look at these models, and at those whose announcement has failed before."""
        if names or self._ledger.has_unannounced:
            await self._calls.run(lambda: self._ledger.announce(*names))

    async def journal(self) -> bytes:
        return await self._calls.run(lambda: self._backend.read(layout.JOURNAL), limit=_READ_SECONDS) or b""

    async def revisions(self) -> dict[str, int]:
        """Returns each model's newest revision, deleted models included, or 0 where it cannot be read."""
        found = await self._calls.run(self._ledger.revisions)
        return _by_name(found, None) | _by_name(found, self._repository)

    async def sizes(self, digests: Collection[str]) -> dict[str, int]:
        """Returns the bytes of each of these blobs that is stored."""
        found = await self._calls.run(lambda: {each: self._backend.size(layout.blob(each)) for each in digests})
        return {digest: size for digest, size in found.items() if size is not None}

    async def read_analysis(self, content: Content, checks: str) -> Analysis | None:
        text = await self._calls.run(lambda: self._backend.read(layout.analysis(content, checks)), limit=_READ_SECONDS)
        return parsed(Analysis, text)

    async def read_reply(self, key_digest: str) -> StoredReply | None:
        return await self._calls.run(lambda: replies.read(self._backend, key_digest), limit=_READ_SECONDS)

    async def write_reply(self, key_digest: str, reply: StoredReply) -> None:
        await self._calls.run(lambda: replies.write(self._backend, key_digest, reply))

    async def read_reports(self, name: str, rollout: int, but_of: str) -> list[Report]:
        return await self._calls.run(lambda: reports.read_others(self._backend, name, rollout, but_of))

    async def write_report(self, name: str, rollout: int, process: str, content: bytes) -> None:
        await self._calls.run(lambda: self._backend.replace(layout.report(name, rollout, process), content))

    @property
    def damaged_records(self) -> int:
        return len(self._ledger.damaged)

    async def collect(self) -> bool:
        """Deletes what no record needs. False if a writer or a damaged record calls for another try."""
        try:
            is_done = await self._calls.run(self._garbage.collect, silence=float("inf"))
        except ServiceError:
            self.cannot_collect = True
            raise
        self.cannot_collect &= not is_done
        return is_done and not self._ledger.damaged

    @asynccontextmanager
    async def staging(self) -> AsyncIterator[Staging]:
        staging = await self._calls.run(self._backend.stage)
        try:
            yield staging
        finally:
            await self._calls.clean_up(staging.discard)

    @asynccontextmanager
    async def hold(self, lasting: bool = True) -> AsyncIterator["Blobs"]:
        """Gives access to blobs. A hold that is not lasting never delays collection, so its files may be deleted."""
        hold = await self._calls.run(lambda: self._backend.hold(lasting))
        in_doubt = True
        try:
            yield Blobs(self._backend, hold, self._calls)
            in_doubt = False
        except ServiceError as error:
            in_doubt = is_outage(error)
            raise
        finally:
            await self._calls.clean_up(lambda: hold.release(in_doubt))


class Blobs:
    """The files of one task, for as long as it holds the store."""

    def __init__(self, backend: Backend, hold: Hold, calls: Calls) -> None:
        self._backend = backend
        self._hold = hold
        self._calls = calls
        self._fetched: dict[str, Path] = {}

    async def fetch(self, digests: Collection[str]) -> dict[str, Path]:
        """Local files in one folder, named by their digests and checked against them."""
        return await self._fetch_all({digest: layout.blob(digest) for digest in digests})

    async def fetch_assets(self, content: Content) -> dict[str, Path]:
        """Local files by their paths in the model's folder, named by their digests and checked against them."""
        return await self._fetch_all({path: layout.asset(digest) for path, digest in content.assets.items()})

    async def _fetch_all(self, keys: Mapping[str, str]) -> dict[str, Path]:
        if wanted := sorted(set(keys.values()) - self._fetched.keys()):
            self._fetched |= await self._calls.run(
                lambda: {key: self._fetch(key) for key in wanted}, silence=_TRANSFER_SILENCE_SECONDS
            )
        return {name: self._fetched[key] for name, key in keys.items()}

    def _fetch(self, key: str) -> Path:
        if (path := self._hold.fetch(key)) is None:
            digest = layout.digest_of(key)
            raise Unavailable(
                "file_damaged", f"the stored file {digest} is missing or does not match its SHA-256; upload it again"
            )
        return path

    async def require_unchanged(self) -> None:
        """Raises if a fetched file was written to since its check. Call it after the files have been read."""
        if names := await self._calls.run(self._hold.checks.written, silence=_TRANSFER_SILENCE_SECONDS):
            raise Unavailable("store_unavailable", f"the stored file {names[0]} was written to while in use; try again")

    @asynccontextmanager
    async def for_sessions(self, model: Path, weights: Collection[str]) -> AsyncIterator[dict[str, Path]]:
        """Yields the files to open sessions from, by digest. No later write to the store can affect those sessions."""
        # A model finds its weights in its own folder.
        files, copies = {model.name: model, **await self.fetch(weights)}, None
        # Only weights files are mapped into memory. A model without any is read once, and needs no copy.
        if weights:
            copies = await self._calls.run(lambda: copy_privately(files), silence=_TRANSFER_SILENCE_SECONDS)
        try:
            yield copies.files if copies else files
        finally:
            if copies:
                await self._calls.clean_up(copies.delete)
        await self.require_unchanged()

    async def keep(
        self, staging: Staging, content: Content, checks: str, analysis: Analysis, with_content: bool = True
    ) -> None:
        """Stores the content's staged or fetched files, and its analysis with the files that it generated."""
        files = {*map(layout.blob, analysis.digests), *(layout.files(content) if with_content else ())}
        key = layout.analysis(content, checks)

        def write() -> None:
            self._hold.claim([key, *files])
            self._hold.add(staging, files)
            self._backend.replace(key, analysis.model_dump_json().encode())

        await self._calls.run(write, silence=_TRANSFER_SILENCE_SECONDS)
