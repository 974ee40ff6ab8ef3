"""Extends uvicorn's HTTP protocol with connection state that ASGI hides, and with errors in our format."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, ClassVar

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from service.core.errors import ServiceError, TooLarge, Unreadable
from service.http.errors import failure_reply
from service.transport.client_timeouts import ClientTimeouts, Wait, slow_body, too_slow, unacknowledged

_MOST_HEAD_BYTES = 2**16
# Reading an enum's member costs more than reading a global.
_NOTHING, _HEAD, _BODY = Wait.NOTHING, Wait.HEAD, Wait.BODY


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait; uvicorn would let them pile up without bound."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Found at `scope["state"]["connection"]`. A subclass must call `began` and the like from its parser callbacks."""

    timeouts: ClassVar[ClientTimeouts]
    # The part of a request that is arriving.
    _part = Wait.NOTHING
    _received = _drains = 0
    # How many requests have begun, and the number of the last one that got a 503.
    requests, last_refused = 0, -1
    # The value of `_received` before the read that began the head, and after the last read that made progress.
    _head_began = _mark = 0
    _read_began = 0
    # The request that is being answered through ASGI; `cycle` is the last one that arrived.
    _answered: RequestResponseCycle | None = None
    # By time.perf_counter: since when requests have been waiting behind an unanswered one, read or not.
    pipelined_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state: dict[str, Any] = {**self.app_state, "connection": self}
        self.flow = _Flow(transport, self.pipeline)
        self.timeouts.watch(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.timeouts.forget(self)
        if self._answered is not None and not self._answered.response_complete:
            self._answered.disconnected = True
            self._answered.message_event.set()
        self.app_state, self._answered = {}, None

    def data_received(self, data: bytes) -> None:
        self._read_began = self._received
        self._received += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                # httptools would gather an endless header or trailer.
                if self._received - self._mark > _MOST_HEAD_BYTES:
                    self._refuse(_head_too_large())
                return
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._refuse(cause if isinstance(cause, ServiceError) else _not_http())
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse(_not_http())
                    return
                data = self._decline_upgrade() + data[upgrade.args[0] :]

    def began(self) -> None:
        self._part, self._head_began, self._mark = _HEAD, self._read_began, self._received
        self.requests += 1
        if self.cycle is not None and not self.cycle.response_complete:
            self.pipelined_since = self.pipelined_since or time.perf_counter()

    def head_arrived(self) -> None:
        self._part, self._mark = _BODY, self._received
        if (
            self._received - self._head_began > _MOST_HEAD_BYTES
            and len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > _MOST_HEAD_BYTES
        ):
            raise _head_too_large()

    def body_arrived(self) -> None:
        self._mark = self._received

    def ended(self) -> None:
        self._part = _NOTHING

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answered = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        """Replaces uvicorn's method to avoid its timer for each request. `timeouts` closes idle connections instead."""
        self.server_state.total_requests += 1
        if not self.transport.is_closing():
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())
            elif self._part is _NOTHING:
                self.pipelined_since = None
            if self.flow.read_paused:
                self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def waiting(self) -> tuple[Wait, Hashable, int]:
        if unsent := self.transport.get_write_buffer_size():
            return Wait.READER, self._drains, unsent + unacknowledged(self.transport)
        cycle = self.cycle
        is_answering = cycle is not None and not cycle.response_complete
        if self._part is _BODY:
            is_waiting_for_us = self.flow.read_paused or (
                is_answering and getattr(cycle, "waiting_for_100_continue", False)
            )
            return _NOTHING if is_waiting_for_us else _BODY, self.requests, self._received
        if is_answering:
            return _NOTHING, None, 0
        return _HEAD if self._part is _HEAD or not self.requests else Wait.NEXT_REQUEST, self.requests, 0

    def give_up(self, wait: Wait, seconds: float) -> None:
        if wait is Wait.READER or self.transport.is_closing():
            self.transport.abort()
        elif self._part is _HEAD:
            self._refuse(too_slow(f"the request's headers took over {seconds:g} s"))
        elif self._part is _BODY and not self.cycle.response_started:
            self._refuse(slow_body(seconds))
        else:
            self.transport.close()

    def _should_upgrade(self) -> bool:
        """Makes uvicorn skip a request that offers an upgrade, so that `_decline_upgrade` can handle it."""
        return True

    def _decline_upgrade(self) -> bytes:
        """Returns the head without `Upgrade`, to parse again. httptools skips the body if Java's client offers h2c."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        fields = [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([start, *fields, b"", b""])

    def is_gone(self) -> bool:
        """Whether the client has disconnected. Learning this through ASGI would take a task for each request."""
        return self.transport.is_closing()

    def unread_end(self, scope: Scope) -> bytes | None:
        """Returns the rest of a body that arrived whole before a disconnect. ASGI would report only the disconnect."""
        cycle = self.cycle
        is_whole = (
            isinstance(cycle, RequestResponseCycle) and cycle.scope["state"] is scope["state"] and not cycle.more_body
        )
        return bytes(cycle.body) if is_whole else None

    def _refuse(self, error: ServiceError) -> None:
        """Sends the error and closes the connection. It is for requests that cannot reach a route."""
        if self.transport.is_closing():
            return
        request_id = dict(self.headers).get(b"x-request-id") if self._part is not _NOTHING else None
        reply = failure_reply(error, request_id)
        fields = [*reply.headers, (b"connection", b"close"), (b"content-length", b"%d" % len(reply.body))]
        if request_id is not None:
            fields.append((b"x-request-id", request_id))
        head = b"\r\n".join(map(b": ".join, fields))
        self.transport.write(b"".join((STATUS_LINE[reply.status], head, b"\r\n\r\n", reply.body)))
        self.transport.close()


def _not_http() -> Unreadable:
    return Unreadable("invalid_http", "the request is not valid HTTP; check that the URL begins with http://")


def _head_too_large() -> TooLarge:
    return TooLarge("headers_too_large", f"the URL and headers are over {_MOST_HEAD_BYTES} bytes; send fewer")
