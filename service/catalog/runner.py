"""Runs and compares stored versions in the sandbox, without using the sessions that serve them."""

import asyncio
from pathlib import Path
from typing import BinaryIO, NamedTuple

from service.catalog.analyses import Analyses
from service.catalog.catalog import Catalog
from service.catalog.kept_samples import KeptSamples
from service.catalog.model_manager import ModelManager
from service.codecs.run_request import kept_kind, with_inputs_file
from service.core.settings import Settings
from service.sandbox.launcher import Sandbox
from service.schemas.jobs.run import (
    OUTPUTS_FILE,
    REPLY_FILE,
    REQUEST_FILE,
    STEPS_FILE,
    Outcome,
    Preparation,
    Run,
    Subject,
)
from service.schemas.model_folder import TOKENIZER
from service.schemas.runs import CompareRequest, RunRequest
from service.store.records import ModelRecord
from service.store.store import Blobs, Store


class Result(NamedTuple):
    subject: Subject
    outcome: Outcome
    # Open, and already deleted. The caller closes it.
    file: BinaryIO


class VersionRunner:
    def __init__(
        self,
        store: Store,
        sandbox: Sandbox,
        catalog: Catalog,
        kept: KeptSamples,
        analyses: Analyses,
        manager: ModelManager,
    ) -> None:
        self._store = store
        self._sandbox = sandbox
        self._catalog = catalog
        self._kept = kept
        self._analyses = analyses
        self._manager = manager

    async def run(
        self, refs: tuple[str, ...], body: bytes, media_type: str = "", query: str = "", npz: bool = False
    ) -> Result:
        # A version may be deleted meanwhile, and its files must outlive that.
        async with self._store.hold() as blobs:
            versions, subjects = [], []
            for ref in refs:
                versions.append(version := await self._catalog.resolve(ref))
                subjects.append(await self._subject(blobs, *version))
            schema, warnings = RunRequest if len(refs) == 1 else CompareRequest, list[str]()
            if kind := await asyncio.to_thread(kept_kind, body, media_type, schema):
                _, kept = await self._kept.npz(f"{subjects[0].name}:{subjects[0].version}", kind, "turns")
                body, warnings = await asyncio.to_thread(with_inputs_file, body, kept.content), kept.warnings
            run = Run(
                subjects=subjects,
                media_type=media_type,
                query=query,
                results={"npz" if npz else "json"},
                warnings=tuple(warnings),
                preparation=await self._preparation(blobs, *versions[0]),
            )
            async with self._store.staging() as staging:
                await asyncio.to_thread((staging.folder / REQUEST_FILE).write_bytes, body)
                outcome = await self._sandbox.run(staging.folder, run)
                await blobs.require_unchanged()
                return Result(subjects[0], outcome, await asyncio.to_thread(_open_result, staging.folder))

    async def _preparation(self, blobs: Blobs, record: ModelRecord, number: int) -> Preparation:
        analysis = await self._analyses.get(content := record.versions[number].content)
        settings = self._manager.settings(record, number, analysis.signature)
        plan = await self._manager.tasks.plan(content, analysis, settings)
        return Preparation(plan, (await blobs.fetch_assets(content)).get(TOKENIZER), tuple(settings.columns or ()))

    async def _subject(self, blobs: Blobs, record: ModelRecord, number: int) -> Subject:
        source = await self._catalog.source(blobs, record, number)
        settings = Settings.model_validate((await self._catalog.description(record, number)).settings)
        return Subject(
            model=source.model,
            weights=source.weights,
            samples=source.samples,
            name=record.name,
            version=number,
            state=settings.state,
            provider=settings.provider,
            gpu=None if settings.gpus == "all" else settings.gpus[0],
            gpu_memory_mb=settings.gpu_memory_mb,
            reduced_precision=settings.precision != "exact",
        )


def _open_result(folder: Path) -> BinaryIO:
    files = (folder / name for name in (REPLY_FILE, OUTPUTS_FILE, STEPS_FILE))
    return next(file for file in files if file.exists()).open("rb")
