"""The server's side of an HTTP/2 connection, as far as gRPC uses it."""

import asyncio
from collections.abc import Callable, Hashable
from typing import cast

from service.inference.in_flight import InFlightBytes
from service.transport.client_timeouts import ClientTimeouts, Wait, unacknowledged
from service.transport.grpc import frames, headers
from service.transport.grpc.frames import Code, ProtocolError, frame, unpadded
from service.transport.grpc.pacing import ControlFrames, TimeSlice
from service.transport.grpc.stream import WINDOW, Stream

_MOST_CALLS_ON_A_CONNECTION = 1024
# What all the streams may hold unread.
_WINDOW = 2**24
# Frames are gathered until the event loop's next iteration, or up to this size.
_FLUSH_BYTES = 2**17
# Replies wait for the client to read, so only one that keeps provoking control frames can cause such a backlog.
_MOST_UNSENT_BYTES = 2**23
# How long a client has to notice a GOAWAY. Calls that it began before that are still served.
_NOTICE_SECONDS = 1
_KEEP_ALIVE_PING, _GOAWAY_PING = b"is alive", b"going on"
_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: _MOST_CALLS_ON_A_CONNECTION,
    frames.INITIAL_WINDOW_SIZE: WINDOW,
    frames.MAX_HEADER_LIST_SIZE: headers.MOST_METADATA_BYTES,
}
_GREETING = frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*each) for each in _SETTINGS.items())) + frame(
    frames.WINDOW_UPDATE, 0, 0, (_WINDOW - frames.DEFAULT_WINDOW).to_bytes(4)
)


