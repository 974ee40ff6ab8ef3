"""Opens a version's sessions on the devices that its settings ask for, and proves them before they serve."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from service.core.errors import Conflict, Invalid, listing
from service.core.settings import Settings
from service.models.gpu_opening import GpuOpening, NoGpu
from service.models.loading import Loading
from service.runtime.devices import CPU, Device, Hardware
from service.runtime.session import Session, SessionError, Spinning
from service.scheduling.pool import Pool
from service.scheduling.rows import cut

# A change to any other setting keeps the sessions.
_POOL_SETTINGS = frozenset(
    {"device", "provider", "gpus", "gpu_memory_mb", "gpu_path", "sessions", "threads", "precision", "optimization"}
)
# The limit for one version. Tens of thousands of threads would exhaust the host's limit for all processes.
_MOST_POOL_THREADS = 1024
# Each session has threads of its own, and a thousand sessions must not have a thousand for each core.
_SMALL_MODEL_BYTES = 2**24
_THREADS_FOR_SMALL_MODELS = 256
_THREADS_FOR_ALL_MODELS = 2048
_QUICK_ROW_SECONDS = 0.00025
_TIMINGS = 4


class CpuLayout(NamedTuple):
    sessions: int
    threads: int
    slots_each: int


def cpu_layout(settings: Settings, cpus: int) -> CpuLayout:
    if settings.sessions != "auto":
        threads = max(1, cpus // settings.sessions) if settings.threads == "auto" else settings.threads
        return CpuLayout(settings.sessions, threads, 1)
    # One session, and so one copy of the weights, over whose threads a lone run spreads.
    if settings.threads in ("auto", 1):
        return CpuLayout(1, cpus if settings.threads == "auto" else 1, cpus)
    assert isinstance(settings.threads, int)
    return CpuLayout(max(1, cpus // settings.threads), settings.threads, 1)


def within_threads(settings: Settings, model_bytes: int, threads_in_use: int, cpus: int) -> Settings:
    """Returns settings with `threads` at 1 once threads are scarce. A queue of requests still uses every core."""
    most = max(_THREADS_FOR_SMALL_MODELS, 4 * cpus) if model_bytes < _SMALL_MODEL_BYTES else _THREADS_FOR_ALL_MODELS
    if settings.threads == "auto" and threads_in_use + cpus - 1 > most:
        return settings.model_copy(update={"threads": 1})
    return settings


def same_pool(left: Settings, right: Settings, hardware: Hardware) -> bool:
    """Whether sessions that were opened with `left` can serve `right`."""
    # A GPU session's batch size buckets depend on `max_batch_rows`.
    keys = _POOL_SETTINGS | {"max_batch_rows"} if planned_gpus(left, hardware) else _POOL_SETTINGS
    return all(getattr(left, key) == getattr(right, key) for key in keys)


def planned_gpus(settings: Settings, hardware: Hardware) -> list[Device]:
    """Returns the device of each GPU session that a load will try to open."""
    try:
        # Graph capture needs a second session beside the plain one.
        return _gpus(settings, hardware) * (2 if settings.gpu_path == "graphs" else 1)
    except NoGpu:
        return []


def require_gpus_exist(ids: Sequence[int], provider: str, hardware: Hardware) -> None:
    if problem := _missing_gpus(ids, provider, hardware):
        raise Conflict("no_such_gpu", problem)


def expected_devices(settings: Settings, hardware: Hardware) -> tuple[list[str], str | None]:
    """The devices and fallback reason of a version that is not loaded, as far as the hardware decides."""
    try:
        return [gpu.label for gpu in dict.fromkeys(_gpus(settings, hardware))] or [CPU], None
    except NoGpu as error:
        return [] if settings.device == "gpu" else [CPU], error.fallback.reason


def open_pool(loading: Loading) -> Pool:
    """Opens and warms the version's sessions. It blocks, so call it on a thread."""
    opening = _Opening(loading)
    pool = opening.pool()
    pool.threads, settings = opening.threads, loading.settings
    if _threads_agree(loading) and settings.sessions == settings.threads == "auto":
        pool.single_threaded.not_before = 0
    return pool


def _threads_agree(loading: Loading) -> bool:
    """Validation compared one thread with several only on the fully optimized graph."""
    return loading.analysis.threads_agree and loading.settings.optimization == "all"


def _gpus(settings: Settings, hardware: Hardware) -> list[Device]:
    if settings.device == CPU:
        return []
    if (found := hardware.chosen(settings.provider)) is None:
        raise NoGpu("no_gpu", str(hardware.problem(settings.provider)))
    if settings.gpus == "all":
        return hardware.own(found.usable)
    if problem := _missing_gpus(settings.gpus, settings.provider, hardware):
        raise NoGpu("no_gpu", problem)
    by_id = {gpu.id: gpu for gpu in found.usable}
    return [by_id[each] for each in settings.gpus]


