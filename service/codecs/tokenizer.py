"""Texts to a model's inputs, cut as transformers cuts them.

tokenizers gives the tokens of each text. Truncation and special tokens are done here, since tokenizers 1.0 does not say
whether it has truncated, and so that a query is tokenized once for all its documents.
"""

import importlib.util
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from service.codecs.texts import Text
from service.codecs.tokenizer_file import read_tokenizer
from service.core.errors import Invalid, TooLarge, without_extra
from service.core.tensors import NUMPY_DTYPES, Feeds, Tensor
from service.schemas.model_folder import TOKENIZER, invalid_assets
from service.schemas.tasks import TextSteps

# Of one text, at most so many characters are tokenized.
MOST_CHARACTERS = 2**20
# The first try at a long text takes so many characters for each token that is needed.
_CHARACTERS_PER_TOKEN = 6
# A chunk has about so many characters, and a short text counts as this many.
_CHARACTERS_AT_ONCE, _LEAST_CHARACTERS = 2**15, 128


class Tokens(NamedTuple):
    ids: Tensor
    type_ids: Tensor
    is_truncated: bool


class _Part(NamedTuple):
    """A special token, or the place of a text if `token` is None."""

    token: int | None
    type_id: int


@dataclass(slots=True)
class _Read:
    """A text, with the tokens of as many of its characters as have been needed."""

    text: str
    characters: int = -1
    ids: list[int] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return self.characters == len(self.text)


def missing_tokenizers() -> Invalid | None:
    if importlib.util.find_spec("tokenizers") is not None:
        return None
    return Invalid("missing_extra", without_extra("texts need tokenizers", "text"))


def unusable_tokenizer(error: BaseException) -> Invalid:
    return invalid_assets(f"{TOKENIZER} cannot be used ({str(error)[:300]})")


