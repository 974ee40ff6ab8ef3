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

from service.core import logs

_Work = Callable[[], None]


class RunThreads:
    """Starts a thread whenever none is idle, so the pools' slots bound their number."""

    def __init__(self) -> None:
        self._waiting, self._ended = deque[_Work](), deque[_Work]()
        self._is_reading = False
        self._idle = threading.Semaphore(0)
        (self._threads_read, self._to_threads), (self._loop_reads, self._to_loop) = os.pipe(), os.pipe()

    def start(self, work: _Work) -> None:
        """Call it on the event loop."""
        if not self._is_reading:
            self._is_reading = True
            asyncio.get_running_loop().add_reader(self._loop_reads, self._take_ended)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="run", daemon=True).start()
        self._waiting.append(work)
        os.write(self._to_threads, b".")

    def call_on_loop(self, work: _Work) -> None:
        self._ended.append(work)
        os.write(self._to_loop, b".")

    def _serve(self) -> None:
        while os.read(self._threads_read, 1):
            try:
                self._waiting.popleft()()
            except Exception as error:
                logs.error("a run failed", error)
            self._idle.release()

    def _take_ended(self) -> None:
        os.read(self._loop_reads, 1)
        self._ended.popleft()()
