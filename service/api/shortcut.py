"""Hands an ordinary small prediction straight to its handler, since ASGI costs more than a tiny model.

Everything else goes through uvicorn's own code: other routes, large or chunked bodies, `Expect`, HTTP/1.0,
and a request that is pipelined behind an unanswered one. httptools does all the parsing either way.
"""

import asyncio
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from service.api.access import RequestHeaders
from service.api.connection import Connection
from service.api.predict import HttpRequest, PredictRoute

_LARGEST_BODY = 2**16
_UNUSUAL_HEADERS = frozenset({b"expect", b"upgrade", b"transfer-encoding"})


class _Exchange:
    """One request on the shortcut, with the attributes that uvicorn's protocol uses of its own request cycle."""

    response_started = response_complete = disconnected = False
    # uvicorn sets it when the connection is lost, and nothing waits for it.
    message_event = asyncio.Event()

    def __init__(self, query: bytes, headers: RequestHeaders, keep_alive: bool) -> None:
        self.query = query
        self.headers = headers
        self.keep_alive = keep_alive
        self.body = b""


class ShortcutConnection(Connection):
    _route: ClassVar[PredictRoute]
    _opened: ClassVar[asyncio.Event]
    # The exchange whose body is arriving.
    _arriving: _Exchange | None = None

    @classmethod
    def to(cls, route: PredictRoute, opened: asyncio.Event) -> type["ShortcutConnection"]:
        return type(cls.__name__, (cls,), {"_route": route, "_opened": opened})

    def on_message_begin(self) -> None:
        # uvicorn would build an ASGI scope here, before it is known to be needed.
        self.url, self.headers, self.expect_100_continue = b"", [], False

    def on_headers_complete(self) -> None:
        path, _, query = self.url.partition(b"?")
        if path == b"/predict" and self._is_ordinary(headers := dict(self.headers)):
            self._arriving = _Exchange(query, headers, self.parser.should_keep_alive())
            self.cycle = cast(RequestResponseCycle, self._arriving)
            return
        url, fields, expects_continue = self.url, self.headers, self.expect_100_continue
        super().on_message_begin()
        self.url, self.expect_100_continue = url, expects_continue
        self.headers += fields
        super().on_headers_complete()

    def _is_ordinary(self, headers: RequestHeaders) -> bool:
        return (
            0 < int(headers.get(b"content-length", 0)) <= _LARGEST_BODY
            and _UNUSUAL_HEADERS.isdisjoint(headers)
            and (self.cycle is None or self.cycle.response_complete)
            # uvicorn's own path waits for a caller that does not read its replies.
            and not self.flow.write_paused
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self._opened.is_set()
        )

    def on_body(self, body: bytes) -> None:
        if self._arriving is None:
            super().on_body(body)
        else:
            self._arriving.body += body

    def on_message_complete(self) -> None:
        if self._arriving is None:
            super().on_message_complete()
            return
        # The loop holds a task only weakly.
        self._answering = self.loop.create_task(self._answer(self._arriving))
        self._arriving = None

    async def _answer(self, exchange: _Exchange) -> None:
        reply = await self._route.reply(
            HttpRequest("POST", exchange.query, exchange.headers, exchange.body, self.is_gone)
        )
        exchange.response_started = exchange.response_complete = True
        if self.is_gone():
            return
        fields = self.server_state.default_headers + reply.headers
        if not exchange.keep_alive:
            fields.append((b"connection", b"close"))
        head = b"\r\n".join(map(b": ".join, fields))
        self.transport.write(b"".join((STATUS_LINE[reply.status], head, b"\r\n\r\n", reply.body)))
        if not exchange.keep_alive:
            self.transport.close()
        self.on_response_complete()
