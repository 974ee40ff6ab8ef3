"""The whole interface between onnxruntime and the rest of the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from service.runtime.buckets import IndependentRows
from service.tensors import Feeds, Value

CPU = "cpu"
# A GPU that runs only these just receives and returns what the CPU computes.
_NO_COMPUTE = frozenset(
    {
        *("MemcpyFromHost", "MemcpyToHost", "Identity", "Cast", "Shape", "Size"),
        *("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    }
)


class Fault(StrEnum):
    """Whose fault a failed load or run is. The values are metric labels."""

    MODEL = "model"
    OUT_OF_MEMORY = "out_of_memory"
    DRIVER_ERROR = "driver_error"
    DEVICE_LOST = "device_lost"
    # No CUDA call can succeed again in this process.
    STICKY_ERROR = "sticky_error"


# After these, the card is no use.
FATAL_FAULTS = frozenset({Fault.DEVICE_LOST, Fault.STICKY_ERROR})


class SessionError(Exception):
    """The message is safe to show to a caller."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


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


class Session(Protocol):
    """Several threads may run one session at once."""

    @property
    def device(self) -> str: ...

    @property
    def operators_by_device(self) -> dict[str, list[str]]:
        """The operator of each node, under the device that runs it."""

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        """Raises SessionError and nothing else."""


def computes_on_its_device(session: Session) -> bool:
    return not _NO_COMPUTE.issuperset(session.operators_by_device.get(session.device, ()))


@dataclass(frozen=True)
class Gpu:
    id: int
    name: str
    uuid: str
    memory_mb: int
    compute_capability: str

    @property
    def device(self) -> str:
        return f"cuda:{self.id}"


@dataclass(frozen=True)
class Hardware:
    cpus: int
    gpus: tuple[Gpu, ...] = ()
    # Why no GPU can be used, with the remedy. None exactly when `gpus` can.
    cuda_problem: str | None = None
    # The newest CUDA that the driver supports.
    driver_cuda_version: str | None = None
    # The ids that `gpus: all` means for this worker, if not all.
    own_gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Tuning:
    """How a session is to reuse its buffers, and what to prove that on."""

    with_graphs: bool
    # An input that the model is known to answer.
    example: Feeds
    outputs: Sequence[str]
    tolerance: float
    # None unless rows may be added to a run.
    rows: IndependentRows | None
    # Buckets are warmed up to this size.
    most_rows: int


class Runtime(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def hardware(self) -> Hardware: ...

    def open_cpu(self, model: Path, threads: int) -> Session: ...

    def open_gpu(self, model: Path, gpu: int, memory_mb: int | None, tf32: bool) -> Session: ...

    def open_tuned(self, model: Path, gpu: int, memory_mb: int | None, tf32: bool, tuning: Tuning) -> Session:
        """Warmed, and proven against plain runs on the same card; or else a SessionError that says why not."""
