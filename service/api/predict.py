"""POST /predict, outside FastAPI, whose routing would cost more than a small model's run."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from service.api.access import Access, RequestHeaders
from service.api.bodies import check_headers
from service.api.errors import JSON_TYPE, Reply, failure_reply
from service.errors import NotAcceptable, WrongMethod
from service.serving.batcher import CallerGone
from service.serving.execution import Answer
from service.serving.observer import Meter
from service.serving.predictor import Call, Predictor
from service.tensors import Value
from service.wire.npy import NPY, NPZ
from service.wire.outputs import encode_json, encode_npz, require_npz_outputs
from service.wire.request import parse_request

# Past these, converting takes long enough to be worth a thread, so that small requests can pass.
_LARGE_BODY_BYTES = 2**17
_LARGE_REPLY_VALUES = 2**16
# nginx's status for a caller that left; it appears only in metrics.
_CALLER_GONE = 499


@dataclass(slots=True)
class HttpRequest:
    method: str
    query: bytes
    headers: RequestHeaders
    # The body if it is at hand, or how to read it, given the limit.
    body: bytes | Callable[[int], Awaitable[bytes]]
    is_gone: Callable[[], bool]


class PredictRoute:
    def __init__(self, predictor: Predictor, access: Access, unattributed: Meter, max_body_bytes: int) -> None:
        self._predictor = predictor
        self._access = access
        self._unattributed = unattributed
        self._limit = max_body_bytes

    async def reply(self, http: HttpRequest) -> Reply:
        """With all its headers."""
        request_id = http.headers.get(b"x-request-id")
        call = Call(time.perf_counter(), self._unattributed)
        try:
            reply = await self._predict(call, http)
        except CallerGone:
            reply = Reply(_CALLER_GONE, [], b"")
        except Exception as error:
            identity = {"model": call.model, "version": call.version} if call.version else {}
            reply = failure_reply(error, request_id, path="/predict", **identity)
            if reply.status == 405:
                reply.headers.append((b"allow", b"POST"))
            # The traceback holds the request's tensors and its model, in a cycle.
            error.__traceback__ = None
        reply.headers.append((b"content-length", b"%d" % len(reply.body)))
        if request_id is not None:
            reply.headers.append((b"x-request-id", request_id))
        call.meter.answered(reply.status, time.perf_counter() - call.started)
        return reply

    async def _predict(self, call: Call, http: HttpRequest) -> Reply:
        headers = http.headers
        if http.method != "POST":
            raise WrongMethod("method_not_allowed", "/predict takes only POST; send the inputs as its body")
        self._access.require_predict(headers)
        check_headers(headers, self._limit, "max_body_mb")
        body = http.body if isinstance(http.body, bytes) else await http.body(self._limit)
        media_type = _media_type(headers.get(b"content-type", b""))
        # A small npz may expand to a large one.
        is_large = len(body) > _LARGE_BODY_BYTES or media_type == NPZ
        raw = (body, media_type, http.query, self._limit)
        request = await asyncio.to_thread(parse_request, *raw) if is_large else parse_request(*raw)

        batcher = await self._predictor.lease(call, request.model, request.timeout_ms)
        signature = batcher.verdict.signature
        names = request.output_names(signature)
        if wants_npz := _prefers_npz(headers.get(b"accept", b"")):
            require_npz_outputs(names, signature)
        feeds = await asyncio.to_thread(request.feeds, signature) if is_large else request.feeds(signature)
        timeout_ms = request.timeout_ms
        # Parsed JSON is many times the size of its tensors, and must not wait in the queue with them.
        del body, raw, request

        answer = await batcher.submit(feeds, names, call.started, timeout_ms, http.is_gone)
        encode = _npz_reply if wants_npz else _json_reply
        if sum(map(_count_values, answer.outputs)) > _LARGE_REPLY_VALUES:
            return await asyncio.to_thread(encode, call, names, answer)
        return encode(call, names, answer)


def _json_reply(call: Call, names: tuple[str, ...], answer: Answer) -> Reply:
    envelope: dict[str, Any] = {"model": call.model, "version": call.version, "device": ",".join(answer.devices)}
    if answer.fallback is not None:
        envelope["fallback_reason"] = answer.fallback.reason
    return Reply(200, [JSON_TYPE], encode_json(envelope, dict(zip(names, answer.outputs, strict=True))))


def _npz_reply(call: Call, names: tuple[str, ...], answer: Answer) -> Reply:
    headers = [
        (b"content-type", NPZ.encode()),
        (b"x-model", call.model.encode()),
        (b"x-model-version", b"%d" % call.version),
        (b"x-device", ",".join(answer.devices).encode()),
    ]
    if answer.fallback is not None:
        headers.append((b"x-fallback-reason", answer.fallback.reason.encode("unicode_escape")))
    return Reply(200, headers, encode_npz(dict(zip(names, answer.outputs, strict=True))))


def _count_values(output: Value) -> int:
    if type(output) is not list:
        return getattr(output, "size", 0)
    # The first item stands for all, which spares a walk over one map for each row.
    return len(output) * (len(output[0]) if type(output[0]) is dict else output[0].size) if output else 0


@lru_cache(maxsize=64)
def _media_type(content_type: bytes) -> str:
    return content_type.partition(b";")[0].strip().lower().decode("latin-1")


@lru_cache(maxsize=64)
def _prefers_npz(accept: bytes) -> bool:
    quality: dict[str, float] = {}
    for offer in accept.lower().split(b","):
        _, _, weight = offer.replace(b" ", b"").partition(b";q=")
        quality[_media_type(offer)] = float(weight) if weight.replace(b".", b"", 1).isdigit() else 1
    if quality.keys() == {NPY}:
        raise NotAcceptable("not_acceptable", f"npy cannot hold named outputs; send `Accept: {NPZ}`, or ask for JSON")
    return quality.get(NPZ, 0) > 0 and quality[NPZ] >= quality.get("application/json", 0)
