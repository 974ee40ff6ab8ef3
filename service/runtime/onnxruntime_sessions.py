"""Sessions on the real onnxruntime."""

import contextlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from service.core.tensors import NARROW_DTYPES, Feeds, Signature, Spec, Value
from service.runtime import arena
from service.runtime.devices import CPU, HOST
from service.runtime.graph_size import has_more_nodes
from service.runtime.narrow_values import NarrowSession
from service.runtime.providers import provider_of
from service.runtime.run_options import FATAL_ONLY, run_options
from service.runtime.session import Cancellation, Fault, Node, SessionError, SessionSpec, Spinning
from service.schemas.gpu_copy import ON_CPU

VERSION: str = ort.__version__

# onnxruntime's search for repeated subexpressions is quadratic on a deep residual graph: minutes at 100,000 nodes.
_MOST_NODES_DEDUPLICATED = 20_000
# Long enough for a caller to get its answer and send the next request. By default, threads burn a core for much longer.
_SPIN_MICROSECONDS = 2000
_OPTIMIZATION_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_DTYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
    **{f"float8{name}": f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}

ort.set_default_logger_severity(FATAL_ONLY)


class OrtSession:
    def __init__(self, spec: SessionSpec, options: Any = None) -> None:
        """`options` are those of `session_options`, if the caller has more to add."""
        self.device = spec.device.label
        self._provider = provider = provider_of(spec.device)
        options = options or session_options(spec)
        try:
            limit = _MOST_NODES_DEDUPLICATED
            is_huge = has_more_nodes(spec.model, limit) if spec.node_count is None else spec.node_count > limit
            # The built-in fallback would drop the provider's options, and hide a failure behind the CPU.
            self.native = ort.InferenceSession(
                spec.model,
                options,
                provider.attach(options, spec),
                enable_fallback=False,
                read_config_from_model=False,
                disabled_optimizers=["CommonSubexpressionElimination"] if is_huge else [],
            )
        except Exception as error:
            raise provider.translate(error) from None
        # A provider that fails to start leaves a CPU session, without an exception.
        if provider.execution_provider not in self.native.get_providers():
            raise SessionError(Fault.DRIVER_ERROR, f"onnxruntime could not start its {provider.execution_provider}")
        signature = self.signature()
        self._outputs = signature.output_names
        has_narrow = any(spec.dtype in NARROW_DTYPES for spec in signature.inputs + signature.outputs)
        # The wrapper's checks, which only a GPU needs, take as long as a small model's run.
        plain = self.native._sess if spec.device == HOST else self.native
        self._runner = NarrowSession(self.native, signature) if has_narrow else plain

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        return self.run_with(outputs, feeds, None if cancellation is None else run_options(cancellation))

    def run_with(self, outputs: Sequence[str], feeds: Feeds, options: Any) -> list[Value]:
        try:
            results: list[Value] = self._runner.run(outputs or self._outputs, feeds, options)
        except Exception as error:
            raise self._provider.translate(error) from None
        return results

    def empty_arena(self, name: str, outputs: Sequence[str], feeds: Feeds) -> None:
        """Gives that arena's unused blocks back. It needs a valid request, which it does not compute."""
        with contextlib.suppress(SessionError):
            self.run_with(outputs, feeds, arena.emptying_options(name))

    @cached_property
    def nodes_by_device(self) -> dict[str, list[Node]]:
        nodes: dict[str, list[Node]] = {}
        for part in self.native.get_provider_graph_assignment_info():
            device = self.device if part.ep_name == self._provider.execution_provider else CPU
            nodes.setdefault(device, []).extend(Node(node.name, node.op_type) for node in part.get_nodes())
        return nodes

    def signature(self) -> Signature:
        """A shape is None for a scalar too: onnxruntime reports it as it does an unknown rank."""
        inputs = [_spec(argument) for argument in self.native.get_inputs()]
        inputs += [_spec(argument, True) for argument in self.native.get_overridable_initializers()]
        return Signature(tuple(inputs), tuple(_spec(argument) for argument in self.native.get_outputs()))


def open_as_served(model: Path | bytes, weights_folder: Path, threads: int) -> OrtSession:
    """Opens a CPU session with the usual optimizations, for a model whose weights are in another folder."""
    return OrtSession(SessionSpec(model, threads=threads, weights_folder=weights_folder))


def open_as_written(model: bytes, weights_folder: Path, threads: int) -> OrtSession:
    """Opens a CPU session without optimizations, so that the values between nodes can be observed."""
    return OrtSession(SessionSpec(model, threads=threads, weights_folder=weights_folder, as_written=True))


def session_options(spec: SessionSpec) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = spec.threads
    options.inter_op_num_threads = 1
    entries = {"record_ep_graph_assignment_info": "1", "load_model_format": "ONNX"}
    if spec.spinning is Spinning.NEVER:
        entries["intra_op.allow_spinning"] = "0"
    else:
        entries["intra_op.spin_duration_us"] = str(_SPIN_MICROSECONDS)
        entries["force_spinning_stop"] = str(int(spec.spinning is Spinning.IN_A_RUN))
    if spec.device != HOST:
        entries["layer_assignment_settings"] = f"cpu(={ON_CPU})"
    if spec.weights_folder is not None:
        entries["model_external_initializers_file_folder_path"] = str(spec.weights_folder)
    options.graph_optimization_level = _OPTIMIZATION_LEVELS["none" if spec.as_written else spec.optimization]
    if spec.as_written:
        # A trace keeps every value, and an arena would hold as much again in reserve.
        options.enable_cpu_mem_arena = spec.profile_prefix is not None
    if spec.profile_prefix is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(spec.profile_prefix)
    if spec.optimized_file is not None:
        options.optimized_model_filepath = str(spec.optimized_file)
        entries["optimized_model_external_initializers_file_name"] = f"{spec.optimized_file.name}.data"
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def _spec(argument: Any, has_default: bool = False) -> Spec:
    dtype = re.sub(r"\btensor\((\w+)\)", lambda found: _DTYPE_NAMES.get(found[1], found[1]), argument.type)
    nullable = dtype.startswith("optional(")
    dtype = dtype.removeprefix("optional(")[:-1] if nullable else dtype
    shape = tuple(None if size == "" or (type(size) is int and size < 0) else size for size in argument.shape)
    return Spec(argument.name, dtype, shape or None, has_default, nullable)
