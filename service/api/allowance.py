"""The bytes that requests hold while they arrive, wait and are sent back, over all models."""

from collections.abc import Generator

from service.errors import Unavailable

# The largest body that may use the last eighth, so that large requests never shut small ones out.
SMALL_BYTES = 2**16
# A larger reply is sent in pieces of this size, at its reader's pace.
PIECE_BYTES = 2**18


class Allowance:
    """Used on the event loop only. Each holder keeps its own count, and gives it back by lowering `used`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def require_room(self, held: int, wanted: int) -> None:
        others, spare = self.used - held, self.limit // 8
        if wanted <= held or others + wanted <= self.limit - (spare if wanted > SMALL_BYTES else 0):
            return
        # On an all but idle server any request gets in, or it could never be answered.
        if others > spare:
            raise Unavailable(
                "queue_full", "the server holds too many requests' bytes; try again shortly, or raise max_queued_mb"
            )

    def resize(self, held: int, wanted: int) -> int:
        self.require_room(held, wanted)
        self.used += wanted - held
        return wanted

    def pieces(self, body: bytes) -> Generator[bytes]:
        """The body counts until the iterator ends or is closed."""
        self.used += len(body)
        try:
            for start in range(0, len(body), PIECE_BYTES):
                yield body[start : start + PIECE_BYTES]
        finally:
            self.used -= len(body)
