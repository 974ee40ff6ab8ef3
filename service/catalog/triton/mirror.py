"""Keeps a copy of a Triton repository's models in the store, where every worker follows them as it does any other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from service.catalog import changes
from service.catalog.analyses import Analyses
from service.catalog.catalog import Catalog
from service.catalog.model_manager import ModelManager
from service.catalog.publisher import Publisher
from service.catalog.startup_models import is_unchanged
from service.catalog.triton import folders
from service.catalog.triton.configuration import Configuration
from service.catalog.triton.ensembles import Ensembles
from service.catalog.triton.left_out import LeftOut
from service.catalog.triton.python_models import PythonModels, version_digest
from service.catalog.triton.survey import Survey, Surveyor, unreadable
from service.core import logs
from service.core.assets import ModelFiles
from service.core.errors import Invalid, ServiceError, StartupError, StoreFull, TooLarge, Unavailable, quote
from service.core.names import LIVE
from service.core.remedies import for_repository
from service.core.settings import Overrides
from service.models.ensemble.graph import step_refs
from service.store.records import Content, ModelRecord, TritonConfigRecord, VersionRecord
from service.store.store import Blobs, Store, is_damage, is_outage

# This matches the number of sandbox processes that run at once.
_MODELS_AT_ONCE = 2
_MOST_SERVERS_LISTED = 256
_LONGEST_PROBLEM = 1000


@dataclass(eq=False)
class Mirror:
    _surveyor: Surveyor
    _left_out: LeftOut
    _store: Store
    _analyses: Analyses
    _manager: ModelManager
    _catalog: Catalog
    _publisher: Publisher
    _python_models: PythonModels
    _ensembles: Ensembles

    async def survey(self, name: str) -> Survey:
        return await asyncio.to_thread(self._surveyor.survey, name)

    async def read_all(self) -> None:
        """Copies every model at start. Only a failure of the store, or of the whole repository, stops the server."""
        turns, surveys = asyncio.Semaphore(_MODELS_AT_ONCE), dict[str, Survey]()

        async def read(name: str) -> None:
            async with turns, self._leaving_out(name):
                await self._read_at_start(name, surveys[name])

        try:
            names = await self._left_out.folders()
            if not names:
                logs.warning("the Triton repository has no model; each is NAME/1/model.onnx", folder=self._root)
            for gone in sorted(set(await self._store.mirrored_names()).difference(names)):
                await self._keep_copy(gone, is_served=not names)
            for name in names:
                async with self._leaving_out(name):
                    surveys[name] = await self.survey(name)
            for group in _in_order(surveys):
                await asyncio.gather(*map(read, group))
        except (ServiceError, OSError) as error:
            raise StartupError(f"the Triton repository {self._root} cannot be served: {error}") from None

    async def read(self, name: str, survey: Survey, *, is_load: bool) -> None:
        """Copies the model's folder into the store and serves it. If that fails, nothing changes."""
        configuration, numbers, notes = survey
        of_model, of_version = self._catalog.parse_settings(configuration.settings)
        known = (await self._store.read_mirrored(name)).versions
        versions: dict[int, VersionRecord] = {}
        refusals: dict[int, ServiceError] = {}
        try:
            async with contextlib.AsyncExitStack() as stack:
                if configuration.kind == "onnx":
                    blobs = await stack.enter_async_context(self._store.hold())
                    read_version = partial(self._onnx_version, blobs, of_version)
                else:
                    read_version = partial(self._stated_version, is_load)
                for number in numbers:
                    try:
                        versions[number] = await read_version(name, number, configuration, known.get(number))
                    except (Invalid, TooLarge) as error:
                        refusals[number] = for_repository(error)
                for number, refusal in reversed(refusals.items()):
                    if not versions or (is_load and number in known):
                        raise refusal.within(f"version {number}:")
                    notes.append(f"version {number} is left out: {refusal.message}")
                await self._manager.mirror(name, partial(_served, versions, of_model, notes, is_load))
        except BaseException as error:
            self._manager.has_garbage = True
            if isinstance(error, ServiceError):
                raise for_repository(error) from None
            raise
        for note in notes:
            logs.warning("a model of the Triton repository is served with a difference", model=name, reason=note)

    @property
    def _root(self) -> Path:
        return self._surveyor.root

    async def _keep_copy(self, name: str, is_served: bool) -> None:
        """Keeps the copy of a missing folder, which may not be filled yet while other servers answer from the copy."""
        copy = await self._store.read_mirrored(name)
        # The store holds no code.
        has_copy, is_served = bool(copy.versions), is_served and copy.kind != "python"
        if has_copy:
            logs.warning(
                "the Triton repository lacks a model whose copy is in the store",
                model=name,
                served=is_served,
                remedy=f"to free the copy for all servers, run `ortserve rm {name} --all`",
            )
        if not (has_copy and is_served):
            await self._manager.mirror(name, partial(_left_out, self._store.server, None))

    @contextlib.asynccontextmanager
    async def _leaving_out(self, name: str) -> AsyncIterator[None]:
        """Leaves the model out if the block fails through its fault."""
        try:
            yield
        except ServiceError as error:
            if is_outage(error) or isinstance(error, StoreFull):
                raise
            logs.warning("a model of the Triton repository is left out", model=quote(name)[1:-1], reason=error.message)
            if error.code != "invalid_name":
                await self._manager.mirror(name, partial(_left_out, self._store.server, error.message))

    async def _read_at_start(self, name: str, survey: Survey) -> None:
        await self.read(name, survey, is_load=False)
        if (await self._store.read_uploaded(name)).versions:
            logs.warning("a model of the Triton repository hides the store's model of that name", model=name)
        if (record := await self._store.read_mirrored(name)).unloaded:
            logs.warning("a model of the Triton repository stays unloaded until it is loaded", model=name)
        elif record.kind == "python":
            # Only a start shows whether the code works, also where the record is as it was.
            await self._manager.load(name, record.last_version)
            for number in record.versions.keys() - record.aliased:
                with contextlib.suppress(Unavailable):
                    await self._manager.load(name, number)

    async def _stated_version(
        self, is_load: bool, name: str, number: int, configuration: Configuration, known: VersionRecord | None
    ) -> VersionRecord:
        """Returns the record of a Python model or an ensemble, which holds nothing but its configuration."""
        fingerprint = ""
        if configuration.kind == "python":
            configuration, fingerprint = await self._python_models.completed(name, number, configuration)
        stated = configuration.triton_config
        face = TritonConfigRecord.of(stated)
        # A start leaves the record as it is where it can, or each new replica would restart the others' processes.
        if known is not None and known.face == face and not is_load:
            return known
        # A new ensemble may wait for its steps. It must not take the place of one that works on other replicas.
        if stated.kind == "ensemble" and (is_load or (await self._store.read_mirrored(name)).versions):
            await self._ensembles.check(name, stated.in_repository)
        digest = version_digest(fingerprint, face)
        of_model, of_version = self._catalog.parse_settings(configuration.settings)
        return VersionRecord(
            content=Content(kind=stated.kind, model=digest, runnable=digest),
            upload=digest,
            created=changes.timestamp(),
            settings=changes.merged(of_model, of_version),
            face=face,
        )

    async def _onnx_version(
        self,
        blobs: Blobs,
        settings: Overrides,
        name: str,
        number: int,
        configuration: Configuration,
        known: VersionRecord | None,
    ) -> VersionRecord:
        try:
            folder = self._root / name / str(number)
            file = await asyncio.to_thread(folders.model_file, folder, configuration.model_file)
            if known is None or not await self._is_current(blobs, file, known.content):
                known = await self._validated(blobs, file)
        except OSError as error:
            # An error outside the repository is a failure of the store.
            if not Path(error.filename or "").is_relative_to(self._root):
                raise
            raise unreadable(error) from None
        analysis = await self._analyses.get(known.content)
        return known.model_copy(update={"settings": settings, "face": configuration.triton_config_record(analysis)})

    async def _is_current(self, blobs: Blobs, file: Path, content: Content) -> bool:
        """Whether the store has an intact copy of this file."""
        if not await asyncio.to_thread(is_unchanged, file, content):
            return False
        try:
            await blobs.fetch(content.digests)
        except Unavailable as error:
            if not is_damage(error):
                raise
            return False
        return True

    async def _validated(self, blobs: Blobs, file: Path) -> VersionRecord:
        logs.info("checking a file of the Triton repository", file=file)
        async with self._publisher.staging() as staging:
            upload = await self._publisher.stage_files(staging, ModelFiles(file))
            content, analysis, warnings, _ = await self._publisher.validate(upload)
            await self._analyses.keep(blobs, staging, content, analysis)
        return VersionRecord(content=content, upload=upload.digest, created=changes.timestamp(), warnings=warnings)


