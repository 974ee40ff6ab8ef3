"""Failures as HTTP replies. This is the only place that gives an error its status."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import orjson

from service.core import errors, logs
from service.core.errors import ServiceError

_LINES_PER_SECOND = 50

Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")
# Their messages may quote a caller's inputs, as onnxruntime's own errors do. Only the caller gets those.
_QUOTING_INPUTS = frozenset(
    {
        *("invalid_json", "invalid_request", "invalid_value", "invalid_table", "invalid_image", "missing_input"),
        *("run_failed", "invalid_samples", "samples_failed", "breaking_change", "device_unavailable"),
        *("invalid_edit", "answers_changed"),
    }
)
_EXTRA_HEADERS = {401: (b"www-authenticate", b"Bearer"), 503: (b"retry-after", b"1")}


class FailureLog:
    """Limits the lines for refused requests, which under overload would cost more than the refusals."""

    def __init__(self) -> None:
        # In this second, by status and code.
        self._counts = Counter[tuple[int, str]]()

    def admits(self, status: int, code: str) -> bool:
        if not self._counts:
            asyncio.get_running_loop().call_later(1, self._sum_up)
        self._counts[status, code] += 1
        return self._counts[status, code] <= _LINES_PER_SECOND

    def _sum_up(self) -> None:
        for (status, code), count in self._counts.items():
            if count > _LINES_PER_SECOND:
                log = logs.warning if status >= 500 else logs.info
                log("more requests failed", status=status, code=code, count=count - _LINES_PER_SECOND)
        self._counts.clear()


_failure_log = FailureLog()


@dataclass(slots=True)
class Reply:
    status: int
    headers: Headers
    body: bytes


def error_body(code: str, message: str) -> bytes:
    # A message may quote a lone surrogate from a request, which UTF-8 cannot hold.
    return orjson.dumps({"error": message.encode(errors="backslashreplace").decode(), "code": code})


def failure_reply(failure: Exception, request_id: bytes | None, **context: object) -> Reply:
    """Logs the failure and returns its reply."""
    error = errors.as_service_error(failure) if isinstance(failure, OSError) else failure
    context["request_id"] = None if request_id is None else request_id.decode(errors="backslashreplace")
    if not isinstance(error, ServiceError):
        logs.error("request failed", failure, status=500, **context)
        apology = "the server hit a bug; its log has the details, which are worth reporting"
        return Reply(500, [JSON_TYPE], error_body("internal_error", apology))
    status = errors.status_of(error)
    # A request with an id is always logged, so that it can be looked up. Only 503s are too frequent for that.
    if (request_id is not None and status != 503) or _failure_log.admits(status, error.code):
        log = logs.warning if status >= 500 else logs.info
        message = None if error.code in _QUOTING_INPUTS else error.message
        log("request failed", status=status, code=error.code, error=message, **context)
    headers = [JSON_TYPE, _EXTRA_HEADERS[status]] if status in _EXTRA_HEADERS else [JSON_TYPE]
    return Reply(status, headers, error_body(error.code, error.message))
