"""One gRPC call on its stream: metadata, messages, the deadline and the status."""

import asyncio
import re
import struct
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from google.protobuf.message import DecodeError

from service.codecs.compression import MOST_EXPANSION, compress, expand
from service.core.errors import (
    CallerGone,
    Invalid,
    ServiceError,
    TooLarge,
    Unavailable,
    Unreadable,
    deadline_passed,
    quote,
)
from service.http.bodies import Limit, too_large
from service.http.requester import Requester
from service.http.sites import RequestHeaders
from service.inference.in_flight import SMALL_BYTES
from service.transport.grpc.frames import Code
from service.transport.grpc.headers import MOST_METADATA_BYTES, Field, encode
from service.transport.grpc.statuses import Refusal, Status, status_fields
from service.transport.grpc.stream import Stream

# The limit on a message that holds no tensors or files.
SMALL_MESSAGE = Limit(2**20, None)
# The limit for a method that needs no key, whose callers must not use up `max_queued_mb`.
PUBLIC_MESSAGE = Limit(2**10, None)

# Whether the message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
# A message is read in pieces of at least this size. One for each stream must fit in the window of a connection.
_PIECE_BYTES = 2**12
_CONTENT_TYPE = b"application/grpc"
_REQUEST_ID = b"x-request-id"
# Clients drop a status whose metadata is over 8 KB.
_LONGEST_ID_BYTES = 1024
_UNPRINTABLE = bytes([*range(0x20), *range(0x7F, 0x100)])
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# A client's timer starts before the server's, and the timeout that it sends is rounded up.
_EARLY_SECONDS, _EARLY_SHARE = 0.1, 0.02
# A reply of this size is worth compressing, and one of that size needs a thread.
_COMPRESSED_BYTES, _SLOW_BYTES = 2**10, 2**14
_OK = encode([(b"grpc-status", b"0")])


class Dropped(Exception):
    """A message was refused, and the next can still be read. `start` is how it began, unless it was compressed."""

    def __init__(self, error: ServiceError, start: bytes) -> None:
        self.error, self.start = error, start


