"""Sessions on the real onnxruntime."""

import contextlib
import re
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from service.runtime import arena, cuda
from service.runtime.bound import BoundSession
from service.runtime.bound_proof import prove
from service.runtime.capture_gate import GATE
from service.runtime.faults import translate
from service.runtime.graph_size import has_more_nodes
from service.runtime.launchers import GraphLauncher, Launcher, NodeLauncher
from service.runtime.narrow_values import NarrowSession
from service.runtime.run_options import FATAL_ONLY, run_options
from service.runtime.session import CPU, Cancellation, Fault, Hardware, SessionError, Tuning
from service.runtime.staging import CudaStaging
from service.tensors import NARROW_DTYPES, Feeds, Signature, Spec, Value

VERSION: str = ort.__version__

_CPU_PROVIDER = "CPUExecutionProvider"
_HOST_MEMORY = ("Cpu", "CudaPinned")
_WAIT_SECONDS = 0.005
# onnxruntime's search for repeated subexpressions is quadratic on a deep residual graph: minutes at 100,000 nodes.
_MOST_NODES_DEDUPLICATED = 20_000
_DTYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
    **{f"float8{name}": f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}

ort.set_default_logger_severity(FATAL_ONLY)


class OrtSession:
    def __init__(self, model: Path | bytes, options: Any, device: str, providers: list[Any]) -> None:
        self.device = device
        try:
            skipped = ["CommonSubexpressionElimination"] if has_more_nodes(model, _MOST_NODES_DEDUPLICATED) else []
            # The built-in fallback would drop device_id, and hide a failure behind the CPU.
            self.native = ort.InferenceSession(
                model,
                options,
                providers,
                enable_fallback=False,
                read_config_from_model=False,
                disabled_optimizers=skipped,
            )
        except Exception as error:
            raise translate(error, on_gpu=device != CPU) from None
        # A provider that fails to start leaves a CPU session, without an exception.
        if device != CPU and cuda.PROVIDER not in self.native.get_providers():
            raise SessionError(Fault.DRIVER_ERROR, "onnxruntime could not start its CUDA provider")
        signature = self.signature()
        has_narrow = any(spec.dtype in NARROW_DTYPES for spec in signature.inputs + signature.outputs)
        self._runner = NarrowSession(self.native, signature) if has_narrow else self.native

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        options = None if cancellation is None else run_options(cancellation)
        try:
            results: list[Value] = self._runner.run(outputs, feeds, options)
        except Exception as error:
            raise translate(error, on_gpu=self.device != CPU) from None
        return results

    @cached_property
    def operators_by_device(self) -> dict[str, list[str]]:
        operators: dict[str, list[str]] = {}
        for part in self.native.get_provider_graph_assignment_info():
            device = self.device if part.ep_name == cuda.PROVIDER else CPU
            operators.setdefault(device, []).extend(node.op_type for node in part.get_nodes())
        return operators

    def signature(self) -> Signature:
        """A shape is None for a scalar too: onnxruntime reports it as it does an unknown rank."""
        inputs = [_spec(argument) for argument in self.native.get_inputs()]
        inputs += [_spec(argument, True) for argument in self.native.get_overridable_initializers()]
        return Signature(tuple(inputs), tuple(_spec(argument) for argument in self.native.get_outputs()))


class _CappedSession(OrtSession):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._running: list[None] = []
        self._alone = threading.Lock()

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        # A run that cannot be cancelled is a short one on the event loop, which must not wait.
        if cancellation is not None:
            with self._alone:
                pass
        self._running.append(None)
        try:
            return OrtSession.run(self, outputs, feeds, cancellation)
        except SessionError as error:
            if error.fault is not Fault.OUT_OF_MEMORY:
                raise
        finally:
            self._running.pop()
        if cancellation is None:
            return self._run_in_empty_arena(outputs, feeds, None)
        # Runs share the arena, and a request is too large only if it does not fit alone.
        with self._alone:
            while self._running and not cancellation.requested:
                time.sleep(_WAIT_SECONDS)
            return self._run_in_empty_arena(outputs, feeds, cancellation)

    def _run_in_empty_arena(
        self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None
    ) -> list[Value]:
        # It may be full of blocks that earlier runs left, each too small for this one.
        self._empty_arena(outputs, feeds)
        try:
            return OrtSession.run(self, outputs, feeds, cancellation)
        except SessionError:
            self._empty_arena(outputs, feeds)
            raise

    def _empty_arena(self, outputs: Sequence[str], feeds: Feeds) -> None:
        with contextlib.suppress(Exception):
            self._runner.run(outputs, feeds, arena.emptying_options())


