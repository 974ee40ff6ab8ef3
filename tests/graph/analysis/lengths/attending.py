"""Pieces of attention as exporters write them, and the two verdicts that a test can expect of a model."""

import numpy as np

from tests.graph.analysis.masked import masked, tokens
from tests.graph.analysis.validating import validate
from tests.scheduling.merged import Merged
from tests.support.models import bare_session

TOKENS = "float[N,L,4] y"
# `query` is [L,1] and `key` is [1,1,L]. `row` is [N,1,1], and `on` is the mask as flags, [N,L].
_POSITIONS = """
    axes = Constant <value_ints = [0, 1]> ()  inner = Constant <value_ints = [1, 2]> ()
    end = Constant <value_ints = [-1]> ()  lowest = Constant <value_float = -3.4e38> ()  minus_inf = Log (nought)
    at = Range (zero_, length, one_)  query = Unsqueeze (at, one)  key = Unsqueeze (at, axes)
    rows = Gather (shape, zero_)  numbers = Range (zero_, rows, one_)  row = Unsqueeze (numbers, inner)
    on = Cast <to = 9> (b)"""
KEY_IS_ON = "key_on = Unsqueeze (on, one)"


def gathered_nd(index="key"):
    """`mask[row, index]`, as the dynamo exporter writes it."""
    return f"""both = Max (row, {index})  size = Shape (both)  r = Expand (row, size)  k = Expand ({index}, size)
        r1 = Unsqueeze (r, end)  k1 = Unsqueeze (k, end)  pairs = Concat <axis = -1> (r1, k1)
        key_on = GatherND (on, pairs)"""


def gathered_flat(index="key"):
    """The same, as the TorchScript exporter writes it."""
    return f"""flat = Reshape (on, end)  first = Mul (row, length)  index = Add ({index}, first)
        key_on = Gather (flat, index)"""


def model(body, outputs=TOKENS, opset=21):
    return masked(f"{_POSITIONS}\n{body}", outputs, opset=opset)


def attention(allowed, name="allowed", low="lowest", result="y", source="e"):
    """Attention as PyTorch's SDPA is exported. `allowed` makes the flags `name`, for the keys that a query sees."""
    return f"""{allowed}  bias = Where ({name}, nought, {low})  keys = Transpose <perm = [0, 2, 1]> ({source})
        scores = MatMul ({source}, keys)  biased = Add (scores, bias)  map = Softmax (biased)
        is_nan = IsNaN (map)  clean = Where (is_nan, nought, map)  {result} = MatMul (clean, {source})"""


def fused(allowed="", mask="", attributes=""):
    """ONNX's Attention operator, with one head. `mask` is made by `allowed`, and broadcasts to [N,L,L]."""
    whole = f"""{allowed}  nl = Shape (a)  l = Unsqueeze (length, zero)  nll = Concat <axis = 0> (nl, l)
        square = Expand ({mask}, nll)  by_head = Unsqueeze (square, one)"""
    node = f"y = Attention <q_num_heads = 1, kv_num_heads = 1{attributes}> (e, e, e{', by_head' if mask else ''})"
    return model(f"{whole if mask else ''} {node}", opset=23)


async def runs_of(folder, graph, *masks):
    """How many runs answer one request for each mask. Each answer must be bare onnxruntime's."""
    merged = Merged(folder, graph)
    assert merged.analysis.padding is not None, (merged.analysis.reason, merged.analysis.padding_reason)
    return await merged.runs_for([tokens(mask) for mask in masks])


def padding_changes(graph_file, request, length):
    session, own = bare_session(graph_file, 1), request["a"].shape[1]
    (alone,) = session.run(None, request)
    (padded,) = session.run(None, request | {name: np.pad(request[name], ((0, 0), (0, length - own))) for name in "ab"})
    return not np.allclose(padded[tuple(map(slice, alone.shape))], alone, rtol=1e-4, atol=1e-4)


def refusal(folder, graph, mask, length):
    """Why a mergeable model is not padded. Padding this mask to this length must indeed change its answer."""
    analysis, file = validate(folder, graph)
    assert padding_changes(file, tokens(mask), length)
    assert (analysis.mergeable, analysis.padding) == (True, None), analysis.reason
    return analysis.padding_reason
