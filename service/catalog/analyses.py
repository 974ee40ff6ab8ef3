"""Stores validated files with their analyses, and redoes an analysis when it is out of date."""

import asyncio
import tempfile
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

from service.core import logs
from service.core.errors import Invalid, ServiceError, Unavailable
from service.sandbox.launcher import Sandbox
from service.schemas.analysis import CHECKS_REVISION, Analysis
from service.schemas.jobs.job import Source
from service.schemas.jobs.validate import Validate
from service.store import layout
from service.store.private_copies import PrivateCopies, copy_privately
from service.store.records import Content
from service.store.staging import Staging
from service.store.store import Blobs, Store, is_damage


def require_onnx(content: Content) -> None:
    """Whatever asks for a version's files or its analysis passes this first."""
    if content.kind == "python":
        raise Invalid("not_onnx", "this needs an ONNX file, and the model is Python code; name an ONNX model")
    if content.kind == "ensemble":
        raise Invalid("not_onnx", "this needs an ONNX file, and the model is an ensemble; name one of its ONNX steps")


def served(content: Content, files: Mapping[str, Path]) -> Source:
    """A version's served file with its weights, and with its samples if they are among the fetched files."""
    weights = {digest: files[digest] for digest in content.weights.values()}
    return Source(model=files[content.runnable], weights=weights, samples=files.get(content.samples or ""))


class Analyses:
    def __init__(self, store: Store, sandbox: Sandbox, runtime_version: str) -> None:
        self._store = store
        self._sandbox = sandbox
        self._checks = f"{runtime_version}-{CHECKS_REVISION}"
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Analyses that could not be stored, with their files, by the stem of their key in the store.
        self._unstored: dict[str, tuple[Analysis, PrivateCopies]] = {}

    async def keep(self, blobs: Blobs, staging: Staging, content: Content, analysis: Analysis) -> None:
        await blobs.keep(staging, content, self._checks, analysis)

    async def get(self, content: Content) -> Analysis:
        """Returns the analysis, validating the model again if onnxruntime or the checks have changed."""
        require_onnx(content)
        # Callers that come during a check wait for it, and do not each start their own.
        async with self._lock(content):
            if unstored := self._unstored.get(layout.analysis_stem(content)):
                return unstored[0]
            return await self._store.read_analysis(content, self._checks) or await self._check_again(content)

    async def with_files(self, content: Content, blobs: Blobs) -> tuple[Analysis, dict[str, Path]]:
        """Returns the analysis and its files. These are generated, so a damaged one is made again."""
        analysis = await self.get(content)
        try:
            return await self._with_files(analysis, content, blobs)
        except Unavailable as error:
            if not is_damage(error):
                raise
        async with self._lock(content):
            analysis = await self._check_again(content)
        return await self._with_files(analysis, content, blobs)

    async def _with_files(self, analysis: Analysis, content: Content, blobs: Blobs) -> tuple[Analysis, dict[str, Path]]:
        if unstored := self._unstored.get(layout.analysis_stem(content)):
            return unstored[0], unstored[1].files
        return analysis, await blobs.fetch(analysis.digests)

    def _lock(self, content: Content) -> asyncio.Lock:
        return self._locks.setdefault(content.runnable, asyncio.Lock())

    async def _check_again(self, content: Content) -> Analysis:
        """Validates in a temporary folder, so that a read-only or full store still serves after an upgrade."""
        async with self._store.hold() as blobs:
            files = await blobs.fetch(content.digests)
            logs.info("checking a stored version again", sha256=content.model, checks=self._checks)
            with tempfile.TemporaryDirectory(prefix="ortserve-") as scratch:
                try:
                    report = await self._sandbox.run(Path(scratch), Validate(served(content, files), is_stored=True))
                except Invalid as error:
                    raise error.within(
                        "the stored version fails now:", kind=Unavailable, code="model_unavailable"
                    ) from None
                await blobs.require_unchanged()
                made = {digest: files.get(digest, Path(scratch, digest)) for digest in report.analysis.digests}
                await self._keep_anywhere(blobs, content, report.analysis, made)
        return report.analysis

    async def _keep_anywhere(self, blobs: Blobs, content: Content, analysis: Analysis, made: dict[str, Path]) -> None:
        try:
            async with self._store.staging() as staging:
                for file in made.values():
                    await asyncio.to_thread(staging.copy, file)
                await blobs.keep(staging, content, self._checks, analysis, with_content=False)
        except (ServiceError, OSError) as error:
            logs.info("an analysis is kept by this process alone", sha256=content.model, reason=str(error))
            self._unstored[layout.analysis_stem(content)] = analysis, await asyncio.to_thread(copy_privately, made)