class _GpuSession(OrtSession):
    def __init__(self, model: Path, gpu: int, provider_options: dict[str, str]) -> None:
        providers = [(cuda.PROVIDER, provider_options), _CPU_PROVIDER]
        with GATE.working():
            super().__init__(model, session_options(threads=1), f"cuda:{gpu}", providers)

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        with GATE.working():
            return super().run(outputs, feeds, cancellation)


class OrtRuntime:
    version = VERSION
    # What the runs of each CPU session may allocate, if it is capped.
    run_bytes: int | None = None

    @cached_property
    def hardware(self) -> Hardware:
        return cuda.discover()

    def open_cpu(self, model: Path, threads: int) -> OrtSession:
        # By path, which confines external weights to the model's folder.
        options = session_options(threads)
        if self.run_bytes is None or not model.is_file():
            return OrtSession(model, options, CPU, [_CPU_PROVIDER])
        with arena.own_arena(options, model, self.run_bytes):
            return _CappedSession(model, options, CPU, [_CPU_PROVIDER])

    def open_gpu(self, model: Path, gpu: int, memory_mb: int | None, tf32: bool) -> OrtSession:
        return _GpuSession(model, gpu, cuda_options(gpu, memory_mb, tf32))

    def open_tuned(self, model: Path, gpu: int, memory_mb: int | None, tf32: bool, tuning: Tuning) -> BoundSession:
        plain = self.open_gpu(model, gpu, memory_mb, tf32)
        staging = CudaStaging(cuda.runtime_library(), gpu)
        launcher: Launcher = NodeLauncher(plain.native, staging)
        if tuning.with_graphs:
            # onnxruntime refuses this for a model with control flow, or one that computes on the CPU too.
            capturing = _GpuSession(model, gpu, cuda_options(gpu, memory_mb, tf32) | {"enable_cuda_graph": "1"})
            if any(memory.name in _HOST_MEMORY for memory in capturing.native.get_input_memory_infos()):
                raise SessionError(Fault.MODEL, "an input is read on the CPU, and a graph would keep its first value")
            launcher = GraphLauncher(capturing.native, staging)
        session = BoundSession(plain, launcher, tuning.rows, tuning.tolerance)
        prove(session, tuning)
        return session


def cuda_options(gpu: int, memory_mb: int | None, tf32: bool) -> dict[str, str]:
    options = {
        "device_id": str(gpu),
        "use_tf32": "1" if tf32 else "0",
        # The default searches exhaustively again for every new shape, each batch size included.
        "cudnn_conv_algo_search": "HEURISTIC",
        # The default doubles, and models share the card.
        "arena_extend_strategy": "kSameAsRequested",
    }
    if memory_mb is not None:
        options["gpu_mem_limit"] = str(memory_mb * 2**20)
    return options


def open_as_served(model: Path | bytes, weights_folder: Path, threads: int) -> OrtSession:
    """A CPU session for a model that does not lie beside its weights yet."""
    return OrtSession(model, options_apart(threads, weights_folder), CPU, [_CPU_PROVIDER])


def open_as_written(model: bytes, weights_folder: Path, threads: int) -> OrtSession:
    """A CPU session that runs every node as it stands, for looking at the values between them."""
    options = options_apart(threads, weights_folder)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    return OrtSession(model, options, CPU, [_CPU_PROVIDER])


def write_optimized(model: Path, target: Path, gpu: int | None) -> None:
    """The graph as a session on that device runs it, with its weights in a file beside it."""
    options = session_options(threads=1)
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{target.name}.data")
    if gpu is None:
        OrtSession(model, options, CPU, [_CPU_PROVIDER])
    else:
        # Also loads CUDA's libraries into this process.
        cuda.discover()
        OrtSession(model, options, f"cuda:{gpu}", [(cuda.PROVIDER, cuda_options(gpu, None, False)), _CPU_PROVIDER])


def options_apart(threads: int, weights_folder: Path) -> Any:
    options = session_options(threads)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_folder))
    return options


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return options


def _spec(argument: Any, has_default: bool = False) -> Spec:
    dtype = re.sub(r"\btensor\((\w+)\)", lambda found: _DTYPE_NAMES.get(found[1], found[1]), argument.type)
    nullable = dtype.startswith("optional(")
    dtype = dtype.removeprefix("optional(")[:-1] if nullable else dtype
    shape = tuple(None if size == "" or (type(size) is int and size < 0) else size for size in argument.shape)
    return Spec(argument.name, dtype, shape or None, has_default, nullable)
