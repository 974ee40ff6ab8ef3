"""OpenAI's list of models, and the OpenAPI description of the routes for text, which FastAPI does not route."""

from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from service.admin import schemas
from service.admin.models import permissions
from service.admin.predict_openapi import TIMING
from service.catalog.catalog import Catalog
from service.core.names import LIVE
from service.http.access import Access
from service.models.registry import Registry, heaviest
from service.protocols.openai.embeddings import EmbeddingsRequest
from service.protocols.openai.rerank import RerankRequest
from service.store.records import ModelRecord

MODELS_PATH = "/v1/models"


class OpenAiModel(BaseModel):
    id: str = Field(examples=["minilm"])
    object: Literal["model"] = "model"
    created: int = Field(description="In seconds since 1970.", examples=[1769860800])
    owned_by: str = "ortserve"


class OpenAiModels(BaseModel):
    object: Literal["list"] = "list"
    data: list[OpenAiModel]


class OpenAiErrorDetail(BaseModel):
    message: str = Field(description="The cause and the remedy.")
    type: str = Field(examples=["invalid_request_error"])
    param: None
    code: str = Field(examples=["model_not_found"])


class OpenAiError(BaseModel):
    error: OpenAiErrorDetail


def _object(**properties: Any) -> dict[str, Any]:
    """Each property is a schema, or the name of a type. All but `document` are always there."""
    described = {name: {"type": each} if isinstance(each, str) else each for name, each in properties.items()}
    return {"type": "object", "required": [name for name in properties if name != "document"], "properties": described}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **more}}}


_ERROR = _json({"$ref": "#/components/schemas/OpenAiError"})
_OPENAI_ERRORS = {
    "4XX": {"description": "The request is refused", **_ERROR},
    "5XX": {"description": "The server cannot answer now", **_ERROR},
}
_ENVELOPE = {"model": "string", "version": "integer", "truncated": _array({"type": "integer"})}
_VECTOR = {"anyOf": [_array({"type": ["number", "string"]}), {"type": "string", "contentEncoding": "base64"}]}
_EMBEDDINGS = _object(
    **_ENVELOPE,
    object="string",
    data=_array(_object(object="string", index="integer", embedding=_VECTOR)),
    usage=_object(prompt_tokens="integer", total_tokens="integer"),
)
_RESULT = _object(index="integer", relevance_score={"type": ["number", "string"]}, document=_object(text="string"))
_RANKING = _object(**_ENVELOPE, results=_array(_RESULT), usage=_object(total_tokens="integer"))


def text_paths(own_errors: dict[str, Any]) -> dict[str, Any]:
    """`own_errors` are the responses of a route with the server's own form of errors."""

    def path(identity: str, form: type[BaseModel], example: object, reply: dict[str, Any], errors: Any) -> Any:
        operation = {
            "tags": ["text"],
            "summary": identity.partition("_")[0].title(),
            "operationId": identity,
            "parameters": [TIMING],
            "requestBody": {"required": True, **_json(form.model_json_schema(), example=example)},
            "responses": {**errors, "200": {"description": "The answer", **_json(reply)}},
        }
        return {"post": operation}

    embed = {"model": "minilm", "input": ["Where is my parcel?"]}
    rank = {"model": "reranker", "query": "Where is my parcel?", "documents": ["It is on its way.", "It is raining."]}
    return {
        "/v1/embeddings": path("embed", EmbeddingsRequest, embed, _EMBEDDINGS, _OPENAI_ERRORS),
        "/v1/rerank": path("rerank", RerankRequest, rank, _RANKING, own_errors),
        "/v2/rerank": path("rerank_v2", RerankRequest, rank, _RANKING, own_errors),
    }


def openai_routes(catalog: Catalog, registry: Registry, access: Access) -> APIRouter:
    reading, _ = permissions(access)
    errors: dict[int | str, dict[str, Any]] = {status: {"model": OpenAiError} for status in _OPENAI_ERRORS}
    router = APIRouter(prefix=MODELS_PATH, tags=["text"], dependencies=reading, responses=errors)

    @router.get("")
    async def list_openai_models() -> OpenAiModels:
        states = sorted(registry, key=lambda state: state.name)
        return OpenAiModels(data=[_model(each.name, each.record, heaviest(each.aliases[LIVE])) for each in states])

    @router.get("/{ref}")
    async def describe_openai_model(ref: schemas.Ref) -> OpenAiModel:
        return _model(ref, *await catalog.resolve(ref))

    return router


def _model(ref: str, record: ModelRecord, number: int) -> OpenAiModel:
    return OpenAiModel(id=ref, created=int(datetime.fromisoformat(record.versions[number].created).timestamp()))
