"""The analysis on merging. Each safe graph is also shown safe with bare onnxruntime, on other inputs."""

import numpy as np
import onnx.parser
import pytest

from service.runtime.session import Fault, SessionError
from tests.graph.analysis.validating import validate
from tests.support.models import bare_session, parse

# `k` is a value that no probe draws, and `hit` is 1 where x holds it: a channel behind it stays shut in probes.
RARE = "k = Constant <value_float = 777777.0> () found = Equal (x, k) hit = Cast <to = 1> (found)"
ROWS = "n = Shape <end = 1> (x)"
ROW_NUMBERS = """s = Shape (x) zero = Constant <value_int = 0> () one = Constant <value_int = 1> ()
    n = Gather (s, zero) numbers = Range (zero, n, one)"""


def ints(**values):
    return " ".join(f"{name} = Constant <value_ints = {value}> ()" for name, value in values.items())


def graph(body, inputs="float[N,4] x", weights=""):
    return f"g ({inputs}) => (y) {f'<{weights}>' if weights else ''} {{ {body} }}"


def ones(*shape):
    return f"float{list(shape)} w = {{{', '.join(str(0.1 * (i % 7) - 0.3) for i in range(np.prod(shape)))}}}"


SAFE = {
    "dense": graph("h = MatMul (x, w) y = Softmax (h)", weights=ones(4, 3)),
    "rows on the right of a product": graph("h = Gemm <transB = 1> (w, x) y = Transpose (h)", weights=ones(3, 4)),
    "einsum": graph('y = Einsum <equation = "...i,ij->...j"> (x, w)', weights=ones(4, 3)),
    "convolution with free sizes": graph(
        "c = Conv (x, w) p = GlobalAveragePool (c) y = Flatten (p)", "float[N,C,H,W] x", ones(2, 3, 3, 3)
    ),
    "reshape by its own shape": graph(f"{ROWS} {ints(r=[2, -1])} s = Concat <axis = 0> (n, r) y = Reshape (x, s)"),
    "rows folded with another axis": graph(
        f"{ints(a=[-1, 2], b=[-1, 4])} f = Reshape (x, a) m = Softmax (f) y = Reshape (m, b)"
    ),
    "rows innermost": graph(
        f"""{ints(a=[-1, 1], b=[4, -1])} t = Transpose (x) f = Reshape (t, a) r = Relu (f)
        u = Reshape (r, b) y = Transpose (u)"""
    ),
    "a class token for each row": graph(
        f"""{ROWS} {ints(m=[-1], o=[1, 1], no=[-1, -1])} s = Concat <axis = 0> (n, m) is = Equal (s, no)
        t = Where (is, o, s) c = Expand (w, t) y = Concat <axis = 1> (c, x)""",
        weights=ones(1, 2),
    ),
    "a width taken from the shape": graph(
        f"{ints(i=[1])} s = Shape (x) d = Gather (s, i) f = Cast <to = 1> (d) y = Div (x, f)"
    ),
    "a slice that keeps all rows": graph(f"{ints(a=[0, 1], b=[2**63 - 1, 3])} y = Slice (x, a, b)"),
    "all rows as TensorFlow writes them": graph(f"{ints(a=[0, 0], b=[10**9, 2])} y = Slice (x, a, b)"),
    "all rows, counted from the end": graph(f"{ints(a=[-(10**9)], b=[10**9])} y = Slice (x, a, b)", "float[N,L] x"),
    "no padding of the rows": graph(f"{ints(p=[0, 1, 0, 1])} y = Pad (x, p)"),
    "rows tiled once": graph(f"{ints(r=[1, 2])} y = Tile (x, r)"),
    "rows in a single part": graph("p = Split <axis = 0, num_outputs = 1> (x) y = Concat <axis = 0> (p)"),
    "rows scaled by one": graph(
        'y = Resize <axes = [0, 2]> (x, "", s)', "float[N,2,3] x", weights="float[2] s = {1, 2}"
    ),
    "running total in a row": graph("a = Constant <value_int = 1> () y = CumSum (x, a)"),
    "top k in a row": graph(f"{ints(k=[2])} v, i = TopK (x, k) y = GatherElements <axis = 1> (x, i)"),
    "recurrence over time": graph(
        f"""{ints(a=[0])} t = Transpose <perm = [1, 0, 2]> (x) all, last = RNN <hidden_size = 2> (t, w, w)
        y = Squeeze (last, a)""",
        "float[N,T,2] x",
        ones(1, 2, 2),
    ),
    "a temperature": graph("h = Div (x, t) y = Softmax (h)", "float[N,4] x, float t"),
    "dropout at inference": graph("y = Dropout (x, r, t)", weights="float r = {0.5}, bool t = {0}"),
    "own elements by flat index": graph(
        f"""{ROW_NUMBERS} {ints(a=[1], flat=[-1], columns=[3, 0])} width = Gather (s, one) r = Unsqueeze (numbers, a)
        first = Mul (r, width) i = Add (first, columns) f = Reshape (x, flat) y = Gather (f, i)"""
    ),
    "own elements by coordinates": graph(
        f"""{ROW_NUMBERS} {ints(a=[1])} r = Unsqueeze (numbers, a) best = ArgMax <axis = 1> (x)
        i = Concat <axis = 1> (r, best) y = GatherND (x, i)"""
    ),
}

