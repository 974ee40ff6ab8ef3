"""POST /predict."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from service.codecs.json_batch import encode_each, stacked_feeds
from service.codecs.npy import NPY, NPZ
from service.codecs.outputs import encode_json, encode_npz, require_npz_outputs
from service.codecs.predict_request import PredictRequest, parse_request, parsed_bytes
from service.codecs.sequence import SequenceStep
from service.core.tensors import Feeds, Signature
from service.http.bodies import check_headers, media_type_of, prefers_npz
from service.http.errors import JSON_TYPE, Reply
from service.http.sites import RequestHeaders
from service.inference.call import Prediction
from service.inference.in_flight import LARGE_BODY_BYTES
from service.inference.router import until
from service.protocols.native.peek import peek, peeked_timeout
from service.protocols.refused_turns import refused_turn
from service.protocols.routes import HttpCall, Route
from service.scheduling.execution import Answer

_JSON_HEADERS = [JSON_TYPE]
_NPZ_HEADERS = {
    "model": b"x-model",
    "version": b"x-model-version",
    "device": b"x-device",
    "fallback_reason": b"x-fallback-reason",
    "turn": b"x-sequence-turn",
}


class PredictRoute(Route):
    def serves(self, path: str) -> bool:
        return path == "/predict"

    def _check_headers(self, headers: RequestHeaders) -> bool:
        check_headers(headers, self.body_limit, "max_body_mb")
        return _media_type(headers) not in (NPY, NPZ) and b"application/x-np" not in headers.get(b"accept", b"").lower()

    def parse(self, call: HttpCall) -> Prediction[Reply]:
        return _JsonPrediction(call, parse_request(call.body, "", call.head.query, 0))

    async def _read(self, call: HttpCall) -> Prediction[Reply]:
        query, media_type, limit = call.head.query, _media_type(call.head.headers), self.body_limit
        if call.chunks is not None:
            self._shed(call, has_body=False)
        await until(_deadline(call, b"") if b"timeout_ms" in query else None, self._receive_body(call))
        self._shed(call)
        body = call.body
        parse = partial(parse_request, body, media_type, query, limit)
        # A small npz may expand to a large one.
        if is_large := len(body) > LARGE_BODY_BYTES or media_type == NPZ:
            measure = partial(parsed_bytes, body, media_type, limit)
            request = await until(_deadline(call, body), self.inference.in_flight.parse_large(call, measure, parse))
        else:
            request = parse()
        if prefers_npz(call.head.headers.get(b"accept", b"")):
            return _NpzPrediction(call, request, is_large)
        return (_Prediction if request.inputs_are_arrays else _JsonPrediction)(call, request, is_large)

    def _shed(self, call: HttpCall, has_body: bool = True) -> None:
        shedding, query = self.inference.shedding, call.head.query
        if call.started >= shedding.until:
            return
        text = _text(call)
        names_model = b"model" in query or b'"model"' in text
        model = peek(query, text).get("model") if names_model else None
        if model is not None or (has_body and not names_model):
            shedding.require_room(call, model, b"sequence" in query or b'"sequence"' in text)

    def _refused_turn(self, call: HttpCall) -> tuple[str | None, SequenceStep] | None:
        return refused_turn(call.head.query, _text(call))


class _Prediction(Prediction[Reply]):
    def __init__(self, call: HttpCall, request: PredictRequest, is_large: bool = False) -> None:
        self.call, self.request, self.is_large = call, request, is_large
        self.body_bytes = len(call.body)
        self.model, self.timeout_ms, self.sequence = request.model, request.timeout_ms, request.sequence
        if not (is_large or request.sequence):
            self.batch_key = (type(self), request.model, *(request.outputs or ()))

    @property
    def has_inputs(self) -> bool:
        return type(self.request.inputs) is not dict or bool(self.request.inputs)

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        return self.request.output_names(signature)

    def feeds(self, signature: Signature) -> Feeds:
        return self.request.feeds(signature)

    def discard_inputs(self) -> None:
        self.request.inputs = None

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        outputs = dict(zip(names, answer.outputs, strict=True))
        return Reply(200, _JSON_HEADERS, encode_json(self._envelope(answer, turn), outputs))

    def _envelope(self, answer: Answer, turn: int | None) -> dict[str, Any]:
        envelope = {"model": self.call.model, "version": self.call.version, "device": ",".join(answer.devices)}
        if answer.fallback is not None:
            envelope["fallback_reason"] = answer.fallback.reason
        if turn is not None:
            envelope["turn"] = turn
        return envelope


class _JsonPrediction(_Prediction):
    """A prediction with JSON inputs. Several can be converted and encoded together at about the cost of one."""

    @classmethod
    def stacked_feeds(cls, batch: Sequence[Self], signature: Signature) -> tuple[Feeds, list[int]]:
        return stacked_feeds([prediction.request.inputs for prediction in batch], signature)

    @classmethod
    def encode_each(
        cls, batch: Sequence[Self], signature: Signature, names: tuple[str, ...], answer: Answer, sizes: list[int]
    ) -> list[Reply]:
        bodies = encode_each(batch[0]._envelope(answer, None), names, answer.outputs, sizes)
        return [Reply(200, _JSON_HEADERS, body) for body in bodies]


class _NpzPrediction(_Prediction):
    def output_names(self, signature: Signature) -> tuple[str, ...]:
        require_npz_outputs(names := super().output_names(signature), signature)
        return names

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        fields = self._envelope(answer, turn).items()
        headers = [(_NPZ_HEADERS[name], str(value).encode("unicode_escape")) for name, value in fields]
        body = encode_npz(dict(zip(names, answer.outputs, strict=True)))
        return Reply(200, [(b"content-type", NPZ.encode()), *headers], body)


def _media_type(headers: RequestHeaders) -> str:
    return media_type_of(headers.get(b"content-type", b""))


def _text(call: HttpCall) -> bytes:
    return b"" if _media_type(call.head.headers) in (NPY, NPZ) else call.body


def _deadline(call: HttpCall, body: bytes) -> float | None:
    timeout_ms = peeked_timeout(peek(call.head.query, body))
    return timeout_ms and call.started + timeout_ms / 1000
