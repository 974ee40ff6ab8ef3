"""The models: where each comes from, and what its requests look like."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Request = dict[str, Any]
# Takes a source of random numbers, and how much longer than the shortest this request is.
Requests = Callable[[np.random.Generator, int], Request]

FEATURES = 16
WORDS = ("parcel", "late", "refund", "thanks", "broken", "quick", "invoice", "friendly", "never", "again")


@dataclass(frozen=True)
class Download:
    repository: str
    file: str

    def __str__(self) -> str:
        return f"Downloaded `{self.file.rpartition('/')[2]}`"


@dataclass(frozen=True)
class Export:
    """A model of transformers, through `torch.onnx.export`."""

    repository: str
    dynamo: bool
    attention: str | None = "sdpa"
    opset: int = 20
    loader: str = "AutoModel"
    part: str | None = None

    def __str__(self) -> str:
        opset = f"opset {self.opset}" if self.opset != Export.opset else None
        return ", ".join(filter(None, ("dynamo" if self.dynamo else "TorchScript", self.attention, opset)))


@dataclass(frozen=True)
class Fit:
    """An estimator that is trained on made-up data."""

    estimator: str
    converter: str

    def __str__(self) -> str:
        return self.converter


class Entry(NamedTuple):
    title: str
    source: Download | Export | Fit
    requests: Requests


def _tokens(*names: str) -> Requests:
    def request(random: np.random.Generator, more: int) -> Request:
        ids = random.integers(1000, 20_000, (1, 48 + more))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {name: inputs[name] for name in ("input_ids", *names)}

    return request


def _floats(name: str, *shape: int) -> Requests:
    return lambda random, more: {name: random.standard_normal((1, *shape), np.float32)}


def _sound(random: np.random.Generator, more: int) -> Request:
    return {"input_values": random.standard_normal((1, 16_000 + 100 * more), np.float32)}


def _phonemes(random: np.random.Generator, more: int) -> Request:
    # The first and the last scale are those of its noise.
    ids = random.integers(1, 100, (1, 20 + more))
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


def _text(random: np.random.Generator, more: int) -> Request:
    return {"text": np.array([[" ".join(random.choice(WORDS, 5 + more))]], object)}


_BERT, _MASKED, _TABLE = _tokens("attention_mask", "token_type_ids"), _tokens("attention_mask"), _floats("X", FEATURES)
_IMAGE = _floats("pixel_values", 3, 224, 224)
_XENOVA, _GPT = "Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_CLASSIFIER, _CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"

MODELS = {
    "minilm-xenova": Entry("all-MiniLM-L6-v2, Xenova's", Download(_XENOVA, "onnx/model.onnx"), _BERT),
    "minilm-int8": Entry("The same, dynamically quantized", Download(_XENOVA, "onnx/model_quantized.onnx"), _BERT),
    "minilm": Entry("all-MiniLM-L6-v2", Export("sentence-transformers/all-MiniLM-L6-v2", True), _BERT),
    "e5": Entry("e5-small-v2", Export("intfloat/e5-small-v2", True, opset=23), _BERT),
    "mpnet": Entry("all-mpnet-base-v2", Export("sentence-transformers/all-mpnet-base-v2", False, "eager"), _MASKED),
    "bert": Entry("bert-base-uncased", Export("google-bert/bert-base-uncased", False), _BERT),
    "roberta": Entry("roberta-base", Export("FacebookAI/roberta-base", True), _MASKED),
    "distilbert": Entry(
        "DistilBERT for SST-2",
        Export("distilbert/distilbert-base-uncased-finetuned-sst-2-english", True, "eager", loader=_CLASSIFIER),
        _MASKED,
    ),
    "cross-encoder": Entry(
        "ms-marco-MiniLM-L6-v2, a cross-encoder",
        Export("cross-encoder/ms-marco-MiniLM-L6-v2", False, "eager", loader=_CLASSIFIER),
        _BERT,
    ),
    "distilgpt2": Entry("distilgpt2", Export(_GPT, False, loader=_CAUSAL), _MASKED),
    "distilgpt2-unmasked": Entry("distilgpt2 without a mask", Export(_GPT, True, loader=_CAUSAL), _tokens()),
    "resnet": Entry(
        "ResNet-50", Export("microsoft/resnet-50", False, None, loader="AutoModelForImageClassification"), _IMAGE
    ),
    "dinov2": Entry("dinov2-small", Export("facebook/dinov2-small", True), _IMAGE),
    "whisper": Entry(
        "whisper-tiny's encoder",
        Export("openai/whisper-tiny", True, part="encoder"),
        _floats("input_features", 80, 3000),
    ),
    "wav2vec2": Entry(
        "wav2vec2-base-960h", Export("facebook/wav2vec2-base-960h", False, loader="AutoModelForCTC"), _sound
    ),
    "piper": Entry(
        "Piper, text to speech",
        Download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        _phonemes,
    ),
    "logistic": Entry("StandardScaler and LogisticRegression", Fit("logistic", "skl2onnx"), _TABLE),
    "tfidf": Entry("TfidfVectorizer and LogisticRegression", Fit("tfidf", "skl2onnx"), _text),
    "lightgbm": Entry("LightGBM", Fit("lightgbm", "onnxmltools"), _TABLE),
    "xgboost": Entry("XGBoost", Fit("xgboost", "onnxmltools"), _TABLE),
}