def _in_order(surveys: dict[str, Survey]) -> Iterator[list[str]]:
    """Yields groups of models, each after those that it may call. Ensembles in a cycle come last."""
    for kind in ("onnx", "python"):
        yield [name for name, survey in surveys.items() if survey.configuration.kind == kind]
    waiting = {
        name: {ref.name for ref in step_refs(configuration.triton_config)}
        for name, (configuration, _, _) in surveys.items()
        if configuration.kind == "ensemble"
    }
    while free := [name for name, steps in waiting.items() if waiting.keys().isdisjoint(steps)]:
        yield free
        waiting = {name: steps for name, steps in waiting.items() if name not in free}
    yield list(waiting)


def _served(
    versions: dict[int, VersionRecord], settings: Overrides, notes: list[str], is_load: bool, record: ModelRecord
) -> ModelRecord:
    def dated(number: int, version: VersionRecord) -> VersionRecord:
        """Keeps an unchanged version's date, so that servers that start together make the same record."""
        before = record.versions.get(number)
        is_same = before is not None and before.content == version.content
        return version.model_copy(update={"created": before.created}) if before and is_same else version

    fields = {
        "versions": {number: dated(number, version) for number, version in versions.items()},
        "last_version": max(versions),
        "aliases": {LIVE: {max(versions): 1}},
        "settings": changes.merged({"keep_versions": "all"}, settings),
        "unloaded": record.unloaded and not is_load,
        "warnings": notes,
        "problem": None,
        "is_apart": record.is_apart or versions[max(versions)].content.kind != "onnx",
        "left_out_by": {} if is_load else record.left_out_by,
    }
    return record.model_copy(update=fields)


def _left_out(server: str, problem: str | None, record: ModelRecord) -> ModelRecord:
    """Records that this server cannot serve the model, without taking it away from other servers."""
    if not record.versions:
        return record.model_copy(update={"problem": problem})
    servers = [*record.left_out_by.items(), (server, (problem or "")[:_LONGEST_PROBLEM])]
    return record.model_copy(update={"left_out_by": dict(servers[-_MOST_SERVERS_LISTED:])})
