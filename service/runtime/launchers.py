"""The two ways to run a buffer set: node by node, or as a captured CUDA graph."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from service.runtime.buffers import BufferSet, Slot
from service.runtime.capture_gate import GATE
from service.runtime.run_options import run_options
from service.runtime.session import Cancellation
from service.runtime.staging import Staging
from service.tensors import Feeds, Value


class Launcher(Protocol):
    """For one call at a time. It raises what onnxruntime does."""

    def prepare(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], feeds: Feeds, rows: int, patience_seconds: float
    ) -> BufferSet:
        """`feeds` are known to run. Raises GpuBusy if it needs the card to itself and does not get it."""

    def run(self, buffers: BufferSet, feeds: Feeds, rows: int, cancellation: Cancellation | None) -> list[Value]: ...


class NodeLauncher:
    def __init__(self, session: Any, staging: Staging) -> None:
        self._session = session
        self._staging = staging

    def prepare(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], feeds: Feeds, rows: int, patience_seconds: float
    ) -> BufferSet:
        with GATE.working():
            return BufferSet(self._session, self._staging, inputs, outputs)

    def run(self, buffers: BufferSet, feeds: Feeds, rows: int, cancellation: Cancellation | None) -> list[Value]:
        with GATE.working():
            return buffers.run(feeds, rows, run_options(cancellation), is_replay=False)


class GraphLauncher:
    """Its session must run nothing else: a graph keeps using memory that the session's arena counts as free."""

    def __init__(self, session: Any, staging: Staging) -> None:
        self._session = session
        self._staging = staging
        # onnxruntime keeps graphs by thread, and would capture again on each new one. This one ends with the launcher.
        self._thread = ThreadPoolExecutor(1, "cuda-graphs")
        # A graph lasts as long as its session, so its buffers must too, and its id is never used again.
        self._options: dict[BufferSet, Any] = {}

    def prepare(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], feeds: Feeds, rows: int, patience_seconds: float
    ) -> BufferSet:
        with GATE.alone(patience_seconds):
            buffers = BufferSet(self._session, self._staging, inputs, outputs)
            # Never cancelled, which would capture half a graph.
            options = self._options[buffers] = run_options(None)
            options.add_run_config_entry("gpu_graph_id", str(len(self._options)))
            # The first call with an id repeats the run until the graph is captured.
            self._thread.submit(buffers.run, feeds, rows, options, is_replay=False).result()
        return buffers

    def run(self, buffers: BufferSet, feeds: Feeds, rows: int, cancellation: Cancellation | None) -> list[Value]:
        """A replay is one launch, with no next node to stop at."""
        with GATE.working():
            return self._thread.submit(buffers.run, feeds, rows, self._options[buffers], is_replay=True).result()
