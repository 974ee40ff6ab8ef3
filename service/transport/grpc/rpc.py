"""One call. Every method takes a stream of bytes, which on the wire is the same as a unary request.

A handler can then check the key before the message is read.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from service.core.errors import Unavailable, Unreadable
from service.http.requester import Requester
from service.http.sites import RequestHeaders
from service.http.socket_owner import Address
from service.transport.grpc.statuses import Refusal

_REQUEST_ID = "x-request-id"


class Rpc:
    # Set if it had to wait for the server's start.
    waited_since: float | None = None
    # Trailing metadata that its method has added.
    trailers: Sequence[tuple[str, str]] = ()

    def __init__(self, path: str, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        self.path = path
        self.context = context
        # grpc does not show the authority. No web page can speak gRPC, so a foreign name would be no danger.
        self.headers: RequestHeaders = {b"host": b"localhost"}
        for key, value in context.invocation_metadata() or ():
            if isinstance(value, str):
                self.headers[key.encode()] = value.encode(errors="replace")

    def requester(self, server_address: str) -> Requester:
        # Such as `ipv6:%5B::1%5D:50000`.
        peer = unquote(self.context.peer()).partition(":")[2]
        return Requester(self.headers, "2", _address(peer), _address(server_address))

    async def next_message(self) -> bytes | None:
        """Returns the next message, or None once the caller has sent its last."""
        message = await self.context.read()
        return message if isinstance(message, bytes) else None

    async def only_message(self) -> bytes:
        if (message := await self.next_message()) is None:
            raise Unreadable("invalid_request", "the call ended before its message came; send one, within the deadline")
        return message

    def refusal(self, failure: Exception, **context: object) -> Refusal:
        if isinstance(failure, Refusal):
            return failure
        return Refusal(failure, self.headers.get(_REQUEST_ID.encode()), path=self.path[:300], **context)


def _address(text: str) -> Address | None:
    host, _, port = text.rpartition(":")
    return (host.strip("[]"), int(port)) if host else None


# It returns its only response, or else writes a stream of them.
Method = Callable[[Rpc], Awaitable[bytes | None]]


def served(path: str, method: Method, streams: bool = False) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """A returned response goes out together with the headers and the status, which saves grpc a write."""

    async def serve(_: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes | None:
        rpc = Rpc(path, context)
        request_id = rpc.headers.get(_REQUEST_ID.encode())
        trailers = () if request_id is None else ((_REQUEST_ID, request_id.decode("ascii", "ignore")),)
        try:
            response = await method(rpc)
        except grpc.aio.BaseError:
            # The caller left while its reply was being written.
            return None
        except Exception as failure:
            refusal = rpc.refusal(failure)
            refusal.__traceback__ = None
        else:
            if trailers or rpc.trailers:
                context.set_trailing_metadata((*trailers, *rpc.trailers))
            return response
        try:
            # With only its status set, a unary call would get an empty response too.
            await context.abort(
                refusal.status, refusal.message, (*trailers, *rpc.trailers, ("error-code", refusal.code))
            )
        finally:
            # The call keeps the exception that this raises, whose traceback would keep the call.
            del _, context, rpc, refusal

    return (grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler)(serve)


def parsed(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise Unreadable(
            "invalid_request", f"the message is not a {kind.__name__}; send one in protobuf's binary form"
        ) from None


def shutting_down() -> Unavailable:
    return Unavailable("not_ready", "the server is shutting down; connect again, and send what was not answered")
