"""The ASGI application: predictions go straight to their handler, and the rest through FastAPI."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from service import __version__
from service.api import schemas
from service.api.allowance import PIECE_BYTES
from service.api.bodies import chunks
from service.api.direct import DirectRoute, HttpRequest
from service.api.errors import Headers, Reply, failure_reply
from service.api.sites import RequestHeaders
from service.api.v2.openapi import INFER_PATHS
from service.config import Config
from service.errors import Forbidden, Invalid, NotFound, ServiceError, Unavailable, Unreadable, WrongMethod, quote
from service.serving.batcher import CallerGone

_REQUEST_ID = b"x-request-id"
# Besides predictions, these keep their bodies in memory. An upload's goes to the disk.
_HOLDS_BODY = re.compile(r"/compare|/models/[^/]+/(run|edit)")
# Another site may neither frame a page to steer a visitor's clicks, nor have a reply read as a script.
_PAGE_GUARDS = [(b"x-frame-options", b"SAMEORIGIN"), (b"x-content-type-options", b"nosniff")]


class Front:
    def __init__(
        self, direct: Sequence[DirectRoute], routers: Sequence[APIRouter], opened: asyncio.Event, config: Config
    ) -> None:
        self._direct = direct
        self._allowance = direct[0].handler.allowance
        self._sites = direct[0].access.sites
        self._root = config.root_path or ""
        self._control_plane = _control_plane(routers)
        # Until the store has been read, a model that exists would be a 404.
        self._opened = opened

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(scope, receive, send)
        except asyncio.CancelledError:
            # Only the end of a drain cancels a request, and uvicorn would answer it with a bare 500.
            headers = dict(scope["headers"])
            error = Unavailable("not_ready", "the server shut down before this was done; send it again")
            with suppress(RuntimeError):
                reply = failure_reply(error, headers.get(_REQUEST_ID))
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
        if not self._opened.is_set() and path.startswith(
            ("/predict", "/models", "/compare", "/v2/models", "/v2/repository")
        ):
            await self._opened.wait()
        direct = next((route for route in self._direct if route.serves(path)), None)
        if direct is None:
            if b"range" in headers:
                # Only the assets of /docs would heed it, and they refuse a bad one in a form that is not ours.
                scope["headers"] = [field for field in scope["headers"] if field[0] != b"range"]
            route = self._counting_body if _HOLDS_BODY.fullmatch(path) else self._control_plane
            await route(scope, receive, _adding(send, self._common_headers(headers)))
            return
        body = partial(chunks, scope, receive, setting="max_body_mb")
        is_gone = scope["state"]["connection"].is_gone
        http = HttpRequest(is_gone, 0, scope["method"], path, scope["query_string"], headers, body)
        await self._send(await direct.reply(http, time.perf_counter()), send)

    async def _counting_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowance, held = self._allowance, 0

        async def receive_counted() -> Message:
            nonlocal held
            message = await receive()
            held = allowance.resize(held, held + len(message.get("body", b"")))
            return message

        try:
            await self._control_plane(scope, receive_counted, send)
        finally:
            allowance.resize(held, 0)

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
        with closing(self._allowance.pieces(reply.body)) as pieces:
            for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def _adding(send: Send, headers: Headers) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *headers]
        await send(message)

    return send_with_headers


def _control_plane(routers: Sequence[APIRouter]) -> FastAPI:
    # This variant serves the assets of /docs itself, so that a browser calls no other host.
    app = FastAPIOffline(
        title="ortserve",
        version=__version__,
        summary="The device, the batch and the pool change the speed, never the answer.",
        redoc_url=None,
        static_url="/docs/assets",
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"auto_configure": False},
    )
    for router in routers:
        app.include_router(router)
    app.add_api_route("/", _to_docs, include_in_schema=False)
    for kind in (ServiceError, OSError, CallerGone, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, partial(_on_failure, routers))
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        schema["paths"] = {"/predict": {"post": schemas.PREDICT}, **schema["paths"], **INFER_PATHS}
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{}, {"key": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
    return app


async def _to_docs(request: Request) -> Response:
    return RedirectResponse(f"{request.scope['root_path']}/docs")


async def _on_failure(routers: Sequence[APIRouter], request: Request, failure: Exception) -> Response:
    request_id = dict(request.scope["headers"]).get(_REQUEST_ID)
    where = f"{request.method} {quote(request.scope['path'])}"
    reply = failure_reply(_ours(failure, where), request_id, method=request.method, path=request.scope["path"][:300])
    response = Response(reply.body, reply.status)
    response.raw_headers += reply.headers
    if reply.status == 405:
        response.headers["Allow"] = _allowed_methods(
            routers, request.scope["path"].removeprefix(request.scope["root_path"])
        )
    return response


def _allowed_methods(routers: Sequence[APIRouter], path: str) -> str:
    """Of every route at the path; Starlette names only the first one's. Pages outside the routers take GET."""
    routes = (route for router in routers for route in router.routes if isinstance(route, Route))
    methods = {method for route in routes if route.path_regex.match(path) for method in route.methods or ()}
    return ", ".join(sorted(methods)) or "GET"


def _ours(failure: Exception, where: str) -> Exception:
    if isinstance(failure, HTTPException):
        if failure.status_code == 405:
            return WrongMethod("method_not_allowed", f"{where} is not allowed; /docs lists each route's methods")
        return NotFound("route_not_found", f"there is no route {where}; /docs lists them all")
    if isinstance(failure, RequestValidationError):
        first = failure.errors()[0]
        return Invalid("invalid_request", f"{quote(first['loc'][-1])} is not valid ({first['msg']}); see /docs")
    if isinstance(failure, CallerGone):
        return Unreadable("invalid_request", "the caller left before its body had arrived; nothing was stored")
    return failure
