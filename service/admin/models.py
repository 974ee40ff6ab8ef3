"""The routes under /models."""

from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from pydantic import BaseModel, TypeAdapter, ValidationError

from service.admin import schemas
from service.admin.downloads import download
from service.admin.uploads import receive_upload
from service.catalog.catalog import Catalog
from service.catalog.descriptions import Change, Description
from service.catalog.publisher import Publisher
from service.codecs.json_text import parse_document
from service.core.errors import Invalid, quote
from service.http.access import Access
from service.http.bodies import check_headers, chunks, read_body
from service.http.requester import Requester

_CONTROL_BODY_BYTES = 2**20
_ALIAS_EXAMPLES = '{"version": 3} or {"weights": {"3": 0.9, "4": 0.1}}'
_INHERITS_ASSETS = {None: None, "inherit": True, "null": False}

_Alias = Annotated[str, Path(examples=["live"])]
_Asset = Annotated[str | None, Query(description="The path of one asset, to send in place of the model.")]
_IfMatch = Annotated[str | None, Header(description="The model's ETag, or the version that the alias names.")]
_Body = TypeVar("_Body", bound=BaseModel)
_Tagged = TypeVar("_Tagged", Description, Change)


def permissions(access: Access) -> tuple[list[Any], list[Any]]:
    """The dependencies of a route that reads models, and of one that changes them."""

    async def may_read(request: Request) -> None:
        access.require_predict(dict(request.scope["headers"]))

    async def may_change(request: Request) -> None:
        access.require_change(Requester.of(request.scope))

    return [Depends(may_read)], [Depends(may_change)]


def model_routes(catalog: Catalog, publisher: Publisher, access: Access, max_upload_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["models"], responses=schemas.ERRORS)

    async def may_download(request: Request) -> None:
        access.require_admin(Requester.of(request.scope))

    reading, changing = permissions(access)

    @router.get("", dependencies=reading)
    async def list_models() -> schemas.ModelList:
        return schemas.ModelList(models=catalog.models())

    @router.post(
        "/{name}",
        status_code=201,
        dependencies=changing,
        openapi_extra=schemas.UPLOAD,
        responses={200: {"model": Description, "description": "The newest version already is this upload"}},
    )
    async def upload(name: schemas.Name, request: Request, response: Response) -> Description:
        """Makes a new version from an ONNX file, and answers once that version answers predictions."""
        headers = dict(request.scope["headers"])
        check_headers(headers, max_upload_bytes, "max_upload_mb")
        intent = await publisher.intend(name, *_upload_query(request))
        async with publisher.staging() as staging:
            body = chunks(request.scope, request.receive, max_upload_bytes, "max_upload_mb")
            files = await receive_upload(body, headers.get(b"content-type", b""), staging)
            description, is_new = await publisher.publish(intent, files)
        response.status_code = 201 if is_new else 200
        response.headers["Location"] = f"{request.scope['root_path']}/models/{name}:{description.version}"
        return _tagged(description, response)

    @router.get("/{ref}", dependencies=reading)
    async def describe(ref: schemas.Ref, request: Request, response: Response) -> Description:
        description = await catalog.describe(ref)
        if (description.edits or description.has_samples) and not access.is_admin(Requester.of(request.scope)):
            description.hide_private()
        return _tagged(description, response)

    @router.get(
        "/{ref}/file",
        dependencies=[Depends(may_download)],
        response_class=Response,
        responses={200: {"content": {"application/octet-stream": {}, "application/zip": {}}}},
    )
    async def download_file(ref: schemas.Ref, asset: _Asset = None) -> Response:
        """The uploaded bytes, unchanged; with external weights or assets, a zip of the model's folder."""
        return download(await catalog.files(ref, asset), asset)

    @router.patch("/{name}", dependencies=changing, openapi_extra=schemas.PATCH)
    async def change_settings(name: schemas.Name, request: Request, response: Response) -> Description:
        """Null gives a setting back to its default. A version's setting, such as `batching`, makes a new version."""
        return _tagged(await catalog.configure(name, await _json_object(request)), response)

    @router.put("/{name}/aliases/{alias}", dependencies=changing, openapi_extra=schemas.ALIAS)
    async def set_alias(
        name: schemas.Name, alias: _Alias, request: Request, response: Response, if_match: _IfMatch = None
    ) -> Change:
        """On `live`, this is a promotion, a rollback or a canary."""
        weights = (await json_body(request, schemas.AliasBody, "alias", _ALIAS_EXAMPLES)).as_weights
        return _tagged(await catalog.set_alias(name, alias, weights, if_match), response)

    @router.post("/{name}/aliases/{alias}/check", dependencies=changing, openapi_extra=schemas.ALIAS)
    async def check_alias(name: schemas.Name, alias: _Alias, request: Request) -> Change:
        """What setting the alias would break, cancel or delete, or its refusal. It changes nothing."""
        weights = (await json_body(request, schemas.AliasBody, "alias", _ALIAS_EXAMPLES)).as_weights
        return await catalog.preview_alias(name, alias, weights)

    @router.delete("/{name}/aliases/{alias}", dependencies=changing)
    async def delete_alias(name: schemas.Name, alias: _Alias, response: Response, if_match: _IfMatch = None) -> Change:
        return _tagged(await catalog.delete_alias(name, alias, if_match), response)

    @router.delete("/{ref}", dependencies=changing)
    async def delete(
        ref: schemas.Ref,
        response: Response,
        everything: Annotated[bool, Query(alias="all")] = False,
        if_match: Annotated[str | None, Header(description="The model's ETag.")] = None,
    ) -> Change:
        """NAME:VERSION deletes one version. A bare name with `all=true` deletes the whole model."""
        return _tagged(await catalog.delete(ref, everything, if_match), response)

    return router


