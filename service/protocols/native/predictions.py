"""The predictions of /predict, one class for each form of request and reply."""

from collections.abc import Sequence
from typing import Any, Self

from service.codecs.json_batch import encode_each, stacked_feeds
from service.codecs.npy import NPZ
from service.codecs.outputs import encode_json, encode_npz, require_npz_outputs
from service.codecs.predict_request import PredictRequest
from service.codecs.tables.formats import CSV, require_pyarrow
from service.codecs.tables.records import feeds_from_records
from service.core.tensors import Feeds, Signature
from service.http.errors import JSON_TYPE, Headers, Reply
from service.inference.call import Prediction
from service.protocols.routes import HttpCall
from service.scheduling.execution import Answer
from service.scheduling.rows import RowsMismatch

_JSON_HEADERS = [JSON_TYPE]
_ENVELOPE_HEADERS = {
    "model": b"x-model",
    "version": b"x-model-version",
    "device": b"x-device",
    "fallback_reason": b"x-fallback-reason",
    "turn": b"x-sequence-turn",
}


class NativePrediction(Prediction[Reply]):
    # The media type of the reply, if that is a table.
    table_type: str | None = None

    def __init__(self, call: HttpCall, request: PredictRequest, is_large: bool = False) -> None:
        self.call, self.request, self.is_large = call, request, is_large
        self.body_bytes = len(call.body)
        self.model, self.timeout_ms, self.sequence = request.model, request.timeout_ms, request.sequence
        if not (is_large or request.sequence):
            self.batch_key = (type(self), request.model, *(request.outputs or ()))

    def answer_as_table(self, media_type: str) -> None:
        require_pyarrow()
        # The first reply imports pyarrow, and each may be wide, so none is encoded on the event loop.
        self.table_type, self.batch_key, self.quick_answer_bytes = media_type, None, -1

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
        if self.table_type is None:
            return Reply(200, _JSON_HEADERS, encode_json(self.envelope(answer, turn), outputs))
        from service.codecs.tables.writing import encode_table, outputs_table

        content_type = f"{CSV}; charset=utf-8" if self.table_type == CSV else self.table_type
        body = encode_table(outputs_table(outputs), self.table_type)
        return Reply(200, self._binary_headers(content_type, answer, turn), body)

    def envelope(self, answer: Answer, turn: int | None) -> dict[str, Any]:
        envelope = {"model": self.call.model, "version": self.call.version, "device": ",".join(answer.devices)}
        if answer.fallback is not None:
            envelope["fallback_reason"] = answer.fallback.reason
        if turn is not None:
            envelope["turn"] = turn
        return envelope

    def _binary_headers(self, content_type: str, answer: Answer, turn: int | None) -> Headers:
        """A reply that is not JSON has the envelope in its headers."""
        fields = self.envelope(answer, turn).items()
        headers = [(_ENVELOPE_HEADERS[name], str(value).encode("unicode_escape")) for name, value in fields]
        return [(b"content-type", content_type.encode()), *headers]


class JsonPrediction(NativePrediction):
    """A prediction with JSON inputs. Several can be converted and encoded together at about the cost of one."""

    @classmethod
    def stacked_feeds(cls, batch: Sequence[Self], signature: Signature) -> tuple[Feeds, list[int]]:
        return stacked_feeds([prediction.request.inputs for prediction in batch], signature)

    @classmethod
    def encode_each(
        cls, batch: Sequence[Self], signature: Signature, names: tuple[str, ...], answer: Answer, sizes: list[int]
    ) -> list[Reply]:
        bodies = encode_each(batch[0].envelope(answer, None), names, answer.outputs, sizes)
        return [Reply(200, _JSON_HEADERS, body) for body in bodies]


class RecordsPrediction(JsonPrediction):
    @classmethod
    def stacked_feeds(cls, batch: Sequence[Self], signature: Signature) -> tuple[Feeds, list[int]]:
        each = [prediction.request.inputs for prediction in batch]
        if not all(type(records) is list and records for records in each):
            raise RowsMismatch
        feeds = feeds_from_records([record for records in each for record in records], signature)
        if len(feeds) != len(signature.row_inputs):
            raise RowsMismatch
        return feeds, list(map(len, each))


class NpzPrediction(NativePrediction):
    def output_names(self, signature: Signature) -> tuple[str, ...]:
        require_npz_outputs(names := super().output_names(signature), signature)
        return names

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        body = encode_npz(dict(zip(names, answer.outputs, strict=True)))
        return Reply(200, self._binary_headers(NPZ, answer, turn), body)
