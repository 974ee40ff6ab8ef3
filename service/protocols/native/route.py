"""POST /predict."""

from functools import partial

from service.codecs.npy import NPZ
from service.codecs.predict_request import PredictRequest, is_binary, parse_request, parsed_bytes
from service.codecs.sequence import SequenceStep
from service.codecs.tables.formats import TABLE_BODY_TYPES
from service.core.waiting import until
from service.http.bodies import JSON, check_headers, media_type_of, reply_type
from service.http.errors import Reply
from service.http.sites import RequestHeaders
from service.inference.call import Prediction
from service.inference.in_flight import LARGE_BODY_BYTES
from service.protocols.native.peek import peek, peeked_timeout
from service.protocols.native.predictions import JsonPrediction, NativePrediction, NpzPrediction, RecordsPrediction
from service.protocols.native.tasks import task_prediction
from service.protocols.refused_turns import refused_turn
from service.protocols.routes import HttpCall, Route


class PredictRoute(Route):
    def serves(self, path: str) -> bool:
        return path == "/predict"

    def _check_headers(self, headers: RequestHeaders) -> bool:
        check_headers(headers, self.body_limit, "max_body_mb")
        accept = headers.get(b"accept", b"")
        # A wish for npy is refused only once the body is read, so that a sequence hears of its lost turn.
        return not is_binary(_media_type(headers)) and b"x-npy" not in accept.lower() and reply_type(accept) == JSON

    def parse(self, call: HttpCall) -> Prediction[Reply]:
        request = parse_request(call.body, "", call.head.query, 0)
        return JsonPrediction(call, request) if request.kind == "json" else _prediction(call, request, False, JSON)

    async def _read(self, call: HttpCall) -> Prediction[Reply]:
        query, media_type, limit = call.head.query, _media_type(call.head.headers), self.body_limit
        if call.chunks is not None:
            self._shed(call, has_body=False)
        await until(_deadline(call, b"") if b"timeout_ms" in query else None, self._receive_body(call))
        self._shed(call)
        body = call.body
        parse = partial(parse_request, body, media_type, query, limit)
        # A small npz or table may expand to a large one.
        if is_large := len(body) > LARGE_BODY_BYTES or media_type == NPZ or media_type in TABLE_BODY_TYPES:
            measure = partial(parsed_bytes, body, media_type, limit)
            request = await until(_deadline(call, body), self.inference.in_flight.parse_large(call, measure, parse))
        else:
            request = parse()
        return _prediction(call, request, is_large, reply_type(call.head.headers.get(b"accept", b"")))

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


def _prediction(call: HttpCall, request: PredictRequest, is_large: bool, reply: str) -> Prediction[Reply]:
    if request.kind in ("text", "images"):
        prediction = task_prediction(call, request, is_large, reply)
    elif reply == NPZ:
        return NpzPrediction(call, request, is_large)
    else:
        of_kind = {"json": JsonPrediction, "records": RecordsPrediction}.get(request.kind, NativePrediction)
        prediction = of_kind(call, request, is_large)
    if reply != JSON:
        prediction.answer_as_table(reply)
    return prediction


def _media_type(headers: RequestHeaders) -> str:
    return media_type_of(headers.get(b"content-type", b""))


def _text(call: HttpCall) -> bytes:
    return b"" if is_binary(_media_type(call.head.headers)) else call.body


def _deadline(call: HttpCall, body: bytes) -> float | None:
    timeout_ms = peeked_timeout(peek(call.head.query, body))
    return timeout_ms and call.started + timeout_ms / 1000
