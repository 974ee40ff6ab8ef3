"""Paces background work by the time that callers leave unused."""

import asyncio
import time
from typing import NamedTuple

from service.runtime.idle_time import idle_seconds, idle_thread_seconds

# Of one core. Even a saturated server gives this much, or a rollout on it would never end.
LEAST_SHARE = 0.1
# So much work may be done at once after a pause.
_BURST_SECONDS = 0.5
# The system counts idle time in hundredths of a second.
_PERIOD_SECONDS = 0.25
# With less, a thread at idle priority may wait long for a core, and it may hold the GIL meanwhile.
_ENOUGH_CORES = 0.1


class _Clocks(NamedTuple):
    wall: float
    process: float
    event_loop: float
    idle: float | None
    idle_thread: float


def share_for(spare_cores: float, loop_busy: float) -> float:
    """The share of one core for background work: half of what is spare, and less once the event loop is half busy."""
    return max(LEAST_SHARE, min(spare_cores / 2, 2 * (1 - loop_busy), 1))


class SpareTime:
    """A token bucket of CPU seconds. Used on the event loop only."""

    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._credit, self._credited = _BURST_SECONDS, time.perf_counter()
        self._share, self._spare_cores = LEAST_SHARE, 0.0
        self._clocks: _Clocks | None = None

    def has_idle_cores(self) -> bool:
        self._measure()
        return self._spare_cores >= _ENOUGH_CORES

    def has_a_whole_core(self) -> bool:
        self._measure()
        return self._spare_cores >= min(1, self._cpus / 2)

    async def wait(self) -> None:
        """Returns once the work so far has been paid for."""
        while True:
            self._measure()
            now = time.perf_counter()
            self._credit = min(_BURST_SECONDS, self._credit + (now - self._credited) * self._share)
            self._credited = now
            if self._credit >= 0:
                return
            await asyncio.sleep(min(_PERIOD_SECONDS, 0.001 - self._credit / self._share))

    def spend(self, seconds: float) -> None:
        self._credit -= seconds

    def _measure(self) -> None:
        before, now = self._clocks, time.perf_counter()
        if before is not None and now - before.wall < _PERIOD_SECONDS:
            return
        self._clocks = after = _Clocks(
            now, time.process_time(), time.thread_time(), idle_seconds(), idle_thread_seconds()
        )
        if before is None:
            return
        # A quota shows only in the process's own time, and other processes only in the system's.
        period = now - before.wall
        unused = self._cpus * period - (after.process - before.process)
        if before.idle is not None and after.idle is not None:
            unused = min(unused, after.idle - before.idle)
        self._spare_cores = (unused + after.idle_thread - before.idle_thread) / period
        self._share = share_for(self._spare_cores, (after.event_loop - before.event_loop) / period)
