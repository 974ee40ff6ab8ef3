"""The worker's end of its connection to a Python model's process, which it does not trust."""

import asyncio
import math
from collections.abc import Callable
from typing import cast

from service.sandbox.python.wire import LENGTHS, Block, new_buffer, read_frame, write_frame

# A header is parsed on the event loop.
_MOST_HEADER_BYTES = 2**23
_READ_BYTES = 2**16
# What a message of the wrong form raises in the code that reads it.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


class Connection(asyncio.BufferedProtocol):
    """Large tensors go out from their own memory, and come in to the memory that their arrays will use."""

    def __init__(self, on_message: Callable[[str, list[Block]], None], on_broken: Callable[[str], None]) -> None:
        # The limit on the tensors of one message.
        self.most_bytes = math.inf
        self._on_message, self._on_broken = on_message, on_broken
        self._transport: asyncio.Transport | None = None
        self._buffer, self._buffered = new_buffer(_READ_BYTES), 0
        # The message that has begun to arrive.
        self._body: memoryview | None = None
        self._header_size = self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        # A process that has crashed is reported by then, with its status.
        asyncio.get_running_loop().call_later(1, self._on_broken, "closed its connection")

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    def send(self, kind: str, blocks: list[Block]) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(write_frame(kind, blocks))

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._buffered :] if self._body is None else self._body[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        try:
            if self._body is None:
                self._split(self._buffer[: self._buffered + nbytes])
            else:
                self._advance(self._body, nbytes)
        except MALFORMED:
            self.close()
            self._on_broken("sent a malformed message")

    def _split(self, data: memoryview) -> None:
        while len(data) >= LENGTHS.size:
            self._header_size, size = LENGTHS.unpack_from(data)
            if self._header_size > _MOST_HEADER_BYTES or size > self.most_bytes + _MOST_HEADER_BYTES:
                raise ValueError("the message is too large")
            self._body = body = new_buffer(self._header_size + size)
            part = data[LENGTHS.size : LENGTHS.size + len(body)]
            body[: len(part)], data, self._filled = part, data[LENGTHS.size + len(part) :], 0
            self._advance(body, len(part))
        self._buffered = len(data)
        self._buffer[: len(data)] = data

    def _advance(self, body: memoryview, count: int) -> None:
        self._filled += count
        if self._filled == len(body):
            self._body = None
            self._on_message(*read_frame(body, self._header_size))