class Connection(asyncio.Protocol):
    """It is in `connections` while it is open, and gives each new stream to `serve`."""

    transport: asyncio.Transport

    def __init__(
        self,
        serve: Callable[[Stream], None],
        connections: set["Connection"],
        timeouts: ClientTimeouts,
        in_flight: InFlightBytes,
    ) -> None:
        self._serve, self._connections, self.timeouts, self.in_flight = serve, connections, timeouts, in_flight
        self._streams: dict[int, Stream] = {}
        self._last_stream = self._last_accepted = 0
        self._decoder = headers.Decoder()
        # The stream and the flags of a block of headers that has begun, and its bytes so far.
        self._head: tuple[int, int, bytearray] | None = None
        self._unparsed = b""
        self._is_deferred = False
        self.control_frames, self._frames_slice, self.messages_slice = ControlFrames(), TimeSlice(), TimeSlice()
        # The requests that its streaming calls have read and not answered.
        self.unanswered = 0
        self._has_preface = self._has_settings = self._awaits_ping = False
        self._reads = self._unread = 0
        self._receive_window = _WINDOW

        self._outgoing: list[bytes] = []
        self._outgoing_bytes = self._flushed = self.data_sent = 0
        self._send_window = self.initial_send_window = frames.DEFAULT_WINDOW
        self._frame_bytes = frames.DEFAULT_FRAME_BYTES
        self._is_paused = False
        # The streams that wait to write. One that has sent something goes to the end.
        self.blocked: dict[Stream, None] = {}
        # The steps of a graceful end, in order.
        self._is_leaving = self._refuses_streams = self._has_ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self.timeouts.watch(self)
        self.send(_GREETING)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended = True
        self._connections.discard(self)
        self.timeouts.forget(self)
        self._close_streams()

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        self._unparsed += data
        if not self._is_deferred:
            self._parse()

    def _parse(self) -> None:
        try:
            self._unparsed = self._read_frames(memoryview(self._unparsed))
        except ProtocolError as error:
            self._unparsed = b""
            self._send_goaway(self._last_accepted, error.code, error.reason)
            self._end()

    def _defer(self) -> None:
        """Leaves the remaining frames to the event loop's next iteration."""
        self._is_deferred = True
        self.transport.pause_reading()
        asyncio.get_running_loop().call_soon(self._resume)

    def _resume(self) -> None:
        self._is_deferred = False
        if not self.transport.is_closing():
            self._parse()
        if not self._is_deferred and not self.transport.is_closing():
            self.transport.resume_reading()

    def _read_frames(self, data: memoryview) -> bytes:
        """Returns what it has not read."""
        at = 0
        if not self._has_preface and not self._has_ended:
            at = len(frames.PREFACE)
            if not frames.PREFACE.startswith(data[:at]):
                raise ProtocolError("this port speaks gRPC, over HTTP/2")
            if len(data) < at:
                return bytes(data)
            self._has_preface = True
        while not self._has_ended and (start := at + frames.HEAD.size) <= len(data):
            word, flags, number = frames.HEAD.unpack_from(data, at)
            if (size := word >> 8) > frames.DEFAULT_FRAME_BYTES:
                raise ProtocolError(f"a frame is over {frames.DEFAULT_FRAME_BYTES} bytes", Code.FRAME_SIZE_ERROR)
            if start + size > len(data):
                break
            if self._frames_slice.is_used_up():
                self._defer()
                break
            at = start + size
            self._on_frame(word & 0xFF, flags, number & frames.LARGEST, data[start:at])
        return b"" if self._has_ended else bytes(data[at:])

    def _on_frame(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if not self._has_settings and (kind != frames.SETTINGS or flags & frames.ACK):
            raise ProtocolError("the first frame is not SETTINGS")
        is_idle_data = kind == frames.DATA and not payload and not flags & frames.END_STREAM
        if is_idle_data or kind not in (frames.DATA, frames.HEADERS, frames.WINDOW_UPDATE):
            self.control_frames.count()
        if self._head is not None or kind in (frames.HEADERS, frames.CONTINUATION):
            self._on_headers(kind, flags, number, payload)
        elif kind == frames.DATA:
            self._on_data(flags, number, payload)
        else:
            frames.check_control(kind, flags, number, len(payload))
            if kind == frames.WINDOW_UPDATE:
                self._on_window_update(number, int.from_bytes(payload) & frames.LARGEST)
            elif kind == frames.RST_STREAM and (stream := self._stream(number)) is not None:
                stream.close()
            elif kind == frames.SETTINGS and not flags & frames.ACK:
                self._on_settings(frames.settings_in(payload))
            elif kind == frames.PING:
                self._on_ping(flags, payload)

    def _stream(self, number: int) -> Stream | None:
        """Returns None for a closed stream, whose frames may still be on their way."""
        if number > self._last_stream or not number % 2:
            raise ProtocolError("a frame is for a stream that has not begun")
        return self._streams.get(number)

    def _on_headers(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if self._head is None and kind == frames.HEADERS and number % 2:
            self._head = number, flags, bytearray(frames.block_in(flags, payload))
        elif self._head is not None and kind == frames.CONTINUATION and number == self._head[0]:
            self._head[2].extend(payload)
        else:
            raise ProtocolError("the frames of a block of headers are out of order")
        _, first_flags, block = self._head
        if len(block) > headers.MOST_BLOCK_BYTES:
            raise headers.block_too_large()
        if flags & frames.END_HEADERS:
            self._head, head = None, self._decoder.decode(bytes(block))
            if number > self._last_stream:
                self._begin_stream(number, head)
            elif not first_flags & frames.END_STREAM:
                raise ProtocolError("a stream was begun twice, or out of order")
            if first_flags & frames.END_STREAM:
                self._on_data(frames.END_STREAM, number, memoryview(b""))

    def _begin_stream(self, number: int, head: headers.Head) -> None:
        self._last_stream = number
        if self._refuses_streams or len(self._streams) >= _MOST_CALLS_ON_A_CONNECTION or not head.is_well_formed:
            code = Code.REFUSED_STREAM if head.is_well_formed else Code.PROTOCOL_ERROR
            self.send(frame(frames.RST_STREAM, 0, number, code.to_bytes(4)))
        else:
            self._last_accepted = number
            self._streams[number] = stream = Stream(self, number, head)
            self._serve(stream)

    def _on_data(self, flags: int, number: int, payload: memoryview) -> None:
        self._receive_window -= len(payload)
        if self._receive_window < 0:
            raise ProtocolError("the connection's window was exceeded", Code.FLOW_CONTROL_ERROR)
        if (stream := self._stream(number)) is not None:
            stream.receive(unpadded(flags, payload), len(payload), bool(flags & frames.END_STREAM))
        self._open_window()

    def _on_window_update(self, number: int, more: int) -> None:
        if not more:
            raise ProtocolError("a window was updated by 0")
        if not number:
            self._send_window += more
            frames.check_window(self._send_window)
            self._wake_writers()
        elif (stream := self._stream(number)) is not None:
            stream.granted += more
            frames.check_window(stream.send_window)
            stream.resume_writing()

    def _on_settings(self, settings: dict[int, int]) -> None:
        self._has_settings = True
        self._frame_bytes = min(settings.get(frames.MAX_FRAME_SIZE, self._frame_bytes), _FLUSH_BYTES)
        self.initial_send_window = settings.get(frames.INITIAL_WINDOW_SIZE, self.initial_send_window)
        self.send(frame(frames.SETTINGS, frames.ACK, 0))
        self._wake_writers()

    def _on_ping(self, flags: int, payload: memoryview) -> None:
        if not flags & frames.ACK:
            self.send(frame(frames.PING, frames.ACK, 0, payload))
        elif payload == _GOAWAY_PING:
            self._refuse_streams()
        else:
            self._awaits_ping = False

    def hold(self, size: int) -> None:
        """Counts bytes that a stream has received and not read."""
        self._unread += size
        self.in_flight.used += size

    def release(self, size: int) -> None:
        self.hold(-size)
        self._open_window()

    def _open_window(self) -> None:
        """Lets the client send more in place of bytes that were read or dropped."""
        more = _WINDOW - self._unread - self._receive_window
        if more > self._receive_window:
            self._receive_window += more
            self.send(frame(frames.WINDOW_UPDATE, 0, 0, more.to_bytes(4)))

    @property
    def is_full(self) -> bool:
        """Whether the client cannot send, because of what the server has left unread."""
        return not self._receive_window

    def sendable(self) -> int:
        """Returns how much data the next frame may hold."""
        return 0 if self._is_paused else min(self._send_window, self._frame_bytes)

    def send_data(self, number: int, data: memoryview) -> None:
        self._send_window -= len(data)
        self.data_sent += len(data)
        self.send(frame(frames.DATA, 0, number, data))

    def send(self, encoded: bytes) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(encoded)
        self._outgoing_bytes += len(encoded)
        if self._outgoing_bytes >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        data, self._outgoing, self._outgoing_bytes = b"".join(self._outgoing), [], 0
        if data and not self._has_ended and not self.transport.is_closing():
            self._flushed += len(data)
            self.transport.write(data)
            if self._is_paused and self.transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
                self.transport.abort()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._wake_writers()

    def _wake_writers(self) -> None:
        for stream in self.blocked:
            stream.resume_writing()

    def forget(self, stream: Stream) -> None:
        del self._streams[stream.number]
        self.blocked.pop(stream, None)
        self.timeouts.forget(stream)
        if self._refuses_streams and not self._streams and not self._has_ended:
            self._end()

    def go_away(self) -> None:
        """Tells the client to use a new connection, and closes this one after its last call."""
        if not self._is_leaving:
            self._is_leaving = True
            self._send_goaway(frames.LARGEST)
            self.send(frame(frames.PING, 0, 0, _GOAWAY_PING))
            asyncio.get_running_loop().call_later(_NOTICE_SECONDS, self._refuse_streams)

    def _refuse_streams(self) -> None:
        if not self._refuses_streams:
            self._refuses_streams = True
            self._send_goaway(self._last_accepted)
            if not self._streams:
                self._end()

    def _send_goaway(self, last_stream: int, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        self.send(frame(frames.GOAWAY, 0, 0, last_stream.to_bytes(4) + code.to_bytes(4) + reason.encode()))

    def _end(self) -> None:
        """Leaves the closing to the client. Closing with input unread would reset replies that are on their way."""
        self._flush()
        has_ended, self._has_ended = self._has_ended, True
        self._close_streams()
        # TLS cannot close one direction alone.
        if not has_ended and not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()

    def _close_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.close()

    @property
    def is_finished(self) -> bool:
        """Whether the client has been sent all that it will get."""
        return self._has_ended and not self.transport.get_write_buffer_size() and not unacknowledged(self.transport)

    def waiting(self) -> tuple[Wait, Hashable, int]:
        if unsent := self.transport.get_write_buffer_size():
            return Wait.READER, None, self._flushed - unsent - unacknowledged(self.transport)
        if self._has_ended or not self._has_settings or self._head is not None:
            return Wait.HEAD, (self._has_ended, self._last_stream), 0
        if self._awaits_ping:
            return Wait.HEAD, self._reads, 0
        # Pings do not keep a connection without calls open.
        return Wait.NEXT_REQUEST, (self._last_stream, self._reads if self._streams else 0), 0

    def give_up(self, wait: Wait, seconds: float) -> None:
        if wait is not Wait.NEXT_REQUEST:
            self.transport.abort()
        elif self._streams:
            # Triton's clients keep a stream open between requests, and cannot reopen it. It stays while its peer lives.
            self._awaits_ping = True
            self.send(frame(frames.PING, 0, 0, _KEEP_ALIVE_PING))
        else:
            self.go_away()
