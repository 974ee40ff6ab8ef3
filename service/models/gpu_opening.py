"""Opens a version's GPU sessions on the fastest path that its settings allow and that passes its proof."""

from collections import Counter
from collections.abc import Sequence

from service.core.config import mebibytes
from service.core.errors import ServiceError, quote
from service.core.tensors import Feeds
from service.models.budget import most_session_bytes
from service.models.loading import Loading
from service.models.shape_checks import Comparison, ShapeCheckedSession
from service.models.timing import time_both
from service.runtime.agreement import GPU_TOLERANCE, first_disagreement, tolerances
from service.runtime.devices import AUTO, Device, Preference
from service.runtime.gpu.buckets import IndependentRows
from service.runtime.gpu.copies import computes_on_its_device, first_copy, left_on_cpu, open_best_copy, spec_for
from service.runtime.gpu.plain import Unchecked
from service.runtime.session import FATAL_FAULTS, Fault, GpuSession, Node, Session, SessionError, SessionSpec, Tuning
from service.scheduling.pool import Fallback
from service.schemas.gpu_copy import GpuCopy

_STEP_DOWN = {"graphs": "bound", "bound": "plain"}
_MOST_OPERATORS_NAMED = 8


class NoGpu(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.fallback = Fallback(kind, reason)


class GpuOpening:
    """Opens the GPU sessions of one load. `devices` has an entry for each session, all of one provider."""

    def __init__(self, loading: Loading, devices: Sequence[Device], cpu: Session, cpu_runs_at_once: int) -> None:
        if loading.example is None:
            raise NoGpu("unproven", "no input is known on which to prove a GPU; upload the model with `samples`")
        self.warnings: list[str] = []
        # The threads that each session has for the nodes that it leaves to the CPU.
        self.threads = 1
        self._loading = loading
        self._example: Feeds = loading.example
        self._devices = devices
        self._cpu = cpu
        self._cpu_runs_at_once = cpu_runs_at_once
        self._analysis, self._settings = loading.analysis, loading.settings
        self._is_exact = loading.settings.precision == "exact"
        in_float16 = self._analysis.float16_outputs
        self._tolerance = tolerances(loading.outputs, in_float16, on_gpu=True, reduced_precision=not self._is_exact)
        self._rows = self._independent_rows()

    def slots(self) -> list[GpuSession]:
        """Returns sessions that have passed their checks. Raises NoGpu if the GPU cannot be used."""
        try:
            return self._open_all()
        except Unchecked as error:
            raise NoGpu("unchecked", f"{error}; use the CPU, or replace that node") from None
        except SessionError as error:
            if error.fault is Fault.STICKY_ERROR:
                self._loading.on_poisoned()
            raise NoGpu(
                "load_failed", f"the model does not run on the GPU ({error}); check with `ortserve doctor`"
            ) from None

    def _open_all(self) -> list[GpuSession]:
        first = self._first_copy()
        copy, plain = open_best_copy(self._loading.copier, first, self._spec(self._devices[0]), self._open_plain)
        if not computes_on_its_device(plain):
            raise NoGpu(
                "no_gpu_nodes",
                f"no operator of the model computes on {plain.device}; use the CPU, or for a tree ensemble, "
                "a version made of tensor operators (tensorize_trees)",
            )
        if left := left_on_cpu(plain, copy):
            cpus, threads = self._loading.runtime.hardware.cpus, self._settings.threads
            self.threads = max(1, cpus // len(self._devices)) if threads == AUTO else int(threads)
        self._add_warnings(first, copy, left)
        slots = [plain] if self.threads == 1 and self._settings.gpu_path == "plain" else []
        # Free its memory for the sessions that replace it.
        del plain
        slots = [self._proven(slots[0] if slots else self._open(self._devices[0], copy))]
        if self._must_be_faster(left):
            self._require_faster(slots[0], left)
        slots += [self._proven(self._open(device, copy)) for device in self._devices[1:]]
        if copy.needs_shape_checks and not self._analysis.draws_random_numbers:
            comparison = Comparison(self._cpu, self._example, self._loading.outputs, self._rows, self._tolerance)
            return [ShapeCheckedSession(slot, comparison) for slot in slots]
        return slots

    def _first_copy(self) -> GpuCopy:
        try:
            copy = first_copy(self._loading.copier, self._spec(self._devices[0]))
        except ServiceError as error:
            raise NoGpu(
                "unchecked", f"no checked copy of the model could be made for the GPU ({error.message})"
            ) from None
        if copy.quantizer is not None:
            raise NoGpu(
                "quantized",
                f"its {copy.quantizer} nodes round computed values to integers, so a GPU's own rounding moves some "
                f"answers by far more than {GPU_TOLERANCE:g}; use the CPU, or a float16 or weights-only version",
            )
        return copy

    def _spec(self, device: Device) -> SessionSpec:
        loading, cap, sessions = self._loading, self._settings.gpu_memory_mb, self._devices.count(device)
        share = most_session_bytes(loading.model_bytes, loading.budgets.get(device.label), sessions)
        return SessionSpec(
            loading.model,
            device,
            self.threads,
            weights_folder=loading.model.parent,
            memory_bytes=mebibytes(cap) if cap else share,
            reduced_precision=not self._is_exact,
            waits_for_the_device=self._settings.device != AUTO,
            node_count=loading.analysis.node_count,
            optimization=self._settings.optimization,
        )

    def _open_plain(self, spec: SessionSpec, copy: GpuCopy) -> GpuSession:
        return self._loading.runtime.open_gpu(spec, copy, self._rows)

    def _open(self, device: Device, copy: GpuCopy) -> GpuSession:
        path: str = self._settings.gpu_path
        spec = spec_for(copy, self._spec(device))
        if path != "plain" and (obstacle := self._obstacle()):
            self.warnings.append(f"`gpu_path` is plain instead of {path}: {obstacle}")
            path = "plain"
        while path != "plain":
            tuning = Tuning(path == "graphs", self._example, self._loading.outputs, self._tolerance)
            try:
                return self._loading.runtime.open_gpu(spec, copy, self._rows, tuning)
            except SessionError as error:
                if error.fault in FATAL_FAULTS:
                    raise
                self.warnings.append(f"on {device.label}, `gpu_path` is {_STEP_DOWN[path]} instead of {path}: {error}")
                path = _STEP_DOWN[path]
        return self._open_plain(spec, copy)

    def _obstacle(self) -> str | None:
        if self._analysis.draws_random_numbers:
            return "the graph draws random numbers, so no run can be compared with another"
        if not self._analysis.steady_cost:
            return "the graph has control flow, or shapes that depend on the values of its inputs"
        return None

    def _independent_rows(self) -> IndependentRows | None:
        analysis, settings = self._analysis, self._settings
        may_add_rows = analysis.mergeable and settings.batching != "off" and not analysis.signature.fixed_at_one_row
        if not may_add_rows or analysis.row_axes is None or analysis.equal_sizes is None:
            return None
        required = frozenset(spec.name for spec in analysis.signature.required)
        axes = analysis.row_axes
        return IndependentRows(axes.inputs, axes.outputs, required, settings.max_batch_rows, analysis.equal_sizes)

    def _proven(self, session: GpuSession) -> GpuSession:
        outputs = self._loading.outputs
        # Libraries load and shaders compile lazily, so only a run shows that the session works.
        found = session.run(outputs, self._example)
        if self._analysis.draws_random_numbers:
            return session
        if output := first_disagreement(outputs, self._cpu.run(outputs, self._example), found, self._tolerance):
            raise NoGpu(
                "disagreement",
                f"the output {quote(output)} on {session.device} differs from the CPU's by over "
                f"{self._tolerance[output]:g}; use the CPU, or upload real inputs as `samples`",
            )
        return session

    def _must_be_faster(self, left: list[Node]) -> bool:
        """Whether the GPU must beat the CPU to be used. It need not if the user named a device or a provider."""
        found = self._loading.runtime.hardware.chosen(self._settings.provider)
        is_in_doubt = bool(left) or (found is not None and found.preference is Preference.IF_FASTER)
        return is_in_doubt and self._settings.device == self._settings.provider == AUTO

    def _require_faster(self, session: GpuSession, left: list[Node]) -> None:
        rows, on_cpu, on_gpu = time_both(self._loading, self._rows, self._cpu, session)
        if on_gpu / len(set(self._devices)) < on_cpu / self._cpu_runs_at_once:
            return
        cause = f", since {_operators(left)} run on the CPU even there" if left else ""
        raise NoGpu(
            "slower",
            f"{session.device} is not faster than the CPU for this model{cause} (a batch of {rows} took "
            f"{on_gpu * 1000:.3g} ms against {on_cpu * 1000:.3g} ms); "
            f"set `provider` to {self._devices[0].provider} to use it anyway",
        )

    def _add_warnings(self, first: GpuCopy, copy: GpuCopy, left: list[Node]) -> None:
        if copy.opset != first.opset:
            self.warnings.append(
                f"the GPU runs a copy in opset {copy.opset}, since its provider lacks kernels for opset {first.opset}"
            )
        if left:
            self.warnings.append(
                f"{_operators(left)} run on the CPU, with {self.threads} threads: "
                "the GPU lacks kernels for them, or might get them wrong here"
            )
        if self._analysis.draws_random_numbers:
            self.warnings.append("the graph draws random numbers, so the GPU was not compared with the CPU")


def _operators(nodes: list[Node]) -> str:
    counts = Counter(node.operator for node in nodes).most_common()
    named = ", ".join(f"{operator} ({count})" for operator, count in counts[:_MOST_OPERATORS_NAMED])
    return f"the nodes {named}" + (" and others" if len(counts) > _MOST_OPERATORS_NAMED else "")
