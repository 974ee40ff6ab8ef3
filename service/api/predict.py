"""POST /predict, outside FastAPI, whose routing would cost more than a small model's run."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from service.api.access import Access, RequestHeaders
from service.api.bodies import check_headers
from service.api.errors import JSON_TYPE, Reply, failure_reply
from service.api.formats import media_type_of, prefers_npz
from service.errors import Invalid, WrongMethod
from service.serving.batcher import CallerGone
from service.serving.execution import Answer
from service.serving.observer import Meter
from service.serving.predictor import Call, Predictor
from service.serving.sequences import Sequences
from service.tensors import Feeds, Signature, Value
from service.wire.npy import NPZ
from service.wire.outputs import encode_json, encode_npz, require_npz_outputs
from service.wire.request import PredictRequest, parse_request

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
    def __init__(
        self, predictor: Predictor, sequences: Sequences, access: Access, unattributed: Meter, max_body_bytes: int
    ) -> None:
        self._predictor = predictor
        self._sequences = sequences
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
        media_type = media_type_of(headers.get(b"content-type", b""))
        # A small npz may expand to a large one.
        is_large = len(body) > _LARGE_BODY_BYTES or media_type == NPZ
        raw = (body, media_type, http.query, self._limit)
        request = await asyncio.to_thread(parse_request, *raw) if is_large else parse_request(*raw)
        del body, raw
        if request.sequence is not None:
            return await self._take_turn(call, http, request, is_large)

        batcher = await self._predictor.lease(call, request.model, request.timeout_ms)
        signature = batcher.signature
        names = request.output_names(signature)
        if wants_npz := prefers_npz(headers.get(b"accept", b"")):
            require_npz_outputs(names, signature)
        try:
            feeds = (
                await asyncio.to_thread(_take_feeds, request, signature)
                if is_large
                else _take_feeds(request, signature)
            )
        except Invalid as error:
            if error.code == "missing_input" and batcher.settings.state:
                raise Invalid(
                    error.code, f"{error.message}, or send `sequence` for the server to keep the state"
                ) from None
            raise

        answer = await batcher.submit(feeds, names, call.started, request.timeout_ms, http.is_gone)
        encode = _npz_reply if wants_npz else _json_reply
        if sum(map(_count_values, answer.outputs)) > _LARGE_REPLY_VALUES:
            return await asyncio.to_thread(encode, call, names, answer)
        return encode(call, names, answer)

    async def _take_turn(self, call: Call, http: HttpRequest, request: PredictRequest, is_large: bool) -> Reply:
        """All of it is inside the turn, so that the state moves on only with a reply of 200."""
        step = request.sequence
        assert step is not None
        async with self._sequences.turn(call, request.model, step, request.timeout_ms, http.is_gone) as turn:
            signature = turn.signature
            names = request.output_names(signature)
            if wants_npz := prefers_npz(http.headers.get(b"accept", b"")):
                require_npz_outputs(names, signature)
            encode = _npz_reply if wants_npz else _json_reply
            # A stream may break off with no last chunk.
            if step.end and not step.start and signature.required and not request.has_inputs:
                return encode(call, (), Answer([], tuple(turn.batcher.pool.devices)), turn.number)
            feeds = (
                await asyncio.to_thread(_take_feeds, request, signature)
                if is_large
                else _take_feeds(request, signature)
            )
            answer = await turn.run(feeds, names, call.started, request.timeout_ms, http.is_gone)
            if sum(map(_count_values, answer.outputs)) > _LARGE_REPLY_VALUES:
                return await asyncio.to_thread(encode, call, names, answer, turn.number)
            return encode(call, names, answer, turn.number)


def _take_feeds(request: PredictRequest, signature: Signature) -> Feeds:
    feeds = request.feeds(signature)
    # Parsed JSON is many times the size of its tensors, and must not wait in the queue with them.
    request.inputs = None
    return feeds


def _json_reply(call: Call, names: tuple[str, ...], answer: Answer, turn: int | None = None) -> Reply:
    envelope: dict[str, Any] = {"model": call.model, "version": call.version, "device": ",".join(answer.devices)}
    if answer.fallback is not None:
        envelope["fallback_reason"] = answer.fallback.reason
    if turn is not None:
        envelope["turn"] = turn
    return Reply(200, [JSON_TYPE], encode_json(envelope, dict(zip(names, answer.outputs, strict=True))))


def _npz_reply(call: Call, names: tuple[str, ...], answer: Answer, turn: int | None = None) -> Reply:
    headers = [
        (b"content-type", NPZ.encode()),
        (b"x-model", call.model.encode()),
        (b"x-model-version", b"%d" % call.version),
        (b"x-device", ",".join(answer.devices).encode()),
    ]
    if answer.fallback is not None:
        headers.append((b"x-fallback-reason", answer.fallback.reason.encode("unicode_escape")))
    if turn is not None:
        headers.append((b"x-sequence-turn", b"%d" % turn))
    return Reply(200, headers, encode_npz(dict(zip(names, answer.outputs, strict=True))))


def _count_values(output: Value) -> int:
    if type(output) is not list:
        return getattr(output, "size", 0)
    # The first item stands for all, which spares a walk over one map for each row.
    return len(output) * (len(output[0]) if type(output[0]) is dict else output[0].size) if output else 0
