"""Tracks every call into a model, to notice a stuck worker and to identify the model that crashes one."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from service.core import logs
from service.core.errors import Unavailable
from service.core.settings import Optimization
from service.core.tensors import Feeds, Value
from service.runtime.devices import Hardware
from service.runtime.gpu.buckets import IndependentRows
from service.runtime.memory import resident_bytes
from service.runtime.session import (
    Cancellation,
    Fault,
    GpuSession,
    Node,
    Runtime,
    Session,
    SessionError,
    SessionSpec,
    Spinning,
    Tuning,
)
from service.schemas.gpu_copy import GpuCopy
from service.workers.context import WorkerContext
from service.workers.incidents import FRAME_PREFIX, Incidents, Proof, Standing

_TICK_SECONDS = 0.2
_TICKS_BETWEEN_READS = 5
_MUCH_MEMORY = 2**28

_Run = tuple[str, Cancellation | None]


class _Sighting(NamedTuple):
    run: _Run
    memory_before: int
    ticks: int = 0
    ticks_overdue: int = 0


class Watch:
    def __init__(self, store: str, stuck_seconds: float) -> None:
        # The calls in progress, by thread id.
        self.runs: dict[int, _Run] = {}
        self._stuck_ticks = stuck_seconds / _TICK_SECONDS
        self._loop_lag = 0
        self._has_blamed = False
        self._incidents: Incidents | None = None
        try:
            self._incidents = Incidents(store)
            self._incidents.catch_crashes()
        except OSError as error:
            logs.warning("a version that crashes the server cannot be disabled; set TMPDIR", reason=str(error))
        self.disabled, self.suspects = self._incidents.standing() if self._incidents else Standing({}, set())
        self._loading = Counter[str]()

    def start(
        self, on_stuck_run: Callable[[], None], on_stuck_loop: Callable[[], None], on_disabled: Callable[[], None]
    ) -> None:
        """`on_stuck_loop` is called on the watching thread, and the others on the event loop."""
        arguments = (asyncio.get_running_loop(), on_stuck_run, on_stuck_loop, on_disabled)
        threading.Thread(target=self._watch, args=arguments, name="watch", daemon=True).start()

    def blame(self, cause: str, digests: Sequence[str]) -> None:
        """Records an incident against these files. Only the first counts, since later faults follow from it."""
        was_blamed, self._has_blamed = self._has_blamed, True
        if self._incidents and not was_blamed:
            self._incidents.note_growing([])
            self._incidents.record(cause, digests)

    @contextmanager
    def loading(self, digest: str) -> Iterator[None]:
        """Wraps the opening of a file's sessions, so that their warm-up does not count as answering a caller."""
        self._loading[digest] += 1
        try:
            yield
        finally:
            self._loading -= Counter([digest])
        if digest in self.suspects:
            self._acquit(digest, Proof.LOADED)

    def note_answer(self, digest: str) -> None:
        """Clears a suspect file, now that it has answered a request."""
        if digest not in self._loading:
            self.suspects.discard(digest)
            self._acquit(digest, Proof.LOADED)
            self._acquit(digest, Proof.ANSWERED)

    def _acquit(self, digest: str, proof: Proof) -> None:
        if self._incidents and not self._has_blamed:
            self._incidents.acquit(digest, proof)

    def cause_since(self, digest: str, but_not: str, since: float) -> str | None:
        """See `Incidents.cause_since`. It blocks."""
        return self._incidents.cause_since(digest, but_not, since) if self._incidents else None

    def close(self) -> None:
        if self._incidents:
            self._incidents.close()

    def _watch(
        self,
        loop: asyncio.AbstractEventLoop,
        on_stuck_run: Callable[[], None],
        on_stuck_loop: Callable[[], None],
        on_disabled: Callable[[], None],
    ) -> None:
        # Ticks are counted and not timed, since the whole machine may have been paused.
        seen: dict[int, _Sighting] = {}
        tick, is_reported, memory = 0, False, resident_bytes()
        try:
            while True:
                time.sleep(_TICK_SECONDS)
                tick, self._loop_lag = tick + 1, self._loop_lag + 1
                loop.call_soon_threadsafe(setattr, self, "_loop_lag", 0)
                seen = {thread: _sight(run, seen.get(thread), memory) for thread, run in self.runs.copy().items()}
                memory = resident_bytes()
                if self._loop_lag > self._stuck_ticks + 1:
                    self._report_stuck(
                        [each for thread, each in seen.items() if thread == threading.main_thread().ident]
                    )
                    on_stuck_loop()
                overdue = [each for each in seen.values() if each.ticks_overdue > self._stuck_ticks]
                if overdue and not is_reported:
                    is_reported = True
                    self._report_stuck(overdue)
                    loop.call_soon_threadsafe(on_stuck_run)
                if self._incidents:
                    growing = {each.run[0] for each in seen.values() if memory - each.memory_before > _MUCH_MEMORY}
                    self._incidents.note_growing([] if self._has_blamed else sorted(growing))
                    if not tick % _TICKS_BETWEEN_READS:
                        before, (self.disabled, self.suspects) = self.disabled, self._incidents.standing()
                        if self.disabled != before:
                            loop.call_soon_threadsafe(on_disabled)
        except RuntimeError:
            if not loop.is_closed():
                raise

    def _report_stuck(self, sightings: list[_Sighting]) -> None:
        digests = [each.run[0] for each in sightings]
        logs.error("the worker is stuck, and is replaced", files=digests)
        self.blame("stuck in one node", digests)


