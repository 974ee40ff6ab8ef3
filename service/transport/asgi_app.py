"""The ASGI application: predictions go straight to their route, and the rest through FastAPI."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.core.config import Config
from service.core.errors import Forbidden, shut_down
from service.http.bodies import chunks
from service.http.errors import Headers, Reply, failure_reply
from service.http.sites import RequestHeaders
from service.inference.call import AwaitedCall
from service.inference.in_flight import PIECE_BYTES
from service.protocols.routes import Head, HttpCall, Route, asks_for_timing
from service.transport.connection import Connection

_REQUEST_ID = b"x-request-id"
# Besides predictions, these keep their bodies in memory. An upload's goes to the disk.
_HOLDS_BODY = re.compile(r"/compare|/models/[^/]+/(run|edit)|/v2/repository/.+")
# Another site may neither frame a page to steer a visitor's clicks, nor have a reply read as a script.
_PAGE_GUARDS = [(b"x-frame-options", b"SAMEORIGIN"), (b"x-content-type-options", b"nosniff")]


class LazyApp:
    """An application that is built on a thread when it is first needed, so that predictions never wait for it."""

    def __init__(self, build: Callable[[], ASGIApp]) -> None:
        self._build = build

    @cached_property
    def _building(self) -> asyncio.Future[ASGIApp]:
        return asyncio.get_running_loop().run_in_executor(None, self._build)

    async def built(self) -> ASGIApp:
        """Returns the application. It is built only once, and every caller gets that result or that failure."""
        return await asyncio.shield(self._building)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            application = await self.built()
        except Exception as failure:
            reply = failure_reply(failure, dict(scope["headers"]).get(b"x-request-id"))
            await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
            await send({"type": "http.response.body", "body": reply.body})
        else:
            await application(scope, receive, send)


class _AsgiCall(HttpCall, AwaitedCall[Reply]):
    def __init__(self, head: Head, scope: Scope, receive: Receive) -> None:
        super().__init__()
        self.head, self.chunks = head, partial(chunks, scope, receive, setting="max_body_mb")
        self._connection: Connection = scope["state"]["connection"]
        self.pipelined_since = self._connection.pipelined_since

    def is_gone(self) -> bool:
        return self._connection.is_gone()


class AsgiApp:
    def __init__(self, direct: Sequence[Route], control_plane: ASGIApp, opened: asyncio.Event, config: Config) -> None:
        self._direct = direct
        self._in_flight = direct[0].inference.in_flight
        self._sites = direct[0].access.sites
        self._root = config.root_path or ""
        self._control_plane = control_plane
        # Until the store has been read, a model that exists would be a 404.
        self._opened = opened

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(scope, receive, send)
        except asyncio.CancelledError:
            # Only the end of a drain cancels a request, and uvicorn would answer it with a bare 500.
            headers = dict(scope["headers"])
            with suppress(RuntimeError):
                reply = failure_reply(shut_down(), headers.get(_REQUEST_ID))
                await self._send(reply, _adding(send, self._common_headers(headers)))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = dict(scope["headers"]), scope["path"]
        if root := self._root:
            # A proxy may strip the prefix or keep it.
            path = (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path
            scope["root_path"], scope["path"] = root, root + path
        if scope["method"] == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers:
            await self._send(self._preflight(headers), _adding(send, self._common_headers(headers)))
            return
        waited_since = None
        if not self._opened.is_set() and path.startswith(
            ("/predict", "/models", "/compare", "/v1/", "/v2/models", "/v2/repository", "/v2/rerank")
        ):
            waited_since = time.perf_counter()
            await self._opened.wait()
        direct = next((route for route in self._direct if route.serves(path)), None)
        if direct is None:
            if b"range" in headers:
                # Only the files of /docs would honor Range, and they refuse a bad one without our error format.
                scope["headers"] = [field for field in scope["headers"] if field[0] != b"range"]
            route = self._counting_body if _HOLDS_BODY.fullmatch(path) else self._control_plane
            await route(scope, receive, _adding(send, self._common_headers(headers)))
            return
        query = scope["query_string"]
        call = _AsgiCall(Head(direct, scope["method"], path, query, headers, asks_for_timing(query)), scope, receive)
        if waited_since is not None:
            call.waited_for_start(waited_since)
        await direct.read_and_submit(call)
        reply = await call.reply()
        length = (b"content-length", b"%d" % len(reply.body))
        await self._send(reply, _adding(send, [length, *direct.echoed_headers(headers), *call.own_headers()]))

    async def _counting_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        in_flight, held = self._in_flight, 0

        def hold(size: int) -> None:
            nonlocal held
            held = in_flight.resize(held, size)

        async def receive_counted() -> Message:
            message = await receive()
            hold(held + len(message.get("body", b"")))
            return message

        # For a route that expands its body.
        scope["hold_bytes"] = hold
        try:
            await self._control_plane(scope, receive_counted, send)
        finally:
            in_flight.resize(held, 0)

    def _preflight(self, headers: RequestHeaders) -> Reply:
        try:
            return self._sites.preflight(headers)
        except Forbidden as error:
            return failure_reply(error, headers.get(_REQUEST_ID), method="OPTIONS")

    def _common_headers(self, headers: RequestHeaders) -> Headers:
        echo = [(_REQUEST_ID, headers[_REQUEST_ID])] if _REQUEST_ID in headers else []
        return [*_PAGE_GUARDS, *self._sites.cors_headers(headers), *echo]

    async def _send(self, reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        if len(reply.body) <= PIECE_BYTES:
            await send({"type": "http.response.body", "body": reply.body})
            return
        with closing(self._in_flight.pieces(reply.body)) as pieces:
            for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def _adding(send: Send, headers: Headers) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *headers]
        await send(message)

    return send_with_headers
