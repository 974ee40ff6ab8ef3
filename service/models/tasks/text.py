"""The tasks that take text: embedding, reranking and classification."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from service.codecs.limits import output_too_large
from service.codecs.texts import Text
from service.codecs.tokenizer import Tokenizer, Tokens
from service.core.errors import Invalid, listing
from service.core.tensors import Feeds, Signature, Spec, Tensor, Value
from service.models.tasks.gathering import Gatherer
from service.models.tasks.pooling import normalized, pool
from service.models.tasks.scores import CLASS_OUTPUTS, classes, sigmoid
from service.models.tasks.task import Task, require_wanted
from service.scheduling.execution import Answer

# Each element of `text` is a `Text`.
_INPUTS = (Spec("text", "string", ("N",)), Spec("truncate", "bool", (), has_default=True))
# How many tokens of each text the model got, and whether there were more.
COUNTS = (Spec("tokens", "int64", ("N",)), Spec("truncated", "bool", ("N",)))

# More logits than this are scored on a thread.
_QUICK_LOGITS = 4096
_threads = ThreadPoolExecutor(4, "tokenize")
# A request of one text up to this length has a thread that no long text can hold.
_SHORT_CHARACTERS = 2048
_short_texts = Gatherer[list[Tokens]](ThreadPoolExecutor(1, "tokenize-short"))


class _TextTask(Task):
    @property
    def _tokenizer(self) -> Tokenizer:
        assert self.servable.task.tokenizer is not None
        return self.servable.task.tokenizer

    def _check(self, texts: Sequence[Text]) -> None:
        """Raises Invalid for a form of text that the task does not take."""

    def _reduce(self, row: Tensor, length: int, feeds: Feeds) -> Tensor:
        """Returns what is kept of the model's output for a text of this many tokens."""
        return row.astype(np.float32)

    @abstractmethod
    async def _outputs(self, rows: Tensor) -> dict[str, Value]: ...

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        self._check(texts := feeds["text"])
        self.servable.require_room()
        tokenizer = self._tokenizer
        tokens = await self._tokenize(texts, int(feeds.get("document_tokens", 0)) or None, deadline, is_gone)
        lengths, truncated = [len(each.ids) for each in tokens], [each.is_truncated for each in tokens]
        if any(truncated) and not feeds.get("truncate", True):
            raise Invalid(
                "text_too_long",
                f"the model takes {tokenizer.steps.most_tokens} tokens, and the texts at these positions have more: "
                f"{listing(np.flatnonzero(truncated).tolist())}; shorten them, or leave out `truncate`",
            )

        async def feeds_of(index: int) -> Feeds:
            return tokenizer.feeds(tokens[index])

        def reduce(index: int, row: Tensor) -> Tensor:
            if (kept := self._reduce(row, lengths[index], feeds)).nbytes * len(tokens) > self.servable.max_output_bytes:
                raise output_too_large(self.servable.max_output_bytes)
            return kept

        # Neighbours in this order need the least padding to share a run.
        order = sorted(range(len(tokens)), key=lengths.__getitem__)
        ran = await self.run_rows(order, lengths, feeds_of, reduce, deadline, is_gone)
        counts = {"tokens": np.array(lengths), "truncated": np.array(truncated)}
        return self.answer(await self._outputs(np.array(ran.outputs)) | counts, outputs, ran)

    async def _tokenize(
        self, texts: Sequence[Text], most_second: int | None, deadline: float, is_gone: Callable[[], bool]
    ) -> list[Tokens]:
        chunks, tokens = self._tokenizer.in_chunks(texts, most_second), list[Tokens]()
        if len(texts) == 1 and type(texts[0]) is str and len(texts[0]) <= _SHORT_CHARACTERS:
            return await _short_texts.run(chunks.__next__)
        # Between two chunks, other requests get the threads.
        while len(tokens) < len(texts):
            require_wanted(deadline, is_gone)
            tokens += await asyncio.get_running_loop().run_in_executor(_threads, chunks.__next__)
        return tokens


class Embed(_TextTask):
    signature = Signature(
        (*_INPUTS, Spec("dimensions", "int64", (), has_default=True)),
        (Spec("embedding", "float32", ("N", "D")), *COUNTS),
    )

    def _check(self, texts: Sequence[Text]) -> None:
        if tuple in map(type, texts):
            raise Invalid("invalid_request", "the model embeds single texts, and not pairs; send a list of strings")

    def _reduce(self, row: Tensor, length: int, feeds: Feeds) -> Tensor:
        plan, wanted = self.plan, feeds.get("dimensions")
        if plan.pooling:
            embedding = pool(row[:length], plan.pooling, 0 if plan.pools_prompt else self._tokenizer.prompt_tokens)
        else:
            embedding = row.astype(np.float32)
        embedding = (normalized(embedding) if plan.normalize else embedding)[: plan.most_dimensions]
        if wanted is None or wanted == len(embedding):
            return embedding
        if wanted > len(embedding):
            raise Invalid("invalid_request", f"'dimensions' is over the model's {len(embedding)}; ask for at most that")
        return normalized(embedding[:wanted]) if plan.normalize else embedding[:wanted]

    async def _outputs(self, rows: Tensor) -> dict[str, Value]:
        return {"embedding": rows}


class Rerank(_TextTask):
    signature = Signature(
        (*_INPUTS, Spec("document_tokens", "int64", (), has_default=True)), (Spec("score", "float64", ("N",)), *COUNTS)
    )

    def _check(self, texts: Sequence[Text]) -> None:
        if set(map(type, texts)) != {tuple}:
            remedy = 'send "text": [[query, document], ...], or use /v1/rerank'
            raise Invalid("invalid_request", f"the model scores pairs of texts; {remedy}")

    async def _outputs(self, rows: Tensor) -> dict[str, Value]:
        # In float32, all logits over 17 would tie.
        return {"score": sigmoid(rows[:, 0].astype(np.float64))}


class Classify(_TextTask):
    signature = Signature(_INPUTS, (*CLASS_OUTPUTS, *COUNTS))

    async def _outputs(self, rows: Tensor) -> dict[str, Value]:
        if rows.size > _QUICK_LOGITS:
            return await asyncio.to_thread(classes, self.plan, rows)
        return classes(self.plan, rows)
