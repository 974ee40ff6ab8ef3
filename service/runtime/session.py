"""The whole interface between onnxruntime and the rest of the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from service.core.settings import Optimization
from service.core.tensors import Feeds, Value
from service.runtime.agreement import Tolerance
from service.runtime.devices import HOST, Device, Hardware
from service.runtime.gpu.buckets import IndependentRows
from service.schemas.gpu_copy import GpuCopy


class Fault(StrEnum):
    """Whose fault a failed load or run is. The values are metric labels."""

    MODEL = "model"
    OUT_OF_MEMORY = "out_of_memory"
    DRIVER_ERROR = "driver_error"
    # Other work kept the provider for too long.
    BUSY = "busy"
    DEVICE_LOST = "device_lost"
    # No call to the provider can succeed again in this process.
    STICKY_ERROR = "sticky_error"


# After these faults, the card is unusable.
FATAL_FAULTS = frozenset({Fault.DEVICE_LOST, Fault.STICKY_ERROR})


class SessionError(Exception):
    """A load or a run failed. The message is safe to show to a caller."""

    def __init__(self, fault: Fault, message: str, requested_bytes: int = 0) -> None:
        super().__init__(message)
        self.fault = fault
        # What a run that is out of memory needed at least, where that is known.
        self.requested_bytes = requested_bytes


class Cancellation:
    """Lets one thread stop another's run at its next node."""

    def __init__(self, patience_seconds: float = 0) -> None:
        # How long the run may take without being thought stuck, however soon its callers give up.
        self.patience_seconds = patience_seconds
        self.requested = False
        self._stop: Callable[[], None] | None = None

    def request(self) -> None:
        self.requested = True
        if self._stop is not None:
            self._stop()

    def when_requested(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        if self.requested:
            stop()


class Spinning(Enum):
    """When a session's idle threads stay awake for a moment, since waking them takes as long as many a node."""

    NEVER = auto()
    IN_A_RUN = auto()
    AFTER_A_RUN_TOO = auto()


@dataclass(frozen=True)
class SessionSpec:
    """All that decides how a session is built, on any provider."""

    model: Path | bytes
    device: Device = HOST
    # For the nodes that run on the CPU.
    threads: int = 1
    # Where external weights lie, if not beside the model.
    weights_folder: Path | None = None
    # A cap on the device's memory, where the provider can keep one.
    memory_bytes: int | None = None
    # Whether float32 products may be computed with a shorter mantissa.
    reduced_precision: bool = False
    # If not, a run fails once other work has kept the provider from it for a while.
    waits_for_the_device: bool = True
    captures_graphs: bool = False
    # Whether every node runs as it stands, without onnxruntime's rewriting.
    as_written: bool = False
    profile_prefix: Path | None = None
    # Where to write the graph as the session runs it, with its weights in a file beside it.
    optimized_file: Path | None = None
    # The main graph's node count. Without it, the model is read once more to count them.
    node_count: int | None = None
    spinning: Spinning = Spinning.NEVER
    optimization: Optimization = "all"


class Node(NamedTuple):
    name: str
    operator: str


class Session(Protocol):
    """Several threads may run one session at once."""

    @property
    def device(self) -> str:
        """The label of its device."""

    @property
    def nodes_by_device(self) -> dict[str, list[Node]]: ...

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        """Runs the model and returns the named outputs. Raises only SessionError."""


class GpuSession(Session, Protocol):
    @property
    def held_bytes(self) -> int:
        """What it keeps on its device between runs, beside the weights."""

    def release_memory(self) -> None:
        """Gives back the working memory of past runs, unless a run is in flight. Blocks."""


@dataclass(frozen=True)
class Tuning:
    """How a session is to reuse its buffers, and what to prove that on."""

    with_graphs: bool
    # An input that the model is known to answer.
    example: Feeds
    outputs: Sequence[str]
    tolerance: Tolerance


class Runtime(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def hardware(self) -> Hardware: ...

    def open_cpu(
        self,
        model: Path,
        threads: int,
        node_count: int | None = None,
        spinning: Spinning = Spinning.NEVER,
        optimization: Optimization = "all",
    ) -> Session: ...

    def open_gpu(
        self, spec: SessionSpec, copy: GpuCopy, rows: IndependentRows | None = None, tuning: Tuning | None = None
    ) -> GpuSession:
        """Opens the GPU copy in `spec.model`, or raises SessionError. `rows` is None unless rows may be added to a run.

        With `tuning`, the session is also warmed, and proven against plain runs on its device.
        """
