"""The threads on which models run, and the way back from them to the event loop.

Both ways go through a pipe. Linux takes a write to one as a hint that the writer is about to sleep, and wakes the
reader on the writer's core if none is idle. After a lock or an eventfd, two threads often share a core for
milliseconds while another core is idle.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from service.core import logs

# It may return more work for the same thread.
Work: TypeAlias = Callable[[], "Work | None"]

# Tens of thousands would exhaust the host's limit for all processes. Beyond this, work waits for a thread.
_MOST_THREADS = 1024


class RunThreads:
    """Threads start only as slots need them."""

    def __init__(self) -> None:
        self._waiting, self._ended = deque[Work](), deque[Callable[[], None]]()
        self._threads, self._idle = 0, threading.Semaphore(0)
        (self._threads_read, self._to_threads), (self._loop_reads, self._to_loop) = os.pipe(), os.pipe()

    def start(self, work: Work) -> None:
        """Call it on the event loop."""
        self._waiting.append(work)
        os.write(self._to_threads, b".")
        if self._idle.acquire(blocking=False) or self._threads >= _MOST_THREADS:
            return
        if not self._threads:
            asyncio.get_running_loop().add_reader(self._loop_reads, self._take_ended)
        threading.Thread(target=self._serve, name="run", daemon=True).start()
        self._threads += 1

    def call_on_loop(self, callback: Callable[[], None]) -> None:
        self._ended.append(callback)
        os.write(self._to_loop, b".")

    def _serve(self) -> None:
        while os.read(self._threads_read, 1):
            work: Work | None = self._waiting.popleft()
            try:
                while work is not None:
                    work = work()
            except Exception as error:
                work = None
                logs.error("a run failed", error)
            self._idle.release()

    def _take_ended(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in os.read(self._loop_reads, _MOST_THREADS):
            loop.call_soon(self._ended.popleft())