class WatchedRuntime:
    """The runtime with this worker's share of the hardware, and with every session watched."""

    def __init__(self, runtime: Runtime, watch: Watch, context: WorkerContext) -> None:
        self.version = runtime.version
        self._runtime = runtime
        self._watch = watch
        self._context = context

    @cached_property
    def hardware(self) -> Hardware:
        whole, index, workers = self._runtime.hardware, self._context.index, self._context.workers
        return replace(whole, cpus=max(1, len(range(index, whole.cpus, workers))), worker=index, workers=workers)

    def open_cpu(
        self,
        model: Path,
        threads: int,
        node_count: int | None = None,
        spinning: Spinning = Spinning.NEVER,
        optimization: Optimization = "all",
    ) -> Session:
        return WatchedSession(
            self._watch, model.name, self._runtime.open_cpu, model, threads, node_count, spinning, optimization
        )

    def open_gpu(
        self, spec: SessionSpec, copy: GpuCopy, rows: IndependentRows | None = None, tuning: Tuning | None = None
    ) -> GpuSession:
        return _WatchedGpuSession(self._watch, copy.file.name, self._runtime.open_gpu, spec, copy, rows, tuning)


class WatchedSession:
    def __init__(self, watch: Watch, digest: str, opener: Callable[..., Session], *arguments: Any) -> None:
        if (reason := watch.disabled.get(digest)) is not None:
            raise Unavailable("version_disabled", reason)
        self.digest = digest
        self._watch = watch

        def call(function: Callable[..., Any], cancellation: Cancellation | None, *arguments: Any) -> Any:
            thread = threading.get_ident()
            watch.runs[thread] = (digest, cancellation)
            try:
                return function(*arguments)
            except SessionError as error:
                if error.fault is Fault.STICKY_ERROR:
                    watch.blame("a GPU error", [run[0] for run in watch.runs.copy().values()])
                raise
            finally:
                del watch.runs[thread]

        # The stacks of a crash then name the model, at no cost to a run.
        call.__code__ = call.__code__.replace(co_name=FRAME_PREFIX + digest, co_qualname=FRAME_PREFIX + digest)
        self._call = call
        self._session: Session = call(opener, None, *arguments)
        self.device = self._session.device

    @property
    def nodes_by_device(self) -> dict[str, list[Node]]:
        return self._session.nodes_by_device

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        results: list[Value] = self._call(self._session.run, cancellation, outputs, feeds, cancellation)
        if self.digest in self._watch.suspects:
            self._watch.note_answer(self.digest)
        return results


class _WatchedGpuSession(WatchedSession):
    _session: GpuSession

    @property
    def held_bytes(self) -> int:
        return self._session.held_bytes

    def release_memory(self) -> None:
        self._session.release_memory()


def _sight(run: _Run, earlier: _Sighting | None, memory: int) -> _Sighting:
    if earlier is None or earlier.run is not run:
        return _Sighting(run, memory)
    is_overdue = run[1] is not None and run[1].requested and earlier.ticks * _TICK_SECONDS >= run[1].patience_seconds
    return earlier._replace(ticks=earlier.ticks + 1, ticks_overdue=earlier.ticks_overdue + is_overdue)
