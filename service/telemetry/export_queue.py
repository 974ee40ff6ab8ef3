"""A bounded queue, and the thread that sends what it holds. Adding to it never waits."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from service.core import logs

_Item = TypeVar("_Item")

# The thread competes with the event loop for the GIL, so it works in short bursts and rests in between.
_MOST_TOGETHER = 64
_CPU_SHARE = 0.1
_SECONDS_BETWEEN_WARNINGS = 60
_LONGEST_FLUSH_SECONDS = 1


class ExportQueue(Generic[_Item]):
    """`send` returns the reason if it failed. What it failed to send is dropped."""

    def __init__(self, send: Callable[[list[_Item]], str | None], limit: int, delay_seconds: float) -> None:
        self._send, self._limit, self._delay_seconds = send, limit, delay_seconds
        self._items = deque[_Item]()
        # Each of the two counts has one thread that writes it.
        self._refused = self._lost = 0
        self._failure: str | None = None
        self._reported, self._last_warning = 0, -math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="traces", daemon=True)
        self._thread.start()

    def admits(self, is_important: bool) -> bool:
        """Whether an item may be added. The last eighth of the room is kept for important ones."""
        has_room = len(self._items) < (self._limit if is_important else self._limit - self._limit // 8)
        self._refused += not has_room
        return has_room

    def add(self, item: _Item) -> None:
        self._items.append(item)

    def close(self) -> None:
        """Sends what is left, if that is quick."""
        self._closing.set()
        self._thread.join(0 if self._failure else _LONGEST_FLUSH_SECONDS)

    def _work(self) -> None:
        pause = self._delay_seconds
        while not self._closing.wait(pause) or self._items:
            began = time.thread_time()
            if items := [self._items.popleft() for _ in range(min(len(self._items), _MOST_TOGETHER))]:
                self._export(items)
            self._report()
            rest = (time.thread_time() - began) * (1 / _CPU_SHARE - 1)
            pause = rest if self._items and not self._failure else max(rest, self._delay_seconds)

    def _export(self, items: list[_Item]) -> None:
        try:
            self._failure = self._send(items)
        except Exception as error:
            # Its message may quote a header, and so a secret.
            self._failure = type(error).__name__
        if self._failure:
            self._lost += len(items)

    def _report(self) -> None:
        dropped, now = self._refused + self._lost, time.monotonic()
        if dropped > self._reported and now - self._last_warning >= _SECONDS_BETWEEN_WARNINGS:
            reason = (
                f"the collector did not take them ({self._failure}); check its address, protocol and headers"
                if self._failure
                else "they came faster than they could be sent; sample fewer with OTEL_TRACES_SAMPLER"
            )
            logs.warning("traces dropped", count=dropped - self._reported, reason=reason)
            self._reported, self._last_warning = dropped, now
