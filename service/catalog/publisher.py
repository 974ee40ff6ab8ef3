"""Turns uploaded files into a version: validates, stores and loads it, and only then makes it visible."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from service.catalog import changes, startup_history
from service.catalog.analyses import Analyses
from service.catalog.catalog import Catalog
from service.catalog.compatibility import Compatibility, Version
from service.catalog.descriptions import Description
from service.catalog.inheritance import not_inherited, with_live_settings
from service.catalog.model_manager import ModelManager
from service.catalog.triton.configuration import Configuration
from service.core import logs
from service.core.assets import ModelFiles, check_distinct
from service.core.columns import check_columns, columns_misfit
from service.core.errors import Invalid, NotFound, Unavailable, listing, quote
from service.core.names import LIVE, check_model_name, parse_ref
from service.core.settings import Overrides, are_same
from service.core.state import check_state, fitting
from service.core.tensors import Signature
from service.graph import lfs
from service.sandbox.launcher import Sandbox
from service.schemas.analysis import Analysis
from service.schemas.jobs.job import Source
from service.schemas.jobs.validate import KnownInputs, LocateWeights, SampleResults, Validate
from service.store.records import Content, ModelRecord, VersionRecord
from service.store.staging import Staging
from service.store.store import Blobs, Store, is_damage


@dataclass(frozen=True)
class Lineage:
    parent: str
    edits: list[dict[str, Any]]
    warnings: list[str]


@dataclass(frozen=True)
class Intent:
    """All that is known of an upload before its files arrive."""

    name: str
    model_settings: Overrides = field(default_factory=dict)
    version_settings: Overrides = field(default_factory=dict)
    # None makes it live only if that breaks no caller of the live version.
    activate: bool | None = True
    inherits_samples: bool = True
    # Whether an upload without assets gets the live version's. None means only if it is the same model.
    inherits_assets: bool | None = None
    is_startup_model: bool = False
    # Whether a start-up model becomes live even if it has been published before.
    republishes: bool = False
    lineage: Lineage | None = None
    configuration: Configuration = field(default_factory=Configuration)


@dataclass(frozen=True)
class Upload:
    """Staged files, each named by its digest."""

    staging: Staging
    model: Path
    # By the name that each was uploaded under.
    weights: Mapping[str, Path]
    samples: Path | None = None
    # By path in the model's folder.
    assets: Mapping[str, Path] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        parts = [self.model.name, _digests(self.weights), self.samples and self.samples.name]
        if self.assets:
            parts.append(_digests(self.assets))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Validated(NamedTuple):
    content: Content
    analysis: Analysis
    warnings: list[str]
    # Its results on the live version's inputs, by their digest.
    tried: Mapping[str, SampleResults] = {}


class _Published(NamedTuple):
    before: ModelRecord
    after: ModelRecord
    warnings: list[str]


@dataclass(eq=False)
class Publisher:
    _store: Store
    _sandbox: Sandbox
    _analyses: Analyses
    _manager: ModelManager
    _catalog: Catalog
    _compatibility: Compatibility

    def staging(self) -> AbstractAsyncContextManager[Staging]:
        return self._store.staging()

    async def stage_files(self, staging: Staging, files: ModelFiles) -> Upload:
        """Stages a local model with its assets and the weights files that it names."""
        file = files.model
        model = await asyncio.to_thread(staging.copy, file)
        locations = await self._sandbox.run(staging.folder, LocateWeights(Source(model=model)))
        weights = {
            location: await asyncio.to_thread(staging.copy, file.parent / location)
            for location in locations
            if (file.parent / location).is_file()
        }
        return Upload(staging, model, weights, assets=await _staged(staging, files.assets))

    async def require_writable(self, name: str) -> None:
        changes.require_writable(await self._manager.refresh(name))

    async def intend(
        self,
        name: str,
        settings: Mapping[str, Any],
        activate: bool | None,
        inherits_samples: bool,
        inherits_assets: bool | None = None,
    ) -> Intent:
        """Checks an upload's name and settings, so that it can be refused before gigabytes are sent."""
        check_model_name(name)
        record = await self._manager.refresh(name)
        intent = Intent(
            name, *self._catalog.parse_settings(settings, record), activate, inherits_samples, inherits_assets
        )
        _require_allowed(intent, record)
        return intent

    async def publish(self, intent: Intent, upload: Upload) -> tuple[Description, bool]:
        """Publishes the upload. Returns the version once it answers requests, and whether it is a new one."""
        upload = upload if intent.lineage else await self._with_live_assets(intent, upload)
        known = None if intent.lineage else await self._publish_known(intent, upload)
        before, after, warnings = known or await self._publish_new(intent, upload)
        self._manager.states.retry_failed(intent.name)
        if after is before:
            # The upload may have repaired a file, so tell other replicas to retry it.
            with contextlib.suppress(Unavailable):
                await self._store.announce(intent.name)
        number, is_new = max(after.versions), after.last_version > before.last_version
        logs.info("version published" if is_new else "version unchanged", model=intent.name, version=number)
        if is_new and before.versions and intent.lineage is None:
            live = before.versions[Version.live(before).number]
            warnings += not_inherited(live, after.versions[number], intent.version_settings, intent.inherits_samples)
        return await self._catalog.description(after, number, warnings), is_new

    async def dry_run(self, intent: Intent, upload: Upload) -> Description:
        """Describes the version that `publish` would make, without storing it."""
        validated = await self.validate(upload)
        record = await self._manager.refresh(intent.name)
        extended = changes.add_version(record, _version(intent, upload, validated))
        description = await self._catalog.description(extended, extended.last_version, unstored=validated.analysis)
        return description.model_copy(update={"versions": sorted(record.versions)})

    async def _with_live_assets(self, intent: Intent, upload: Upload) -> Upload:
        """Another model may have another vocabulary or other labels, so it inherits assets only if that is asked."""
        if upload.assets and intent.inherits_assets is not None:
            raise Invalid("invalid_request", "the upload has assets of its own; leave `assets` out of the query")
        if upload.assets or intent.inherits_assets is False:
            return upload
        record = await self._manager.refresh(intent.name)
        live = Version.live(record).content if record.versions else None
        if live is None or not live.assets:
            if intent.inherits_assets:
                raise Invalid("invalid_request", f"{quote(intent.name)} has no live assets to inherit; send them")
            return upload
        weights = set(_digests(upload.weights).values())
        if not intent.inherits_assets and (live.model, set(live.weights.values())) != (upload.model.name, weights):
            return upload
        async with self._store.hold() as blobs:
            return replace(upload, assets=await _staged(upload.staging, await blobs.fetch_assets(live)))

    async def _publish_known(self, intent: Intent, upload: Upload) -> _Published | None:
        """Publishes a repeat of the newest version's files without validating them again. Otherwise returns None."""
        record = await self._manager.refresh(intent.name)
        newest = record.versions.get(number := max(record.versions, default=0))
        # The warnings of a version with a configuration are not those of its files alone.
        if newest is None or newest.upload != upload.digest or newest.face is not None:
            return None
        # An earlier release stored versions that fail on their samples.
        if upload.samples is not None and number not in record.aliases[LIVE]:
            return None
        if upload.samples is None and newest.content.samples is not None and not intent.inherits_samples:
            return None
        async with self._store.hold() as blobs:
            try:
                await self._manager.fetch(blobs, record, number)
            except NotFound:
                return None
            except Unavailable as error:
                if not is_damage(error):
                    raise
                return None
            analysis = await self._analyses.get(newest.content)
            return await self._commit(blobs, intent, upload, Validated(newest.content, analysis, newest.warnings))

    async def _publish_new(self, intent: Intent, upload: Upload) -> _Published:
        validated = await self.validate(upload, await self._live_inputs(intent, upload))
        async with self._store.hold() as blobs:
            return await self._commit(blobs, intent, upload, validated)

    async def _live_inputs(self, intent: Intent, upload: Upload) -> KnownInputs | None:
        """Returns the live version's inputs for validation to try. An edit is compared with its parent instead."""
        if intent.lineage or not (record := await self._manager.refresh(intent.name)).versions:
            return None
        known = await self._compatibility.known_inputs(Version.live(record), upload.staging)
        if known is not None and not known.is_made_up:
            known.is_inheritable = intent.inherits_samples and upload.samples is None
        return known

    async def validate(self, upload: Upload, known: KnownInputs | None = None) -> Validated:
        await asyncio.to_thread(lfs.refuse_pointers, upload.weights)
        source = Source(model=upload.model, weights=dict(upload.weights), samples=upload.samples)
        report = await self._sandbox.run(upload.staging.folder, Validate(source, known))
        await asyncio.to_thread(check_distinct, upload.assets, report.weights)
        samples = upload.samples.name if upload.samples else report.inherited_samples
        content = Content(
            model=upload.model.name,
            weights=report.weights,
            samples=samples,
            runnable=report.runnable,
            assets=_digests(upload.assets),
        )
        tried = {known.file.name: report.known_inputs} if known and report.known_inputs else {}
        return Validated(content, report.analysis, report.warnings, tried)

    async def _commit(self, blobs: Blobs, intent: Intent, upload: Upload, validated: Validated) -> _Published:
        version = _version(intent, upload, validated)

        async def check(before: ModelRecord, after: ModelRecord) -> None:
            if intent.activate is None and _moves_live(before, after):
                await self._compatibility.require_successor(Version.live(before), Version.live(after), validated.tried)

        try:
            await self._analyses.keep(blobs, upload.staging, validated.content, validated.analysis)
            self._manager.states.retry_failed(intent.name)
            add = partial(self._add, intent, version, validated.analysis.signature)
            before, after = await self._manager.change(intent.name, add, check=check)
        except BaseException:
            self._manager.has_garbage = True
            raise
        if not _moves_live(before, after):
            return _Published(before, after, [])
        # Without `activate`, the upload has passed on the samples already. An edit is compared with its parent.
        tried = validated.tried if intent.activate and intent.lineage is None else None
        return _Published(before, after, await self._compatibility.move_warnings(before, after, LIVE, tried))

    def _add(self, intent: Intent, version: VersionRecord, signature: Signature, record: ModelRecord) -> ModelRecord:
        _require_allowed(intent, record)
        # Another replica may have published the file, and a later one, during this one's validation.
        is_same, assets = partial(startup_history.same_model, version.content), version.content.assets
        if intent.is_startup_model and not intent.republishes and startup_history.old_content(record, is_same, assets):
            return record
        if intent.lineage is None:
            version = with_live_settings(record, version, intent.version_settings, signature)
        record = changes.override(record, intent.model_settings).model_copy(update={"unloaded": False})
        extended = changes.add_version(record, version)
        newest = max(record.versions, default=None)
        settings = self._manager.settings
        is_repeat = (
            newest is not None
            and intent.lineage is None
            and record.versions[newest].content == version.content
            and record.versions[newest].face == version.face
            and are_same(settings(record, newest), settings(extended, extended.last_version))
        )
        record = record if is_repeat else extended
        if intent.activate is not False or LIVE not in record.aliases:
            record = changes.set_alias(record, LIVE, {max(record.versions): 1})
        return startup_history.with_startup_file(record, version.content) if intent.is_startup_model else record


