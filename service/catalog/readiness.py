"""Whether a version's clients can use it. One that loads on first use is ready unless it is known to fail."""

from dataclasses import dataclass

from service.catalog.model_manager import ModelManager
from service.catalog.triton.ensembles import Ensembles
from service.catalog.triton.left_out import LeftOut
from service.catalog.triton.python_models import PythonModels
from service.core import logs
from service.core.errors import Invalid, NotFound, quote
from service.models.placement import expected_devices
from service.models.registry import Registry, triton_config_of
from service.runtime.devices import Hardware
from service.store.records import ModelRecord


@dataclass(eq=False)
class Readiness:
    _registry: Registry
    _manager: ModelManager
    _ensembles: Ensembles
    _python_models: PythonModels | None
    _left_out: LeftOut
    _hardware: Hardware
    _workers: int

    async def why_not(self, record: ModelRecord, number: int) -> str | None:
        reason = await self._own_reason(record, number)
        if reason is not None or record.kind != "ensemble":
            return reason
        triton_config = triton_config_of(record, number)
        for ref, step in self._ensembles.steps(triton_config).items():
            if isinstance(step, NotFound):
                reason = (await self._left_out.explained(ref.name, step)).message
            else:
                reason = await self._own_reason(step[0].record, step[1], is_step=True)
            if reason is not None:
                return f"its step {quote(ref.name)} is not ready: {reason}"
        try:
            await self._ensembles.check(record.name, triton_config)
        except Invalid as error:
            return error.message
        return None

    async def report_ensembles(self) -> None:
        """Logs those that are not ready. They stay known, and answer as soon as their steps are mended."""
        for state in self._registry:
            record = state.record
            for number in record.versions if record.kind == "ensemble" and not record.unloaded else ():
                if (reason := await self.why_not(record, number)) is not None:
                    logs.warning("an ensemble is not ready", model=record.name, version=number, reason=reason)

    async def _own_reason(self, record: ModelRecord, number: int, is_step: bool = False) -> str | None:
        if record.unloaded:
            return "unloaded"
        if record.kind == "ensemble":
            return None
        if self._workers > 1 and _needs_sequences(record, number, is_step):
            return "it answers only sequences, and this server has several workers; serve it with --workers 1"
        if (state := self._registry.find(record.name)) is not None:
            if number in state.loaded:
                return state.loaded[number].failure
            if number in state.failures:
                return state.failures[number][0].message
        if record.kind == "python":
            if self._python_models and record.repository and record.name in await self._left_out.folders():
                return await self._python_models.why_not_ready(record, number)
            return "this server's Triton repository lacks the model's folder; add it, and load it"
        devices, reason = expected_devices(self._manager.settings(record, number), self._hardware)
        return None if devices else reason


def _needs_sequences(record: ModelRecord, number: int, is_step: bool) -> bool:
    """An ONNX model's own callers can instead send its state and its controls as inputs."""
    triton_config = triton_config_of(record, number)
    if record.kind == "python":
        return "sequence_batching" in triton_config.config
    return is_step and bool(triton_config.states or triton_config.controls)
