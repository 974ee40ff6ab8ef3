"""What the HTTP routes of predictions share. They stand outside FastAPI, which costs more than a small model's run."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from urllib.parse import parse_qsl

from service.codecs.sequence import SequenceStep
from service.core.errors import CALLER_GONE, CallerGone, ServiceError, WrongMethod, quote, shut_down
from service.http.access import Access
from service.http.bodies import declared_length
from service.http.errors import Headers, Reply, failure_reply
from service.http.sites import RequestHeaders
from service.inference.call import LONGEST_FIELD, Call, Prediction
from service.inference.inference import Inference
from service.inference.turn_order import Sender


@dataclass(slots=True, frozen=True)
class Head:
    """A request's line and headers. Requests with identical ones may share one instance."""

    route: "Route"
    method: str
    # Without the server's root path.
    path: str
    query: bytes
    headers: RequestHeaders
    wants_timing: bool


def asks_for_timing(query: bytes) -> bool:
    return b"timing" in query and ("timing", "true") in parse_qsl(query.lower().decode("latin-1"))


class HttpCall(Call[Reply]):
    head: Head
    # Empty until it has arrived whole, and again once it is parsed.
    body = b""
    # Set while the body is still to come. Given the size limit, it yields the body's chunks.
    chunks: Callable[[int], AsyncIterator[bytes]] | None = None
    # For a pipelined request: the earliest time at which it may have arrived.
    pipelined_since: float | None = None

    @property
    def path(self) -> str:
        return self.head.path[:LONGEST_FIELD]

    def span_attributes(self) -> dict[str, str | int]:
        return {
            "http.request.method": self.head.method,
            "url.path": self.path,
            "http.response.status_code": self.status,
        }

    def own_headers(self) -> Headers:
        """The reply's headers that no other call shares."""
        head = self.head
        headers = [(name.encode(), value.encode()) for name, value in self.added_headers(head.wants_timing)]
        return headers + head.route.access.sites.timing_headers(head.headers) if head.wants_timing else headers

    def header(self, name: bytes) -> bytes | None:
        return self.head.headers.get(name)

    def sender(self) -> Sender:
        key = self.head.route.access.key_of(self.head.headers)
        return Sender(key, self.pipelined_since or self.started, self.is_gone)

    def refusal(self, error: Exception) -> Reply:
        if isinstance(error, CallerGone):
            reply = Reply(CALLER_GONE, [], b"")
        else:
            head = self.head
            reply = failure_reply(error, head.headers.get(b"x-request-id"), path=self.path, **self.log_fields)
            reply = head.route.restate_error(reply)
        if reply.status == 405:
            reply.headers.append((b"allow", b"POST"))
        self.status = reply.status
        return reply


class Route(ABC):
    def __init__(self, inference: Inference, access: Access, body_limit: int) -> None:
        self.inference, self.access, self.body_limit = inference, access, body_limit

    @abstractmethod
    def serves(self, path: str) -> bool: ...

    @abstractmethod
    def _check_headers(self, headers: RequestHeaders) -> bool:
        """Raises if the headers are unacceptable. Returns whether `parse` can take a small body as it is."""

    @abstractmethod
    def parse(self, call: HttpCall) -> Prediction[Reply]:
        """Parses a small body that has arrived whole. The headers must have passed `is_plain`."""

    @abstractmethod
    async def _read(self, call: HttpCall) -> Prediction[Reply]:
        """Receives and parses a body of any size. The headers have been checked."""

    @abstractmethod
    def _shed(self, call: HttpCall) -> None:
        """Raises Unavailable if the model is clear without parsing, and its queue is full."""

    @abstractmethod
    def _refused_turn(self, call: HttpCall) -> tuple[str | None, SequenceStep] | None:
        """Returns the model and sequence step of an unreadable request, if they can be found."""

    def restate_error(self, reply: Reply) -> Reply:
        """Returns an error's reply in the form that this route's clients read."""
        return reply

    def is_plain(self, headers: RequestHeaders) -> bool | None:
        """Whether `parse` can take a small body under these headers. None if they refuse the request."""
        try:
            self.access.require_predict(headers)
            return self._check_headers(headers)
        except ServiceError:
            return None

    def may_buffer(self, headers: RequestHeaders, query: bytes, length: int) -> bool:
        """Whether nothing could refuse the request before a body of this length has arrived."""
        in_flight = self.inference.in_flight
        return (
            length <= in_flight.limit // 2 - in_flight.used
            and time.perf_counter() >= self.inference.shedding.until
            and b"timeout_ms" not in query
            and self.is_plain(headers) is not None
        )

    def echoed_headers(self, headers: RequestHeaders) -> Headers:
        """Returns the reply headers that depend on the request's: its id and CORS."""
        fields = self.access.sites.cors_headers(headers)
        return fields if (identity := headers.get(b"x-request-id")) is None else [(b"x-request-id", identity), *fields]

    def refuse_if_full(self, call: HttpCall) -> bool:
        """Returns whether it refused the request, which must be one that `parse` could take, and not a turn."""
        try:
            self._shed(call)
        except Exception as error:
            self.inference.refuse(call, error)
            call.body = b""
            return True
        return False

    async def read_and_submit(self, call: HttpCall) -> None:
        """Hands the call to `Inference`, whatever goes wrong."""
        head, is_admitted = call.head, False
        try:
            if head.method != "POST":
                raise WrongMethod(
                    "method_not_allowed", f"{quote(head.path)} takes only POST; send the inputs as its body"
                )
            self.access.require_predict(head.headers)
            is_admitted = True
            self._check_headers(head.headers)
            prediction = await self._read(call)
        except asyncio.CancelledError:
            self.inference.refuse(call, shut_down())
        except Exception as error:
            self.inference.refuse(call, error, self._refused_turn(call) if is_admitted else None)
        else:
            self.inference.submit([prediction])
        call.body = b""

    async def _receive_body(self, call: HttpCall) -> None:
        in_flight = self.inference.in_flight
        if call.chunks is not None:
            # Only bytes that have arrived are counted, since a client can declare any length at no cost.
            in_flight.require_room(0, declared_length(call.head.headers))
            parts = []
            async for chunk in call.chunks(self.body_limit):
                in_flight.hold(call, call.held + len(chunk))
                parts.append(chunk)
            call.body = b"".join(parts)
        in_flight.hold(call, len(call.body))
