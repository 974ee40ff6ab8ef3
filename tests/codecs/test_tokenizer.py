"""Texts are cut as tokenizers itself cuts them, whatever part of them is read."""

import json
import random

import pytest

from service.codecs.tokenizer import Tokenizer
from service.core.tensors import Spec
from service.schemas.model_folder import TokenizerConfig
from service.schemas.tasks import TextSteps
from tests.support import text

PIECES = [*text.WORDS, "cats", "猫猫", "[SEP]", " ", "\n", "\x00" * 30, "É", "x" * 150, ":"]


@pytest.fixture
def load(tmp_path):
    def load(most=12, inputs=(), config=None, **steps):
        (file := tmp_path / "tokenizer.json").write_text(json.dumps(text.TOKENIZER))
        specs = tuple(Spec(name, "int32", None) for name in inputs)
        return Tokenizer(file, TextSteps(specs, TokenizerConfig(**config or {}), None, most, **steps))

    return load


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("most", [11, 12])
def test_texts_and_pairs_get_the_librarys_tokens(load, most, side):
    draw = random.Random(0)

    def one():
        return "".join(draw.choice(PIECES) + draw.choice(["", " ", " "]) for _ in range(draw.choice([0, 2, 5, 9, 80])))

    texts = [*(one() for _ in range(100)), *((one(), one()) for _ in range(300))]
    for each, tokens in zip(texts, load(most, config={"truncation_side": side}).tokenize(texts), strict=True):
        expected = text.encode(each, most, side)
        assert (tokens.ids.tolist(), tokens.type_ids.tolist()) == (expected.ids, expected.type_ids), each
        assert tokens.is_truncated == (len(text.encode(each, 10**6)) > most)


@pytest.mark.parametrize("word", ["cat ", "猫"])
def test_only_the_start_of_a_huge_text_is_read(load, word):
    # Reading the end would raise.
    (tokens,) = load().tokenize([word * 2**21 + "\ud800"])
    assert tokens.ids.tolist() == text.encode(word * 20).ids


def test_the_other_files_decide_about_lower_case(load):
    cased = {"do_lower_case": False}
    ids = [
        tokenizer.tokenize(["Cat"])[0].ids.tolist()
        for tokenizer in (
            load(config=cased),
            load(config=cased, lower_case=True),
            load(config=cased | {"tokenizer_class": "PreTrainedTokenizerFast"}),
        )
    ]
    assert ids == [text.encode("[UNK]").ids, text.encode("cat").ids, text.encode("cat").ids]


def test_fixed_lengths_are_padded_and_roberta_counts_positions_after_its_padding_id(load):
    tokenizer = load(6, ("attention_mask", "position_ids"), fixed_length=6, position_pad_id=1)
    feeds = tokenizer.feeds(tokenizer.tokenize(["a cat"])[0])
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0]]
    assert feeds["position_ids"].tolist() == [[2, 3, 4, 5, 0, 0]]
