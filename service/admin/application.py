"""The FastAPI application, which answers all but predictions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route

from service import __version__
from service.admin.idempotency import Idempotency
from service.admin.oip.openapi import INFER_PATHS
from service.admin.openai import MODELS_PATH, text_paths
from service.admin.predict_openapi import PREDICT
from service.core.errors import CallerGone, Invalid, NotFound, ServiceError, Unreadable, WrongMethod, quote
from service.http.errors import failure_reply
from service.protocols.openai.errors import openai_error


def control_plane(routers: Sequence[APIRouter], idempotency: Idempotency) -> FastAPI:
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
    idempotency.cover(routers)
    app.add_middleware(idempotency.middleware)
    for router in routers:
        app.include_router(router)
    for kind in (ServiceError, OSError, CallerGone, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, partial(_on_failure, routers))
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        schema["paths"] = {"/predict": {"post": PREDICT}, **schema["paths"], **INFER_PATHS}
        schema["paths"] |= text_paths(schema["paths"]["/predict"]["post"]["responses"])
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{}, {"key": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
    return app


async def _on_failure(routers: Sequence[APIRouter], request: Request, failure: Exception) -> Response:
    request_id = dict(request.scope["headers"]).get(b"x-request-id")
    where = f"{request.method} {quote(request.scope['path'])}"
    reply = failure_reply(_ours(failure, where), request_id, method=request.method, path=request.scope["path"][:300])
    if request.scope["path"].removeprefix(request.scope["root_path"]).startswith(MODELS_PATH):
        reply = openai_error(reply)
    response = Response(reply.body, reply.status)
    response.raw_headers += reply.headers
    if reply.status == 405:
        response.headers["Allow"] = _allowed_methods(
            routers, request.scope["path"].removeprefix(request.scope["root_path"])
        )
    return response


def _allowed_methods(routers: Sequence[APIRouter], path: str) -> str:
    """Lists the methods of all routes at the path, where Starlette names only the first one's. The default is GET."""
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
