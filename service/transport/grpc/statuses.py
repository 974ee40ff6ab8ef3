"""Failures as gRPC statuses. Each follows from the HTTP status, which also labels the logs and the metrics."""

from enum import IntEnum
from urllib.parse import quote

import orjson

from service.http.errors import failure_reply


class Status(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_BY_HTTP_STATUS = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    404: Status.NOT_FOUND,
    408: Status.DEADLINE_EXCEEDED,
    409: Status.FAILED_PRECONDITION,
    413: Status.RESOURCE_EXHAUSTED,
    422: Status.INVALID_ARGUMENT,
    503: Status.UNAVAILABLE,
    504: Status.DEADLINE_EXCEEDED,
    507: Status.RESOURCE_EXHAUSTED,
}
_BY_CODE = {"extension_not_supported": Status.UNIMPLEMENTED, "route_not_found": Status.UNIMPLEMENTED}
# Clients drop a status whose metadata is over 8 KB, and escaping may triple a message.
_LONGEST_MESSAGE_BYTES = 2000
_UNESCAPED = bytes(byte for byte in range(0x20, 0x7F) if byte != ord("%"))


class Refusal(Exception):
    """A failure in the form that is sent to the caller. Creating one logs the failure."""

    def __init__(self, failure: Exception, request_id: bytes | None, **context: object) -> None:
        reply = failure_reply(failure, request_id, **context)
        # The traceback holds the request's tensors and its model, in a cycle.
        failure.__traceback__ = None
        body = orjson.loads(reply.body)
        self.http_status = reply.status
        self.code: str = body["code"]
        self.message: str = body["error"].encode()[:_LONGEST_MESSAGE_BYTES].decode(errors="ignore")
        self.status = _BY_CODE.get(self.code) or _BY_HTTP_STATUS.get(reply.status, Status.INTERNAL)

    def fields(self) -> list[tuple[bytes, bytes]]:
        return status_fields(self.status, self.code, self.message)


def status_fields(status: Status, code: str, message: str) -> list[tuple[bytes, bytes]]:
    """Returns the trailing metadata of a call that failed."""
    escaped = quote(message.strip(), _UNESCAPED).encode()
    return [(b"grpc-status", b"%d" % status), (b"grpc-message", escaped), (b"error-code", code.encode())]
