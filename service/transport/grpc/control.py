"""The methods besides inference. Each answers with a plain object that has its response's field names."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.json_format import ParseDict

from service.catalog.repository import Repository
from service.codecs.oip.load_request import wants_dependents
from service.codecs.oip.schema import message
from service.core.errors import Invalid, quote
from service.http.access import Access
from service.http.bodies import Limit
from service.inference.in_flight import InFlightBytes
from service.protocols.oip.facts import Facts, not_built
from service.transport.grpc.codec import plain
from service.transport.grpc.rpc import PUBLIC_MESSAGE, SMALL_MESSAGE, Method, Rpc, parsed

_Fields = dict[str, Any]
_Answer = Callable[[Any], Awaitable[_Fields]]
_Guard = Callable[[Rpc], None]

_NOT_BUILT = {
    **{
        f"{kind}SharedMemory{verb}": f"{kind.lower()}_shared_memory"
        for kind in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
    "TraceSetting": "trace",
    "LogSettings": "logging",
}


def control_methods(
    facts: Facts, repository: Repository, access: Access, in_flight: InFlightBytes, load_limit: Limit
) -> dict[str, Method]:
    methods = {name: _refusing(extension) for name, extension in _NOT_BUILT.items()}

    def method(name: str, guard: _Guard | None, limit: Limit = SMALL_MESSAGE) -> Callable[[_Answer], None]:
        return lambda answer: methods.update({name: _unary(name, guard, limit, answer)})

    def may_see(rpc: Rpc) -> None:
        access.require_site(rpc.headers)

    def may_read(rpc: Rpc) -> None:
        access.require_predict(rpc.headers)

    def may_change(rpc: Rpc) -> None:
        access.require_change(rpc.requester())

    @method("ServerLive", None, PUBLIC_MESSAGE)
    async def server_live(_: Any) -> _Fields:
        return {"live": True}

    @method("ServerReady", None, PUBLIC_MESSAGE)
    async def server_ready(_: Any) -> _Fields:
        return {"ready": facts.why_not_ready() is None}

    @method("ServerMetadata", may_see, PUBLIC_MESSAGE)
    async def server_metadata(_: Any) -> _Fields:
        return facts.metadata()

    @method("ModelReady", may_read)
    async def model_ready(request: Any) -> _Fields:
        return {"ready": await repository.is_ready(request.name, request.version)}

    @method("ModelMetadata", may_read)
    async def model_metadata(request: Any) -> _Fields:
        return await repository.metadata(request.name, request.version)

    @method("ModelConfig", may_read)
    async def model_config(request: Any) -> _Fields:
        return {"config": await repository.config(request.name, request.version)}

    @method("ModelStatistics", may_read)
    async def model_statistics(request: Any) -> _Fields:
        return await facts.statistics(request.name, request.version)

    @method("RepositoryIndex", may_read)
    async def repository_index(request: Any) -> _Fields:
        _require_no_repository_name(request)
        return {"models": await repository.index(request.ready)}

    async def load_model(rpc: Rpc) -> bytes:
        may_change(rpc)
        body = await rpc.only_message(load_limit)
        held = in_flight.resize(0, len(body))

        loading = asyncio.create_task(load(body))
        loading.add_done_callback(lambda _: in_flight.resize(held, 0))
        del body
        # Like an upload, a load continues if its caller disconnects.
        await asyncio.shield(loading)
        return b""

    async def load(body: bytes) -> None:
        name, config, files = await asyncio.to_thread(_read_load, body)
        del body
        await repository.load(name, config, files)

    methods["RepositoryModelLoad"] = load_model

    @method("RepositoryModelUnload", may_change)
    async def unload_model(request: Any) -> _Fields:
        _require_no_repository_name(request)
        await asyncio.shield(repository.unload(request.model_name, wants_dependents(plain(request.parameters))))
        return {}

    return methods


def _unary(name: str, guard: _Guard | None, limit: Limit, answer: _Answer) -> Method:
    request_kind, response_kind = message(f"{name}Request"), message(f"{name}Response")

    async def serve(rpc: Rpc) -> bytes:
        if guard is not None:
            guard(rpc)
        fields = await answer(parsed(request_kind, await rpc.only_message(limit)))
        response: bytes = ParseDict(fields, response_kind()).SerializeToString()
        return response

    return serve


def _refusing(extension: str) -> Method:
    async def refuse(_: Rpc) -> None:
        raise not_built(extension)

    return refuse


def _require_no_repository_name(request: Any) -> None:
    if name := request.repository_name:
        raise Invalid("invalid_request", f"there is no repository {quote(name)}; leave repository_name empty")


def _read_load(body: bytes) -> tuple[str, str | None, dict[str, bytes]]:
    """Returns the model's name, its configuration and its files."""
    request = parsed(message("RepositoryModelLoadRequest"), body)
    _require_no_repository_name(request)
    parameters = plain(request.parameters)
    config = parameters.pop("config", None)
    if not isinstance(config, str | None):
        raise Invalid("invalid_request", "the parameter 'config' is not text; send JSON as its string_param")
    for key, content in parameters.items():
        if not key.startswith("file:") or not isinstance(content, bytes):
            raise Invalid(
                "invalid_request",
                f"the parameter {quote(key)} is not a file; send 'config', or bytes such as 'file:1/model.onnx'",
            )
    return request.model_name, config, {key.removeprefix("file:"): content for key, content in parameters.items()}
