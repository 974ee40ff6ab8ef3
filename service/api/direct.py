"""What the HTTP routes of predictions share. They stand outside FastAPI, which costs more than a small model's run."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from service.api.access import Access
from service.api.bodies import declared_length
from service.api.errors import Reply, failure_reply
from service.api.handler import CALLER_GONE, Caller, Handler
from service.api.sites import RequestHeaders
from service.errors import WrongMethod, quote
from service.serving.batcher import CallerGone
from service.serving.predictor import Call


@dataclass(slots=True)
class HttpRequest(Caller):
    method: str
    # Without the server's root path.
    path: str
    query: bytes
    headers: RequestHeaders
    # The body if it is at hand, or its chunks, given the limit.
    body: bytes | Callable[[int], AsyncIterator[bytes]]


class DirectRoute(ABC):
    def __init__(self, handler: Handler, access: Access) -> None:
        self.handler = handler
        self.access = access

    @abstractmethod
    def serves(self, path: str) -> bool: ...

    @abstractmethod
    async def _predict(self, call: Call, http: HttpRequest) -> Reply: ...

    async def reply(self, http: HttpRequest) -> Reply:
        """With all its headers."""
        request_id = http.headers.get(b"x-request-id")
        call = self.handler.begin()
        try:
            if http.method != "POST":
                raise WrongMethod(
                    "method_not_allowed", f"{quote(http.path)} takes only POST; send the inputs as its body"
                )
            self.access.require_predict(http.headers)
            reply = await self._predict(call, http)
        except CallerGone as error:
            reply = Reply(CALLER_GONE, [], b"")
            error.__traceback__ = None
        except Exception as error:
            identity = {"model": call.model, "version": call.version} if call.version else {}
            reply = failure_reply(error, request_id, path=http.path[:300], **identity)
            if reply.status == 405:
                reply.headers.append((b"allow", b"POST"))
            # The traceback holds the request's tensors and its model, in a cycle.
            error.__traceback__ = None
        finally:
            self.handler.release(http)
        if reply.status == 503:
            await self.handler.shedding.take_turn()
        reply.headers.append((b"content-length", b"%d" % len(reply.body)))
        if request_id is not None:
            reply.headers.append((b"x-request-id", request_id))
        if self.access.sites.shares:
            reply.headers += self.access.sites.cors_headers(http.headers)
        call.meter.answered(reply.status, time.perf_counter() - call.started)
        return reply

    async def _gather(self, http: HttpRequest, chunks: Callable[[int], AsyncIterator[bytes]]) -> bytes:
        # Only what has arrived is held: a declared length costs its sender nothing.
        self.handler.allowance.require_room(0, declared_length(http.headers))
        parts = []
        async for chunk in chunks(self.handler.body_limit):
            self.handler.hold(http, http.held + len(chunk))
            parts.append(chunk)
        return b"".join(parts)
