"""Tiny text models in the hub's layout, and their answers by tokenizers and bare onnxruntime."""

import json
import string

import numpy as np
import onnx
import onnxruntime
import tokenizers

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "query"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *dict.fromkeys([*WORDS, *string.ascii_lowercase]), "##s", ":", "猫"]
WIDTH, POSITIONS, MOST_TOKENS = 8, 32, 12
TEXTS = ["The cat sat.", "", "猫 on a mat 🙂", "dogs ran far " * 9, "a"]


def _template(*parts):
    return [{"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": kind}} for name, kind in parts]


_SINGLE = (("[CLS]", 0), ("A", 0), ("[SEP]", 0))
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
# As on the hub, padding and truncation were left on when it was saved.
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 6},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [{"id": index, "content": token, **_FLAGS} for index, token in enumerate(VOCABULARY[:4])],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": _template(*_SINGLE),
        "pair": _template(*_SINGLE, ("B", 1), ("[SEP]", 1)),
        "special_tokens": {
            token: {"id": token, "ids": [VOCABULARY.index(token)], "tokens": [token]} for token in ("[CLS]", "[SEP]")
        },
    },
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {token: index for index, token in enumerate(VOCABULARY)},
    },
}
_LIBRARY = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZER)).compile()

_GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
    => (float[{shape}] {output})
<int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] zero = {{0}}>
{{
  words = Gather (word_table, input_ids)
  types = Gather (type_table, token_type_ids)
  length = Shape <start = 1> (input_ids)
  places = Slice (position_table, zero, length, zero)
  typed = Add (words, types)
  summed = Add (typed, places)
  vectors = Tanh (summed)
  mask = Cast <to = 1> (attention_mask)
  weights = Unsqueeze (mask, two)
  masked = Mul (vectors, weights)
  total = ReduceSum <keepdims = 0> (masked, one)
  {output} = {last}
}}
"""


def model(output="last_hidden_state", labels=WIDTH, words=None):
    """Gives a vector for each token as `last_hidden_state`, and under any other name `labels` values for each text."""
    has_tokens = output == "last_hidden_state"
    shape, last = (
        (f"batch, length, {WIDTH}", "Identity (vectors)")
        if has_tokens
        else (f"batch, {labels}", "MatMul (total, head)")
    )
    proto, random = (
        onnx.parser.parse_model(_GRAPH.format(shape=shape, output=output, last=last)),
        np.random.default_rng(0),
    )
    rows = {"word_table": words or len(VOCABULARY), "type_table": 2, "position_table": POSITIONS}
    tables = {name: random.normal(size=(count, WIDTH)) for name, count in rows.items()}
    for name, table in (tables | ({} if has_tokens else {"head": random.normal(size=(WIDTH, labels)) / 8})).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float32), name))
    return proto.SerializeToString()


def plain_files(architecture="BertModel", **config):
    return {
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"model_max_length": MOST_TOKENS},
        "config.json": {"architectures": [architecture], "max_position_embeddings": POSITIONS, **config},
    }


def sentence_files(*last_modules, **pooling):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{name}", name) for name in last_modules)]
    return plain_files() | {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
    }


def classifier_files(*labels, **config):
    return plain_files("BertForSequenceClassification", id2label=dict(enumerate(labels)), **config)


def upload(server, name, proto, files, **query):
    assets = [
        ("assets", (path, each if isinstance(each, bytes) else json.dumps(each).encode()))
        for path, each in files.items()
    ]
    return server.http.post(f"/models/{name}", files=[("model", ("model.onnx", proto)), *assets], params=query)


def publish(server, name, proto, files, **query):
    reply = upload(server, name, proto, files, **query)
    assert reply.status_code == 201, reply.text
    return reply.json()


def encode(text, most=MOST_TOKENS, side="right"):
    return _LIBRARY.encode(text, padding=None, truncation=tokenizers.Truncation(max_length=most, direction=side))


def bare_outputs(proto, texts):
    session, outputs = onnxruntime.InferenceSession(proto, providers=["CPUExecutionProvider"]), []
    for each in map(encode, texts):
        rows = {"input_ids": each.ids, "attention_mask": each.attention_mask, "token_type_ids": each.type_ids}
        outputs.append(session.run(None, {name: np.array([row]) for name, row in rows.items()})[0][0])
    return outputs


def unit_means(texts):
    means = np.array([tokens.mean(axis=0) for tokens in bare_outputs(model(), texts)])
    return means / np.linalg.norm(means, axis=1, keepdims=True)
