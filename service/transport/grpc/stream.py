"""One HTTP/2 stream: bytes in both directions, under flow control and the limits on slow clients."""

import asyncio
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING

from service.core.errors import CallerGone
from service.inference.turn_order import ERROR_DELAY_SECONDS
from service.transport.client_timeouts import Wait, slow_body
from service.transport.grpc import frames
from service.transport.grpc.frames import Code, ProtocolError, frame
from service.transport.grpc.headers import Head

if TYPE_CHECKING:
    from service.transport.grpc.connection import Connection

# What a client may send before it is read.
WINDOW = 2**18


class Stream:
    """One task may read while another writes. `task` is cancelled if the stream ends before it has been answered."""

    task: asyncio.Task[None] | None = None
    is_closed = False
    # Whether the client has sent its last byte.
    has_ended = False
    # Whether a write waits to send the rest of its bytes.
    is_writing = False
    # By time.perf_counter: the earliest time at which the unread bytes may have been sent.
    unread_since = 0.0
    _was_full = False
    # `granted` is what the client has added to the initial window.
    _received = _sent = granted = 0
    # How many reads could idle. Each begins a new message, with its own time limit.
    _idle_reads = 0
    _readable: asyncio.Future[None] | None = None
    _writable: asyncio.Future[None] | None = None
    _may_idle = _is_ignored = False

    def __init__(self, connection: "Connection", number: int, head: Head) -> None:
        self.connection, self.number, self.head = connection, number, head
        self._receive_window = WINDOW
        self._unread = bytearray()
        self._last_arrival = 0.0

    def receive(self, data: memoryview, size: int, is_last: bool) -> None:
        """`size` includes the frame's padding."""
        if self.has_ended:
            raise ProtocolError("data came after the end of its stream", Code.STREAM_CLOSED)
        if size > self._receive_window:
            raise ProtocolError("a stream's window was exceeded", Code.FLOW_CONTROL_ERROR)
        now, data = time.perf_counter(), data[:0] if self._is_ignored else data
        # Behind a full window, more may have been waiting at the client.
        if not self._unread and (not self._was_full or now - self._last_arrival > ERROR_DELAY_SECONDS):
            self.unread_since = now
        self._receive_window -= size
        self._received += len(data)
        self._unread += data
        self.connection.hold(len(data))
        self._last_arrival, self._was_full = now, self._receive_window < frames.DEFAULT_FRAME_BYTES
        self.has_ended = is_last
        _wake(self._readable)

    async def read(self, least: int, most: int, may_idle: bool = False) -> bytes:
        """Returns fewer than `least` bytes only at the end. With `may_idle`, the first byte may take any time."""
        self._idle_reads += may_idle
        while len(self._unread) < least and not self.has_ended:
            if self.is_closed:
                raise CallerGone
            self._open_window(most)
            self._readable, self._may_idle = asyncio.get_running_loop().create_future(), may_idle
            self.connection.timeouts.watch(self)
            await self._readable
        if len(self._unread) <= most:
            data = bytes(self._unread)
            self._unread.clear()
        else:
            data = bytes(self._unread[:most])
            del self._unread[:most]
        self.connection.release(len(data))
        if not self.has_ended:
            self._open_window(0)
        return data

    def ignore_input(self) -> None:
        """Drops what is unread and what is still to come."""
        self._is_ignored = True
        if self._unread:
            self.connection.release(len(self._unread))
            self._unread.clear()

    def _open_window(self, wanted: int) -> None:
        more = min(max(wanted, WINDOW), frames.LARGEST) - len(self._unread) - self._receive_window
        if more >= WINDOW // 4 and not self.is_closed:
            self._receive_window += more
            self.connection.send(frame(frames.WINDOW_UPDATE, 0, self.number, more.to_bytes(4)))

    def write_headers(self, block: bytes, is_last: bool = False) -> None:
        if self.is_closed:
            return
        self.connection.send(frame(frames.HEADERS, frames.END_HEADERS | is_last, self.number, block))
        if is_last:
            self.task = None
            # Some clients follow every status with a reset.
            self.connection.control_frames.allow_one_more()
            # This tells a client that is still sending to stop.
            self.close(None if self.has_ended else Code.NO_ERROR)

    async def write(self, data: bytes) -> None:
        connection, rest = self.connection, memoryview(data)
        while rest:
            if self.is_closed:
                raise CallerGone
            if (size := min(len(rest), self.send_window, connection.sendable())) > 0:
                self._sent += size
                connection.blocked.pop(self, None)
                connection.send_data(self.number, rest[:size])
                rest = rest[size:]
            else:
                self._writable, self.is_writing = asyncio.get_running_loop().create_future(), True
                connection.blocked[self] = None
                connection.timeouts.watch(self)
                await self._writable
        self.is_writing = False

    @property
    def send_window(self) -> int:
        return self.connection.initial_send_window + self.granted - self._sent

    def resume_writing(self) -> None:
        if self.send_window > 0 and self.connection.sendable() > 0:
            _wake(self._writable)

    def close(self, code: Code | None = None) -> None:
        """With a code, it resets the stream."""
        if self.is_closed:
            return
        self.is_closed = True
        if code is not None:
            self.connection.send(frame(frames.RST_STREAM, 0, self.number, code.to_bytes(4)))
        self.ignore_input()
        self.connection.forget(self)
        if self.task is not None:
            self.task.cancel()
            self.task = None

    def waiting(self) -> tuple[Wait, Hashable, int]:
        if self.is_writing:
            # With its own window open, it waits for its turn on the connection.
            return Wait.READER, None, self.connection.data_sent if self.send_window > 0 else self._sent
        is_due = _is_pending(self._readable) and (self._unread or not self._may_idle)
        if is_due and not self.connection.is_full:
            return Wait.BODY, self._idle_reads, self._received
        return Wait.NOTHING, None, 0

    def give_up(self, wait: Wait, seconds: float) -> None:
        if wait is Wait.BODY and self._readable is not None:
            self._readable.set_exception(slow_body(seconds))
        else:
            self.close(Code.CANCEL)


def _is_pending(future: asyncio.Future[None] | None) -> bool:
    return future is not None and not future.done()


def _wake(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
