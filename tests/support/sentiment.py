"""Requests to the ensemble of docs/examples/sentiment, and the answers of tokenizers and bare onnxruntime."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from docs.examples.sentiment.build import WORDS
from tests.support.models import bare_session

PATH = "/v2/models/sentiment/infer"
_LABELS = ("negative", "neutral", "positive")


def texts(count):
    """Of 1 to 40 words, so some are truncated."""
    draw, words = random.Random(0), [*list(WORDS)[2:], "Great!", "naïve", *["the", "film", "was", "and"] * 15]
    return [" ".join(draw.choices(words, k=draw.randint(1, 40))) for _ in range(count)]


def request_body(text):
    return json.dumps({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [text]}]}).encode()


def answer_in(reply):
    return {each["name"]: (each["shape"], each["data"]) for each in json.loads(reply)["outputs"]}


def expected_answers(repository, texts):
    """In the form of `answer_in`."""
    tokenizer = Tokenizer.from_file(str(repository / "tokenizer/1/tokenizer.json")).compile()
    session, answers = bare_session(repository / "classifier/1/model.onnx"), []
    for encoding in map(tokenizer.encode, texts):
        feeds = {"input_ids": np.int64([encoding.ids]), "attention_mask": np.int64([encoding.attention_mask])}
        ((scores,),) = session.run(None, feeds)
        label, score = _LABELS[scores.argmax()], pytest.approx(scores.max(), abs=1e-5)
        answers.append({"label": ([1, 1], [label]), "score": ([1, 1], [score])})
    return answers
