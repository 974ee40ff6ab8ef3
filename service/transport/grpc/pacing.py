"""Keeps one connection from holding up the event loop."""

import asyncio
import time

from service.transport.grpc.frames import Code, ProtocolError

_SLICE_SECONDS = 0.01
_MOST_CONTROL_FRAMES_PER_SECOND = 10_000


class TimeSlice:
    """Begins when it is first asked, and again in each later iteration of the event loop."""

    _end: float | None = None

    def is_used_up(self) -> bool:
        if self._end is not None:
            return time.perf_counter() > self._end
        self._end = time.perf_counter() + _SLICE_SECONDS
        asyncio.get_running_loop().call_soon(self._renew)
        return False

    def _renew(self) -> None:
        self._end = None


class ControlFrames:
    """Counts the frames that advance no call, such as pings and resets."""

    _count, _until = 0, 0.0

    def allow_one_more(self) -> None:
        self._count -= 1

    def count(self) -> None:
        if (now := time.monotonic()) > self._until:
            self._count, self._until = 0, now + 1
        self._count += 1
        if self._count > _MOST_CONTROL_FRAMES_PER_SECOND:
            reason = f"over {_MOST_CONTROL_FRAMES_PER_SECOND} resets, pings or other control frames came in a second"
            raise ProtocolError(reason, Code.ENHANCE_YOUR_CALM)
