"""The log of slow requests, and the access log."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from service.core import logs
from service.inference.call import Call

# For each model, so that one model's flood does not hide another's slow requests.
_SLOW_LINES_PER_SECOND = 10


@dataclass(slots=True)
class _Slow:
    count: int = 0
    # Among those that were left out.
    longest_seconds: float = 0


class RequestLog:
    def __init__(self, slow_ms: float, logs_all: bool) -> None:
        self._slow_seconds = slow_ms / 1000
        self._logs_all = logs_all
        # In this second, by model.
        self._slow = defaultdict[str, _Slow](_Slow)

    def write(self, calls: Sequence[Call[Any]], oldest: float) -> None:
        """Call it before the replies are sent, so that each can carry the id under which it was logged."""
        now = time.perf_counter()
        if now - oldest <= self._slow_seconds and not self._logs_all:
            return
        for call in calls:
            if (seconds := now - call.arrived) > self._slow_seconds and self._admits(call.model, seconds):
                logs.warning("slow request", **_fields(call))
            elif self._logs_all:
                logs.info("request", **_fields(call))

    def _admits(self, model: str, seconds: float) -> bool:
        if not self._slow:
            asyncio.get_running_loop().call_later(1, self.sum_up)
        slow = self._slow[model]
        slow.count += 1
        if slow.count > _SLOW_LINES_PER_SECOND:
            slow.longest_seconds = max(slow.longest_seconds, seconds)
        return slow.count <= _SLOW_LINES_PER_SECOND

    def sum_up(self) -> None:
        for model, slow in self._slow.items():
            if (count := slow.count - _SLOW_LINES_PER_SECOND) > 0:
                longest_ms = round(1000 * slow.longest_seconds, 3)
                logs.warning("more slow requests", model=model or None, count=count, longest_ms=longest_ms)
        self._slow.clear()


def _fields(call: Call[Any]) -> dict[str, object]:
    if call.header(b"x-request-id") is None:
        call.given_id = f"{random.getrandbits(64):016x}"
    trace_id = call.trace_id and f"{call.trace_id:032x}"
    return {**call.fields(), "trace_id": trace_id, "path": call.path, "status": call.status, **call.timings().fields()}
