"""POST /v1/rerank, and /v2/rerank, which Cohere's current clients call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field

from service.codecs.outputs import dump_strictly
from service.codecs.texts import as_items, objects, wrong_item
from service.core.errors import quote
from service.core.tensors import Feeds, Signature, Value
from service.http.errors import JSON_TYPE, Reply
from service.protocols.openai.route import Count, TextPrediction, TextRequest, TextRoute
from service.scheduling.execution import Answer


class RerankRequest(TextRequest):
    query: str
    documents: list[Any] = Field(description="Strings, or objects with a `text`.")
    top_n: Count | None = Field(None, description="How many results to give. The default is all.")
    return_documents: bool | None = Field(None, description="Whether each result has its document's text.")
    rank_fields: list[str] | None = Field(None, max_length=1, description="The field to read in place of `text`.")
    max_tokens_per_doc: Count | None = Field(None, description="Cuts each document to so many tokens first.")
    max_chunks_per_doc: Count | None = Field(None, description="Ignored: a long document is cut, and never split.")
    priority: int | None = Field(None, description="Ignored.")


class _Reranking(TextPrediction):
    form, output, tasks = RerankRequest, "score", ("rerank",)
    request: RerankRequest

    def feeds(self, signature: Signature) -> Feeds:
        request, (field,) = self.request, self.request.rank_fields or ["text"]
        texts = [each.get(field) if type(each) is dict else each for each in as_items(request.documents, "documents")]
        for index, text in enumerate(texts):
            if type(text) is not str:
                raise wrong_item("documents", index, f"a string, or an object with a string in {quote(field)}")
        self._texts = texts if request.return_documents else None
        feeds = {
            "text": objects([(request.query, text) for text in texts]),
            "truncate": np.array(request.truncate is not False),
        }
        most = request.max_tokens_per_doc
        return feeds if most is None else feeds | {"document_tokens": np.array(most)}

    def discard_inputs(self) -> None:
        self.request.documents = []

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> Reply:
        scores, tokens, truncated = answer.outputs
        best = np.argsort(-scores, kind="stable")[: self.request.top_n].tolist()

        def document(convert: Callable[[Value], Any]) -> dict[str, Any]:
            results = [{"index": index, "relevance_score": convert(float(scores[index]))} for index in best]
            if self._texts is not None:
                for result in results:
                    result["document"] = {"text": self._texts[result["index"]]}
            return {
                "model": self.call.model,
                "version": self.call.version,
                "results": results,
                "usage": {"total_tokens": sum(tokens.tolist())},
                "truncated": truncated.nonzero()[0].tolist(),
            }

        return Reply(200, [JSON_TYPE], dump_strictly(document))


class RerankRoute(TextRoute):
    paths, prediction = ("/v1/rerank", "/v2/rerank"), _Reranking