async def _staged(staging: Staging, files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: await asyncio.to_thread(staging.copy, file) for name, file in files.items()}


def _digests(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: file.name for name, file in files.items()}


def _moves_live(before: ModelRecord, after: ModelRecord) -> bool:
    return bool(before.versions) and before.aliases[LIVE] != after.aliases[LIVE]


def _version(intent: Intent, upload: Upload, validated: Validated) -> VersionRecord:
    content, analysis, warnings, tried = validated
    lineage, settings = intent.lineage, changes.merged({}, intent.version_settings)
    state = settings.get("state", {})
    if lineage is None:
        check_state(state, analysis.signature)
    elif (kept := fitting(state, analysis.signature)) != state:
        settings["state"] = kept
        lost = listing(f"{name}={source}" for name, source in state.items() if name not in kept)
        warnings = [
            f"the edit removes or changes the state {lost}, which sequences on this version do not keep; "
            "keep those inputs and outputs as they are, or PATCH `state`",
            *warnings,
        ]
    if lineage is None:
        check_columns(settings.get("columns"), analysis.signature)
    elif misfit := columns_misfit(settings.get("columns"), analysis.signature):
        del settings["columns"]
        warnings = [f"the edited version has no `columns`, which do not fit it: {misfit.partition(';')[0]}", *warnings]
    return VersionRecord(
        content=content,
        upload=upload.digest,
        created=changes.timestamp(),
        parent=lineage.parent if lineage else None,
        edits=lineage.edits if lineage else [],
        settings=settings,
        warnings=[*lineage.warnings, *warnings] if lineage else [*intent.configuration.warnings, *warnings],
        face=intent.configuration.triton_config_record(analysis),
        answered_inputs=next((digest for digest, results in tried.items() if results.is_clean), None),
    )


def _require_allowed(intent: Intent, record: ModelRecord) -> None:
    changes.require_writable(record)
    # The edit would become the first version and so be live, which would undo the delete.
    if intent.lineage and parse_ref(intent.lineage.parent).name == intent.name and not record.versions:
        raise NotFound("model_not_found", f"{quote(intent.name)} was deleted during the edit; upload it again")
    if intent.model_settings and intent.activate is False and record.versions:
        raise Invalid(
            "invalid_setting",
            f"{listing(intent.model_settings)} would change the live model, which activate=false must not; "
            "leave them out, or PATCH them",
        )
