"""The routes that run a version under inspection, and compare two."""

import asyncio
import json
import os
from collections.abc import Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response

from service.admin import schemas
from service.admin.downloads import send_open_file
from service.catalog.runner import Result, VersionRunner
from service.codecs.npy import NPY, NPZ
from service.codecs.run_request import compared_refs
from service.codecs.tables.formats import TABLE_TYPES
from service.core.errors import CallerGone, Invalid, listing
from service.http.access import Access
from service.http.bodies import check_headers, media_type_of, prefers_npz, read_body
from service.http.requester import Requester
from service.schemas.runs import CompareReply, CompareRequest, RunReply, RunRequest

_WATCH_SECONDS = 0.5
_BINARY = {"schema": {"type": "string", "format": "binary"}}

_RUN = schemas.model_body(RunRequest, generated={"steps": True, "assert": {"sane_floats": True}})
_RUN["requestBody"]["required"] = False
_RUN["requestBody"]["content"] |= dict.fromkeys((NPY, NPZ, *TABLE_TYPES, "image/*"), _BINARY)
_COMPARE = schemas.model_body(
    CompareRequest,
    versions={"a": {"model": "iris:1"}, "b": {"model": "iris:2"}},
    reference={"a": {"model": "iris"}, "b": {"model": "iris", "device": "reference"}},
)


def run_routes(runner: VersionRunner, access: Access, max_body_bytes: int) -> APIRouter:
    router = APIRouter(tags=["run"], responses=schemas.ERRORS)

    async def admitted_body(request: Request) -> bytes:
        access.require_admin(requester := Requester.of(request.scope))
        check_headers(requester.headers, max_body_bytes, "max_body_mb")
        return await read_body(request.scope, request.receive, max_body_bytes, "max_body_mb")

    @router.post(
        "/models/{ref}/run", response_model=RunReply, openapi_extra=_RUN, responses={200: {"content": {NPZ: _BINARY}}}
    )
    async def run(ref: schemas.Ref, request: Request) -> Response:
        """Runs a version on given or generated inputs, and can trace it, profile it and check assertions."""
        body, headers = await admitted_body(request), dict(request.scope["headers"])
        npz = prefers_npz(headers.get(b"accept", b""))
        media_type, query = media_type_of(headers.get(b"content-type", b"")), request.scope["query_string"]
        result = await _while_awaited(request, runner.run((ref,), body, media_type, query.decode("latin-1"), npz))
        return _send(result, NPZ, _npz_headers(result)) if npz else _send(result, "application/json", {})

    @router.post("/compare", response_model=CompareReply, openapi_extra=_COMPARE)
    async def compare(request: Request) -> Response:
        """Runs two versions, or one on two devices, and names the first node whose results differ."""
        body = await admitted_body(request)
        if request.query_params:
            raise Invalid(
                "invalid_request", f"the query gives {listing(request.query_params)}; put options in the body"
            )
        refs = await asyncio.to_thread(compared_refs, body)
        return _send(await _while_awaited(request, runner.run(refs, body)), "application/json", {})

    return router


async def _while_awaited(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Stops the run if its caller leaves, so that an endless Loop does not occupy the sandbox until the time limit."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
            if request.scope["state"]["connection"].is_gone():
                raise CallerGone
        return task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])


def _npz_headers(result: Result) -> dict[str, str]:
    return {
        "X-Model": result.subject.name,
        "X-Model-Version": str(result.subject.version),
        "X-Device": result.outcome.device,
        "X-Failures": str(result.outcome.failures),
        "X-Warnings": json.dumps(result.outcome.warnings).replace("\x7f", "\\u007f"),
    }


def _send(result: Result, media_type: str, headers: dict[str, str]) -> Response:
    size = os.fstat(result.file.fileno()).st_size
    return send_open_file(result.file, media_type, headers | {"Content-Length": str(size)})
