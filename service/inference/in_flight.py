"""The bytes that requests hold while they arrive, wait and are sent back, over all models."""

import asyncio
from collections.abc import Callable, Generator
from typing import Protocol, TypeVar

from service.core.errors import CallerGone, Unavailable

_Parsed = TypeVar("_Parsed")

# Only bodies up to this size may use the last eighth of the limit, so large requests never shut small ones out.
SMALL_BYTES = 2**16
# A larger reply is sent in pieces of this size, as fast as the client reads them.
PIECE_BYTES = 2**18
# A larger body is parsed on a thread, so that it does not delay small requests.
LARGE_BODY_BYTES = 2**17
# Parsing holds the interpreter's lock, so more at once would cost memory and gain nothing.
_PARSES_AT_ONCE = 2


class Holder(Protocol):
    held: int

    def is_gone(self) -> bool: ...


class InFlightBytes:
    """Used on the event loop only. Each holder keeps its own count."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._parses = asyncio.Semaphore(_PARSES_AT_ONCE)

    def require_room(self, held: int, wanted: int) -> None:
        others, spare = self.used - held, self.limit // 8
        if wanted <= held or others + wanted <= self.limit - (spare if wanted > SMALL_BYTES else 0):
            return
        # On an all but idle server any request gets in, or it could never be answered.
        if others > spare:
            raise Unavailable(
                "queue_full", "the server holds too many requests' bytes; try again shortly, or raise max_queued_mb"
            )

    def is_all_but_idle(self, held: int) -> bool:
        """Whether all but one holder, which has `held`, use little of the limit."""
        return self.used - held <= self.limit // 8

    def resize(self, held: int, wanted: int) -> int:
        self.require_room(held, wanted)
        self.used += wanted - held
        return wanted

    def hold(self, holder: Holder, size: int) -> None:
        """Sets the holder's count. Raises Unavailable if it grows and there is no room."""
        holder.held = self.resize(holder.held, size)

    def hold_more(self, holder: Holder, size: int) -> None:
        """Does nothing for a holder that has let go, since nobody would release the bytes."""
        if holder.held:
            self.hold(holder, holder.held + size)

    async def parse_large(self, holder: Holder, measure: Callable[[], int], parse: Callable[[], _Parsed]) -> _Parsed:
        """Runs `parse` on a thread, a few at a time. `measure` returns the extra bytes of the parsed form."""
        await self._parses.acquire()
        try:
            if holder.is_gone():
                raise CallerGone
            self.hold(holder, holder.held + await asyncio.to_thread(measure))
        except BaseException:
            self._parses.release()
            raise
        parsing = asyncio.get_running_loop().run_in_executor(None, parse)
        # A thread cannot be stopped, so it keeps its permit even after its caller's deadline.
        parsing.add_done_callback(self._end_parse)
        return await asyncio.shield(parsing)

    def _end_parse(self, parsing: asyncio.Future[_Parsed]) -> None:
        self._parses.release()
        # Retrieve the exception, or asyncio would log it if the caller has stopped waiting.
        parsing.exception()

    def pieces(self, body: bytes) -> Generator[bytes]:
        """Yields the body in pieces. It counts as in flight until the iterator ends or is closed."""
        self.used += len(body)
        try:
            for start in range(0, len(body), PIECE_BYTES):
                yield body[start : start + PIECE_BYTES]
        finally:
            self.used -= len(body)
