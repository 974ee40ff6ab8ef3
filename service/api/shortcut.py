"""Hands an ordinary small prediction straight to its handler, since ASGI costs more than a tiny model.

Everything else goes through uvicorn's own code: other routes, large or chunked bodies, `Expect`, HTTP/1.0,
and a request that is pipelined behind an unanswered one. httptools does all the parsing either way.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from service.api.allowance import PIECE_BYTES, SMALL_BYTES, Allowance
from service.api.bodies import declared_length
from service.api.connection import Connection
from service.api.direct import DirectRoute, HttpRequest
from service.api.pace import Pace
from service.api.sites import RequestHeaders
from service.config import Config

_UNUSUAL_HEADERS = frozenset({b"expect", b"upgrade", b"transfer-encoding"})


_Target = tuple[DirectRoute, str]


def _finder(routes: Sequence[DirectRoute], root: str) -> Callable[[bytes], _Target | None]:
    @lru_cache(maxsize=1024)
    def find(sent: bytes) -> _Target | None:
        # Escapes are left to uvicorn.
        if b"%" in sent or b"#" in sent or not sent.isascii():
            return None
        path = sent.decode()
        path = path.removeprefix(root) if path.startswith(f"{root}/") else path
        return next(((route, path) for route in routes if route.serves(path)), None)

    return find


class _Exchange:
    """One request on the shortcut, with the attributes that uvicorn's protocol uses of its own request cycle."""

    response_started = response_complete = disconnected = False
    # uvicorn sets it when the connection is lost, and nothing waits for it.
    message_event = asyncio.Event()

    def __init__(self, target: _Target, query: bytes, headers: RequestHeaders, keep_alive: bool) -> None:
        self.route, self.path = target
        self.query = query
        self.headers = headers
        self.keep_alive = keep_alive
        self.body = b""


class ShortcutConnection(Connection):
    _find: ClassVar["staticmethod[[bytes], _Target | None]"]
    _opened: ClassVar[asyncio.Event]
    # The exchange whose body is arriving.
    _arriving: _Exchange | None = None

    @classmethod
    def to(cls, routes: Sequence[DirectRoute], opened: asyncio.Event, config: Config) -> type["ShortcutConnection"]:
        find = staticmethod(_finder(routes, config.root_path or ""))
        shared = {"_find": find, "_opened": opened, "pace": Pace(config.client_timeout_s)}
        return type(cls.__name__, (cls,), shared)

    def on_message_begin(self) -> None:
        # uvicorn would build an ASGI scope here, before it is known to be needed.
        self.url, self.headers, self.expect_100_continue = b"", [], False
        self.began()

    def on_headers_complete(self) -> None:
        self.head_arrived()
        path, _, query = self.url.partition(b"?")
        if (target := self._find(path)) is not None and self._is_ordinary(headers := dict(self.headers)):
            self._arriving = _Exchange(target, query, headers, self.parser.should_keep_alive())
            self.cycle = cast(RequestResponseCycle, self._arriving)
            return
        url, fields, expects_continue = self.url, self.headers, self.expect_100_continue
        super().on_message_begin()
        self.url, self.expect_100_continue = url, expects_continue
        self.headers += fields
        super().on_headers_complete()

    def _is_ordinary(self, headers: RequestHeaders) -> bool:
        return (
            0 < declared_length(headers) <= SMALL_BYTES
            and _UNUSUAL_HEADERS.isdisjoint(headers)
            and (self.cycle is None or self.cycle.response_complete)
            # uvicorn's own path waits for a caller that does not read its replies.
            and not self.flow.write_paused
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self._opened.is_set()
        )

    def on_body(self, body: bytes) -> None:
        self.body_arrived()
        if self._arriving is None:
            super().on_body(body)
        else:
            self._arriving.body += body

    def on_message_complete(self) -> None:
        self.ended()
        if self._arriving is None:
            super().on_message_complete()
            return
        # The loop holds a task only weakly.
        self._answering = self.loop.create_task(self._answer(self._arriving))
        self._arriving = None

    async def _answer(self, exchange: _Exchange) -> None:
        reply = await exchange.route.reply(
            HttpRequest(self.is_gone, 0, "POST", exchange.path, exchange.query, exchange.headers, exchange.body)
        )
        exchange.response_started = True
        if self.is_gone():
            exchange.response_complete = True
            return
        fields = self.server_state.default_headers + reply.headers
        if not exchange.keep_alive:
            fields.append((b"connection", b"close"))
        head = b"\r\n".join(map(b": ".join, fields))
        if len(reply.body) <= PIECE_BYTES:
            self.transport.write(b"".join((STATUS_LINE[reply.status], head, b"\r\n\r\n", reply.body)))
        else:
            self.transport.write(b"".join((STATUS_LINE[reply.status], head, b"\r\n\r\n")))
            await self._write_in_pieces(exchange.route.handler.allowance, reply.body)
        exchange.body, exchange.response_complete = b"", True
        if not exchange.keep_alive:
            self.transport.close()
        self.on_response_complete()

    async def _write_in_pieces(self, allowance: Allowance, body: bytes) -> None:
        with closing(allowance.pieces(body)) as pieces:
            for piece in pieces:
                await self.flow.drain()
                if self.is_gone():
                    return
                self.transport.write(piece)
