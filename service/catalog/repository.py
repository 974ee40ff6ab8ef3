"""Models as the Open Inference Protocol sees them, for either transport. A version is a string, empty for `live`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from service.catalog import changes
from service.catalog.analyses import Analyses
from service.catalog.catalog import Catalog
from service.catalog.model_manager import ModelManager
from service.catalog.publisher import Intent, Publisher
from service.catalog.readiness import Readiness
from service.catalog.triton import sent_files
from service.catalog.triton.configuration import CONFIG_FILE, Configuration, Interpreter
from service.catalog.triton.control import Control
from service.catalog.triton.left_out import LeftOut
from service.catalog.triton.views import StatedView, View
from service.core import logs
from service.core.errors import NotFound, Unavailable
from service.core.names import check_model_name, parse_ref
from service.models.onnx import OnnxServable
from service.models.registry import Registry, heaviest, select, triton_config_of
from service.schemas.triton_config import TritonConfig
from service.store.records import ModelRecord

_PLAIN = TritonConfig()


@dataclass(eq=False)
class Repository:
    _registry: Registry
    _analyses: Analyses
    _manager: ModelManager
    _catalog: Catalog
    _publisher: Publisher
    _interpreter: Interpreter
    _control: Control
    _readiness: Readiness
    _left_out: LeftOut

    def triton_config(self, name: str, version: int) -> TritonConfig:
        record = self._registry.record(name)
        return _PLAIN if record is None else triton_config_of(record, version)

    async def metadata(self, name: str, version: str) -> dict[str, Any]:
        record, number = await self._resolve(name, version)
        return (await self._view(record, number)).metadata([number] if version else record.versions)

    async def config(self, name: str, version: str) -> dict[str, Any]:
        record, number = await self._resolve(name, version)
        policy = {"latest": {"num_versions": 1}} if record.repository else {"all": {}}
        return (await self._view(record, number)).config(policy)

    async def is_ready(self, name: str, version: str) -> bool:
        try:
            await self.require_ready(name, version)
        except (NotFound, Unavailable):
            return False
        return True

    async def require_ready(self, name: str, version: str) -> None:
        """Raises unless the version is ready. One that loads on first use is ready unless it is known to fail."""
        record, number = await self._resolve(name, version)
        if (reason := await self._readiness.why_not(record, number)) is not None:
            raise Unavailable("model_unavailable", f"{name}:{number} is not ready: {reason}")

    async def index(self, ready_only: bool) -> list[dict[str, Any]]:
        records = [each.record for each in self._registry]
        entries = [
            _entry(record.name, await self._readiness.why_not(record, number), version=str(number))
            for record in records
            for number in sorted(record.versions)
        ]
        if ready_only:
            entries = [entry for entry in entries if entry["state"] == "READY"]
        else:
            left_out = set(await self._left_out.folders()).difference(record.name for record in records)
            entries += [_entry(_printable(name), await self._left_out.problem(name)) for name in left_out]
        return sorted(entries, key=lambda entry: entry["name"])

    async def load(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        """Loads the model, with any new files or configuration, and returns once its live version answers."""
        check_model_name(name)
        if not files and not config:
            await self._control.load(name)
            return
        changes.require_writable(await self._manager.refresh(name))
        await (self._publish(name, config, files) if files else self._reconfigure(name, str(config)))
        await self._control.open_live(name)

    async def unload(self, name: str, with_dependents: bool = False) -> None:
        """Frees every version in every process that shares the store, and deletes nothing."""
        await self._resolve(name, "")
        await self._control.unload(name, with_dependents)

    async def _publish(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        source = config or files.get(CONFIG_FILE)
        intent = await self._intent(name, source, files) if source else Intent(name)
        async with self._publisher.staging() as staging:
            upload = await asyncio.to_thread(sent_files.stage, staging, files, intent.configuration)
            await self._publisher.publish(intent, upload)

    async def _reconfigure(self, name: str, config: str) -> None:
        """Makes a new version from the live one's file and a new configuration, keeping its label files."""
        record, number = await self._catalog.resolve(name)
        intent = await self._intent(name, config, Configuration(triton_config_of(record, number)).files)
        analysis = await self._analyses.get(record.versions[number].content)
        fields = {
            "face": intent.configuration.triton_config_record(analysis),
            "settings": changes.merged(record.versions[number].settings, intent.version_settings),
        }
        await self._manager.change(name, partial(_reconfigured, intent, number, fields))

    async def _intent(self, name: str, source: bytes | str, files: Mapping[str, bytes]) -> Intent:
        configuration = await asyncio.to_thread(self._interpreter.read, name, source, files.get)
        stated = dict(configuration.triton_config.config)
        if stated.pop("version_policy", {"all": {}}) != {"all": {}}:
            note = "the configuration's 'version_policy' is ignored in a load, since every stored version is served"
            configuration = replace(configuration, warnings=[*configuration.warnings, note])
        configuration = replace(configuration, triton_config=replace(configuration.triton_config, config=stated))
        for note in configuration.warnings:
            logs.warning("a model is loaded with a difference from its configuration", model=name, reason=note)
        return Intent(name, *self._catalog.parse_settings(configuration.settings), configuration=configuration)

    async def _resolve(self, name: str, version: str) -> tuple[ModelRecord, int]:
        """Resolves from memory if it can, so that probes do not load the store and keep working in an outage."""
        ref = f"{name}:{version}" if version else name
        if parse_ref(ref).name != name:
            raise self._registry.no_such_model(name)
        record, selector = self._registry.record(name), parse_ref(ref).selector
        if record is not None and not record.unloaded and (selector in record.aliases or selector in record.versions):
            return record, heaviest(select(name, record.versions, record.aliases, selector))
        return await self._catalog.resolve(ref)

    async def _view(self, record: ModelRecord, number: int) -> View | StatedView:
        changes.require_not_unloaded(record)
        if record.kind != "onnx":
            return StatedView(record.name, triton_config_of(record, number))
        state = self._registry.find(record.name)
        servable = state.loaded.get(number) if state else None
        is_current = not self._manager.is_behind(record)
        analysis = (
            servable.analysis
            if isinstance(servable, OnnxServable) and is_current
            else await self._analyses.get(record.versions[number].content)
        )
        return View(
            record.name,
            analysis,
            self._manager.settings(record, number, analysis.signature),
            triton_config_of(record, number),
        )


def _reconfigured(intent: Intent, number: int, fields: dict[str, Any], record: ModelRecord) -> ModelRecord:
    select(record.name, record.versions, record.aliases, number)
    record = changes.override(record, intent.model_settings).model_copy(update={"unloaded": False})
    parent = record.versions[number]
    if parent.model_copy(update=fields) == parent:
        return record
    warnings = list(dict.fromkeys([*parent.warnings, *intent.configuration.warnings]))
    return changes.add_live_variant(record, number, **fields, warnings=warnings)


def _entry(name: str, reason: str | None, **version: str) -> dict[str, Any]:
    return {"name": name, **version, **({"state": "UNAVAILABLE", "reason": reason} if reason else {"state": "READY"})}


def _printable(name: str) -> str:
    """Replaces what is not UTF-8 in a folder's name."""
    return name.encode(errors="replace").decode()
