"""One request that skips ASGI, and the writing of its reply."""

import asyncio
import time
from contextlib import closing
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from service.api.allowance import PIECE_BYTES
from service.api.connection import Connection
from service.api.direct import DirectRoute, HttpRequest
from service.api.errors import Headers, failure_reply, shut_down
from service.api.sites import RequestHeaders
from service.wire.request import PredictRequest

_CLOSE = (b"connection", b"close")


@dataclass(slots=True, frozen=True)
class Head:
    """All that follows from a request's line and headers. Requests with the same ones share it."""

    route: DirectRoute
    path: str
    query: bytes
    headers: RequestHeaders
    length: int
    # If it may join a convoy: the lines that its reply has besides those of any other.
    convoy_lines: bytes | None


def header_lines(fields: Headers) -> bytes:
    return b"".join(b"%b: %b\r\n" % field for field in fields)


class Exchange:
    """It has the attributes that uvicorn's protocol uses of its own request cycle."""

    response_started = response_complete = disconnected = False
    keep_alive = True
    # uvicorn sets it when the connection is lost, and nothing waits for it.
    message_event = asyncio.Event()

    def __init__(self, connection: Connection, head: Head, body: bytes) -> None:
        self.connection = connection
        self.head = head
        self.body = body
        self.started = time.perf_counter()

    def answer_by_route(self, parsed: PredictRequest | None = None, drawn: int = 0) -> None:
        head = self.head
        http = HttpRequest(
            self.connection.is_gone, 0, "POST", head.path, head.query, head.headers, self.body, parsed, drawn
        )
        self.body = b""
        self._answering = self.connection.loop.create_task(self._answer(http))
        # The loop holds a task only weakly, and the end of a drain cancels these.
        self.connection.tasks.add(self._answering)

    def answer_with(self, start: bytes, body: bytes) -> None:
        """`start` is the status line and the headers that a whole convoy shares."""
        lines = self.head.convoy_lines or b""
        if not self.keep_alive:
            lines += header_lines([_CLOSE])
        self.connection.transport.write(b"%b%bcontent-length: %d\r\n\r\n%b" % (start, lines, len(body), body))
        self._end()

    async def _answer(self, http: HttpRequest) -> None:
        connection, route = self.connection, self.head.route
        try:
            reply = await route.reply(http, self.started)
        except asyncio.CancelledError:
            reply = failure_reply(shut_down(), http.headers.get(b"x-request-id"))
            reply.headers += [(b"content-length", b"%d" % len(reply.body)), *route.echoed_headers(http.headers)]
        finally:
            # Here, since a callback would cost each request more.
            connection.tasks.discard(self._answering)
        self.response_started, http.body = True, b""
        if connection.is_gone():
            self.response_complete = True
            return
        fields = connection.server_state.default_headers + reply.headers
        if not self.keep_alive:
            fields.append(_CLOSE)
        start = b"".join((STATUS_LINE[reply.status], b"\r\n".join(map(b": ".join, fields)), b"\r\n\r\n"))
        if len(reply.body) <= PIECE_BYTES:
            connection.transport.write(start + reply.body)
        else:
            connection.transport.write(start)
            await self._write_in_pieces(reply.body)
        self._end()

    async def _write_in_pieces(self, body: bytes) -> None:
        with closing(self.head.route.handler.allowance.pieces(body)) as pieces:
            for piece in pieces:
                await self.connection.flow.drain()
                if self.connection.is_gone():
                    return
                self.connection.transport.write(piece)

    def _end(self) -> None:
        self.body, self.response_complete = b"", True
        if not self.keep_alive:
            self.connection.transport.close()
        self.connection.on_response_complete()