class Rpc:
    # Set if it had to wait for the server's start.
    waited_since: float | None = None
    # Trailing metadata that its method has added.
    trailers: Sequence[tuple[str, str]] = ()
    # By time.perf_counter.
    deadline: float | None = None
    # The bytes of a message that is arriving, in the in-flight limit.
    held = 0
    _timeout = 0.0
    _has_replied = False
    # What is still to come of a dropped message.
    _unwanted = 0
    # Replies are compressed like the requests. Every client accepts gzip, so that says nothing of what it wants.
    _coding: bytes | None = None
    _reply_coding: bytes | None = None

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        # The authority is not checked. A page can speak HTTP/2 only over TLS, where a rebound name has no certificate.
        self.headers: RequestHeaders = stream.head.fields | {b"host": b"localhost"}
        self.path = self.headers.get(b":path", b"").decode("latin-1")
        if timeout := _TIMEOUT.fullmatch(self.headers.get(b"grpc-timeout", b"")):
            self._timeout = int(timeout[1]) * _SECONDS[timeout[2]]
            self.deadline = time.perf_counter() + self._timeout

    def requester(self) -> Requester:
        ends = (self.stream.connection.transport.get_extra_info(name) for name in ("peername", "sockname"))
        client, server = (end and end[:2] for end in ends)
        return Requester(self.headers, "2", client, server)

    def is_gone(self) -> bool:
        return self.stream.is_closed

    def has_expired(self) -> bool:
        """Whether a call that ends now ends for its deadline. A client cancels in the same way for any reason."""
        early = min(_EARLY_SECONDS, self._timeout / 2) + _EARLY_SHARE * self._timeout
        return self.deadline is not None and time.perf_counter() >= self.deadline - early

    async def next_message(
        self, limit: Limit, screen: Callable[[bytes], None] | None = None, may_idle: bool = True
    ) -> bytes | None:
        """Returns None after the last. `screen` sees the start of a message, and may raise to have it dropped."""
        while self._unwanted:
            self._unwanted -= len(await self._read(1, self._unwanted))
        if not (prefix := await self.stream.read(_PREFIX.size, _PREFIX.size, may_idle)):
            return None
        if len(prefix) < _PREFIX.size:
            raise _cut_off()
        is_compressed, length = _PREFIX.unpack(prefix)
        if length > limit.size:
            raise too_large(*limit)
        while self.stream.connection.messages_slice.is_used_up():
            await asyncio.sleep(0)
        start = await self._read(min(length, _PIECE_BYTES), length)
        self._unwanted = length - len(start)
        try:
            if screen is not None and not is_compressed:
                screen(start)
            message = await self._complete(start) if self._unwanted else start
            return await self._expanded(message, limit) if is_compressed else message
        except Unavailable as error:
            raise Dropped(error, b"" if is_compressed else start) from None
        finally:
            if self.held:
                self.stream.connection.in_flight.hold(self, 0)

    async def only_message(self, limit: Limit = SMALL_MESSAGE, screen: Callable[[bytes], None] | None = None) -> bytes:
        if (message := await self.next_message(limit, screen, may_idle=False)) is None:
            raise _cut_off()
        self.stream.ignore_input()
        return message

    async def _read(self, least: int, most: int) -> bytes:
        if len(data := await self.stream.read(least, most)) < least:
            raise _cut_off()
        return data

    async def _complete(self, start: bytes) -> bytes:
        pieces, size = [start], len(start)
        while self._unwanted:
            self.stream.connection.in_flight.hold(self, size)
            pieces.append(piece := await self._read(min(self._unwanted, _PIECE_BYTES), self._unwanted))
            self._unwanted -= len(piece)
            size += len(piece)
        return b"".join(pieces)

    async def _expanded(self, message: bytes, limit: Limit) -> bytes:
        if (coding := self.headers.get(b"grpc-encoding", b"identity")) == b"identity":
            raise Unreadable("invalid_request", "the message is marked as compressed; name its grpc-encoding")
        if coding not in (b"gzip", b"deflate"):
            shown = quote(coding.decode("latin-1"))
            raise Invalid("extension_not_supported", f"the grpc-encoding {shown} is not supported; use gzip or none")
        if coding in self.headers.get(b"grpc-accept-encoding", coding):
            self._coding = coding
        if (most := min(limit.size, MOST_EXPANSION * len(message))) <= SMALL_MESSAGE.size:
            return expand(message, coding, *limit)
        in_flight = self.stream.connection.in_flight
        return await in_flight.parse_large(self, lambda: most, partial(expand, message, coding, *limit))

    async def write(self, message: bytes) -> None:
        if not self._has_replied:
            self._has_replied = True
            self.stream.write_headers(_encoded_head(self._coding))
            self._reply_coding = self._coding
        coding = self._reply_coding if len(message) >= _COMPRESSED_BYTES else None
        if coding is not None:
            is_slow = len(message) > _SLOW_BYTES
            message = await asyncio.to_thread(compress, message, coding) if is_slow else compress(message, coding)
        prefix = _PREFIX.pack(coding is not None, len(message))
        if len(message) <= SMALL_BYTES:
            await self.stream.write(prefix + message)
        else:
            await self.stream.write(prefix)
            await self.stream.write(message)

    def refusal(self, failure: Exception, **context: object) -> Refusal:
        if isinstance(failure, Refusal):
            return failure
        error = failure.error if isinstance(failure, Dropped) else failure
        return Refusal(error, self.headers.get(_REQUEST_ID), path=self.path[:300], **context)

    async def answer(self, method: "Method") -> None:
        """Runs the method, and ends the call with its status."""
        is_grpc = self.headers.get(b"content-type", b"").partition(b"+")[0].partition(b";")[0] == _CONTENT_TYPE
        if not is_grpc or self.headers.get(b":method") != b"POST":
            self.stream.write_headers(encode([(b":status", b"415")]), is_last=True)
            return
        timer = None
        if self.deadline is not None:
            timer = asyncio.get_running_loop().call_later(self._timeout, self._expire)
        try:
            if self.stream.head.size > MOST_METADATA_BYTES:
                raise TooLarge("headers_too_large", f"the metadata is over {MOST_METADATA_BYTES} bytes; send less")
            if (response := await method(self)) is not None:
                await self.write(response)
        except CallerGone:
            pass
        except Exception as failure:
            self._finish(self.refusal(failure).fields())
            # The traceback holds the request, in a cycle.
            failure.__traceback__ = None
        else:
            self._finish([])
        finally:
            if timer is not None:
                timer.cancel()
            self.stream.close(Code.CANCEL)

    def _expire(self) -> None:
        task = self.stream.task
        if self.stream.is_writing:
            # No status can follow half a message.
            self.stream.close(Code.CANCEL)
        elif task is not None:
            # The requests that it cancels are logged, each on its own.
            self._finish(status_fields(Status.DEADLINE_EXCEEDED, (error := deadline_passed()).code, error.message))
            task.cancel()

    def _finish(self, status: list[Field]) -> None:
        """An empty `status` means success."""
        fields = [(name.encode(), value.encode()) for name, value in self.trailers]
        if (request_id := self.headers.get(_REQUEST_ID)) is not None:
            fields.append((_REQUEST_ID, request_id[:_LONGEST_ID_BYTES].translate(None, _UNPRINTABLE).strip()))
        if self._has_replied and not status and not fields:
            self.stream.write_headers(_OK, is_last=True)
        else:
            head = [] if self._has_replied else _head(None)
            self.stream.write_headers(encode([*head, *(status or [(b"grpc-status", b"0")]), *fields]), True)


# It returns its only response, or else writes a stream of them.
Method = Callable[[Rpc], Awaitable[bytes | None]]


def _head(coding: bytes | None) -> list[Field]:
    fields = [
        (b":status", b"200"),
        (b"content-type", _CONTENT_TYPE),
        (b"grpc-accept-encoding", b"identity,deflate,gzip"),
    ]
    return fields if coding is None else [*fields, (b"grpc-encoding", coding)]


@lru_cache
def _encoded_head(coding: bytes | None) -> bytes:
    return encode(_head(coding))


def _cut_off() -> Unreadable:
    return Unreadable("invalid_request", "the call ended before its message came whole; send one")


def parsed(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise Unreadable(
            "invalid_request", f"the message is not a {kind.__name__}; send one in protobuf's binary form"
        ) from None


def shutting_down() -> Unavailable:
    return Unavailable("not_ready", "the server is shutting down; connect again, and send what was not answered")
