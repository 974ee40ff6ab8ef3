"""`dynamic_batch`. The judge is bare onnxruntime, running the original one batch at a time."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from service.core.errors import Invalid
from service.graph.edits.dynamic_batch.edit import dynamic_batch
from service.schemas.edits import DynamicBatch
from tests.graph.analysis.validating import validate
from tests.graph.edits.editing import draft_of
from tests.support import minilm
from tests.support.models import bare_session, onnx_text, parse


def model(inputs, body, outputs="float[] y", opset=21, **weights):
    """A tuple is the shape of a random weight, and anything else the contents of an operand."""
    built, random = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset), np.random.default_rng(0)
    for name, given in weights.items():
        array = random.normal(0, 0.4, given).astype(np.float32) if isinstance(given, tuple) else np.array(given)
        built.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return built


def rewritten(original, scratch, samples=None):
    draft = draft_of(original, scratch)
    draft.settle()
    dynamic_batch(draft, samples, scratch, DynamicBatch(op="dynamic_batch"))
    return draft.export(), draft.warnings


def sizes(declared):
    return [size.dim_value or size.dim_param or None for size in declared.type.tensor_type.shape.dim]


def assert_same_rows(original, edited, shared=None, length=5):
    """Five batches of the original, in one run of the edited model."""
    before, random = bare_session(original), np.random.default_rng(1)
    shapes = {
        given.name: [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(given.shape)]
        for given in before.get_inputs()
        if given.name not in (shared or {})
    }
    batches = [{name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()} for _ in range(5)]
    answers = [before.run(None, feeds | (shared or {})) for feeds in batches]
    stacked = {name: np.concatenate([feeds[name] for feeds in batches]) for name in shapes}
    for found, *expected in zip(bare_session(edited).run(None, stacked | (shared or {})), *answers, strict=True):
        np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-4, atol=1e-4, strict=True)


def assert_mergeable(edited, scratch):
    analysis, _ = validate(scratch, edited)
    assert analysis.mergeable, analysis.reason


def old_digit_classifier():
    """IR version 3, opset 8, weights listed as inputs, a Reshape of a weight, and a 1 in a Reshape constant."""
    built = model(
        "float[1,1,8,8] x",
        """c = Conv <auto_pad = "SAME_UPPER"> (x, k) a = Add (c, b) r = Relu (a)
        p = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (r)
        f = Reshape (p, flat) m = Reshape (w, matrix) h = MatMul (f, m) y = Add (h, bias)""",
        "float[1,10] y",
        opset=8,
        k=(3, 1, 3, 3),
        b=(3, 1, 1),
        w=(3, 2, 2, 10),
        bias=(1, 10),
        flat=[1, 12],
        matrix=[12, 10],
    )
    built.ir_version = 3
    weights = built.graph.initializer
    built.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    return onnx.shape_inference.infer_shapes(built)


def attention(rows):
    """As torch writes MultiheadAttention: the length first, and the batch folded with the heads."""
    return model(
        f"float[{rows},3,8] x",
        """t = Transpose <perm = [1, 0, 2]> (x) p = MatMul (t, w) s = Reshape (p, heads)
        q = Transpose <perm = [1, 0, 2]> (s) u = Reshape (q, apart) k = Transpose <perm = [0, 1, 3, 2]> (u)
        a = MatMul (u, k) m = Softmax (a) v = MatMul (m, u) o = Transpose <perm = [2, 0, 1, 3]> (v)
        f = Reshape (o, flat) g = Gemm (f, w) b = Reshape (g, back) y = Transpose <perm = [1, 0, 2]> (b)""",
        w=(8, 8),
        heads=[3, rows * 2, 4],
        apart=[rows, 2, 3, 4],
        flat=[3 * rows, 8],
        back=[3, rows, 8],
    )


def lstm(rows):
    return model(
        f"float[{rows},5,3] x",
        """t = Transpose <perm = [1, 0, 2]> (x) all, h = LSTM <hidden_size = 2> (t, w, r, "", "", state, state)
        s = Squeeze (all, one) y = Transpose <perm = [1, 0, 2]> (s) last = Reshape (h, flat)""",
        "float[] y, float[] last",
        w=(1, 8, 3),
        r=(1, 8, 2),
        state=np.full((1, rows, 2), 0.5, np.float32),
        one=[1],
        flat=[rows, 2],
    )


def class_token(rows):
    token = np.tile(np.float32([1, 2, 3, 4]), (rows, 1, 1))
    return model(f"float[{rows},2,4] x", "c = Concat <axis = 1> (k, x) y = Softmax <axis = 1> (c)", k=token)


def windows(rows):
    body = "f = Reshape (x, folded) m = Softmax (f) y = Reshape (m, back)"
    return model(f"float[{rows},6] x", body, folded=[rows * 3, 2], back=[rows, -1])


ROW = "float[1,4] x"
MEASURED = "s = Shape (x) n = Gather (s, zero)"
MERGEABLE = {
    "an old digit classifier": old_digit_classifier(),
    "nothing baked in": model(ROW, "y = Gemm (x, w)", "float[1,3] y", w=(4, 3)),
    **{f"{kind.__name__} at {rows}": kind(rows) for kind in (attention, lstm, class_token, windows) for rows in (1, 4)},
    "a Constant node": model(ROW, "s = Constant <value_ints = [1, 2, 2]> () y = Reshape (x, s)"),
    "a constant that a weight shares": model(
        ROW, "a = Reshape (x, s) b = Reshape (w, s) y = Mul (a, b)", s=[1, 2, 2], w=(4,)
    ),
    "a target whose -1 is taken": model("float[1,S,4] x", "y = Reshape (x, s)", s=[1, -1, 2]),
    "a free length folded with the batch": model(
        "float[1,S,4] x",
        "f = Reshape (x, a) g = Gemm (f, w) y = Reshape (g, b)",
        a=[-1, 4],
        w=(4, 3),
        b=[1, -1, 3],
    ),
    "a computed target": model(
        ROW, f"{MEASURED} t = Concat <axis = 0> (n, rest) y = Reshape (x, t)", zero=[0], rest=[2, 2]
    ),
    "a half-computed target": model(
        "float[1,S,4] x",
        "s = Shape (x) n = Gather (s, one) t = Concat <axis = 0> (one, n, rest) y = Reshape (x, t)",
        one=[1],
        rest=[2, 2],
    ),
    "a size that reaches the values": model(ROW, "n = Size (x) f = Cast <to = 1> (n) y = Div (x, f)"),
    "Flatten of everything": model("float[1,2,2] x", "f = Flatten <axis = 0> (x) y = Gemm (f, w)", w=(4, 3)),
    "a batch that is squeezed away": model(
        "float[1,3,4] x",
        """s = Squeeze (x) t = Transpose (s) m = MatMul (s, t) p = Softmax <axis = 0> (m)
        r = ReduceSum <keepdims = 0> (p, one) a = Add (m, r) c = Concat <axis = 0> (a, k) l = Slice (c, one, end)
        y = Unsqueeze (l, zero)""",
        zero=[0],
        one=[1],
        end=[4],
        k=(1, 3),
    ),
    "x[0]": model(
        "float[1,3,4] x", "g = Gather (x, zero) m = MatMul (g, w) y = Reshape (m, s)", zero=0, w=(4, 2), s=[1, 6]
    ),
    "Expand": model("float[2,1,4] x", "y = Expand (x, s)", s=[2, 3, 4]),
    "Resize": model("float[1,1,2,2] x", 'y = Resize (x, "", "", s)', s=[1, 1, 4, 4]),
    "a Slice that names the batch": model(ROW, "y = Slice (x, starts, ends)", starts=[0, 1], ends=[1, 3]),
    "an old Slice": model(ROW, "y = Slice <starts = [0, 1], ends = [1, 3]> (x)", opset=9),
    "GatherND": model(ROW, "y = GatherND (x, at)", at=[[[0, 2], [0, 1]] * 50]),
    "GatherND by row numbers": model("float[2,4] x", "y = GatherND (x, at)", at=[[[0, 2], [0, 1]], [[1, 2], [1, 1]]]),
    "Gather from flattened rows": model(
        "float[2,4] x", "f = Flatten <axis = 2> (x) y = Gather (f, at)", at=[[2, 1, 1], [6, 5, 5]]
    ),
    "GatherElements": model(ROW, "y = GatherElements <axis = 1> (x, at)", at=[[3, 0]]),
    "two inputs": model(f"{ROW}, float[1,2] z", "c = Concat <axis = 1> (x, z) y = Reshape (c, s)", s=[1, 3, 2]),
    "a fixed output": model(ROW, "y = Relu (x) anchors = Identity (k)", "float[] y, float[] anchors", k=(1, 3)),
    "a free batch over a fixed Reshape": model("float[B,4] x", "y = Reshape (x, s)", s=[1, 2, 2]),
    "a free batch over a Reshape that takes any size": model(
        "float[B,4] x", "f = Reshape (x, s) y = Gemm (f, w)", s=[1, -1], w=(4, 3)
    ),
}


@pytest.mark.parametrize("original", MERGEABLE.values(), ids=MERGEABLE)
def test_a_fixed_export_becomes_mergeable(original, tmp_path):
    edited, warnings = rewritten(original, tmp_path)
    assert warnings == []
    assert_same_rows(original, edited)
    assert_same_rows(original, edited, length=11)
    assert_mergeable(edited, tmp_path)


def test_the_batch_gets_one_name_and_other_sizes_stay(tmp_path):
    edited, _ = rewritten(old_digit_classifier(), tmp_path)
    assert [sizes(each) for each in (*edited.graph.input, *edited.graph.output)] == [["N", 1, 8, 8], ["N", 10]]
    onnx.checker.check_model(edited, full_check=True)


def test_an_input_without_rows_stays_shared(tmp_path):
    original = model(f"{ROW}, float[3] scale", "m = Gemm (x, w) y = Mul (m, scale)", w=(4, 3))
    edited, _ = rewritten(original, tmp_path)
    assert_same_rows(original, edited, {"scale": np.float32([1, 2, 3])})
    assert_mergeable(edited, tmp_path)


def test_an_input_of_size_one_that_cannot_hold_rows_is_shared(tmp_path):
    original = model(f"{ROW}, float[1] heat", "d = Div (x, heat) y = Softmax (d)")
    edited, (warning,) = rewritten(original, tmp_path)
    assert_same_rows(original, edited, {"heat": np.float32([0.5])})
    assert "'heat' keeps its shape" in warning
    assert_mergeable(edited, tmp_path)


def test_an_output_without_a_batch_axis_gets_one(tmp_path):
    original = model(ROW, "s = Squeeze (x) y = ReduceMax <keepdims = 0> (s)")
    edited, (warning,) = rewritten(original, tmp_path)
    rows = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    np.testing.assert_array_equal(bare_session(edited).run(None, {"x": rows})[0], rows.max(axis=1), strict=True)
    assert "'y' had no batch axis" in warning


def test_a_recurrent_state_keeps_the_batch_on_its_second_axis(tmp_path):
    original = model(
        "float[1,5,3] x, float[1,1,2] state",
        """t = Transpose <perm = [1, 0, 2]> (x) all, next = GRU <hidden_size = 2> (t, w, r, "", "", state)
        y = Reshape (next, flat)""",
        "float[1,2] y, float[1,1,2] next",
        w=(1, 6, 3),
        r=(1, 6, 2),
        flat=[1, 2],
    )
    edited, warnings = rewritten(original, tmp_path)
    random = np.random.default_rng(0)
    x, state = random.random((3, 5, 3), np.float32), random.random((1, 3, 2), np.float32)
    _, found = bare_session(edited).run(None, {"x": x, "state": state})
    for row in range(3):
        _, expected = bare_session(original).run(None, {"x": x[[row]], "state": state[:, [row]]})
        np.testing.assert_allclose(found[:, [row]], expected, atol=1e-5)
    assert warnings == []
    assert validate(tmp_path, edited)[0].mergeable


def branches(first, second):
    return f"""y = If (c) <then_branch = t () => (float[] a) {{ {first} }},
        else_branch = e () => (float[] b) {{ {second} }}>"""


@pytest.mark.parametrize("condition", [True, False])
def test_both_branches_of_an_if_are_rewritten(condition, tmp_path):
    body = branches("a = Reshape (x, s)", "n = Neg (x) b = Reshape (n, s)")
    original = model(f"{ROW}, bool c", body, s=[1, 2, 2])
    edited, warnings = rewritten(original, tmp_path)
    assert_same_rows(original, edited, {"c": np.array(condition)})
    assert warnings == []


def test_a_result_that_will_not_be_merged_is_reported(tmp_path):
    _, warnings = rewritten(model(ROW, "y = Transpose (x)"), tmp_path)
    assert any("will not be merged: the first axis of the output 'y'" in warning for warning in warnings)


BODIES = {
    "Loop": model(
        ROW,
        """y = Loop (three, "", start) <body = b (int64 i, bool c, float[1,2,2] v) => (bool d, float[1,2,2] w) {
            d = Identity (c) r = Reshape (x, s) t = Tanh (v) w = Add (t, r) }>""",
        three=3,
        start=(1, 2, 2),
        s=[1, 2, 2],
    ),
    "Scan": model(
        "float[1,3,4] x",
        """last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b (float[1,4] v, float[1,4] step) => (float[1,4] w, float[1,2,2] o) {
                w = Add (v, step) o = Reshape (w, s) }>""",
        start=(1, 4),
        s=[1, 2, 2],
    ),
}


@pytest.mark.parametrize("original", BODIES.values(), ids=BODIES)
def test_a_body_is_rewritten(original, tmp_path):
    assert_same_rows(original, rewritten(original, tmp_path)[0])


@pytest.mark.parametrize(("inside", "kept"), [("b = Reshape (a, s)", 0), ("b = Relu (a)", 1)])
def test_a_function_is_inlined_only_if_it_must_change(inside, kept, tmp_path):
    original = onnx.parser.parse_model(
        onnx_text(f"""g ({ROW}) => (float[] y) {{ y = com.microsoft.Own (x) }}
        <domain: "com.microsoft", opset_import: ["" : 21]>
        Own (a) => (b) {{ s = Constant <value_ints = [1, 2, 2]> () {inside} }}""")
    )
    edited, warnings = rewritten(original, tmp_path)
    assert (len(edited.functions), len(warnings)) == (kept, 1 - kept)
    assert_same_rows(original, edited)


def test_external_weights_stay_in_their_file(tmp_path):
    original = model("float[1,8,8] x", "f = Reshape (x, s) y = Gemm (f, w)", s=[1, 64], w=(64, 32))
    stored = onnx.ModelProto.FromString(original.SerializeToString())
    onnx.save(stored, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    edited, _ = rewritten(stored, tmp_path)
    assert [w.name for w in edited.graph.initializer if w.data_location == onnx.TensorProto.EXTERNAL] == ["w"]
    onnx.load_external_data_for_model(edited, str(tmp_path))
    assert_same_rows(original, edited)


def test_samples_stand_in_for_inputs_that_cannot_be_made_up(tmp_path):
    body = "i = Sub (x, first) g = Gather (w, i) y = Reshape (g, s)"
    original = model("int64[1,2] x", body, first=5000, w=(4, 3), s=[1, 6])
    with pytest.raises(Invalid, match="samples"):
        rewritten(original, tmp_path)
    ids = np.array([[5000, 5001], [5003, 5002]])
    edited, _ = rewritten(original, tmp_path, {"x": ids})
    expected = [bare_session(original).run(None, {"x": row[None]})[0][0] for row in ids]
    np.testing.assert_array_equal(bare_session(edited).run(None, {"x": ids})[0], expected)


FREE = {
    "rows apart": model("float[B,4] x", "y = Reshape (x, s)", s=[-1, 2, 2]),
    "rows that meet": model("float[B,4] x", "y = Softmax <axis = 0> (x)"),
    "rows that are joined on purpose": model("float[B,4] x", "y = Reshape (x, s)", s=[1, -1]),
}


@pytest.mark.parametrize("original", FREE.values(), ids=FREE)
def test_a_model_that_takes_any_batch_is_left_as_it_is(original, tmp_path):
    edited, (warning,) = rewritten(original, tmp_path)
    assert edited == draft_of(original).export()
    assert "free already" in warning


EITHER_WAY = branches("a = Abs (x)", "b = Neg (x)")
REFUSED = {
    "a mean of the batch": (
        model("float[4,3] x", "[culprit] m = ReduceMean (x, a) y = Sub (x, m)", a=[0]),
        "'culprit'",
    ),
    "a Softmax along the batch": (model(ROW, "r = Relu (x) [culprit] y = Softmax <axis = 0> (r)"), "'culprit'"),
    "a constant for each row": (model("float[4,30] x", "[culprit] y = Add (x, k)", k=(4, 30)), "'culprit'"),
    "rows that change places": (model("float[2,4] x", "[culprit] y = Gather (x, at)", at=[1, 0]), "'culprit'"),
    "a second input whose rows meet": (
        model("float[2,4] x, float[2,4] z", "[culprit] s = Softmax <axis = 0> (z) y = Add (x, s)"),
        "'culprit'",
    ),
    "a branch that the row picks": (
        model(ROW, f"m = ReduceMax (x, one) c = Cast <to = 9> (m) [culprit] {EITHER_WAY}", one=[1]),
        "'culprit'",
    ),
    "a size that the values decide": (model(ROW, "[culprit] n = NonZero (x) y = Cast <to = 1> (n)"), "'culprit'"),
    "one scale for the batch": (
        model(ROW, "[culprit] q, s, z = DynamicQuantizeLinear (x) y = DequantizeLinear (q, s, z)"),
        "'culprit'",
    ),
    "an operator that numbers the batch": (
        model(ROW, "[culprit] e = EyeLike (x) y = Add (x, e)"),
        "'culprit'",
    ),
    "random numbers": (model(ROW, "[culprit] r = RandomNormalLike (x) y = Add (x, r)"), "random"),
    "no shape": (model("float[] x", "y = Relu (x)"), "set_input_shapes"),
}


@pytest.mark.parametrize(("original", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_its_cause_and_leaves_the_draft(original, cause, tmp_path):
    draft = draft_of(original)
    before = draft.export()
    with pytest.raises(Invalid, match=cause):
        dynamic_batch(draft, None, tmp_path, DynamicBatch(op="dynamic_batch"))
    assert draft.export() == before


def test_minilm_fixed_at_one_row_and_folded(tmp_path):
    whole = Path(minilm.download("onnx/model.onnx"))
    fixed, options = tmp_path / "fixed.onnx", onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(fixed)
    options.add_free_dimension_override_by_name("batch_size", 1)
    options.add_free_dimension_override_by_name("sequence_length", 6)
    onnxruntime.InferenceSession(whole, options, providers=["CPUExecutionProvider"])
    original = onnx.load(fixed)
    assert sizes(original.graph.input[0]) == [1, 6]
    assert "Shape" not in {node.op_type for node in original.graph.node}

    edited, warnings = rewritten(original, tmp_path)
    rows = minilm.encoded_sentences()[-5:]
    feeds = {name: np.concatenate([row[name][:, :6] for row in rows]) for name in rows[0]}
    feeds["attention_mask"][1, 4:] = 0
    np.testing.assert_allclose(bare_session(edited).run(None, feeds), bare_session(whole).run(None, feeds), atol=1e-4)
    assert warnings == []
    assert_mergeable(edited, tmp_path)
