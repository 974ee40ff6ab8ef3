"""ModelInfer and ModelStreamInfer."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from service.codecs.oip.infer import InferRequest, InferResult, ref_of
from service.core.errors import CALLER_GONE, ServiceError, deadline_passed
from service.core.settings import LONGEST_TIMEOUT_MS
from service.core.tensors import Tensor
from service.http.access import Access
from service.http.bodies import Limit
from service.inference.call import LONGEST_FIELD, AwaitedCall
from service.inference.in_flight import LARGE_BODY_BYTES, InFlightBytes
from service.inference.inference import Inference
from service.inference.turn_order import Sender
from service.protocols.oip.prediction import InferPrediction, TritonModels
from service.transport.grpc import codec
from service.transport.grpc.rpc import Dropped, Rpc, shutting_down
from service.transport.grpc.statuses import Refusal, Status

# With this many requests unanswered, a stream is not read, so its sender waits. Sequences have the same limit.
_MOST_IN_FLIGHT = 256
# With this many on a connection, each of its streams may have only one.
_MOST_ON_A_CONNECTION = 2**14
# About what a byte of typed contents takes once it is a Python object.
_EXPANSION = 16


class _GrpcCall(AwaitedCall[bytes | Refusal]):
    """One request, until its response has been written."""

    id = ""
    # In a stream: set once the responses before its own have been written.
    is_next: asyncio.Event | None = None
    # In a stream: the earliest time at which the request may have arrived.
    unread_since: float | None = None
    # What its response carries besides the answer, once it is complete.
    added: Sequence[tuple[str, str]] = ()
    _grpc_status = 0
    _has_expired = False

    def __init__(self, rpc: Rpc, access: Access, in_flight: InFlightBytes) -> None:
        super().__init__()
        self._rpc, self._access, self._in_flight = rpc, access, in_flight
        self._is_over, self._unsent = False, 0
        self.wants_timing = rpc.headers.get(b"x-timing", b"").lower() == b"true"

    @property
    def path(self) -> str:
        return self._rpc.path

    def fields(self) -> dict[str, str | int]:
        # The requests of a stream share its metadata, and differ in this id.
        return super().fields() | ({"message_id": self.id[:LONGEST_FIELD]} if self.id else {})

    def span_attributes(self) -> dict[str, str | int]:
        service, _, method = self.path[1:].partition("/")
        status = self._grpc_status
        return {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method, "rpc.grpc.status_code": status}

    def is_gone(self) -> bool:
        return self._is_over

    def header(self, name: bytes) -> bytes | None:
        return self._rpc.headers.get(name)

    def sender(self) -> Sender:
        key = self._access.key_of(self._rpc.headers)
        return Sender(key, self.unread_since or self.started, self.is_gone, self.is_next)

    def refusal(self, error: Exception) -> bytes | Refusal:
        if self._has_expired:
            error = deadline_passed()
        elif self._is_over:
            self.status, self._grpc_status = CALLER_GONE, Status.CANCELLED.value
            return b""
        refusal = self._rpc.refusal(error, **self.log_fields)
        self.status, self._grpc_status = refusal.http_status, refusal.status.value
        return refusal

    def complete(self, reply: bytes | Refusal) -> None:
        if self.wants_timing or self.given_id:
            self.added = self.added_headers(self.wants_timing)
            if self.is_next is None:
                self._rpc.trailers = self.added
        # A stream may hold many responses for a slow reader.
        if isinstance(reply, bytes) and not self._is_over:
            self._unsent = len(reply)
            self._in_flight.used += self._unsent
        super().complete(reply)

    def end(self) -> None:
        if not self._is_over and self._rpc.deadline is not None:
            self._has_expired = self._rpc.has_expired()
        self._in_flight.used -= self._unsent
        self._is_over, self._unsent = True, 0
        self.cancel()


class GrpcPrediction(InferPrediction[bytes | Refusal]):
    _in_stream = False

    def _write(self, result: InferResult) -> bytes:
        return codec.write_response(self._id, result, self._in_stream)

    def _write_each(self, ids: list[str], first: InferResult, stacked: dict[str, Tensor]) -> list[Any]:
        return codec.write_responses(ids, first, stacked, self._in_stream)


class StreamPrediction(GrpcPrediction):
    _in_stream = True


class Inferring:
    def __init__(
        self, inference: Inference, models: TritonModels, access: Access, limit: Limit, closing: asyncio.Event
    ) -> None:
        self._inference = inference
        self._models = models
        self._access = access
        self._closing = closing
        self._reader = codec.RequestReader()
        self._limit = limit

    async def once(self, rpc: Rpc) -> None:
        await self._require_key(rpc)
        call = self._begin(rpc)
        if rpc.waited_since is not None:
            call.waited_for_start(rpc.waited_since)
        try:
            try:
                body = await rpc.only_message(self._limit, partial(self._shed, call))
            except asyncio.CancelledError:
                call.end()
                self._inference.refuse(call, shutting_down())
                raise
            except Dropped as dropped:
                self._refuse(call, dropped.error, dropped.start)
            except ServiceError as error:
                self._inference.refuse(call, error)
            else:
                await self._submit(call, body, GrpcPrediction, rpc.deadline)
                del body
            if isinstance(reply := await call.reply(), Refusal):
                raise reply
            # Triton's client does not show trailing metadata.
            await rpc.write(codec.with_parameters(reply, call.added, in_stream=False) if call.wants_timing else reply)
        finally:
            call.end()

    async def stream(self, rpc: Rpc) -> None:
        """Requests run together, and so share batches, but are answered in the order in which they came."""
        await self._require_key(rpc)
        connection, in_flight, answered = rpc.stream.connection, 0, asyncio.Event()
        unanswered = asyncio.Queue[_GrpcCall | None]()

        def count(more: int) -> None:
            nonlocal in_flight
            in_flight += more
            connection.unanswered += more

        def enqueue(call: _GrpcCall) -> None:
            count(1)
            call.started, call.unread_since = time.perf_counter(), rpc.stream.unread_since
            call.is_next = asyncio.Event()
            unanswered.put_nowait(call)

        async def read() -> None:
            while True:
                while in_flight >= (_MOST_IN_FLIGHT if connection.unanswered < _MOST_ON_A_CONNECTION else 1):
                    answered.clear()
                    await answered.wait()
                call = self._begin(rpc)
                try:
                    body = await rpc.next_message(self._limit, partial(self._shed, call))
                except Dropped as dropped:
                    enqueue(call)
                    self._refuse(call, dropped.error, dropped.start)
                    continue
                if body is None:
                    return
                enqueue(call)
                # Submit before reading the next, or a small turn could overtake a large one that is being parsed.
                await self._submit(call, body, StreamPrediction, None)
                del body

        reading = asyncio.create_task(read())
        reading.add_done_callback(lambda _: unanswered.put_nowait(None))
        closing = asyncio.create_task(self._closing.wait())
        closing.add_done_callback(lambda _: reading.cancel())
        try:
            while (call := await unanswered.get()) is not None:
                assert call.is_next is not None
                call.is_next.set()
                try:
                    if isinstance(reply := await call.reply(), Refusal):
                        reply = codec.write_response(call.id, reply.message, in_stream=True)
                    await rpc.write(codec.with_parameters(reply, call.added, in_stream=True))
                finally:
                    call.end()
                # An idle stream must not keep its last response.
                del call, reply
                count(-1)
                answered.set()
        finally:
            count(-in_flight)
            closing.cancel()
            reading.cancel()
            while not unanswered.empty():
                if (call := unanswered.get_nowait()) is not None:
                    call.end()
        if reading.cancelled():
            raise shutting_down()
        reading.result()

    def _begin(self, rpc: Rpc) -> _GrpcCall:
        return _GrpcCall(rpc, self._access, self._inference.in_flight)

    async def _require_key(self, rpc: Rpc) -> None:
        try:
            self._access.require_predict(rpc.headers)
        except ServiceError as error:
            self._inference.refuse(call := self._begin(rpc), error)
            refusal = await call.reply()
            assert isinstance(refusal, Refusal)
            raise refusal from None

    def _shed(self, call: _GrpcCall, start: bytes) -> None:
        if (now := time.perf_counter()) < self._inference.shedding.until:
            call.started, envelope = now, codec.envelope_of(start)
            if envelope.model_name:
                self._inference.shedding.require_room(call, ref_of(envelope.model_name, envelope.model_version))

    def _refuse(self, call: _GrpcCall, error: Exception, body: bytes) -> None:
        """`body` may be only the start of the request."""
        envelope = codec.refused_envelope(body)
        call.id = envelope.id
        self._inference.refuse(call, error, codec.turn_of(envelope))

    async def _submit(self, call: _GrpcCall, body: bytes, kind: type[GrpcPrediction], deadline: float | None) -> None:
        """Has the call completed, with an answer or a refusal."""
        call.started = time.perf_counter()
        try:
            if deadline is not None and deadline <= call.started:
                raise deadline_passed()
            prediction = kind(call, await self._read(call, body), len(body), self._models)
        except asyncio.CancelledError:
            if not self._closing.is_set():
                call.end()
            self._inference.refuse(call, shutting_down())
            raise
        except Exception as error:
            self._refuse(call, error, body)
            return
        if deadline is not None:
            prediction.timeout_ms = min(prediction.timeout_ms or LONGEST_TIMEOUT_MS, (deadline - call.started) * 1000)
        self._inference.submit([prediction])

    async def _read(self, call: _GrpcCall, body: bytes) -> InferRequest:
        self._inference.in_flight.hold(call, len(body))
        if len(body) <= LARGE_BODY_BYTES or (structured := codec.structured_bytes(body)) <= LARGE_BODY_BYTES:
            return _parse(call, body, self._reader.read)
        return await self._inference.in_flight.parse_large(
            call, lambda: _EXPANSION * structured, lambda: _parse(call, body, codec.read_request)
        )


def _parse(call: _GrpcCall, body: bytes, read: Callable[[Any], InferRequest]) -> InferRequest:
    message = codec.parse_request(body)
    call.id = message.id
    return read(message)
