"""Opens ensembles, and checks them against the models that this process serves."""

from dataclasses import dataclass, field

from service.catalog.analyses import Analyses
from service.catalog.model_manager import ModelManager
from service.core.errors import NotFound
from service.core.names import Ref
from service.core.tensors import Signature
from service.models.ensemble.check import Member, check_ensemble
from service.models.ensemble.graph import step_refs, with_nested
from service.models.ensemble.servable import Ensemble
from service.models.interface import signature_of
from service.models.onnx import OnnxServable
from service.models.registry import ModelState, Registry, heaviest, select, triton_config_of
from service.models.servable import Servable
from service.schemas.triton_config import TritonConfig
from service.store.records import ModelRecord
from service.telemetry.collection import Metrics


@dataclass(eq=False)
class Ensembles:
    _registry: Registry
    _analyses: Analyses
    _manager: ModelManager
    _metrics: Metrics
    # By model, the digest and signature of the ONNX file that was last a step. Probes must not load the store.
    _signatures: dict[str, tuple[str, Signature]] = field(default_factory=dict)

    async def open(self, record: ModelRecord, number: int) -> Servable:
        """It needs no step to be there, since an ensemble finds and checks its steps as requests come."""
        triton_config, meter = triton_config_of(record, number), self._metrics.meter(record.name, number)
        settings = self._manager.settings(record, number, signature_of(triton_config))
        return Ensemble(record.name, triton_config, settings, meter, self._manager.calls)

    def steps(self, triton_config: TritonConfig) -> dict[Ref, tuple[ModelState, int] | NotFound]:
        """The version that each step means now, or why there is none. The steps of nested ensembles are included."""
        found: dict[Ref, tuple[ModelState, int] | NotFound] = {}

        def steps_in(ref: Ref) -> tuple[Ref, ...]:
            step = found[ref]
            return () if isinstance(step, NotFound) else step_refs(step[0].triton_config(step[1]))

        for ref in with_nested(step_refs(triton_config), steps_in):
            try:
                state = self._registry.get(ref)
                found[ref] = state, heaviest(select(ref.name, state.record.versions, state.aliases, ref.selector))
            except NotFound as error:
                found[ref] = error
        return found

    async def check(self, name: str, triton_config: TritonConfig) -> None:
        """Raises Invalid if the steps are missing, form a cycle or do not fit together."""
        members = {
            ref: Member(await self._signature(*step), step[0].triton_config(step[1]))
            for ref, step in self.steps(triton_config).items()
            if not isinstance(step, NotFound)
        }
        check_ensemble(name, triton_config, members)

    async def _signature(self, state: ModelState, number: int) -> Signature:
        content = state.record.versions[number].content
        if content.kind != "onnx":
            return signature_of(state.triton_config(number))
        if isinstance(servable := state.loaded.get(number), OnnxServable):
            return servable.analysis.signature
        known = self._signatures.get(state.name)
        if known is None or known[0] != content.runnable:
            known = self._signatures[state.name] = content.runnable, (await self._analyses.get(content)).signature
        return known[1]
