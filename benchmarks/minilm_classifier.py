"""MiniLM with a random head, in place of the classifier of docs/examples/sentiment."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

from docs.examples.sentiment.build import TOKENIZER
from tests.support import minilm


def put_into(repository: Path) -> None:
    tokenizer = json.loads(Path(minilm.download("tokenizer.json")).read_text())
    lengths = {name: TOKENIZER[name] for name in ("padding", "truncation")}
    (repository / "tokenizer/1/tokenizer.json").write_text(json.dumps(tokenizer | lengths))
    model = onnx.load(minilm.download("onnx/model.onnx"))
    graph = model.graph
    graph.input.remove(next(each for each in graph.input if each.name == "token_type_ids"))
    constants = {"zero": np.array(0), "head": np.random.default_rng(0).normal(0, 0.1, (384, 3)).astype(np.float32)}
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    graph.node.insert(0, make_node("Mul", ["input_ids", "zero"], ["token_type_ids"]))
    graph.node.append(make_node("Gather", ["last_hidden_state", "zero"], ["first_token"], axis=1))
    graph.node.append(make_node("MatMul", ["first_token", "head"], ["logits"]))
    graph.node.append(make_node("Softmax", ["logits"], ["probabilities"]))
    graph.output[0].CopyFrom(make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch_size", 3]))
    onnx.save(model, repository / "classifier/1/model.onnx")
