"""POST /v2/models/NAME[/versions/VERSION]/infer."""

import re
from functools import lru_cache, partial

from service.codecs.compression import MOST_EXPANSION, coding_of, compress, expand, preferred_coding
from service.codecs.oip.http_body import JSON_LENGTH, BodyParser, json_length, parse_body
from service.codecs.oip.http_reply import write_bodies, write_body
from service.codecs.oip.infer import InferHeader, InferResult, ref_of
from service.codecs.predict_request import parsed_bytes
from service.codecs.sequence import SequenceStep
from service.core.tensors import Tensor
from service.http.access import Access
from service.http.bodies import check_length
from service.http.errors import JSON_TYPE, Headers, Reply
from service.http.sites import RequestHeaders
from service.inference.call import Prediction
from service.inference.in_flight import LARGE_BODY_BYTES
from service.inference.inference import Inference
from service.protocols.oip.prediction import InferPrediction, TritonModels
from service.protocols.refused_turns import refused_infer_turn
from service.protocols.routes import HttpCall, Route

_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_JSON_HEADERS = [JSON_TYPE]
_BINARY_TYPE = (b"content-type", b"application/octet-stream")


class InferRoute(Route):
    def __init__(self, inference: Inference, access: Access, body_limit: int, models: TritonModels) -> None:
        super().__init__(inference, access, body_limit)
        self._models = models
        self._parser = BodyParser()

    def serves(self, path: str) -> bool:
        return _PATH.fullmatch(path) is not None

    def _check_headers(self, headers: RequestHeaders) -> bool:
        check_length(headers, self.body_limit, "max_body_mb")
        return _coding(headers) is None

    def parse(self, call: HttpCall) -> Prediction[Reply]:
        headers, body, (name, version) = call.head.headers, call.body, _named(call.head.path)
        length = json_length(headers.get(JSON_LENGTH), body)
        if length > LARGE_BODY_BYTES:
            request = parse_body(name, version, body, length)
        elif length or JSON_LENGTH not in headers:
            request = self._parser.parse(name, version, body, length)
        else:
            request = InferHeader(ref_of(name, version), wants_binary=True, is_raw=True), "", [body]
        prediction = _HttpPrediction(call, request, len(body), self._models)
        if length > LARGE_BODY_BYTES:
            prediction.convert_slowly()
        if b"accept-encoding" in headers and (coding := preferred_coding(headers[b"accept-encoding"])):
            prediction.coding = coding
            prediction.encode_slowly()
        return prediction

    async def _read(self, call: HttpCall) -> Prediction[Reply]:
        in_flight, limit = self.inference.in_flight, self.body_limit
        self._shed(call)
        await self._receive_body(call)
        if (coding := _coding(call.head.headers)) is not None:
            most = min(limit, MOST_EXPANSION * len(call.body))
            call.body = await in_flight.parse_large(
                call, lambda: most, partial(expand, call.body, coding, limit, "max_body_mb")
            )
            in_flight.hold(call, len(call.body))
        if (length := json_length(call.head.headers.get(JSON_LENGTH), call.body)) <= LARGE_BODY_BYTES:
            return self.parse(call)
        body = call.body
        return await in_flight.parse_large(
            call, lambda: parsed_bytes(body[:length], "", limit), lambda: self.parse(call)
        )

    def _shed(self, call: HttpCall) -> None:
        self.inference.shedding.require_room(call, ref_of(*_named(call.head.path)))

    def _refused_turn(self, call: HttpCall) -> tuple[str | None, SequenceStep] | None:
        step = refused_infer_turn(call.body, call.head.headers.get(JSON_LENGTH))
        return None if step is None else (_named(call.head.path)[0], step)


class _HttpPrediction(InferPrediction[Reply]):
    coding: bytes | None = None

    def _write(self, result: InferResult) -> Reply:
        body, length = write_body(self._header, self._id, result)
        headers = _JSON_HEADERS if length is None else _binary_headers(length)
        if self.coding is None:
            return Reply(200, headers, body)
        return Reply(200, [*headers, (b"content-encoding", self.coding)], compress(body, self.coding))

    def _write_each(self, ids: list[str], first: InferResult, stacked: dict[str, Tensor]) -> list[Reply] | None:
        if (written := write_bodies(self._header, ids, first, stacked)) is None:
            return None
        bodies, binary_bytes = written
        if binary_bytes:
            return [Reply(200, _binary_headers(len(body) - binary_bytes), body) for body in bodies]
        return [Reply(200, _JSON_HEADERS, body) for body in bodies]


@lru_cache(maxsize=256)
def _named(path: str) -> tuple[str, str]:
    """Returns the model's name and version from the path. The version is empty if the path has none."""
    match = _PATH.fullmatch(path)
    assert match is not None
    return match[1], match[2] or ""


def _coding(headers: RequestHeaders) -> bytes | None:
    return coding_of(headers.get(b"content-encoding", b""))


@lru_cache(maxsize=256)
def _binary_headers(length: int) -> Headers:
    """The transport does not write out again a list that it has just sent."""
    return [_BINARY_TYPE, (JSON_LENGTH, b"%d" % length)]
