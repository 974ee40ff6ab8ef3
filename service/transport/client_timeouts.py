"""Disconnects clients that are too slow. One timer checks all connections, so that a request needs none of its own."""

import asyncio
import contextlib
import fcntl
import sys
import termios
from collections.abc import Hashable
from enum import Enum, auto
from typing import Protocol

from service.core.errors import TooSlow

# Slower than any link that works, and too costly for a client that only wants to hold a connection.
LEAST_BYTES_PER_SECOND = 1024
# Longer than the 60 s for which proxies commonly reuse a connection.
KEEP_ALIVE_SECONDS = 75


class Wait(Enum):
    NOTHING = auto()
    NEXT_REQUEST = auto()
    HEAD = auto()
    BODY = auto()
    READER = auto()


class Watched(Protocol):
    def waiting(self) -> tuple[Wait, Hashable, int]:
        """Returns what is awaited, a key that identifies this wait, and a byte count that shows the progress."""

    def give_up(self, wait: Wait, seconds: float) -> None: ...


class ClientTimeouts:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._period = min(1, timeout / 4)
        # This clock advances only with each check, so that a stall of the server is not held against its clients.
        self._now = 0.0
        # Each connection's wait, when it began or last made progress, and its count then.
        self._seen: dict[Watched, tuple[Hashable, float, int]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, connection: Watched) -> None:
        self._seen.setdefault(connection, (None, 0, 0))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._period, self._look)

    def forget(self, connection: Watched) -> None:
        self._seen.pop(connection, None)

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._period, self._look) if self._seen else None
        self._now += self._period
        least = LEAST_BYTES_PER_SECOND * self._timeout
        for connection, (before, since, counted) in list(self._seen.items()):
            # Giving up on one may have ended another.
            if connection not in self._seen:
                continue
            wait, instance, count = connection.waiting()
            if wait is Wait.NOTHING or (wait, instance) != before or abs(count - counted) >= least:
                self._seen[connection] = ((wait, instance), self._now, count)
            elif self._now - since >= (KEEP_ALIVE_SECONDS if wait is Wait.NEXT_REQUEST else self._timeout):
                connection.give_up(wait, self._timeout)


def unacknowledged(transport: asyncio.Transport) -> int:
    """Returns the bytes in the kernel's send buffer, which can hold megabytes and hide a slow reader's progress."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)
    return 0


def too_slow(cause: str) -> TooSlow:
    return TooSlow("request_timeout", f"{cause}; send it faster, or raise client_timeout_s")


def slow_body(seconds: float) -> TooSlow:
    return too_slow(f"the body came at under {LEAST_BYTES_PER_SECOND} bytes a second for {seconds:g} s")
