"""Opens a version's GPU sessions on the fastest path that its settings allow and that passes its proof."""

from collections.abc import Callable
from pathlib import Path

from service.errors import quote
from service.runtime.agreement import COARSE_TOLERANCE, GPU_TOLERANCE, first_disagreement
from service.runtime.buckets import IndependentRows
from service.runtime.session import (
    FATAL_FAULTS,
    Fault,
    Runtime,
    Session,
    SessionError,
    Tuning,
    computes_on_its_device,
)
from service.serving.pool import Fallback
from service.settings import Settings
from service.tensors import Feeds
from service.verdict import Verdict

_STEP_DOWN = {"graphs": "bound", "bound": "plain"}


class NoGpu(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.fallback = Fallback(kind, reason)


class GpuOpening:
    def __init__(
        self, runtime: Runtime, model: Path, verdict: Verdict, settings: Settings, on_poisoned: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._model = model
        self._verdict = verdict
        self._settings = settings
        self._on_poisoned = on_poisoned
        self._outputs = [spec.name for spec in verdict.signature.outputs if spec.is_supported]
        self._is_tf32 = settings.precision == "tf32"
        self._tolerance = COARSE_TOLERANCE if self._is_tf32 or verdict.computes_in_float16 else GPU_TOLERANCE
        self._steps_down: list[str] = []

    def lanes(self, ids: list[int], cpu: Session, example: Feeds | None) -> list[Session]:
        if example is None:
            raise NoGpu("unproven", "no input is known on which to prove a GPU; upload the model with `samples`")
        try:
            return [self._proven(self._open(gpu, example), cpu, example) for gpu in ids]
        except SessionError as error:
            if error.fault is Fault.STICKY_ERROR:
                self._on_poisoned()
            raise NoGpu(
                "load_failed", f"the model does not run on the GPU ({error}); check with `ortserve doctor`"
            ) from None

    def warnings(self) -> list[str]:
        warnings = list(dict.fromkeys(self._steps_down))
        if self._verdict.draws_random_numbers:
            warnings.append("the graph draws random numbers, so the GPU was not compared with the CPU")
        if gathers := self._verdict.unguarded_gathers:
            warnings.append(
                f"the indices of {gathers[0]} cannot be checked before a run; "
                "out of range, a GPU gives zeros where the CPU refuses"
            )
        return warnings

    def _open(self, gpu: int, example: Feeds) -> Session:
        path: str = self._settings.gpu_path
        arguments = (self._model, gpu, self._settings.gpu_memory_mb, self._is_tf32)
        if path != "plain" and (obstacle := self._obstacle()):
            self._steps_down.append(f"`gpu_path` is plain instead of {path}: {obstacle}")
            path = "plain"
        while path != "plain":
            try:
                return self._runtime.open_tuned(*arguments, self._tuning(path, example))
            except SessionError as error:
                if error.fault in FATAL_FAULTS:
                    raise
                self._steps_down.append(f"on cuda:{gpu}, `gpu_path` is {_STEP_DOWN[path]} instead of {path}: {error}")
                path = _STEP_DOWN[path]
        return self._runtime.open_gpu(*arguments)

    def _obstacle(self) -> str | None:
        if self._verdict.draws_random_numbers:
            return "the graph draws random numbers, so no run can be compared with another"
        if not self._verdict.steady_cost:
            return "the graph has control flow, or shapes that depend on the values of its inputs"
        return None

    def _tuning(self, path: str, example: Feeds) -> Tuning:
        verdict, rows = self._verdict, None
        may_add_rows = verdict.mergeable and self._settings.batching != "off" and not verdict.signature.fixed_at_one_row
        if may_add_rows and verdict.row_axes is not None:
            required = frozenset(spec.name for spec in verdict.signature.required)
            rows = IndependentRows(verdict.row_axes.inputs, verdict.row_axes.outputs, required)
        return Tuning(path == "graphs", example, self._outputs, self._tolerance, rows, self._settings.max_batch_rows)

    def _proven(self, session: Session, cpu: Session, example: Feeds) -> Session:
        if not computes_on_its_device(session):
            raise NoGpu(
                "no_gpu_nodes",
                "no operator of the model computes on CUDA; use the CPU, or for a tree ensemble, "
                "a version made of tensor operators (tensorize_trees)",
            )
        # cuDNN loads lazily, so only a run shows that the session works.
        found = session.run(self._outputs, example)
        if self._verdict.draws_random_numbers:
            return session
        if output := first_disagreement(self._outputs, cpu.run(self._outputs, example), found, self._tolerance):
            raise NoGpu(
                "disagreement",
                f"the output {quote(output)} on {session.device} differs from the CPU's by over {self._tolerance:g}; "
                "use the CPU, or upload real inputs as `samples`",
            )
        return session
