"""Keeps the event loop awake while a Python model answers a lone request that should take under a millisecond.

Waking a sleeping core costs about as much as such a run. Nothing is spent on slow models or sparse traffic.
"""

import asyncio
import math
import time

from service.scheduling.timeline import Run

_QUICK_RUN_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.005


class RunPolling:
    def __init__(self, cpus: int) -> None:
        # The model's process needs a core meanwhile.
        self._has_spare_core = cpus > 1
        self._quick_run_ended, self._until = -math.inf, 0.0
        self._is_polling = False

    def started(self, run: Run) -> None:
        if self._has_spare_core and run.requests == 1 and run.started - self._quick_run_ended < _LONGEST_PAUSE_SECONDS:
            self._until = run.started + _QUICK_RUN_SECONDS
            if not self._is_polling:
                self._poll()

    def ended(self, run: Run) -> None:
        is_quick = run.requests == 1 and run.ended - run.started < _QUICK_RUN_SECONDS
        self._quick_run_ended, self._until = run.ended if is_quick else -math.inf, 0.0

    def _poll(self) -> None:
        # A loop with a callback ready looks at its sockets without sleeping.
        self._is_polling = time.perf_counter() < self._until
        if self._is_polling:
            asyncio.get_running_loop().call_soon(self._poll)
