"""A version's sessions, and which of them are free."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

from service.runtime.devices import CPU
from service.runtime.session import GpuSession, Session
from service.scheduling.single_threaded import SingleThreaded

# By device, over all the versions of this process, since they share its cores and cards. Only the event loop writes it.
_runs_in_flight = Counter[str]()


@dataclass(frozen=True)
class Fallback:
    """Why the CPU did work that was meant for a GPU."""

    # One of a few fixed words, for the metric.
    kind: str
    reason: str

    @property
    def public_reason(self) -> str | None:
        """For anyone but the request's caller, since the error of a failed run may quote an input's value."""
        return None if self.kind == "run_failed" else self.reason


class _Scheduler(Protocol):
    def dispatch(self) -> None: ...


class Pool:
    """Hands out slots: one slot is one run at a time, and several may share a CPU session."""

    def __init__(
        self,
        cpu_slots: Sequence[Session],
        gpu_slots: Sequence[GpuSession] = (),
        *,
        gpu_only: bool = False,
        fallback: Fallback | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        # In a GPU pool, this session reruns requests that fail on a GPU. Its answer is used unless `gpu_only` is set.
        self.cpu = cpu_slots[0]
        # There are two while a version drains after a change of its settings, and either may wait for a slot.
        self.schedulers = WeakSet[_Scheduler]()
        self.gpu_only = gpu_only
        self.fallback = fallback
        self._warnings = list(warnings)
        self._rescues = 0
        self._last_rescue = ""
        self.failure: str | None = None
        self._cpu_slots = list(cpu_slots)
        self._gpu_slots = list(gpu_slots)
        self._slots = list[Session](gpu_slots or cpu_slots)
        self.on_cpu = not gpu_slots
        self._free = deque(self._slots)
        self.session_count = len(set(self._slots))
        # For the budget: when a request last came, by time.perf_counter, and the sessions' own threads.
        self.last_used = time.perf_counter()
        self.threads = 0
        # Bytes by device: what the loaded sessions take, and what they count as at least.
        self.loaded_bytes: dict[str, int] = {}
        self.reserved_bytes: dict[str, int] = {}
        # Main memory that the version's tokenizer takes.
        self.task_bytes = 0
        self.single_threaded = SingleThreaded()

    @property
    def footprint(self) -> dict[str, int]:
        """Bytes by device, with the working memory and the bound buffers that GPU sessions hold now."""
        total = dict(self.loaded_bytes)
        if self.task_bytes:
            total[CPU] = total.get(CPU, 0) + self.task_bytes
        for slot in self._gpu_slots:
            total[slot.device] = total.get(slot.device, 0) + slot.held_bytes
        return {device: max(size, self.reserved_bytes.get(device, 0)) for device, size in total.items()}

    @property
    def second_session_bytes(self) -> int:
        """It is not part of `footprint`, since it is closed whenever its room is needed."""
        return 0 if self.single_threaded.session is None else self.loaded_bytes[CPU]

    def release_memory(self) -> None:
        """Frees the GPU sessions' working memory. It blocks, and may be called on any thread."""
        for slot in self._gpu_slots:
            slot.release_memory()

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free)

    @property
    def next_slot(self) -> Session:
        """A free slot's session, for a run that ends before anything else can take the slot."""
        return self._free[0]

    @property
    def first_slot(self) -> Session:
        """A session that serves now, whether or not it is free."""
        return self._slots[0]

    @property
    def slots(self) -> int:
        return len(self._slots)

    @property
    def shares_threads(self) -> bool:
        """Whether several slots share the threads of one CPU session."""
        return self.on_cpu and self.threads > 0 and self.session_count == 1 and len(self._slots) > 1

    @property
    def cpu_runs(self) -> int:
        """The runs that are under way on this process's cores, of all versions."""
        return _runs_in_flight[CPU]

    def has(self, slot: Session) -> bool:
        return slot in self._slots

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(slot.device for slot in self._slots))

    @property
    def placement(self) -> dict[str, int]:
        return {device: len(nodes) for slot in self._slots for device, nodes in slot.nodes_by_device.items()}

    @property
    def warnings(self) -> list[str]:
        rescued = f"the CPU has taken over {self._rescues} runs, the last because {self._last_rescue}"
        return [*self._warnings, rescued] if self._rescues else self._warnings

    def note_rescue(self, fallback: Fallback) -> None:
        self._rescues += 1
        self._last_rescue = fallback.public_reason or "it failed on the GPU"

    def acquire(self) -> Session:
        """Takes a slot on the least busy device. Among equals, it takes the one that has been free the longest."""
        slot = self._free[0] if self.on_cpu else min(self._free, key=lambda each: _runs_in_flight[each.device])
        self._free.remove(slot)
        _runs_in_flight[slot.device] += 1
        return slot

    def release(self, slot: Session) -> None:
        _runs_in_flight[slot.device] -= 1
        if slot in self._slots:
            self._free.append(slot)

    def lose(self, device: str, fallback: Fallback) -> None:
        """Stops using a GPU. When none is left, the CPU takes over unless `gpu_only` is set."""
        if device == CPU or device not in self.devices:
            return
        self._slots = [slot for slot in self._slots if slot.device != device]
        self._gpu_slots = [slot for slot in self._gpu_slots if slot.device != device]
        self._free = deque(slot for slot in self._free if slot.device != device)
        self._warnings.append(f"{device} is no longer used: {fallback.reason}")
        if not self._slots and self.gpu_only:
            self.failure = fallback.reason
        elif not self._slots:
            self._slots, self._free = list(self._cpu_slots), deque(self._cpu_slots)
            self.fallback, self.on_cpu = fallback, True
        self.session_count = len(set(self._slots))
