"""The routes under /v2 that describe, list, load and unload models."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from service.admin import schemas
from service.admin.models import permissions
from service.admin.oip.bodies import read_body
from service.catalog.repository import Repository
from service.codecs.json_text import parse_document
from service.codecs.oip.load_request import parse_load, wants_dependents
from service.core.errors import Invalid
from service.http.access import Access
from service.http.bodies import load_limit

_OPTIONAL_BODY_BYTES = 2**20

_Version = Annotated[str, Path(description="A number, or an alias", examples=["1"])]
_Object = dict[str, Any]


def _optional_body(key: str, schema: _Object, example: object) -> _Object:
    body = {"schema": {"type": "object", "properties": {key: schema}}, "example": {key: example}}
    return {"requestBody": {"content": {"application/json": body}}}


_INDEX = _optional_body("ready", {"type": "boolean"}, True)
_UNLOAD = _optional_body("parameters", {"type": "object"}, {"unload_dependents": False})
_LOAD = _optional_body(
    "parameters", {"type": "object", "additionalProperties": {"type": "string"}}, {"config": '{"max_batch_size": 8}'}
)


def repository_routes(repository: Repository, access: Access, max_upload_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=schemas.ERRORS)

    reading, changing = permissions(access)

    @router.get("/models/{name}", dependencies=reading)
    async def model_metadata(name: schemas.Name) -> _Object:
        return await repository.metadata(name, "")

    @router.get("/models/{name}/versions/{version}", dependencies=reading)
    async def version_metadata(name: schemas.Name, version: _Version) -> _Object:
        return await repository.metadata(name, version)

    @router.get("/models/{name}/config", dependencies=reading)
    async def model_config(name: schemas.Name) -> _Object:
        """In the form of Triton's model configuration."""
        return await repository.config(name, "")

    @router.get("/models/{name}/versions/{version}/config", dependencies=reading)
    async def version_config(name: schemas.Name, version: _Version) -> _Object:
        return await repository.config(name, version)

    @router.get("/models/{name}/ready", dependencies=reading)
    async def model_ready(name: schemas.Name) -> _Object:
        """A 503 says why it is not ready."""
        return await version_ready(name, "")

    @router.get("/models/{name}/versions/{version}/ready", dependencies=reading)
    async def version_ready(name: schemas.Name, version: _Version) -> _Object:
        await repository.require_ready(name, version)
        return {"name": name, "ready": True}

    @router.post("/repository/index", dependencies=reading, openapi_extra=_INDEX)
    async def repository_index(request: Request) -> list[_Object]:
        """Every version with its state, and each model of a Triton repository that is not served, with the reason."""
        ready_only = (await _json_object(request)).get("ready", False)
        if not isinstance(ready_only, bool):
            raise Invalid("invalid_request", "`ready` is not a boolean; use true or false")
        return await repository.index(ready_only)

    @router.post("/repository/models/{name}/load", dependencies=changing, openapi_extra=_LOAD)
    async def load_model(name: schemas.Name, request: Request) -> _Object:
        """With the parameters `config` (JSON text) or `file:1/model.onnx` (base64), this makes the next version."""
        limit = load_limit(max_upload_bytes)
        await repository.load(name, *await asyncio.to_thread(parse_load, await read_body(request, *limit)))
        return {}

    @router.post("/repository/models/{name}/unload", dependencies=changing, openapi_extra=_UNLOAD)
    async def unload_model(name: schemas.Name, request: Request) -> _Object:
        """The model keeps its versions, and refuses predictions until a load or an upload."""
        parameters = (await _json_object(request)).get("parameters") or {}
        await repository.unload(name, wants_dependents(parameters))
        return {}

    return router


async def _json_object(request: Request) -> _Object:
    body = await read_body(request, _OPTIONAL_BODY_BYTES)
    document = parse_document(body) if body.strip() else {}
    if not isinstance(document, dict):
        raise Invalid("invalid_request", "the body is not a JSON object; send one, or no body")
    return document