def _tagged(reply: _Tagged, response: Response) -> _Tagged:
    response.headers["ETag"] = reply.etag
    return reply


def _upload_query(request: Request) -> tuple[dict[str, Any], bool | None, bool, bool | None]:
    """Returns the settings, `activate`, and whether to inherit samples and assets. None means not stated."""
    settings: dict[str, Any] = {}
    for key, text in request.query_params.multi_items():
        if key in settings and key not in ("gpus", "state", "columns"):
            raise Invalid("invalid_request", f"the query gives {quote(key)} twice; keep one of the two")
        settings[key] = f"{settings[key]},{text}" if key in settings else text
    activate = settings.pop("activate", None)
    try:
        is_activated = None if activate is None else TypeAdapter(bool).validate_python(activate)
    except ValidationError:
        raise Invalid("invalid_request", f"`activate` cannot be {quote(activate)}; use true or false") from None
    if (samples := settings.pop("samples", None)) not in (None, "null"):
        raise Invalid(
            "invalid_request",
            f"`samples` in the query cannot be {quote(samples)}; send them as -F samples=@inputs.npz, "
            "or say null to inherit none",
        )
    if (assets := settings.pop("assets", None)) not in _INHERITS_ASSETS:
        raise Invalid(
            "invalid_request",
            f"`assets` in the query cannot be {quote(assets)}; send each as -F assets=@tokenizer.json, "
            "or say inherit for the live version's, or null for none",
        )
    values = {key: None if text == "null" else text for key, text in settings.items()}
    return values, is_activated, samples is None, _INHERITS_ASSETS[assets]


async def _json_object(request: Request) -> dict[str, Any]:
    # Read here and not by FastAPI, which would refuse the Content-Type of a plain `curl -d`.
    check_headers(dict(request.scope["headers"]), _CONTROL_BODY_BYTES, None)
    document = parse_document(await read_body(request.scope, request.receive, _CONTROL_BODY_BYTES))
    if not isinstance(document, dict):
        raise Invalid("invalid_request", "the body is not a JSON object; send one, as /docs shows")
    return document


async def json_body(request: Request, form: type[_Body], what: str, example: str) -> _Body:
    try:
        return form.model_validate(await _json_object(request))
    except ValidationError as error:
        first = error.errors()[0]
        where = f" at {quote('.'.join(map(str, first['loc'])))}" if first["loc"] else ""
        raise Invalid(
            "invalid_request",
            f"the {what} is not valid{where} ({first['msg'].removeprefix('Value error, ')}); send {example}",
        ) from None
