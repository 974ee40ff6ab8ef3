"""Text in and embeddings out, as the peers do it. The model's file lies in a folder of sentence-transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.model import open_session
from benchmarks.peers.plan import Plan

_MOST_TOKENS = 256
# A larger batch is sorted by length and run in groups, since padding it whole wastes more than batching saves.
_GROUP = 4


class OnnxEncoder:
    """The same tokenizer and ONNX file as ortserve has, with pooling in numpy."""

    def __init__(self, plan: Plan) -> None:
        from tokenizers import Tokenizer

        self._session = open_session(plan)
        self._tokenizer = Tokenizer.from_file(str(Path(plan.file).with_name("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MOST_TOKENS)

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return self.answer_all([request])[0]

    def answer_all(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        rows = [each.ids for each in self._tokenizer.encode_batch_fast([request["text"][0] for request in requests])]
        order, embeddings = sorted(range(len(rows)), key=lambda row: len(rows[row])), {}
        for start in range(0, len(order), _GROUP):
            group = order[start : start + _GROUP]
            embeddings.update(zip(group, self._embed([rows[row] for row in group]), strict=True))
        return [{"embedding": embeddings[row][None]} for row in range(len(rows))]

    def _embed(self, rows: list[list[int]]) -> Any:
        ids, mask, types = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        (states,) = self._session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class LibraryEncoder:
    """sentence-transformers itself, on PyTorch."""

    def __init__(self, plan: Plan) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(plan.threads)
        self._model = SentenceTransformer(str(Path(plan.file).parent), device="cpu")

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return {"embedding": self._model.encode(request["text"], show_progress_bar=False)}