class Tokenizer:
    """Its methods block, and may be called on several threads at once."""

    def __init__(self, file: Path, steps: TextSteps) -> None:
        # The library's own threads would compete with the model's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        import tokenizers

        self.steps = steps
        json, self._keeps_end, word_break = read_tokenizer(file, steps)
        self._word_break = re.compile(word_break) if word_break else None
        library: Any = tokenizers.Tokenizer.from_str(json)
        if hasattr(library, "compile"):
            library = library.compile()
            self._encode = partial(library.encode_batch, encode_special_tokens=steps.config.split_special_tokens)
        else:
            # Before 1.0, only the batch methods release the interpreter's lock, and this one skips the offsets.
            library.encode_special_tokens = steps.config.split_special_tokens
            self._encode = library.encode_batch_fast
        self.vocabulary_size: int = library.get_vocab_size()
        self._templates = self._read_templates()
        names = steps.config.model_input_names
        self._has_types = names is None or "token_type_ids" in names
        # How many tokens at the start of a text precede the caller's own.
        self.prompt_tokens = 0
        if steps.prompt:
            ends_with_special = self._templates[0][-1].token is not None
            self.prompt_tokens = len(self.tokenize([""])[0].ids) - ends_with_special

    def _read_templates(self) -> list[list[_Part]]:
        """Finds where the special tokens go for one text and for two, by encoding a word with and without them."""
        templates = []
        (word,) = self._ids(["a"])
        for count, sample in enumerate(("a", ("a", "a")), 1):
            (encoding,) = self._encode([sample])
            ids, types, parts, position = encoding.ids, encoding.type_ids, [], 0
            while position < len(ids):
                is_text = bool(word) and ids[position : position + len(word)] == word
                parts.append(_Part(None if is_text else ids[position], types[position]))
                position += len(word) if is_text else 1
            if sum(part.token is None for part in parts) != count:
                raise ValueError("its special tokens cannot be told from a text's")
            templates.append(parts)
        return templates

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        """Each is a text, a pair of texts, or the ids that the model is to get."""
        return [tokens for chunk in self.in_chunks(texts) for tokens in chunk]

    def in_chunks(self, texts: Iterable[Text], most_second: int | None = None) -> Iterator[list[Tokens]]:
        """Tokenizes a few texts at each step. `most_second` limits the tokens of a pair's second text."""
        prompt, size = self.steps.prompt, self.steps.most_tokens * _CHARACTERS_PER_TOKEN
        known: dict[str, _Read] = {}
        for chunk in _chunks(texts):
            parts = [(prompt + own[0], *own[1:]) if (own := _strings(text)) else () for text in chunk]
            # A query is kept from one chunk to the next.
            known = {text: known.get(text) or _Read(text) for each in parts for text in each}
            self._read([each for each in known.values() if each.characters < 0], size)
            for each in known.values():
                while not each.is_whole and len(each.ids) <= self.steps.most_tokens:
                    self._read([each], 2 * each.characters)
            yield [
                self._given(text) if isinstance(text, np.ndarray) else self._fit([known[p] for p in own], most_second)
                for text, own in zip(chunk, parts, strict=True)
            ]

    def feeds(self, tokens: Tokens) -> Feeds:
        """Returns a request of one row."""
        steps, ids, feeds = self.steps, tokens.ids, {}
        for spec in steps.inputs:
            row = np.zeros((1, steps.fixed_length or len(ids)), NUMPY_DTYPES[spec.dtype])
            if spec.name == "input_ids":
                row[0, : len(ids)] = ids
            elif spec.name == "attention_mask":
                row[0, : len(ids)] = 1
            elif spec.name == "position_ids":
                row[0, : len(ids)] = _positions(ids, steps.position_pad_id)
            elif self._has_types:
                row[0, : len(ids)] = tokens.type_ids
            feeds[spec.name] = row
        return feeds

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError:
            raise Invalid("invalid_value", "a text holds half of a surrogate pair; send valid Unicode") from None
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]

    def _read(self, texts: list[_Read], size: int) -> None:
        kept = [self._kept(each.text, size) for each in texts]
        for each, part, ids in zip(texts, kept, self._ids(kept), strict=True):
            each.characters, each.ids = len(part), ids

    def _kept(self, text: str, size: int) -> str:
        """Returns whole words from the end of the text that truncation keeps, with at least `size` characters."""
        if len(text) > size and self._word_break is not None:
            if not self._keeps_end:
                if found := self._word_break.search(text, size, MOST_CHARACTERS):
                    return text[: found.start()]
            elif found := self._word_break.search(text, len(text) - min(2 * size, MOST_CHARACTERS), len(text) - size):
                return text[found.start() :]
        if len(text) > MOST_CHARACTERS:
            raise TooLarge(
                "text_too_large",
                f"a text has over {MOST_CHARACTERS} characters, and cannot be cut between words before that; "
                "send a shorter one",
            )
        return text

    def _fit(self, texts: list[_Read], most_second: int | None) -> Tokens:
        # The longer of two long texts gets the odd token, so they are read until it is known which that is.
        if len(texts) == 2 and self._room(2) % 2:
            while not (shorter := min(texts, key=lambda each: len(each.ids))).is_whole:
                if len(shorter.ids) >= (most_second or math.inf):
                    break
                self._read([shorter], 2 * shorter.characters)
        return self._truncated([each.ids for each in texts], most_second)

    def _room(self, count: int) -> int:
        """How many tokens of so many texts fit beside the special ones."""
        return max(0, self.steps.most_tokens - len(self._templates[count - 1]) + count)

    def _truncated(self, texts: list[list[int]], most_second: int | None = None) -> Tokens:
        lengths, room = [len(ids) for ids in texts], self._room(len(texts))
        if len(texts) == 1:
            counts = [min(lengths[0], room)]
        else:
            counts = _longest_first(lengths[0], min(lengths[1], most_second or lengths[1]), room)
        return self._join([self._cut(ids, count) for ids, count in zip(texts, counts, strict=True)], counts != lengths)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self._keeps_end else ids[:count]

    def _join(self, texts: list[list[int]], is_truncated: bool) -> Tokens:
        ids: list[int] = []
        types: list[int] = []
        remaining = iter(texts)
        for token, type_id in self._templates[len(texts) - 1]:
            ids += next(remaining) if token is None else [token]
            types += [type_id] * (len(ids) - len(types))
        if not ids:
            raise Invalid("invalid_value", "a text has no tokens, and this model adds none; leave out empty texts")
        return Tokens(np.array(ids, np.int32), np.array(types, np.uint8), is_truncated)

    def _given(self, ids: Tensor) -> Tokens:
        if ids.min() < 0 or ids.max() >= self.vocabulary_size:
            raise Invalid(
                "invalid_value",
                f"a token id is not between 0 and {self.vocabulary_size - 1}; use this model's tokenizer, or send text",
            )
        if len(ids) <= self.steps.most_tokens:
            return Tokens(ids, np.zeros(len(ids), np.uint8), False)
        # The special tokens at both ends survive the cut.
        template = [part.token for part in self._templates[0]]
        own, head, tail = ids.tolist(), template.index(None), len(template) - template.index(None) - 1
        if [*own[:head], None, *own[len(own) - tail :]] == template:
            return self._truncated([own[head : len(own) - tail]])
        return self._given(np.array(self._cut(own, self.steps.most_tokens)))._replace(is_truncated=True)


def _strings(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text if isinstance(text, tuple) else ()


def _chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    chunk, size = list[Text](), 0
    for text in texts:
        chunk.append(text)
        size += max(_LEAST_CHARACTERS, sum(map(len, _strings(text))) or len(text))
        if size >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """Returns how many tokens each of two texts keeps. If they do not fit, the shorter keeps up to half the room."""
    if first + second <= room:
        return [first, second]
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def _positions(ids: Tensor, pad_id: int | None) -> Tensor:
    if pad_id is None:
        return np.arange(len(ids))
    counts = ids != pad_id
    positions: Tensor = np.cumsum(counts) * counts + pad_id
    return positions
