"""The copies of one step's requests that wait for their replays."""

import time
from collections import deque
from typing import Any, NamedTuple

from service.inference.call import Prediction
from service.inference.rollouts.replay import copy_of

MOST_BYTES = 2**26
# A parsed body is up to so many times its size. A large one has been measured.
_PARSED_GROWTH = 16


class Copy(NamedTuple):
    prediction: Prediction[Any]
    size: int
    # By time.perf_counter.
    made: float
    # The code with which the candidate refused it, if it did.
    error: str | None


class Copies:
    def __init__(self, most: int) -> None:
        self._most = most
        self._waiting = deque[Copy]()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def has_room(self) -> bool:
        """The last copy may exceed the limit of bytes, or a model with larger requests would never get one."""
        return len(self._waiting) < self._most and self._bytes < MOST_BYTES

    def add(self, prediction: Prediction[Any], error: str | None = None) -> None:
        size = max(prediction.call.held, prediction.body_bytes * (1 if prediction.is_large else _PARSED_GROWTH))
        self._waiting.append(Copy(copy_of(prediction), size, time.perf_counter(), error))
        self._bytes += size

    def take(self) -> Copy:
        copy = self._waiting.popleft()
        self._bytes -= copy.size
        return copy

    def clear(self) -> None:
        self._waiting.clear()
        self._bytes = 0