def _missing_gpus(ids: Sequence[int], provider: str, hardware: Hardware) -> str | None:
    found = hardware.chosen(provider)
    present = [gpu.id for gpu in found.usable] if found else []
    if not (missing := sorted(set(ids) - set(present))):
        return None
    if found and (unusable := next((gpu for gpu in found.devices if gpu.id in missing), None)):
        return f"`gpus` names the GPU id {unusable.id}, but {unusable.problem}"
    remedy = f"choose among {listing(present)}" if present else hardware.problem(provider)
    return f"`gpus` names the GPU id {listing(missing)}, which does not exist: {remedy}"


class _Opening:
    def __init__(self, loading: Loading) -> None:
        self._loading = loading
        self._runtime, self._model, self._example = loading.runtime, loading.model, loading.example
        self._analysis, self._settings, self._outputs = loading.analysis, loading.settings, loading.outputs
        # The number of threads that the sessions have created.
        self.threads = 0

    def pool(self) -> Pool:
        gpu_only = self._settings.device == "gpu"
        cpu_slots = None
        try:
            devices = _gpus(self._settings, self._runtime.hardware)
            cpu_slots = self._cpu_slots()
            if not devices:
                return Pool(cpu_slots)
            # Slots that share a session with threads share its cores too.
            at_once = len(set(cpu_slots)) if self.threads else len(cpu_slots)
            gpus = GpuOpening(self._loading, devices, cpu_slots[0], at_once)
            gpu_slots = gpus.slots()
        except NoGpu as error:
            if gpu_only:
                raise Conflict("gpu_unavailable", f"`device` is gpu, but {error.fallback.reason}") from None
            return Pool(cpu_slots or self._cpu_slots(), fallback=error.fallback)
        self.threads += len(gpu_slots) * (gpus.threads - 1)
        return Pool(cpu_slots, gpu_slots, gpu_only=gpu_only, warnings=list(dict.fromkeys(gpus.warnings)))

    def _open_cpu(self, threads: int) -> Session:
        # After a small model's short run, spinning would take more from the other models than it gains.
        spinning = Spinning.IN_A_RUN if self._loading.model_bytes < _SMALL_MODEL_BYTES else Spinning.AFTER_A_RUN_TOO
        # Without a second session, a model's runs must share the threads under load.
        if not (_threads_agree(self._loading) and self._settings.batching == "auto"):
            spinning = Spinning.NEVER
        return self._runtime.open_cpu(
            self._model, threads, self._analysis.node_count, spinning, self._settings.optimization
        )

    def _cpu_slots(self) -> list[Session]:
        layout = cpu_layout(self._settings, self._runtime.hardware.cpus)
        if (threads := layout.sessions * layout.threads) > max(_MOST_POOL_THREADS, self._runtime.hardware.cpus):
            raise Invalid(
                "invalid_setting",
                f"`sessions` times `threads` is {threads}, over {_MOST_POOL_THREADS}; lower one of them",
            )
        try:
            if layout.threads > 1 and (quick := self._quick_session()) is not None:
                return [quick] * layout.slots_each
            sessions = [self._open_cpu(layout.threads) for _ in range(layout.sessions)]
        except SessionError as error:
            raise Invalid(
                "invalid_model", f"the model does not load here ({error}); upload it again, or free memory"
            ) from None
        if self._example is not None:
            for session in sessions:
                # Only a warm-up: a model that draws random numbers may fail on what it once answered.
                with contextlib.suppress(SessionError):
                    session.run(self._outputs, self._example)
        self.threads = layout.sessions * (layout.threads - 1)
        return sessions * layout.slots_each

    def _quick_session(self) -> Session | None:
        """Returns a single-threaded session if one row runs faster than a thread wakes, and otherwise None."""
        analysis, settings = self._analysis, self._settings
        free_sizes = (sum(type(size) is not int for size in spec.shape or ()) for spec in analysis.signature.inputs)
        has_known_cost = analysis.steady_cost and max(free_sizes, default=0) <= 1 and self._example is not None
        is_ours_to_choose = settings.sessions == settings.threads == "auto" and settings.batching != "off"
        is_small = self._loading.model_bytes < _SMALL_MODEL_BYTES
        if not (has_known_cost and is_ours_to_choose and is_small and analysis.row_axes and analysis.mergeable):
            return None
        assert self._example is not None
        session, row = self._open_cpu(1), cut(self._example, analysis.row_axes.inputs, 0, 1)
        with contextlib.suppress(SessionError):
            for _ in range(_TIMINGS):
                started = time.thread_time()
                session.run(self._outputs, row)
                if time.thread_time() - started < _QUICK_ROW_SECONDS:
                    return session
        return None
