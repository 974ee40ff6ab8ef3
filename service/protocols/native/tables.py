"""Records as a prediction's data, and tables as its reply."""

from collections.abc import Sequence
from typing import Self

from service.codecs.predict_request import PredictRequest
from service.codecs.tables.formats import CSV, require_pyarrow
from service.codecs.tables.records import feeds_from_records
from service.core.tensors import Feeds, Signature
from service.http.errors import Reply
from service.protocols.native.predictions import JsonPrediction, NativePrediction
from service.protocols.routes import HttpCall
from service.scheduling.execution import Answer
from service.scheduling.rows import RowsMismatch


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


class TableReplyPrediction(NativePrediction):
    """Any request whose `Accept` names a table."""

    # The first reply imports pyarrow, and each may be wide, so none is encoded on the event loop.
    quick_answer_bytes = -1

    def __init__(self, call: HttpCall, request: PredictRequest, is_large: bool, media_type: str) -> None:
        require_pyarrow()
        super().__init__(call, request, is_large)
        self._media_type, self.batch_key = media_type, None

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        from service.codecs.tables.writing import encode_table, outputs_table

        body = encode_table(outputs_table(dict(zip(names, answer.outputs, strict=True))), self._media_type)
        content_type = f"{CSV}; charset=utf-8" if self._media_type == CSV else self._media_type
        return Reply(200, self.binary_headers(content_type, answer, turn), body)
