"""The routes that download and clear a model's kept requests."""

import json
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from service.admin import schemas
from service.catalog.kept_npz import Form
from service.catalog.kept_samples import KeptSamples
from service.codecs.npy import NPZ
from service.core.errors import Invalid, quote, suggest
from service.core.names import KeptKind, parse_ref
from service.http.access import Access
from service.http.requester import Requester

_Kind = Annotated[KeptKind, Query(description="The recent requests, or those on which a shadow disagreed.")]
_Form = Annotated[Form, Query(description="Stacked into rows, as samples are, or each unchanged under `turn_N/`.")]


def kept_request_routes(kept: KeptSamples, access: Access) -> APIRouter:
    async def is_admin(request: Request) -> None:
        access.require_admin(Requester.of(request.scope))

    router = APIRouter(prefix="/models", tags=["models"], responses=schemas.ERRORS, dependencies=[Depends(is_admin)])

    @router.get("/{ref}/requests", response_class=Response, responses={200: {"content": {NPZ: {}}}})
    async def download_requests(
        ref: schemas.Ref, request: Request, kind: _Kind = "recent", form: _Form = "rows"
    ) -> Response:
        """The real requests that the model's `keep_requests` has kept, as an npz of this version's inputs."""
        for key in request.query_params.keys() - {"kind", "form"}:
            raise Invalid(
                "invalid_request", f"there is no query parameter {quote(key)}; {suggest(key, ('kind', 'form'))}"
            )
        number, npz = await kept.npz(ref, kind, form)
        headers = {
            "Cache-Control": "no-store",
            "Content-Disposition": f'attachment; filename="{parse_ref(ref).name}-{kind}.npz"',
            "X-Model-Version": str(number),
            "X-Requests": str(npz.requests),
            "X-Warnings": json.dumps(npz.warnings),
        }
        return Response(npz.content, media_type=NPZ, headers=headers)

    @router.delete("/{name}/requests", status_code=204)
    async def clear_requests(name: schemas.Name) -> None:
        """Drops the kept requests of both kinds, in all workers of this replica."""
        await kept.clear(name)

    return router
