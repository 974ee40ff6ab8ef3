"""POST /predict."""

from functools import partial

from service.codecs.npy import NPZ
from service.codecs.predict_request import is_binary, parse_request, parsed_bytes
from service.codecs.sequence import SequenceStep
from service.http.bodies import check_headers, media_type_of, prefers_npz
from service.http.errors import Reply
from service.http.sites import RequestHeaders
from service.inference.call import Prediction
from service.inference.in_flight import LARGE_BODY_BYTES
from service.inference.router import until
from service.protocols.native.peek import peek, peeked_timeout
from service.protocols.native.predictions import JsonPrediction, NativePrediction, NpzPrediction
from service.protocols.refused_turns import refused_turn
from service.protocols.routes import HttpCall, Route


class PredictRoute(Route):
    def serves(self, path: str) -> bool:
        return path == "/predict"

    def _check_headers(self, headers: RequestHeaders) -> bool:
        check_headers(headers, self.body_limit, "max_body_mb")
        return not is_binary(_media_type(headers)) and b"application/x-np" not in headers.get(b"accept", b"").lower()

    def parse(self, call: HttpCall) -> Prediction[Reply]:
        return JsonPrediction(call, parse_request(call.body, "", call.head.query, 0))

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
            return NpzPrediction(call, request, is_large)
        return (NativePrediction if request.kind == "arrays" else JsonPrediction)(call, request, is_large)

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


def _media_type(headers: RequestHeaders) -> str:
    return media_type_of(headers.get(b"content-type", b""))


def _text(call: HttpCall) -> bytes:
    return b"" if is_binary(_media_type(call.head.headers)) else call.body


def _deadline(call: HttpCall, body: bytes) -> float | None:
    timeout_ms = peeked_timeout(peek(call.head.query, body))
    return timeout_ms and call.started + timeout_ms / 1000
