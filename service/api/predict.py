"""POST /predict, outside FastAPI, whose routing would cost more than a small model's run."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from service.api.access import Access
from service.api.allowance import PIECE_BYTES, Allowance
from service.api.bodies import check_headers, declared_length
from service.api.errors import JSON_TYPE, Reply, failure_reply
from service.api.formats import media_type_of, prefers_npz
from service.api.shedding import Shedding
from service.api.sites import RequestHeaders
from service.config import Config, mebibytes
from service.errors import Invalid, Unavailable, WrongMethod
from service.serving.batcher import CallerGone, deadline_passed
from service.serving.execution import Answer
from service.serving.observer import Meter
from service.serving.predictor import Call, Predictor
from service.serving.sequences import Sequences
from service.tensors import Feeds, Signature
from service.wire.glance import glance, glanced_timeout
from service.wire.limits import output_bytes, output_too_large
from service.wire.npy import NPZ
from service.wire.outputs import encode_json, encode_npz, require_npz_outputs
from service.wire.request import PredictRequest, parse_request, parsed_bytes

_Result = TypeVar("_Result")

# Past this, converting takes long enough to be worth a thread, so that small requests can pass.
_LARGE_BODY_BYTES = 2**17
# Parsing holds the interpreter's lock, so more at once would cost memory and gain nothing.
_PARSES_AT_ONCE = 2
# nginx's status for a caller that left; it appears only in metrics.
_CALLER_GONE = 499


@dataclass(slots=True)
class HttpRequest:
    method: str
    query: bytes
    headers: RequestHeaders
    # The body if it is at hand, or its chunks, given the limit.
    body: bytes | Callable[[int], AsyncIterator[bytes]]
    is_gone: Callable[[], bool]
    # Its share of the allowance.
    held: int = 0


class PredictRoute:
    def __init__(
        self, predictor: Predictor, sequences: Sequences, access: Access, unattributed: Meter, config: Config
    ) -> None:
        self.access = access
        self.allowance = Allowance(mebibytes(config.max_queued_mb))
        self._predictor = predictor
        self._sequences = sequences
        self._unattributed = unattributed
        self._limit = mebibytes(config.max_body_mb)
        self._output_limit = mebibytes(config.max_output_mb)
        self._shedding = Shedding(predictor)
        self._parses = asyncio.Semaphore(_PARSES_AT_ONCE)

    async def reply(self, http: HttpRequest) -> Reply:
        """With all its headers."""
        request_id = http.headers.get(b"x-request-id")
        call = Call(time.perf_counter(), self._unattributed)
        try:
            reply = await self._predict(call, http)
        except CallerGone as error:
            reply = Reply(_CALLER_GONE, [], b"")
            error.__traceback__ = None
        except Exception as error:
            identity = {"model": call.model, "version": call.version} if call.version else {}
            reply = failure_reply(error, request_id, path="/predict", **identity)
            if reply.status == 405:
                reply.headers.append((b"allow", b"POST"))
            # The traceback holds the request's tensors and its model, in a cycle.
            error.__traceback__ = None
        finally:
            self.allowance.used -= http.held
        if reply.status == 503:
            await self._shedding.take_turn()
        reply.headers.append((b"content-length", b"%d" % len(reply.body)))
        if request_id is not None:
            reply.headers.append((b"x-request-id", request_id))
        if self.access.sites.shares:
            reply.headers += self.access.sites.cors_headers(http.headers)
        call.meter.answered(reply.status, time.perf_counter() - call.started)
        return reply

    async def _predict(self, call: Call, http: HttpRequest) -> Reply:
        headers = http.headers
        if http.method != "POST":
            raise WrongMethod("method_not_allowed", "/predict takes only POST; send the inputs as its body")
        self.access.require_predict(headers)
        check_headers(headers, self._limit, "max_body_mb")
        media_type = media_type_of(headers.get(b"content-type", b""))
        body = http.body if isinstance(http.body, bytes) else await self._receive(call, http, http.body(self._limit))
        if call.started < self._shedding.until:
            self._shedding.require_room(call, http.query, body, media_type)
        self._hold(http, len(body))
        # A small npz may expand to a large one.
        if is_large := len(body) > _LARGE_BODY_BYTES or media_type == NPZ:
            timeout_ms = glanced_timeout(glance(http.query, body))
            request = await _in_time(call, timeout_ms, self._parse_large(http, body, media_type))
        else:
            request = parse_request(body, media_type, http.query, self._limit)
        del body
        if request.sequence is not None:
            return await self._take_turn(call, http, request, is_large)

        batcher = await self._predictor.lease(call, request.model, request.timeout_ms)
        signature = batcher.signature
        names = request.output_names(signature)
        if wants_npz := prefers_npz(headers.get(b"accept", b"")):
            require_npz_outputs(names, signature)
        try:
            if is_large:
                batcher.require_room()
                timeout_ms = request.timeout_ms or batcher.settings.timeout_ms
                feeds = await _in_time(call, timeout_ms, self._large_feeds(http, request, signature))
            else:
                feeds = _take_feeds(request, signature)
            answering = batcher.submit(feeds, names, call.started, request.timeout_ms, http.is_gone)
        except Unavailable:
            self._shedding.begin(request.model)
            raise
        except Invalid as error:
            if error.code == "missing_input" and batcher.settings.state:
                raise Invalid(
                    error.code, f"{error.message}, or send `sequence` for the server to keep the state"
                ) from None
            raise

        answer = await answering
        encode = _npz_reply if wants_npz else _json_reply
        if self._is_large_answer(http, answer):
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
            if is_large:
                timeout_ms = request.timeout_ms or turn.batcher.settings.timeout_ms
                feeds = await _in_time(call, timeout_ms, self._large_feeds(http, request, signature))
            else:
                feeds = _take_feeds(request, signature)
            answer = await turn.run(feeds, names, call.started, request.timeout_ms, http.is_gone)
            if self._is_large_answer(http, answer):
                return await asyncio.to_thread(encode, call, names, answer, turn.number)
            return encode(call, names, answer, turn.number)

    def _hold(self, http: HttpRequest, size: int) -> None:
        http.held = self.allowance.resize(http.held, size)

    async def _receive(self, call: Call, http: HttpRequest, chunks: AsyncIterator[bytes]) -> bytes:
        if call.started < self._shedding.until:
            self._shedding.require_room(call, http.query)
        # Only what has arrived is held: a declared length costs its sender nothing.
        self.allowance.require_room(0, declared_length(http.headers))

        async def gather() -> bytes:
            parts = []
            async for chunk in chunks:
                self._hold(http, http.held + len(chunk))
                parts.append(chunk)
            return b"".join(parts)

        return await _in_time(
            call, glanced_timeout(glance(http.query)) if b"timeout_ms" in http.query else None, gather()
        )

    async def _parse_large(self, http: HttpRequest, body: bytes, media_type: str) -> PredictRequest:
        await self._parses.acquire()
        try:
            if http.is_gone():
                raise CallerGone
            self._hold(http, len(body) + await asyncio.to_thread(parsed_bytes, body, media_type, self._limit))
        except BaseException:
            self._parses.release()
            raise
        loop = asyncio.get_running_loop()
        parsing = loop.run_in_executor(None, parse_request, body, media_type, http.query, self._limit)
        # A thread cannot be stopped, so it keeps its turn even after its caller's deadline.
        parsing.add_done_callback(self._end_parse)
        return await asyncio.shield(parsing)

    def _end_parse(self, parsing: asyncio.Future[PredictRequest]) -> None:
        self._parses.release()
        # Read, or asyncio would log a failure that nobody waits for any more.
        parsing.exception()

    async def _large_feeds(self, http: HttpRequest, request: PredictRequest, signature: Signature) -> Feeds:
        feeds = await asyncio.to_thread(_take_feeds, request, signature)
        # Strings, maps and sequences stay Python objects, and keep the share of their parsed form.
        if all(type(value) is np.ndarray and not value.dtype.hasobject for value in feeds.values()):
            self._hold(http, sum(value.nbytes for value in feeds.values()))
        return feeds

    def _is_large_answer(self, http: HttpRequest, answer: Answer) -> bool:
        """Raises if it is too large, before its text takes several times as much."""
        size = sum(map(output_bytes, answer.outputs))
        if size > self._output_limit:
            raise output_too_large(self._output_limit)
        if size > PIECE_BYTES:
            self._hold(http, http.held + size)
        return size > PIECE_BYTES


async def _in_time(call: Call, timeout_ms: float | None, work: Awaitable[_Result]) -> _Result:
    if timeout_ms is None:
        return await work
    try:
        async with asyncio.timeout(call.started + timeout_ms / 1000 - time.perf_counter()):
            return await work
    except TimeoutError:
        raise deadline_passed() from None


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
