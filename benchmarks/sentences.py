"""English sentences for MiniLM, from the language reference that comes with Python."""

import random
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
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


def _sample() -> list[tuple[str, list[int]]]:
    """A fixed random sample with its token ids, so the lengths are spread as in the text."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    encoded = ((each, list(tokenizer.encode(each, padding=None, truncation=None).ids)) for each in _prose())
    return random.Random(0).sample([(each, ids) for each, ids in encoded if len(ids) in _TOKENS], _COUNT)


def texts() -> list[dict[str, Any]]:
    return [{"text": np.array([sentence], object)} for sentence, _ in _sample()]


def tokenized() -> list[dict[str, Any]]:
    return [
        {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        for tokens in (np.array([ids]) for _, ids in _sample())
    ]


def model_folder(model: Path, folder: Path) -> Path:
    """Puts the ONNX file beside sentence-transformers' files for the same weights, and gives its new path."""
    source = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    return shutil.copyfile(model, folder / "model.onnx")