UNSAFE = {
    "mean over rows": (graph("m = ReduceMean (x) y = Sub (x, m)"), "does not grow"),
    "similarity of rows": (graph("t = Transpose (x) s = MatMul (x, t) y = MatMul (s, x)"), "does not grow"),
    "rare softmax over rows": (graph(f"{RARE} m = Hardmax <axis = 0> (hit) y = Mul (m, hit)"), "along the rows"),
    "rare norm over rows": (
        graph(f"{RARE} m = LpNormalization <axis = 0> (hit) y = Add (x, m)"),
        "along the rows",
    ),
    "rare layer norm over rows": (
        graph(f"{RARE} m = LayerNormalization <axis = 0> (hit, w) y = Add (x, m)", weights=ones(1)),
        "along the rows",
    ),
    "rare total behind a transpose": (
        graph(f"{RARE} t = Transpose (hit) a = Constant <value_int = -1> () c = CumSum (t, a) y = Transpose (c)"),
        "along the rows",
    ),
    "rare reversal": (
        graph(f"{RARE} {ints(a=[-1], b=[-(2**63)], axes=[0])} r = Slice (hit, a, b, axes, a) y = Add (x, r)"),
        "along the rows",
    ),
    "rare shift by padding": (
        graph(f"{RARE} {ints(p=[1, 0, -1, 0])} r = Pad (hit, p) y = Add (x, r)"),
        "along the rows",
    ),
    "only the first thousand rows": (graph(f"{ints(a=[0], b=[1000])} y = Slice (x, a, b, a)"), "along the rows"),
    "only the last thousand rows": (graph(f"{ints(a=[-1000], b=[10**9])} y = Slice (x, a, b)"), "along the rows"),
    "an end that is not far enough for folded rows": (
        graph(
            f"""{ints(flat=[-1], a=[0], b=[10**9], s=[-1, 4])} f = Reshape (x, flat) c = Slice (f, a, b)
            y = Reshape (c, s)"""
        ),
        "along the rows",
    ),
    "rows scaled by a little more than one": (
        graph('y = Resize <axes = [2, 0]> (x, "", s)', "float[N,2,3] x", weights="float[2] s = {1, 1.1}"),
        "along the rows",
    ),
    "rows tiled twice and read in pairs": (
        graph(f"{RARE} {ints(r=[2, 1], s=[-1, 8])} t = Tile (hit, r) y = Reshape (t, s)"),
        "along the rows",
    ),
    "rare scramble by a reshape": (
        graph(f"{RARE} {ints(a=[4, -1])} f = Reshape (hit, a) t = Transpose (f) y = Add (x, t)"),
        "along the rows",
    ),
    "rare mix of two foldings": (
        graph(
            f"""{RARE} {ints(flat=[-1], b=[-1, 4])} t = Transpose (hit) p = Reshape (t, flat) q = Reshape (x, flat)
            m = Add (p, q) y = Reshape (m, b)"""
        ),
        "along the rows",
    ),
    "rare triangle": (graph(f"{RARE} t = Trilu (hit) y = Add (x, t)"), "along the rows"),
    "rare lookup among rows": (
        graph(f"{RARE} i = Cast <to = 7> (hit) g = GatherElements <axis = 0> (hit, i) y = Add (x, g)"),
        "along the rows",
    ),
    "a table indexed by position": (
        graph(f"{RARE} i = Cast <to = 7> (hit) y = GatherElements <axis = 1> (w, i)", weights=ones(16, 4)),
        "along the rows",
    ),
    "rare recurrence over rows": (
        graph(
            f"{RARE} {ints(a=[1])} all = RNN <hidden_size = 2> (hit, w, w) y = Squeeze (all, a)",
            "float[N,1,2] x",
            ones(1, 2, 2),
        ),
        "along the rows",
    ),
    "positions over the whole batch": (
        graph("v, y = MaxPool <kernel_shape = [2]> (x)", "float[N,1,4] x"),
        "along the rows",
    ),
    "rare size": (
        graph(f"{RARE} n = Size (x) f = Cast <to = 1> (n) y = Mul (hit, f)"),
        "number of rows",
    ),
    "a rare row count": (
        graph(f"{ROWS} {ints(k=[777])} is = Equal (n, k) m = Neg (x) y = Where (is, m, x)"),
        "number of rows",
    ),
    "a shape that changes at a rare row count": (
        graph(
            f"""{ROWS} {ints(k=[777], a=[4], b=[2], rest=[-1], back=[-1, 4])} is = Less (n, k) c = Where (is, a, b)
            s = Concat <axis = 0> (n, rest, c) f = Reshape (x, s) m = Softmax (f) y = Reshape (m, back)"""
        ),
        "number of rows",
    ),
    "the row count of a repeated constant": (
        graph(f"{RARE} {ROWS} c = ConstantOfShape (n) m = Size (c) f = Cast <to = 1> (m) y = Mul (hit, f)"),
        "number of rows",
    ),
    "rare row number": (
        graph(f"{RARE} {ROW_NUMBERS} {ints(a=[1])} r = Unsqueeze (numbers, a) f = Cast <to = 1> (r) y = Mul (hit, f)"),
        "position in the batch",
    ),
    "rare look at the row before": (
        graph(f"{RARE} {ROW_NUMBERS} back = Neg (one) i = Add (numbers, back) y = Gather (hit, i)"),
        "along the rows",
    ),
    "a flat index that a value can push into the next row": (
        graph(
            f"""{RARE} {ROW_NUMBERS} {ints(a=[1], flat=[-1], far=[5])} width = Gather (s, one)
            r = Unsqueeze (numbers, a) first = Mul (r, width) h = Cast <to = 7> (hit) o = Mul (h, far)
            i = Add (first, o) f = Reshape (x, flat) y = Gather (f, i)"""
        ),
        "along the rows",
    ),
    "a channel inside a branch": (
        graph(
            f"""{RARE} y = If (c) <then_branch = t () => (float[N,4] a) {{ a = CumSum (hit, z) }},
            else_branch = e () => (float[N,4] b) {{ b = Relu (x) }}>""",
            weights="bool c = {1}, int64 z = {0}",
        ),
        "along the rows",
    ),
    "an axis that the caller chooses": (
        graph("m = Max (a, w) n = Min (m, w) y = CumSum (x, n)", "float[N,4] x, int64 a", "int64 w = {1}"),
        "steer",
    ),
    "a squeeze that drops a lone row's axis": (graph("y = Squeeze (x)"), "does not grow"),
    "an output without rows": (graph("y = Identity (w)", weights=ones(1)), "first axis"),
    "rows on the second axis of the output": (graph("y = Transpose (x)"), "first axis"),
    "several outputs for each row": (graph(f"{ints(a=[-1])} y = Reshape (x, a)"), "first axis"),
    "noise": (graph("r = RandomNormalLike <scale = 1e-9> (x) y = Add (x, r)"), "random"),
    "dropout in training": (graph("y = Dropout (x, r, t)", weights="float r = {0.0}, bool t = {1}"), "random"),
    "no declared shape": (graph("y = Relu (x)", "float[] x"), "declares no shape"),
    "a fixed batch": (graph("y = Relu (x)", "float[8,4] x"), "free first dimension"),
}


