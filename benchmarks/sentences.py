"""English sentences for MiniLM, from the language reference that comes with Python."""

import random
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

_COUNT = 256
_TOKENS = range(5, 129)


def _prose() -> list[str]:
    # What is indented, or drawn with rules, is code, grammar, a table or a heading.
    paragraphs = [
        " ".join(paragraph.split())
        for text in topics.values()
        for paragraph in text.split("\n\n")
        if paragraph[:1].isupper() and not re.search(r"::=|>>>|[-=*]{4}", paragraph)
    ]
    pieces = {piece for paragraph in paragraphs for piece in re.split(r"(?<=[.?!]) (?=[A-Z])", paragraph)}
    return sorted(piece for piece in pieces if piece.endswith("."))


def tokenized() -> list[dict[str, Any]]:
    """A fixed random sample, so the lengths are spread as in the text."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    encodings = (tokenizer.encode(sentence, padding=None, truncation=None) for sentence in _prose())
    encoded = [list(each.ids) for each in encodings if len(each.ids) in _TOKENS]
    return [
        {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        for tokens in (np.array([ids]) for ids in random.Random(0).sample(encoded, _COUNT))
    ]
