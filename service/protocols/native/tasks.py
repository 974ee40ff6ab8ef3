"""The predictions of /predict that carry texts or images."""

from dataclasses import replace

import numpy as np

from service.codecs.images import read_images
from service.codecs.npy import NPZ
from service.codecs.outputs import encode_json
from service.codecs.predict_request import PredictRequest
from service.codecs.texts import objects, read_texts
from service.core.errors import Invalid, NotAcceptable
from service.core.tensors import Feeds, Signature
from service.http.errors import JSON_TYPE, Reply
from service.models.tasks.text import COUNTS
from service.protocols.native.predictions import NativePrediction
from service.protocols.routes import HttpCall
from service.scheduling.execution import Answer


def task_prediction(call: HttpCall, request: PredictRequest, is_large: bool, reply: str) -> NativePrediction:
    if request.sequence is not None:
        raise Invalid("invalid_request", f"a sequence cannot take `{request.kind}`; send `inputs`, or no `sequence`")
    if reply == NPZ:
        raise NotAcceptable("not_acceptable", f"`{request.kind}` is not answered in npz; ask for JSON, or for a table")
    prediction = (_TextPrediction if request.kind == "text" else _ImagePrediction)(call, request, is_large)
    prediction.batch_key = None
    return prediction


class _TextPrediction(NativePrediction):
    tasks = ("embed", "rerank", "classify")

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        shown = replace(signature, outputs=signature.outputs[: -len(COUNTS)])
        return *super().output_names(shown), "truncated"

    def feeds(self, signature: Signature) -> Feeds:
        return {"text": objects(read_texts(self.request.inputs, "text")), "truncate": np.array(self.request.truncate)}

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        if self.table_type is not None:
            # `truncated` is then a column.
            return super().encode(signature, names, answer, turn)
        outputs = dict(zip(names, answer.outputs, strict=True))
        envelope = self.envelope(answer, turn) | {"truncated": np.flatnonzero(outputs.pop("truncated")).tolist()}
        return Reply(200, [JSON_TYPE], encode_json(envelope, outputs))


class _ImagePrediction(NativePrediction):
    tasks = ("classify_image",)

    def feeds(self, signature: Signature) -> Feeds:
        return {"images": objects(read_images(self.request.inputs))}