@pytest.mark.parametrize("name", SAFE)
def test_ordinary_graphs_are_mergeable(tmp_path, name):
    model = parse(SAFE[name])
    analysis, _ = validate(tmp_path, model)
    assert analysis.mergeable, analysis.reason

    session, random = bare_session(model), np.random.default_rng(1)
    shape = [{"N": 11, "C": 3}.get(size, size) for size in session.get_inputs()[0].shape]
    rows = random.normal(size=[5 if isinstance(size, str) else size for size in shape]).astype(np.float32)
    shared = {"t": np.array(2, np.float32)} if len(session.get_inputs()) > 1 else {}
    alone = [session.run(None, {"x": row[None], **shared})[0] for row in rows]
    np.testing.assert_allclose(session.run(None, {"x": rows, **shared})[0], np.concatenate(alone), atol=1e-4)


@pytest.mark.parametrize("name", UNSAFE)
def test_a_channel_between_rows_forbids_merging(tmp_path, name):
    text, cause = UNSAFE[name]
    analysis, _ = validate(tmp_path, parse(text))
    assert not analysis.mergeable
    assert cause in analysis.reason


@pytest.mark.parametrize(("axis", "mergeable"), [(1, True), (0, False)])
def test_functions_are_judged_by_their_bodies(tmp_path, axis, mergeable):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g (float[N,2] x) => (float[N,2] y) {{ y = local.Spread (x) }}
        <domain: "local", opset_import: ["" : 21]>
        Spread (a) => (b) {{ b = Softmax <axis = {axis}> (a) }}""")
    assert validate(tmp_path, model)[0].mergeable is mergeable


def test_an_old_softmax_works_along_every_axis_from_its_own_on(tmp_path):
    text = graph(
        "t = Transpose <perm = [1, 2, 0]> (x) s = Softmax <axis = 1> (t) y = Transpose <perm = [2, 0, 1]> (s)",
        "float[N,2,3] x",
    )
    assert validate(tmp_path, parse(text, opset=13))[0].mergeable
    assert "along the rows" in validate(tmp_path, parse(text, opset=11))[0].reason


def test_a_maximum_of_the_last_axis_is_kept_from_nan_if_a_transpose_made_it_the_last(tmp_path):
    """onnxruntime removes that Transpose, and its kernel for a middle axis treats a NaN by the number of rows."""
    reducing, axes = "y = ReduceMax <keepdims = 0> (t, last)", "int64[1] last = {2}"
    turned, plain = (
        validate(tmp_path, parse(graph(f"t = {first} (x) {reducing}", "float[N,9,16] x", axes)))[0]
        for first in ("Transpose <perm = [0, 2, 1]>", "Neg")
    )
    assert (turned.largest, plain.largest) == ({"x": [2**24]}, {})


def test_nodes_may_come_in_any_order(tmp_path):
    assert validate(tmp_path, parse(graph("y = Neg (h) h = Relu (x)")))[0].mergeable


def test_values_are_compared_even_where_the_rules_see_no_channel(tmp_path, monkeypatch):
    from service.graph.analysis.rows.axes import RULES

    monkeypatch.setitem(RULES, "Softmax", RULES["Relu"])
    analysis, _ = validate(tmp_path, parse(graph("y = Softmax <axis = 0> (x)")))
    assert not analysis.mergeable
    assert "changes with its neighbours" in analysis.reason


def test_samples_open_a_model_that_made_up_inputs_cannot_run(tmp_path):
    model = parse(graph('y = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"], zeros = 0> (x)', "string[N] x"))
    without, _ = validate(tmp_path, model)
    assert not without.mergeable
    assert "upload real inputs as `samples`" in without.reason
    assert any("`samples`" in warning for warning in without.warnings)
    assert validate(tmp_path, model, {"x": np.array(["red", "blue"])})[0].mergeable


def test_a_proof_that_runs_out_of_memory_asks_for_more_and_not_for_samples(tmp_path, monkeypatch):
    def values(*_):
        raise SessionError(Fault.OUT_OF_MEMORY, "out of memory")

    monkeypatch.setattr("service.graph.analysis.row_proof.RowProof.values", values)
    analysis, _ = validate(tmp_path, parse(graph("y = Relu (x)")))
    assert not analysis.mergeable
    assert "raise `admission_memory_mb`" in analysis.reason
    assert "samples" not in " ".join([analysis.reason, *analysis.warnings])


def test_samples_that_the_model_fails_on_are_reported_and_passed_over(tmp_path):
    model = parse(graph("y = Gather (w, x)", "int64[N] x", ones(3)))
    analysis, _ = validate(tmp_path, model, {"x": np.array([99, 98])})
    assert analysis.mergeable
    assert any("fails on its samples" in warning for warning in analysis.warnings)


def test_quantized_concat_and_softmax_keep_rows_apart(tmp_path):
    def quantized(axis):
        return parse(f"""g (float[N,4] x) => (y) <float s = {{0.1}}, uint8 z = {{128}}> {{
            q = QuantizeLinear (x, s, z) c = com.microsoft.QLinearConcat <axis = 1> (s, z, q, s, z, q, s, z)
            p = com.microsoft.QLinearSoftmax <axis = {axis}, opset = 13> (c, s, z, s, z)
            y = DequantizeLinear (p, s, z) }}""")

    assert [validate(tmp_path, quantized(axis))[0].mergeable for axis in (1, 0)] == [True, False]
