"""Makes a version from another by a list of edits, and shows a version's graph."""

import asyncio
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from service.catalog import receipts
from service.catalog.catalog import Catalog
from service.catalog.descriptions import EditedVersion
from service.catalog.kept_samples import KeptSamples
from service.catalog.publisher import Intent, Lineage, Publisher, Upload
from service.catalog.repeats import Repeats
from service.codecs.edit_request import EditRequest
from service.core.errors import Invalid, NotFound, ServiceError
from service.core.names import check_model_name, parse_ref
from service.runtime.devices import CPU
from service.sandbox.launcher import Sandbox
from service.schemas.edits import ApplyFragment, Edit, PrependFragment, Stored, blamed_on, history
from service.schemas.jobs.edit import GRAPH_FILE, ApplyEdits, ViewGraph
from service.schemas.jobs.job import Source
from service.store.records import ModelRecord, Receipt
from service.store.staging import Staging
from service.store.store import Blobs, Store


@dataclass(eq=False)
class Editor:
    _store: Store
    _sandbox: Sandbox
    _catalog: Catalog
    _publisher: Publisher
    _repeats: Repeats
    _kept: KeptSamples

    def staging(self) -> AbstractAsyncContextManager[Staging]:
        return self._publisher.staging()

    async def edit(self, ref: str, request: EditRequest) -> tuple[EditedVersion, bytes | None]:
        """Applies the edits. Returns the new version, and its graph as JSON if the request asks for it."""
        if request.save_as is not None:
            check_model_name(request.save_as)
        if request.kept is not None and request.samples is not None:
            raise Invalid("invalid_request", "the edit has both `kept` and samples; keep one")
        try:
            return await self._edit(ref, request)
        except ServiceError:
            # The error may arise only because an earlier request with this Idempotency-Key has made the edit already.
            if request.dry_run or (found := await self._repeats.find(request.save_as or parse_ref(ref).name)) is None:
                raise
        return await self._describe_again(*found, request)

    async def _describe_again(
        self, record: ModelRecord, receipt: Receipt, request: EditRequest
    ) -> tuple[EditedVersion, bytes | None]:
        """Rebuilds the reply to an earlier edit. The record lacks the diff and comparison, so a dry run redoes them."""
        receipts.require_current(receipt.request)
        if (version := record.versions.get(receipt.version)) is None or version.parent is None:
            raise receipts.already_applied()
        try:
            trial, graph = await self._edit(version.parent, replace(request, dry_run=True))
        except NotFound:
            raise receipts.already_applied() from None
        description = await self._catalog.description(record, receipt.version)
        return EditedVersion(**dict(description), diff=trial.diff, comparison=trial.comparison), graph

    async def _edit(self, ref: str, request: EditRequest) -> tuple[EditedVersion, bytes | None]:
        # The parent may be deleted meanwhile, and its files must outlive that.
        async with self._store.hold() as blobs:
            record, number = await self._catalog.resolve(ref)
            if not request.dry_run:
                await self._publisher.require_writable(request.save_as or record.name)
            parent, fragments = record.versions[number], await self._fragments(blobs, request.edits)
            source = await self._catalog.source(blobs, record, number)
            assets = await blobs.fetch_assets(parent.content)
            async with self._publisher.staging() as staging:
                job = ApplyEdits(source, request.edits, fragments, request.graph, request.activate)
                samples, warnings = await self._own_samples(f"{record.name}:{number}", request, staging)
                if samples is not None:
                    job = replace(job, source=source.model_copy(update={"samples": samples}), has_own_samples=True)
                edited = await self._sandbox.run(staging.folder, job)
                graph = await asyncio.to_thread((staging.folder / GRAPH_FILE).read_bytes) if request.graph else None
                state, renamed = await self._catalog.state(record, number), edited.renamed
                state = {renamed.get(name, name): renamed.get(source, source) for name, source in state.items()}
                await blobs.require_unchanged()
                intent = Intent(
                    request.save_as or record.name,
                    version_settings=parent.settings | ({"state": state} if state else {}),
                    activate=request.activate,
                    lineage=Lineage(
                        f"{record.name}:{number}",
                        await asyncio.to_thread(history, request.edits),
                        warnings + edited.warnings,
                    ),
                )
                upload = Upload(staging, edited.model, edited.weights, edited.samples, assets)
                if request.dry_run:
                    description = await self._publisher.dry_run(intent, upload)
                    fields = dict(description) | {"version": None, "size_bytes": edited.size}
                else:
                    description, _ = await self._publisher.publish(intent, upload)
                    fields = dict(description)
        return EditedVersion(**fields, diff=edited.diff, comparison=edited.comparison), graph

    async def _own_samples(self, ref: str, request: EditRequest, staging: Staging) -> tuple[Path | None, list[str]]:
        """Stages the samples that the request brings or names. Returns them, and warnings about them."""
        if request.kept is None:
            return request.samples and await asyncio.to_thread(staging.copy, request.samples), []
        _, npz = await self._kept.npz(ref, request.kept, "rows")
        await asyncio.to_thread((file := staging.new_file()).write, npz.content)
        return await asyncio.to_thread(file.finish), npz.warnings

    async def graph(self, ref: str, optimized: bool) -> tuple[int, bytes]:
        """Returns the version's number, and its graph as JSON."""
        async with self._store.hold() as blobs:
            record, number = await self._catalog.resolve(ref)
            source = await self._catalog.source(blobs, record, number, as_served=optimized)
            devices = (await self._catalog.description(record, number)).devices if optimized else []
            async with self._publisher.staging() as staging:
                await self._sandbox.run(
                    staging.folder, ViewGraph(source, next(iter(devices), CPU) if optimized else None)
                )
                return number, await asyncio.to_thread((staging.folder / GRAPH_FILE).read_bytes)

    async def _fragments(self, blobs: Blobs, edits: list[Edit]) -> dict[str, Source]:
        found: dict[str, Source] = {}
        for index, edit in enumerate(edits):
            if isinstance(edit, ApplyFragment | PrependFragment) and isinstance(edit.fragment, Stored):
                with blamed_on(index, edit.op):
                    record, number = await self._catalog.resolve(edit.fragment.ref)
                    found.setdefault(edit.fragment.ref, await self._catalog.source(blobs, record, number))
        return found
