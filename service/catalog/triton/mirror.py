"""Keeps a copy of a Triton repository's models in the store, where every worker follows them as it does any other."""

import asyncio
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
from service.catalog.triton.configuration import CONFIG_FILE, Configuration, Interpreter
from service.core import logs
from service.core.assets import ModelFiles
from service.core.errors import Invalid, ServiceError, StartupError, StoreFull, TooLarge, Unavailable, quote
from service.core.names import LIVE, check_model_name
from service.core.settings import Overrides
from service.store.records import Content, ModelRecord, VersionRecord
from service.store.store import Blobs, Store, is_damage, is_outage

# This matches the number of sandbox processes that run at once.
_MODELS_AT_ONCE = 2
_MOST_SERVERS_LISTED = 256
_LONGEST_PROBLEM = 1000


@dataclass(eq=False)
class Mirror:
    _root: Path
    _store: Store
    _analyses: Analyses
    _manager: ModelManager
    _catalog: Catalog
    _publisher: Publisher
    _interpreter: Interpreter

    async def names(self) -> list[str]:
        try:
            return await asyncio.to_thread(folders.subfolders, self._root)
        except OSError as error:
            raise Unavailable(
                "repository_unavailable", f"the Triton repository cannot be read ({error.strerror}); check its volume"
            ) from None

    async def read_all(self) -> None:
        """Copies every model at start. Only a failure of the store, or of the whole repository, stops the server."""
        turns = asyncio.Semaphore(_MODELS_AT_ONCE)

        async def read(name: str) -> None:
            async with turns:
                await self._read_or_leave_out(name)

        try:
            names = await self.names()
            if not names:
                logs.warning("the Triton repository has no model; each is NAME/1/model.onnx", folder=self._root)
            for gone in sorted(set(await self._store.mirrored_names()).difference(names)):
                await self._keep_copy(gone, is_served=not names)
            await asyncio.gather(*map(read, names))
        except (ServiceError, OSError) as error:
            raise StartupError(f"the Triton repository {self._root} cannot be served: {error}") from None

    async def read(self, name: str, *, is_load: bool) -> None:
        """Copies the model's folder into the store and serves it. If that fails, nothing changes."""
        check_model_name(name)
        configuration, numbers, notes = await asyncio.to_thread(self._survey, name)
        of_model, of_version = self._catalog.parse_settings(configuration.settings)
        known = (await self._store.read_mirrored(name)).versions
        versions: dict[int, VersionRecord] = {}
        refusals: dict[int, ServiceError] = {}
        try:
            async with self._store.hold() as blobs:
                for number in numbers:
                    try:
                        folder = self._root / name / str(number)
                        versions[number] = await self._version(
                            blobs, folder, configuration, of_version, known.get(number)
                        )
                    except (Invalid, TooLarge) as error:
                        refusals[number] = error
                for number, refusal in reversed(refusals.items()):
                    if not versions or (is_load and number in known):
                        raise refusal.within(f"version {number}:")
                    notes.append(f"version {number} is left out: {refusal.message}")
                await self._manager.mirror(name, partial(_served, versions, of_model, notes, is_load))
        except BaseException:
            self._manager.has_garbage = True
            raise
        for note in notes:
            logs.warning("a model of the Triton repository is served with a difference", model=name, reason=note)

    async def problem(self, name: str) -> str:
        try:
            check_model_name(name)
        except Invalid as error:
            return error.message
        record = await self._store.read_mirrored(name)
        return record.left_out_by.get(self._store.server) or record.problem or "the folder is new; load it"

    async def _keep_copy(self, name: str, is_served: bool) -> None:
        """Keeps the copy of a missing folder, which may not be filled yet while other servers answer from the copy."""
        has_copy = bool((await self._store.read_mirrored(name)).versions)
        if has_copy:
            logs.warning(
                "the Triton repository lacks a model whose copy is in the store",
                model=name,
                served=is_served,
                remedy=f"to free the copy for all servers, run `ortserve rm {name} --all`",
            )
        if not (has_copy and is_served):
            await self._manager.mirror(name, partial(_left_out, self._store.server, None))

    async def _read_or_leave_out(self, name: str) -> None:
        try:
            await self.read(name, is_load=False)
        except ServiceError as error:
            if is_outage(error) or isinstance(error, StoreFull):
                raise
            logs.warning("a model of the Triton repository is left out", model=quote(name)[1:-1], reason=error.message)
            if error.code != "invalid_name":
                await self._manager.mirror(name, partial(_left_out, self._store.server, error.message))
            return
        if (await self._store.read_uploaded(name)).versions:
            logs.warning("a model of the Triton repository hides the store's model of that name", model=name)
        if (await self._store.read_mirrored(name)).unloaded:
            logs.warning("a model of the Triton repository stays unloaded until it is loaded", model=name)

    def _survey(self, name: str) -> tuple[Configuration, list[int], list[str]]:
        folder = self._root / name
        try:
            text = folders.read_small(folder, CONFIG_FILE)
            read_file = partial(folders.read_small, folder)
            configuration = self._interpreter.read(name, text, read_file) if text else Configuration()
            notes = list(configuration.warnings)
            numbers = folders.chosen_versions(
                folder, configuration.triton_config.config.get("version_policy", {}), notes
            )
        except OSError as error:
            raise _unreadable(error) from None
        return configuration, numbers, notes

    async def _version(
        self, blobs: Blobs, folder: Path, configuration: Configuration, settings: Overrides, known: VersionRecord | None
    ) -> VersionRecord:
        try:
            file = await asyncio.to_thread(folders.model_file, folder, configuration.model_file)
            if known is None or not await self._is_current(blobs, file, known.content):
                known = await self._validated(blobs, file)
        except OSError as error:
            # An error outside the repository is a failure of the store.
            if not Path(error.filename or "").is_relative_to(self._root):
                raise
            raise _unreadable(error) from None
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
        "left_out_by": {} if is_load else record.left_out_by,
    }
    return record.model_copy(update=fields)


def _left_out(server: str, problem: str | None, record: ModelRecord) -> ModelRecord:
    """Records that this server cannot serve the model, without taking it away from other servers."""
    if not record.versions:
        return record.model_copy(update={"problem": problem})
    servers = [*record.left_out_by.items(), (server, (problem or "")[:_LONGEST_PROBLEM])]
    return record.model_copy(update={"left_out_by": dict(servers[-_MOST_SERVERS_LISTED:])})


def _unreadable(error: OSError) -> Invalid:
    name = Path(error.filename or "").name
    return Invalid("invalid_model", f"{quote(name)} cannot be read ({error.strerror}); check it and its permissions")
