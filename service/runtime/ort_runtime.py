"""The runtime that the server uses: onnxruntime, with every provider that is installed."""

from functools import cached_property
from pathlib import Path

from service.core.settings import Optimization
from service.runtime import providers
from service.runtime.capped_session import CappedSession
from service.runtime.devices import CPU, Hardware
from service.runtime.gpu.bound import BoundSession
from service.runtime.gpu.bound_proof import prove
from service.runtime.gpu.buckets import IndependentRows
from service.runtime.gpu.copies import left_on_cpu
from service.runtime.gpu.launchers import GraphLauncher, Launcher, NodeLauncher
from service.runtime.gpu.plain import PlainSession
from service.runtime.onnxruntime_sessions import VERSION, OrtSession
from service.runtime.run_memory import RunMemory
from service.runtime.session import Fault, GpuSession, SessionError, SessionSpec, Spinning, Tuning
from service.schemas.gpu_copy import GpuCopy


class OrtRuntime:
    version = VERSION
    # Without it, the runs of CPU sessions have no cap.
    run_memory: RunMemory | None = None

    @cached_property
    def hardware(self) -> Hardware:
        return providers.discover()

    def open_cpu(
        self,
        model: Path,
        threads: int,
        node_count: int | None = None,
        spinning: Spinning = Spinning.NEVER,
        optimization: Optimization = "all",
    ) -> OrtSession:
        # By path, which confines external weights to the model's folder.
        spec = SessionSpec(model, threads=threads, node_count=node_count, spinning=spinning, optimization=optimization)
        return CappedSession(spec, self.run_memory) if self.run_memory and model.is_file() else OrtSession(spec)

    def open_gpu(
        self, spec: SessionSpec, copy: GpuCopy, rows: IndependentRows | None = None, tuning: Tuning | None = None
    ) -> GpuSession:
        if tuning is None:
            return PlainSession(spec, copy, rows)
        provider = providers.gpu_provider_of(spec.device)
        if not (provider.has_graph_capture if tuning.with_graphs else provider.has_bound_buffers):
            raise SessionError(Fault.MODEL, f"the provider {provider.name} does not offer it")
        plain = PlainSession(spec, copy, rows)
        session = BoundSession(plain, _graphs(plain) if tuning.with_graphs else NodeLauncher(plain), tuning.tolerance)
        prove(session, tuning)
        return session


def _graphs(plain: PlainSession) -> Launcher:
    # A replay skips the CPU's nodes, which is right only for those that follow from shapes.
    if any(plain.copy.works_on_values(*node) for node in plain.nodes_by_device.get(CPU, ())):
        named = next(iter(left_on_cpu(plain, plain.copy)), None)
        raise SessionError(
            Fault.MODEL, f"{named.operator if named else 'a check of indices'} runs on the CPU, outside any graph"
        )
    return GraphLauncher(plain)
