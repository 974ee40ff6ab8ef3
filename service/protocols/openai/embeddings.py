"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import Field

from service.codecs.outputs import dump_strictly
from service.codecs.texts import objects, read_texts_or_tokens
from service.core.tensors import Feeds, Signature
from service.http.errors import JSON_TYPE, Reply
from service.protocols.openai.errors import openai_error
from service.protocols.openai.route import Count, TextPrediction, TextRequest, TextRoute
from service.scheduling.execution import Answer


class EmbeddingsRequest(TextRequest):
    input: Any = Field(description="A text, a list of the model's own token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = Field(None, description="Keeps only the first values of each embedding.")
    user: str | None = Field(None, description="Ignored.")


class _Embeddings(TextPrediction):
    form, output, tasks = EmbeddingsRequest, "embedding", ("embed",)
    request: EmbeddingsRequest

    def feeds(self, signature: Signature) -> Feeds:
        request = self.request
        feeds = {
            "text": objects(read_texts_or_tokens(request.input, "input")),
            "truncate": np.array(request.truncate is not False),
        }
        return feeds if request.dimensions is None else feeds | {"dimensions": np.array(request.dimensions)}

    def discard_inputs(self) -> None:
        self.request.input = None

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        embeddings, tokens, truncated = answer.outputs
        if self.request.encoding_format == "base64":
            embeddings = [base64.b64encode(row).decode() for row in embeddings.astype("<f4", copy=False)]
        total = sum(tokens.tolist())
        envelope = {
            "object": "list",
            "model": self.call.model,
            "version": self.call.version,
            "usage": {"prompt_tokens": total, "total_tokens": total},
            "truncated": truncated.nonzero()[0].tolist(),
        }
        body = dump_strictly(
            lambda convert: (
                envelope
                | {
                    "data": [
                        {"object": "embedding", "index": i, "embedding": convert(row)}
                        for i, row in enumerate(embeddings)
                    ]
                }
            )
        )
        return Reply(200, [JSON_TYPE], body)


class EmbeddingsRoute(TextRoute):
    paths, prediction = ("/v1/embeddings",), _Embeddings

    def restate_error(self, reply: Reply) -> Reply:
        return openai_error(reply)
