"""What users do with models that exist: describe, configure, alias, download and delete."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from service.catalog import changes
from service.catalog.analyses import Analyses, require_onnx, served
from service.catalog.compatibility import Compatibility
from service.catalog.describer import Describer
from service.catalog.descriptions import (
    Change,
    Description,
    ModelSummary,
    summary_fields,
)
from service.catalog.model_manager import Check, ModelManager
from service.catalog.rollouts import transitions
from service.core.columns import check_columns
from service.core.errors import Conflict, Invalid, NotFound, quote, suggest
from service.core.names import LIVE, check_alias, parse_ref
from service.core.settings import VERSION_SETTINGS, Overrides, are_same, parse_overrides
from service.core.state import check_state
from service.models.placement import require_gpus_exist
from service.models.registry import Registry, heaviest, select
from service.runtime.devices import Hardware
from service.schemas.analysis import Analysis
from service.schemas.jobs.job import Source
from service.store.records import ModelRecord
from service.store.store import Blobs, Store


class Files(NamedTuple):
    name: str
    version: int
    # The model, or the one asset that was asked for.
    main: Path
    # The weights and the assets, by their paths in the model's folder.
    others: dict[str, Path]
    size: int
    # The files stay until this is called.
    release: Callable[[], Awaitable[None]]


@dataclass(eq=False)
class Catalog:
    _store: Store
    _analyses: Analyses
    _registry: Registry
    _manager: ModelManager
    _hardware: Hardware
    _compatibility: Compatibility
    _describer: Describer

    def models(self) -> list[ModelSummary]:
        deployments = sorted(self._registry, key=lambda state: state.name)
        return [ModelSummary(**summary_fields(each.record, each.versions)) for each in deployments]

    async def describe(self, ref: str) -> Description:
        return await self.description(*await self.resolve(ref))

    async def files(self, ref: str, asset: str | None = None) -> Files:
        """Returns all of a version's uploaded files but the samples, or else the one asset."""
        record, number = await self.resolve(ref)
        require_onnx(content := record.versions[number].content)
        if asset is not None and asset not in content.assets:
            remedy = suggest(asset, content.assets) if content.assets else "it has none"
            raise NotFound("asset_not_found", f"{record.name}:{number} has no asset {quote(asset)}; {remedy}")
        async with contextlib.AsyncExitStack() as stack:
            blobs = await stack.enter_async_context(self._store.hold(lasting=False))
            assets = await blobs.fetch_assets(content)
            if asset is None:
                source = await self.source(blobs, record, number)
                main, others = source.model, source.weights | assets
            else:
                main, others = assets[asset], {}
            size = await asyncio.to_thread(lambda: sum(path.stat().st_size for path in (main, *others.values())))
            return Files(record.name, number, main, others, size, stack.pop_all().aclose)

    async def source(self, blobs: Blobs, record: ModelRecord, number: int, as_served: bool = False) -> Source:
        """Returns a version's files for the sandbox, after checking their digests."""
        content, files = record.versions[number].content, await self._manager.fetch(blobs, record, number)
        if as_served:
            return served(content, files).model_copy(update={"samples": None})
        weights = {location: files[digest] for location, digest in content.weights.items()}
        return Source(model=files[content.model], weights=weights, samples=files.get(content.samples or ""))

    def parse_settings(
        self, values: Mapping[str, Any], record: ModelRecord | None = None
    ) -> tuple[Overrides, Overrides]:
        """Splits settings into the model's and the version's. `record` is the model before the change."""
        overrides, hardware = parse_overrides(values), self._hardware
        of_version = {key: value for key, value in overrides.items() if key in VERSION_SETTINGS}
        of_model = {key: value for key, value in overrides.items() if key not in of_version}
        provider = self._manager.settings(changes.override(record or ModelRecord(name=""), of_model)).provider
        if "provider" in overrides and (problem := hardware.unknown(provider)):
            raise Invalid("invalid_setting", problem)
        if overrides.get("device") == "gpu" and (problem := hardware.problem(provider)):
            raise Conflict("gpu_unavailable", f"`device` is gpu, but {problem}")
        if isinstance(overrides.get("gpus"), list):
            require_gpus_exist(overrides["gpus"], provider, hardware)
        return of_model, of_version

    async def configure(self, name: str, values: Mapping[str, Any]) -> Description:
        changes.require_writable(record := await self._manager.refresh(parse_ref(name).name))
        of_model, of_version = self.parse_settings(values, record)
        signature = None
        if "state" in of_version or "columns" in of_version:
            record, number = await self.resolve(name)
            signature = (await self._analyses.get(record.versions[number].content)).signature
            check_state(of_version.get("state") or {}, signature)
            check_columns(of_version.get("columns"), signature)
        settings = partial(self._manager.settings, signature=signature)

        def transform(record: ModelRecord) -> ModelRecord:
            record = changes.override(record, of_model)
            live = heaviest(record.aliases[LIVE])
            own = changes.merged(record.versions[live].settings, of_version)
            extended = changes.add_live_variant(record, live, settings=own)
            return record if are_same(settings(extended, extended.last_version), settings(record, live)) else extended

        before, after = await self.change(name, transform)
        ended_canary = len(before.aliases[LIVE]) > len(after.aliases[LIVE])
        warnings = ["`live` had weights, and now names only the new version"] if ended_canary else []
        return await self.description(after, heaviest(after.aliases[LIVE]), warnings)

    async def set_alias(self, name: str, alias: str, weights: Mapping[int, float], if_match: str | None) -> Change:
        check_alias(alias)

        def transform(record: ModelRecord) -> ModelRecord:
            changes.require_match(record, alias, if_match)
            return _moved(record, alias, weights)

        before, after = await self.change(name, transform, partial(self._compatibility.require_canary, alias=alias))
        warnings = await self._compatibility.move_warnings(before, after, alias, {})
        if before.running_rollout and not after.running_rollout:
            warnings.append(f"the rollout of version {before.running_rollout.version} has been cancelled")
        return _change_reply(after, warnings)

    async def preview_alias(self, name: str, alias: str, weights: Mapping[int, float]) -> Change:
        """Returns what `set_alias` would do, or raises its refusal. Nothing is loaded or stored."""
        check_alias(alias)
        changes.require_writable(before := transitions.settle(await self.record(name)))
        after = changes.prune(_moved(before, alias, weights), self._manager.settings(before).keep_versions)
        await self._compatibility.require_canary(before, after, alias)
        warnings = await self._compatibility.breakages(before, after, alias, {}, is_preview=True)
        if before.running_rollout and not after.running_rollout:
            warnings.append(f"the rollout of version {before.running_rollout.version} will be cancelled")
        for number in sorted(before.versions.keys() - after.versions.keys()):
            warnings.append(f"version {number} will be deleted, since it is past `keep_versions` and has no alias")
        return _change_reply(after, warnings)

    async def delete_alias(self, name: str, alias: str, if_match: str | None) -> Change:
        def transform(record: ModelRecord) -> ModelRecord:
            changed = changes.remove_alias(record, alias)
            changes.require_match(record, alias, if_match)
            return changed

        _, after = await self.change(name, transform)
        return _change_reply(after)

    async def delete(self, ref: str, everything: bool, if_match: str | None) -> Change:
        name, selector = parse_ref(ref)
        if ref == name and everything and if_match is None and await self._store.delete_damaged(name):
            self._manager.has_garbage = True
            return _change_reply(await self._manager.refresh(name))

        def transform(record: ModelRecord) -> ModelRecord:
            changes.require_match(record, None, if_match)
            if isinstance(selector, int) and not everything:
                return changes.remove_version(record, selector)
            if ref == name and everything:
                return record.emptied()
            select(name, record.versions, record.aliases, selector)
            raise Invalid(
                "invalid_request",
                f"delete one version as {name}:NUMBER, or the whole model as {name} with ?all=true "
                f"(`ortserve rm {name} --all`); {quote(ref)} alone says neither",
            )

        if ref == name and everything and await self._is_copy_without_folder(name):
            return _change_reply(await self._manager.mirror(name, transform))
        _, after = await self.change(name, transform)
        return _change_reply(after)

    async def _is_copy_without_folder(self, name: str) -> bool:
        """Whether this is the copy of a Triton model whose folder is gone, and no uploaded model is served instead."""
        copy, served = await self._store.read_mirrored(name), await self._store.read(name)
        if copy.repository is None or not copy.versions or (served.versions and served.repository is None):
            return False
        return not await asyncio.to_thread(os.path.isdir, Path(copy.repository, name))

    async def description(
        self, record: ModelRecord, number: int, warnings: list[str] | None = None, unstored: Analysis | None = None
    ) -> Description:
        return await self._describer.describe(record, number, warnings or [], unstored)

    async def resolve(self, ref: str) -> tuple[ModelRecord, int]:
        name, selector = parse_ref(ref)
        if not (record := await self._manager.refresh(name)).versions:
            raise await self._manager.explained(name, self._registry.no_such_model(name))
        return record, heaviest(select(name, record.versions, record.aliases, selector))

    async def state(self, record: ModelRecord, number: int) -> dict[str, str]:
        """Returns the version's effective `state` setting, whether its own or the server's default."""
        state = self._manager.settings(record, number).state
        if not state or "state" in record.versions[number].settings:
            return state
        analysis = await self._analyses.get(record.versions[number].content)
        return self._manager.settings(record, number, analysis.signature).state

    async def record(self, name: str) -> ModelRecord:
        _require_bare(name)
        return self._existing(await self._manager.refresh(name))

    async def change(
        self, name: str, transform: Callable[[ModelRecord], ModelRecord], check: Check | None = None
    ) -> tuple[ModelRecord, ModelRecord]:
        _require_bare(name)
        return await self._manager.change(name, lambda record: transform(self._existing(record)), check=check)

    def _existing(self, record: ModelRecord) -> ModelRecord:
        if not record.versions:
            raise self._registry.no_such_model(record.name)
        return record


def _require_bare(name: str) -> None:
    if parse_ref(name).name != name:
        raise Invalid("invalid_name", f"{quote(name)} names a version; use the model's bare name here")


def _moved(record: ModelRecord, alias: str, weights: Mapping[int, float]) -> ModelRecord:
    changed = changes.set_alias(record, alias, weights)
    # Also if `live` stays as it is, since the rollout would move it later.
    return transitions.overrule(changed) if alias == LIVE else changed


def _change_reply(record: ModelRecord, warnings: list[str] | None = None) -> Change:
    fields = summary_fields(record)
    return Change(**fields, warnings=warnings or [], etag=changes.etag(record))
