"""Small models over tokens and a mask, in ONNX text. No input is named for what it does."""

import numpy as np
from onnx import numpy_helper

from tests.support.models import parse

# `e` is the embedded tokens, [N,L,4]; `m` is the mask as floats, [N,L,1]; `length` is L.
_EMBEDDED = """
    e = Gather (table, a)  f = Cast <to = 1> (b)  m = Unsqueeze (f, two)
    shape = Shape (a)  length = Gather (shape, one_)"""
_CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64 zero_ = {0}, int64 one_ = {1},
    int64 last_ = {-1}, int64 third_ = {2}, int64 long_ = {100}, float unit = {1}, float low = {-10000},
    float nought = {0}>"""
_WEIGHTS = {"table": (100, 4), "places": (512, 4), "kernel": (4, 4, 3), "W": (2, 12, 4), "R": (2, 12, 3)}

MASKED_SUM = "kept = Mul (e, m)  total = ReduceSum <keepdims = 0> (kept, one)"
SCORES = """
    keys = Transpose <perm = [0, 2, 1]> (e)  scores = MatMul (e, keys)
    off = Sub (unit, f)  sunk = Mul (off, low)  bias = Unsqueeze (sunk, one)"""
ATTENTION = f"{SCORES}  biased = Add (scores, bias)  map = Softmax (biased)  mixed = MatMul (map, e)"


def masked(body, outputs="float[N,4] y", mask="int64", mask_name="b", opset=21):
    graph = f"g (int64[N,L] a, {mask}[N,L] b) => ({outputs}) {_CONSTANTS} {{ {_EMBEDDED}\n{body} }}"
    model = parse(graph.replace(" b)", f" {mask_name})").replace("(b)", f"({mask_name})"))
    model.opset_import[0].version = opset
    random, used = np.random.default_rng(0), {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(random.standard_normal(shape).astype(np.float32), name)
        for name, shape in _WEIGHTS.items()
        if name in used
    )
    return model


def encoder():
    """Gives tokens, an attention map and their masked mean."""
    pooling = "kept = Mul (mixed, m)  total = ReduceSum <keepdims = 0> (kept, one)"
    mean = "count = ReduceSum <keepdims = 0> (m, one)  divisor = Max (count, unit)  y = Div (total, divisor)"
    return masked(f"{ATTENTION} {pooling} {mean}", "float[N,L,4] mixed, float[N,L,L] map, float[N,4] y")


def tokens(*masks):
    """A request with one row for each mask, such as "1101"."""
    mask = np.array([[int(flag) for flag in row] for row in masks], np.int64)
    return {"a": np.random.default_rng(mask.size).integers(100, size=mask.shape), "b": mask}
