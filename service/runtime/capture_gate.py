"""Keeps a process's other GPU work out of a CUDA graph's capture.

onnxruntime captures in CUDA's global mode, in which an allocation on any other thread fails and spoils the capture.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class GpuBusy(Exception):
    """Other work did not end in time."""


class CaptureGate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working = 0
        self._is_closed = False

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._changed:
            while self._is_closed:
                self._changed.wait()
            self._working += 1
        try:
            yield
        finally:
            with self._changed:
                self._working -= 1
                if self._is_closed:
                    self._changed.notify_all()

    @contextmanager
    def alone(self, patience_seconds: float) -> Iterator[None]:
        """New work waits from the start, or a busy card would never fall quiet."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._is_closed, patience_seconds):
                raise GpuBusy
            self._is_closed = True
        try:
            with self._changed:
                if not self._changed.wait_for(lambda: not self._working, patience_seconds):
                    raise GpuBusy
            yield
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()


GATE = CaptureGate()
