"""Keeps the event loop awake for a caller that sends its next request as soon as it has an answer.

Waking a sleeping core costs more than a small prediction does. Nothing is spent on sparser traffic.
"""

import asyncio
import time

_WINDOW_SECONDS = 0.0004


class Polling:
    def __init__(self) -> None:
        self._until = 0.0
        self._is_polling = False

    def answered(self, arrived: float) -> None:
        came_promptly, self._until = arrived < self._until, time.perf_counter() + _WINDOW_SECONDS
        if came_promptly and not self._is_polling:
            self._is_polling = True
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        # A loop with a callback ready looks at its sockets without sleeping.
        self._is_polling = time.perf_counter() < self._until
        if self._is_polling:
            asyncio.get_running_loop().call_soon(self._poll)
