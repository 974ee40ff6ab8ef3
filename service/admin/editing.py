"""The routes that show a graph and edit it."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from service.admin import schemas, uploads
from service.catalog.editor import Editor
from service.codecs.edit_request import EditRequest, parse_edit_request
from service.codecs.json_text import parse_document
from service.core.errors import Invalid, listing
from service.http.access import Access
from service.http.bodies import check_headers, chunks, read_body
from service.http.requester import Requester

_Optimized = Annotated[bool, Query(description="The graph as the runtime runs it, on the version's device.")]


def edit_routes(editor: Editor, access: Access, max_body_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["edit"], responses=schemas.ERRORS)

    @router.get("/{ref}/graph", response_model=schemas.Graph)
    async def graph(ref: schemas.Ref, request: Request, optimized: _Optimized = False) -> Response:
        """Nodes in topological order, and values, under the names that edits accept."""
        access.require_admin(Requester.of(request.scope))
        number, document = await editor.graph(ref, optimized)
        return Response(document, media_type="application/json", headers={"X-Model-Version": str(number)})

    async def read_request(request: Request, stack: AsyncExitStack) -> EditRequest:
        """Reads JSON, or a form of it and samples, which last as long as the stack."""
        content_type = dict(request.scope["headers"]).get(b"content-type", b"")
        if not uploads.is_multipart(content_type):
            body = await read_body(request.scope, request.receive, max_body_bytes, "max_body_mb")
            return await asyncio.to_thread(lambda: parse_edit_request(parse_document(body)))
        form = chunks(request.scope, request.receive, max_body_bytes, "max_body_mb")
        staging = await stack.enter_async_context(editor.staging())
        files, *_ = await uploads.receive_parts(form, content_type, staging, uploads.EDIT)
        wanted = await asyncio.to_thread(lambda: parse_edit_request(parse_document(files["request"].read_bytes())))
        return replace(wanted, samples=files.get("samples"))

    @router.post(
        "/{ref}/edit",
        status_code=201,
        openapi_extra=schemas.EDIT,
        response_model=schemas.EditReply,
        responses={200: {"model": schemas.EditReply, "description": "A dry run"}},
    )
    async def edit(ref: schemas.Ref, request: Request) -> Response:
        """Applies the list, whole or not at all, and makes the result a new version."""
        access.require_admin(requester := Requester.of(request.scope))
        # Ignoring `?dry_run=true` would store what was meant as a trial.
        if request.query_params:
            raise Invalid(
                "invalid_request", f"the query gives {listing(request.query_params)}; put options in the body"
            )
        check_headers(requester.headers, max_body_bytes, "max_body_mb")
        async with AsyncExitStack() as stack:
            wanted = await read_request(request, stack)
            if not wanted.dry_run:
                access.require_change(requester)
            version, graph = await editor.edit(ref, wanted)
        reply = version.model_dump_json().encode()
        if graph is not None:
            # Spliced in as text, since parsing a large graph would block the event loop.
            reply = b'%b,"graph":%b}' % (reply[:-1], graph)
        response = Response(reply, 200 if wanted.dry_run else 201, media_type="application/json")
        if not wanted.dry_run:
            response.headers["Location"] = f"{request.scope['root_path']}/models/{version.name}:{version.version}"
            response.headers["ETag"] = version.etag
        return response

    return router
