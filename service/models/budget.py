"""How much memory loaded versions may take on each device, and which of them make room for another."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from service.core.config import Config, mebibytes
from service.runtime.devices import CPU, Hardware
from service.runtime.memory import SMALLEST_ARENA_BYTES, RunLimits

# Bytes by device.
Footprint = Mapping[str, int]

# The rest is for requests, the working memory of runs, and the sandbox.
_HOST_SHARE = 0.5
# The rest is for the driver and its libraries, and for what runs allocate between two checks of the budget.
_CARD_SHARE = 0.7
# Under a cgroup limit: what a worker takes before any model, and the share of the rest for weights and runs.
_WORKER_BYTES = 2**27
_ARENA_SHARE = 0.8
_PROCESS_SHARE = 0.9
# A session has a run in progress on each CPU.
_RUN_BYTES_FOR_A_CPU = 2**30
# What a session takes beside its weights.
_CPU_SESSION_BYTES = 2**18
_GPU_SESSION_BYTES = 2**25
# An interpreter with numpy.
_PYTHON_PROCESS_BYTES = 2**25

_Key = TypeVar("_Key", bound=Hashable)


class Resident(NamedTuple):
    last_used: float
    footprint: Footprint


def budgets(config: Config, hardware: Hardware, host_bytes: int) -> dict[str, int]:
    """Returns this worker's memory budget on each device, in bytes."""

    def whole(setting: float | str, automatic: float) -> int:
        return int(automatic) if isinstance(setting, str) else mebibytes(setting)

    shares = {CPU: whole(config.memory_budget_mb, host_bytes * _HOST_SHARE) // config.workers}
    for found in hardware.providers:
        usable = found.usable
        for gpu in usable:
            # A card of unknown size has no budget unless one is set.
            if gpu.memory_mb is not None or config.gpu_budget_mb != "auto":
                sharers = math.ceil(config.workers / len(usable)) if gpu in hardware.own(usable) else config.workers
                shares[gpu.label] = whole(config.gpu_budget_mb, mebibytes(gpu.memory_mb or 0) * _CARD_SHARE) // sharers
    return shares


def run_limits(config: Config, workers: int, cpus: int, cgroup_bytes: int | None) -> RunLimits:
    """Returns this worker's limits on the memory of runs."""
    automatic = _RUN_BYTES_FOR_A_CPU * max(2, cpus // workers)
    setting = config.max_run_memory_mb
    wanted = automatic if isinstance(setting, str) else mebibytes(setting)
    # The growth of a process is too coarse a measure for a small limit.
    growth = max(wanted, automatic)
    if cgroup_bytes is None:
        return RunLimits(wanted, None, growth, math.inf)
    share = cgroup_bytes // workers
    room = max(SMALLEST_ARENA_BYTES, int(_ARENA_SHARE * (share - _WORKER_BYTES)))
    shared = room if setting == "auto" or wanted >= room else None
    return RunLimits(wanted, shared, growth, _PROCESS_SHARE * share)


def estimate(file_bytes: int, cpu_sessions: int, gpu_sessions: Iterable[str], cap_mb: int | None) -> dict[str, int]:
    """Estimates a version's bytes by device. `gpu_sessions` has each session's device; a capped one counts in full."""
    footprint = {CPU: cpu_sessions * (file_bytes + _CPU_SESSION_BYTES)}
    each = mebibytes(cap_mb) if cap_mb else file_bytes + _GPU_SESSION_BYTES
    return footprint | {device: count * each for device, count in Counter(gpu_sessions).items()}


def estimate_python(instances: int) -> dict[str, int]:
    """The least that a Python model takes. Once its processes run, they count as what they do take."""
    return {CPU: instances * _PYTHON_PROCESS_BYTES}


def most_session_bytes(file_bytes: int, budget: int | None, sessions: int) -> int | None:
    """Returns the cap for each of a version's sessions on one GPU. It lets a version larger than the budget run."""
    return None if budget is None else max(budget // sessions, 2 * (file_bytes + _GPU_SESSION_BYTES))


def excess(limits: Footprint, footprints: Iterable[Footprint]) -> dict[str, int]:
    """Returns the bytes by which the footprints exceed each device's limit, for the devices that are over it."""
    over = {device: -limit for device, limit in limits.items()}
    for footprint in footprints:
        for device, size in footprint.items():
            if device in over:
                over[device] += size
    return {device: size for device, size in over.items() if size > 0}


def victims(over: Footprint, candidates: Mapping[_Key, Resident]) -> list[_Key]:
    """Chooses versions to unload, least recently used first, until no device is over its budget."""
    remaining, chosen = Counter(over), []
    for key, resident in sorted(candidates.items(), key=lambda item: item[1].last_used):
        if not remaining.keys().isdisjoint(resident.footprint):
            chosen.append(key)
            remaining -= Counter(resident.footprint)
    return chosen
