"""Hands an ordinary prediction straight to its route, since ASGI costs more than a tiny model.

Everything else goes through uvicorn's own code: other routes, huge or chunked bodies, `Expect`, HTTP/1.0, and a request
that is pipelined behind an unanswered one. httptools does all the parsing either way, but parses equal heads only once.
"""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from service.core.config import Config
from service.http.bodies import declared_length
from service.inference.in_flight import SMALL_BYTES
from service.protocols.routes import Route, asks_for_timing
from service.transport.client_timeouts import ClientTimeouts, Wait
from service.transport.connection import Connection
from service.transport.head_cache import HeadCache
from service.transport.request_cycle import ParsedHead, RequestCollector, RequestCycle, header_lines

_UNUSUAL_HEADERS = frozenset({b"expect", b"upgrade", b"transfer-encoding"})
_END_OF_HEAD = b"\r\n\r\n"
_LONGEST_HEAD = 4096
# Large bodies count as in flight only once whole, so those still arriving are capped at this share of the limit.
_ARRIVING_SHARE = 1 / 32
_NOTHING = Wait.NOTHING


class _Shared:
    """What the connections of a server have in common."""

    def __init__(self, routes: Sequence[Route], opened: asyncio.Event, root: str) -> None:
        self.opened, self.collector = opened, RequestCollector(routes[0].inference)
        self.heads = HeadCache()
        self.room = int(routes[0].inference.in_flight.limit * _ARRIVING_SHARE)
        self.find = lru_cache(maxsize=1024)(self._find)
        self._routes = routes
        self._root = root

    def _find(self, sent: bytes) -> tuple[Route, str] | None:
        # Escapes are left to uvicorn.
        if b"%" in sent or b"#" in sent or not sent.isascii():
            return None
        path = sent.decode()
        path = path.removeprefix(self._root) if path.startswith(f"{self._root}/") else path
        return next(((route, path) for route in self._routes if route.serves(path)), None)


class HttpProtocol(Connection):
    _shared: ClassVar[_Shared]
    # The cycle whose body is arriving, that body so far, and the shared room that it has taken.
    _arriving: RequestCycle | None = None
    _parts: list[bytes]
    _room_taken = 0
    # While a read that began a request is parsed: its bytes up to the first blank line.
    _new_head = b""

    @classmethod
    def to(cls, routes: Sequence[Route], opened: asyncio.Event, config: Config) -> type["HttpProtocol"]:
        shared = _Shared(routes, opened, config.root_path or "")
        return type(cls.__name__, (cls,), {"_shared": shared, "timeouts": ClientTimeouts(config.client_timeout_s)})

    def data_received(self, data: bytes) -> None:
        last = self.cycle
        if self._part is _NOTHING and (last is None or last.response_complete):
            end = data.find(_END_OF_HEAD, 0, _LONGEST_HEAD) + 4
            heads = self._shared.heads
            head = heads.exact.get(text := data[:end]) or heads.similar(text)
            if head is None:
                self._new_head = text if end > 4 else b""
            elif len(data) - end == head.length and not self.flow.write_paused:
                self.requests += 1
                self.cycle = cycle = RequestCycle(self, head, data[end:])  # type: ignore[assignment]
                self._shared.collector.add(cycle)
                return
        super().data_received(data)
        self._new_head = b""

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_gathering()

    def on_message_begin(self) -> None:
        # uvicorn would build an ASGI scope here, before it is known to be needed.
        self.url, self.headers, self.expect_100_continue = b"", [], False
        self.began()

    def on_headers_complete(self) -> None:
        self.head_arrived()
        text, self._new_head = self._new_head, b""
        if (head := self._ordinary_head()) is None:
            url, fields, expects_continue = self.url, self.headers, self.expect_100_continue
            super().on_message_begin()
            self.url, self.expect_100_continue = url, expects_continue
            self.headers += fields
            super().on_headers_complete()
            return
        self._arriving, self._parts = RequestCycle(self, head, b""), []
        self._arriving.keep_alive = self.parser.should_keep_alive()
        self.cycle = cast(RequestResponseCycle, self._arriving)
        if head.length > SMALL_BYTES:
            self._room_taken = head.length
            self._shared.room -= head.length
        elif self._arriving.keep_alive:
            self._shared.heads.remember(text, head)

    def _ordinary_head(self) -> ParsedHead | None:
        shared = self._shared
        sent_path, _, query = self.url.partition(b"?")
        if (found := shared.find(sent_path)) is None:
            return None
        (route, path), headers = found, dict(self.headers)
        length = declared_length(headers)
        is_ordinary = (
            (0 < length <= SMALL_BYTES or (0 < length <= shared.room and route.may_buffer(headers, query, length)))
            and _UNUSUAL_HEADERS.isdisjoint(headers)
            and (self.cycle is None or self.cycle.response_complete)
            # uvicorn's own path waits for a caller that does not read its replies.
            and not self.flow.write_paused
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and shared.opened.is_set()
        )
        if not is_ordinary:
            return None
        is_plain, echoed = length <= SMALL_BYTES and bool(route.is_plain(headers)), route.echoed_headers(headers)
        return ParsedHead(
            route, "POST", path, query, headers, asks_for_timing(query), length, is_plain, header_lines(*echoed)
        )

    def on_body(self, body: bytes) -> None:
        self.body_arrived()
        if self._arriving is None:
            super().on_body(body)
        else:
            self._parts.append(body)

    def on_message_complete(self) -> None:
        self.ended()
        if (cycle := self._arriving) is None:
            super().on_message_complete()
            return
        cycle.body = b"".join(self._parts)
        self._stop_gathering()
        self._shared.collector.add(cycle)

    def _stop_gathering(self) -> None:
        self._shared.room += self._room_taken
        self._arriving, self._parts, self._room_taken = None, [], 0
