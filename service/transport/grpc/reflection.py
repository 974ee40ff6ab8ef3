"""gRPC's server reflection, which gives tools such as grpcurl the messages. It needs the key for predictions."""

import asyncio
from typing import Any

from service.codecs.oip.schema import FILES, REFLECTION_PACKAGE, file_declaring, message
from service.core.errors import quote
from service.http.access import Access
from service.transport.grpc.rpc import SMALL_MESSAGE, Method, Rpc, parsed, shutting_down
from service.transport.grpc.statuses import Status

_Request, _Response = (message(f"ServerReflection{side}", REFLECTION_PACKAGE) for side in ("Request", "Response"))
_SERVICES = [{"name": f"{file.package}.{service.name}"} for file in FILES.values() for service in file.service]


def reflection_methods(access: Access, closing: asyncio.Event) -> dict[str, Method]:
    async def answer_all(rpc: Rpc) -> None:
        while (body := await rpc.next_message(SMALL_MESSAGE)) is not None:
            request = parsed(_Request, body)
            response = _Response(valid_host=request.host, original_request=request, **_answer(request))
            await rpc.write(response.SerializeToString())

    async def reflect(rpc: Rpc) -> None:
        access.require_predict(rpc.headers)
        answering = asyncio.create_task(answer_all(rpc))
        closed = asyncio.create_task(closing.wait())
        closed.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            closed.cancel()
        if answering.cancelled():
            raise shutting_down()
        answering.result()

    # The two versions differ only in their names.
    return {f"/{REFLECTION_PACKAGE}{stage}.ServerReflection/ServerReflectionInfo": reflect for stage in ("", "alpha")}


def _answer(request: Any) -> dict[str, Any]:
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": _SERVICES}}
        case "file_by_filename" if request.file_by_filename in FILES:
            return _file_response(request.file_by_filename)
        case "file_containing_symbol" if name := file_declaring(request.file_containing_symbol):
            return _file_response(name)
        case "all_extension_numbers_of_type" if file_declaring(name := request.all_extension_numbers_of_type):
            return {"all_extension_numbers_response": {"base_type_name": name}}
        case None:
            status, reason = Status.INVALID_ARGUMENT, "the request asks nothing; set a field such as list_services"
        case question:
            asked = quote(str(getattr(request, question)))
            status, reason = Status.NOT_FOUND, f"the server does not know {asked}; begin with list_services"
    return {"error_response": {"error_code": status, "error_message": reason}}


def _file_response(name: str) -> dict[str, Any]:
    files = [FILES[each].SerializeToString() for each in dict.fromkeys(_with_imports(name))]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _with_imports(name: str) -> list[str]:
    return [name, *(each for imported in FILES[name].dependency for each in _with_imports(imported))]
