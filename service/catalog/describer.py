"""Puts a version's description together from its record, its analysis and what this process has loaded."""

from dataclasses import dataclass
from typing import Any

from service.catalog import changes
from service.catalog.analyses import Analyses
from service.catalog.descriptions import (
    Batching,
    Description,
    StaleAliases,
    Step,
    alias_targets,
    describe_batching,
    describe_rollout,
    ports,
    summary_fields,
)
from service.catalog.model_manager import ModelManager
from service.catalog.readiness import Readiness
from service.catalog.rollouts import transitions
from service.catalog.sizes import Sizes
from service.core.errors import listing
from service.core.names import LIVE
from service.core.remedies import reworded
from service.models.ensemble import graph
from service.models.interface import signature_of
from service.models.onnx import OnnxServable
from service.models.placement import expected_devices
from service.models.registry import ModelState, Registry, triton_config_of
from service.models.tasks.planning import NO_TASK
from service.runtime.devices import CPU, Hardware
from service.scheduling.planning import Planner
from service.schemas.analysis import Analysis
from service.store.records import ModelRecord

_WHO_MERGES = {
    "python": "nothing is proven about Python code, so it gets several requests at once only if config.pbtxt asks",
    "ensemble": "each step merges requests by its own settings",
}


@dataclass(eq=False)
class Describer:
    _registry: Registry
    _analyses: Analyses
    _manager: ModelManager
    _readiness: Readiness
    _hardware: Hardware
    _sizes: Sizes

    async def describe(
        self, record: ModelRecord, number: int, remarks: list[str], unstored: Analysis | None
    ) -> Description:
        """`unstored` is the analysis of a dry run's version, which is not in the store."""
        version = record.versions[number]
        state = None if unstored else self._registry.find(record.name)
        remarks, stale = list(remarks), None
        if record.unloaded:
            remarks.append("the model has been unloaded, and refuses predictions until it is loaded")
        if state is not None and (cause := self._manager.states.why_stale(record.name)) is not None:
            stale = StaleAliases(aliases=alias_targets(state.aliases), reason=cause)
            remarks.append(
                f"this server cannot load the model's latest change, so `live` still answers from version "
                f"{listing(state.aliases[LIVE])} here: {cause}"
            )
        if record.kind == "onnx":
            fields = await self._of_onnx(record, number, state, unstored, remarks)
        else:
            fields = await self._of_configuration(record, number, remarks)
        fields["warnings"] = [*record.warnings, *version.warnings, *fields["warnings"]]
        if record.repository and record.kind == "onnx":
            fields["warnings"] = list(map(reworded, fields["warnings"]))
            fields["fallback_reason"] = fields["fallback_reason"] and reworded(fields["fallback_reason"])
            fields["batching"].reason = reworded(fields["batching"].reason)
        return Description(
            **summary_fields(record),
            **fields,
            version=number,
            sha256=version.content.model,
            size_bytes=await self._sizes.of(version.content) if record.kind == "onnx" else None,
            created=version.created,
            parent=version.parent,
            edits=version.edits,
            assets=version.content.assets,
            unloaded=record.unloaded,
            loaded=state is not None and number in state.loaded,
            stale=stale,
            rollout=describe_rollout(transitions.settle(record).rollout),
            etag=changes.etag(record),
            has_samples=version.content.samples is not None,
        )

    async def _of_onnx(
        self, record: ModelRecord, number: int, state: ModelState | None, unstored: Analysis | None, remarks: list[str]
    ) -> dict[str, Any]:
        content, loaded = record.versions[number].content, state.loaded.get(number) if state else None
        servable = loaded if isinstance(loaded, OnnxServable) else None
        analysis = servable.analysis if servable else unstored or await self._analyses.get(content)
        settings = self._manager.settings(record, number, analysis.signature)
        warnings = [*analysis.warnings, *remarks]
        placement: dict[str, int] = {}
        if servable is not None:
            pool = servable.pool
            devices, placement, reason = pool.devices, pool.placement, pool.fallback and pool.fallback.reason
            warnings += pool.warnings
        else:
            devices, reason = expected_devices(settings, self._hardware)
            if state is not None and number in state.failures:
                devices = []
                warnings.append(f"the version cannot be loaded: {state.failures[number][0].message}")
        merging = (servable or Planner(analysis, settings)).merges
        if merging and not analysis.mergeable:
            warnings.append("`batching` is force, so requests are merged although answers may change")
        plan = servable.task.plan if servable else await self._manager.tasks.plan(content, analysis, settings)
        warnings += plan.warnings
        if plan.problem is not None and (plan.name or plan.problem.code != NO_TASK):
            warnings.append(plan.problem.message)
        return {
            **ports(analysis.signature),
            "task": plan.name,
            "devices": devices,
            "placement": placement,
            "fallback_reason": reason,
            "batching": describe_batching(analysis, merging),
            "settings": settings.model_dump(),
            "warnings": warnings,
        }

    async def _of_configuration(self, record: ModelRecord, number: int, remarks: list[str]) -> dict[str, Any]:
        triton_config = triton_config_of(record, number)
        signature = signature_of(triton_config)
        settings = self._manager.settings(record, number, signature)
        reason = None if record.unloaded else await self._readiness.why_not(record, number)
        merging = record.kind == "python" and settings.batching != "off"
        return {
            **ports(signature),
            "steps": [_step(step) for step in graph.steps_of(triton_config)],
            "task": None,
            "devices": [] if reason else [CPU],
            "placement": {},
            "fallback_reason": None,
            "batching": Batching(mergeable=merging, paddable=False, reason=_WHO_MERGES[record.kind], merging=merging),
            "settings": settings.model_dump(),
            "warnings": [*remarks, f"the version is not ready: {reason}"] if reason else remarks,
        }


def _step(step: graph.Step) -> Step:
    name, selector = step.ref
    version = selector if isinstance(selector, int) else None
    return Step(model=name, version=version, inputs=dict(step.inputs), outputs=dict(step.outputs))
