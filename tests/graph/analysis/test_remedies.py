"""Each refusal to merge names a remedy, and the model merges once that has been applied."""

import onnx
import pytest

from tests.graph.analysis.validating import validate
from tests.graph.edits.editing import draft_after
from tests.support.models import parse

COUNTING = """[split] tokens = com.microsoft.Tokenizer <mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "."> ({})
    y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
        ngram_counts = [0], ngram_indexes = [0], pool_strings = ["{}"]> (tokens)"""
WEIGHTS = "float[2,2] w = {1, 2, 3, 4}"
LOOP = """last, all = Loop ({}, "", x) <body = b (int64 i, bool c, float[N,2] h) => (bool c, g, each) {{
    g = Neg (h) each = Abs (h) }}> y = Transpose <perm = [1, 0, 2]> (all)"""
NORMALIZING = "norm = ReduceL2 (x, last) {} top = ReduceMax (unit, one) y = Flatten (top)"
AXES = "int64[1] one = {1}, int64[1] last = {2}, float epsilon = {1e-6}"


def graph(nodes, inputs="float[N,2] x", weights="", outputs="float[] y"):
    return parse(f"g ({inputs}) => ({outputs}) <{weights}> {{ {nodes} }}")


def edit(op, **fields):
    return {"op": op, **fields}


# The refused model, some words of its reason, and either the edits or the model that they ask for.
CASES = {
    "a batch of one": (
        graph("y = Relu (x)", "float[1,2] x", outputs="float[1,2] y"),
        "`dynamic_batch`",
        [edit("dynamic_batch")],
    ),
    "a batch of eight": (graph("y = Relu (x)", "float[8,2] x"), "`dynamic_batch`", [edit("dynamic_batch")]),
    "a batch that is only declared free": (
        graph("y = Reshape (x, shape)", weights="int64[2] shape = {1, 2}"),
        "`dynamic_batch`",
        [edit("dynamic_batch")],
    ),
    "no declared shape": (
        graph("y = Relu (x)", "float[] x"),
        "`set_input_shapes`",
        [edit("set_input_shapes", shapes={"x": ["N", 2]})],
    ),
    "an output without rows": (
        graph("y = Relu (x) z = Neg (w)", weights=WEIGHTS, outputs="float[] y, float[] z"),
        "`set_outputs`",
        [edit("set_outputs", outputs=["y"])],
    ),
    "dropout in training": (
        graph("[drop] h = Dropout (x, r, t) y = Relu (h)", weights="float r = {0.5}, bool t = {1}"),
        "`remove_node`",
        [edit("remove_node", node="drop", bypass=True)],
    ),
    "an axis that the caller chooses": (
        graph("a = Min (k, one) b = Max (a, one) [sum] y = CumSum (x, b)", "float[N,2] x, int64 k", "int64 one = {1}"),
        "`set_initializer` and `replace_input`",
        [
            edit("set_initializer", name="axis", value=1, dtype="int64"),
            edit("replace_input", node="sum", index=1, value="axis"),
        ],
    ),
    "a slice of the first rows": (
        graph("y = Slice (x, from, to)", weights="int64[1] from = {0}, int64[1] to = {9999}"),
        "at least 1000000000 with the edit `set_initializer`",
        [edit("set_initializer", name="to", value=[10**9])],
    ),
    "padding that is counted": (
        graph(COUNTING.format("x", "#"), "string[N] x"),
        "`pad_value` that is no token, with the edit `set_attribute`",
        [edit("set_attribute", node="split", name="pad_value", value="<pad>")],
    ),
    "stop words": (
        graph(
            f"""[drop] kept = StringNormalizer <stopwords = ["the"], is_case_sensitive = 1, locale = "C"> (x)
            {COUNTING.format("kept", "a")}""",
            "string[N] x",
        ),
        "remove its `stopwords` with the edit `set_attribute`",
        [edit("set_attribute", node="drop", name="stopwords", value=None)],
    ),
    "a squeeze without axes": (
        graph("y = Squeeze (x)", "float[N,1,2] x"),
        "name the axes",
        graph("y = Squeeze (x, one)", "float[N,1,2] x", AXES),
    ),
    "a division by a norm": (
        graph(NORMALIZING.format("unit = Div (x, norm)"), "float[N,3,2] x", AXES),
        "add an epsilon",
        graph(NORMALIZING.format("safe = Add (norm, epsilon) unit = Div (x, safe)"), "float[N,3,2] x", AXES),
    ),
    "a branch on the values": (
        graph(
            """top = ReduceMax <keepdims = 0> (x) is = Cast <to = 9> (top)
            y = If (is) <then_branch = t () => (a) { a = Neg (x) }, else_branch = e () => (b) { b = Abs (x) }>"""
        ),
        "pick with Where",
        graph("top = ReduceMax (x, one) is = Cast <to = 9> (top) a = Neg (x) y = Where (is, a, x)", weights=AXES),
    ),
    "a loop that may not run": (
        graph(LOOP.format("k"), "float[N,2] x, int64 k"),
        "Max(count, 1)",
        graph(f"most = Max (k, one) {LOOP.format('most')}", "float[N,2] x, int64 k", "int64 one = {1}"),
    ),
    "a state that collects results": (
        graph(
            """y = Loop (k, "", x) <body = b (int64 i, bool c, h) => (bool c, g) { g = Concat <axis = 1> (h, x) }>""",
            weights="int64 k = {3}",
        ),
        "make them a scan output",
        graph(LOOP.format("k"), weights="int64 k = {3}"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_remedy_of_a_refusal_gets_the_model_merged(tmp_path, name):
    model, words, remedy = CASES[name]
    refused, _ = validate(tmp_path, model)
    assert not refused.mergeable
    assert words in refused.reason

    changed = remedy if isinstance(remedy, onnx.ModelProto) else draft_after(model, remedy).export()
    mended, _ = validate(tmp_path, changed)
    assert mended.mergeable, mended.reason


def test_a_dynamically_quantized_model_merges_when_it_is_quantized_otherwise(tmp_path):
    model = graph("y = MatMul (x, w)", weights=WEIGHTS)
    dynamic, other = (draft_after(model, [edit("quantize", method=each)]).export() for each in ("dynamic", "weights"))
    assert "`quantize` the original with another method" in validate(tmp_path, dynamic)[0].reason
    assert validate(tmp_path, other)[0].mergeable


@pytest.mark.parametrize("nodes", ["r = RandomUniformLike (x) y = Add (x, r)", "y = com.microsoft.Inverse (x)"])
def test_what_cannot_be_analysed_may_be_forced(tmp_path, nodes):
    assert "set `batching` to force" in validate(tmp_path, graph(nodes, "float[N,2,2] x"))[0].reason


def test_a_model_that_mixes_rows_is_offered_no_remedy(tmp_path):
    reason = validate(tmp_path, graph("y = Softmax <axis = 0> (x)"))[0].reason
    assert reason == "the Softmax node that gives 'y' works along the rows"
