"""What the routes for text share: a JSON body that names its model."""

from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from service.codecs.json_text import parse_data
from service.codecs.predict_request import parsed_bytes
from service.core.errors import Invalid, quote, suggest
from service.core.settings import LONGEST_TIMEOUT_MS
from service.core.tensors import Signature
from service.core.waiting import until
from service.http.bodies import check_headers
from service.http.errors import Reply
from service.http.sites import RequestHeaders
from service.inference.call import Prediction
from service.inference.in_flight import LARGE_BODY_BYTES
from service.protocols.native.peek import peek, peeked_timeout
from service.protocols.routes import HttpCall, Route

Count = Annotated[int, Field(ge=1, lt=2**31)]


class TextRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    model: str | None = Field(None, description="NAME, NAME:VERSION or NAME:ALIAS. A lone model needs no name.")
    truncate: bool | None = Field(None, description="If false, a text that is too long is refused, and not cut.")
    timeout_ms: float | None = Field(None, gt=0, le=LONGEST_TIMEOUT_MS)


class TextPrediction(Prediction[Reply]):
    form: ClassVar[type[TextRequest]]
    # The task's output that the reply is made of.
    output: ClassVar[str]
    sequence = None

    def __init__(self, call: HttpCall, request: Any, is_large: bool) -> None:
        self.call, self.request, self.is_large, self.body_bytes = call, request, is_large, len(call.body)
        self.model, self.timeout_ms = request.model, request.timeout_ms

    @property
    def has_inputs(self) -> bool:
        return True

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        return self.output, "tokens", "truncated"


class TextRoute(Route):
    paths: ClassVar[tuple[str, ...]]
    prediction: ClassVar[type[TextPrediction]]

    def serves(self, path: str) -> bool:
        return path in self.paths

    def _check_headers(self, headers: RequestHeaders) -> bool:
        check_headers(headers, self.body_limit, "max_body_mb")
        return True

    def parse(self, call: HttpCall) -> Prediction[Reply]:
        return self.prediction(call, _parse(self.prediction.form, call.body), False)

    async def _read(self, call: HttpCall) -> Prediction[Reply]:
        await self._receive_body(call)
        self._shed(call)
        if len(body := call.body) <= LARGE_BODY_BYTES:
            return self.parse(call)
        measure, parse = partial(parsed_bytes, body, "", self.body_limit), partial(_parse, self.prediction.form, body)
        timeout_ms = peeked_timeout(peek(b"", body))
        deadline = timeout_ms and call.started + timeout_ms / 1000
        return self.prediction(
            call, await until(deadline, self.inference.in_flight.parse_large(call, measure, parse)), True
        )

    def _shed(self, call: HttpCall) -> None:
        if call.started < (shedding := self.inference.shedding).until:
            model = peek(b"", call.body).get("model")
            if model is not None or b'"model"' not in call.body:
                shedding.require_room(call, model, may_be_turn=False)

    def _refused_turn(self, call: HttpCall) -> None:
        return None


def _parse(form: type[TextRequest], body: bytes) -> TextRequest:
    if type(document := parse_data(body)) is not dict:
        raise Invalid("invalid_request", "the body is not a JSON object; see /docs")
    if (unknown := next((key for key in document if key not in form.model_fields), None)) is not None:
        raise Invalid("invalid_request", f"there is no field {quote(unknown)}; {suggest(unknown, form.model_fields)}")
    try:
        return form.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise Invalid("invalid_request", f"{quote(first['loc'][0])} is not valid ({first['msg']}); see /docs") from None
