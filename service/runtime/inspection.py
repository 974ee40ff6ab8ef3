"""Sessions for runs and comparisons: on any device, seeded, and with or without onnxruntime's rewriting."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from service.runtime import cuda
from service.runtime.onnxruntime_sessions import OrtSession, cuda_options, options_apart
from service.runtime.session import CPU

_KERNEL_SUFFIX = "_kernel_time"


class Card(NamedTuple):
    id: int
    memory_mb: int | None
    tf32: bool


class Setup(NamedTuple):
    weights_folder: Path
    threads: int
    card: Card | None
    seed: int


class Kernel(NamedTuple):
    node: str
    op_type: str
    device: str
    microseconds: int


def runtime_operators() -> set[str]:
    return {schema.name for schema in ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()}


class InspectedSession(OrtSession):
    def __init__(self, model: bytes, setup: Setup, as_written: bool, profile_folder: Path | None = None) -> None:
        options = options_apart(setup.threads, setup.weights_folder)
        if as_written:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # A trace keeps every value, and an arena would hold as much again in reserve.
            options.enable_cpu_mem_arena = profile_folder is not None
        if profile_folder is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_folder / "profile")
        providers: list[Any] = ["CPUExecutionProvider"]
        if setup.card is not None:
            providers.insert(0, (cuda.PROVIDER, cuda_options(*setup.card)))
        # A random operator takes its seed when its session is built.
        ort.set_seed(setup.seed % 2**31)
        super().__init__(model, options, CPU if setup.card is None else f"cuda:{setup.card.id}", providers)

    def kernels(self) -> Iterator[Kernel]:
        """Ends the profile, and gives what ran after the first run, which warms the session."""
        events = json.loads(Path(self.native.end_profiling()).read_bytes().decode(errors="replace"), strict=False)
        warm_from = next(at for at, event in enumerate(events) if event["name"] == "model_run")
        for event in events[warm_from:]:
            if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
                device = self.device if event["args"]["provider"] == cuda.PROVIDER else CPU
                yield Kernel(event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]["op_name"], device, event["dur"])
