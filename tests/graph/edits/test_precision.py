"""`to_float16` and `quantize`. Each error is measured again here, with bare onnxruntime on both models."""

import re

import numpy as np
import onnx
import pytest

from service.core.errors import Invalid
from service.graph.edits.precision.approximating import approximate
from service.graph.walk import tensors
from service.schemas.edits import Quantize, ToFloat16
from tests.graph.analysis.validating import validate
from tests.graph.edits import rewriting
from tests.graph.edits.rewriting import answers, interface, operators, random_feeds, settled, weighted
from tests.support.minilm import download, encoded_sentences
from tests.support.models import bare_session

METHODS = ["per_token", "static", "dynamic", "weights"]
WAYS = ["float16", *METHODS]
FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


@pytest.fixture
def apply(tmp_path):
    """Gives the result and its warnings as one text. Weights are read from `tmp_path`."""

    def apply(model, way, samples=None, tolerance=None):
        edit = ToFloat16(op="to_float16", tolerance=tolerance)
        if way != "float16":
            edit = Quantize(op="quantize", method=way, tolerance=tolerance)
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        draft = approximate(settled(model, tmp_path), edit, samples, scratch)
        result = draft.export()
        assert interface(result) == interface(model)
        return result, "\n".join(draft.warnings)

    return apply


def stated_error(warnings, output="y"):
    return float(re.search(rf"moves the output '{output}' by up to ([-+.e\d]+)", warnings)[1])


def relative_error(result, model, feeds, *weights_folder):
    pairs = zip(answers(result, feeds, *weights_folder), answers(model, feeds), strict=True)
    return max(np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs)


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in tensors(model))


def rows(body, opset=21, y="float[N,?] y", **weights):
    return weighted(f"g (float[N,64] x) => ({y}) {{ {body} }}", opset, **weights)


def dense(opset=21):
    body = "m = MatMul (x, w) a = Add (m, b) h = Relu (a) y = Gemm <transB = 1> (h, v, c)"
    return rows(body, opset, w=(64, 96), b=(96,), v=(10, 96), c=(10,))


def convolutional(opset=21, batch="N"):
    graph = f"""g (float[{batch},8,8,8] x) => (float[{batch},10] y) {{ a = Conv (x, w, b) r = Relu (a)
        d = Conv <group = 2> (r, v) p = GlobalAveragePool (d) f = Flatten (p) y = Gemm (f, u, c) }}"""
    return weighted(graph, opset, w=(16, 8, 3, 3), b=(16,), v=(32, 8, 3, 3), u=(32, 10), c=(10,))


MODELS = {"dense": dense(), "old dense": dense(7), "conv": convolutional(), "old conv": convolutional(8)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_the_stated_error_is_the_real_one(name, way, apply):
    model = MODELS[name]
    samples = random_feeds(model, 48)

    result, warnings = apply(model, way, samples)

    onnx.checker.check_model(result, full_check=True)
    (found,), (expected,) = (bare_session(each).run(None, samples) for each in (result, model))
    assert found.dtype == np.float32
    assert "on the samples" in warnings
    assert stated_error(warnings) == pytest.approx(np.abs(found - expected).max(), rel=0.01)
    assert 0 < relative_error(result, model, samples) < (0.002 if way == "float16" else 0.03)
    assert weight_bytes(result) <= weight_bytes(model) * (0.5 if way == "float16" else 0.35)


@pytest.mark.parametrize("way", [*WAYS, "auto"])
def test_an_error_past_the_tolerance_is_refused(way, apply):
    model = dense()
    samples = random_feeds(model, 48)
    # `auto` falls back on the most exact method before it refuses.
    error = stated_error(apply(model, "weights" if way == "auto" else way, samples)[1])
    assert stated_error(apply(model, way, samples, error * 1.02)[1]) == error
    with pytest.raises(Invalid, match=f"'y' by up to {error:g}, which is past the tolerance") as raised:
        apply(model, way, samples, error * 0.98)
    assert raised.value.code == "tolerance_exceeded"


@pytest.mark.parametrize("way", ["float16", "weights"])
def test_the_last_of_many_samples_counts_too(way, apply):
    samples = random_feeds(model := dense(), 200)
    samples["x"][-1] *= 50
    result, warnings = apply(model, way, samples)
    errors = np.abs(bare_session(result).run(None, samples)[0] - bare_session(model).run(None, samples)[0])
    assert errors[-1].max() > 5 * errors[:-1].max()
    assert stated_error(warnings) == pytest.approx(errors.max(), rel=0.01)


def test_for_labels_the_tolerance_is_the_share_that_changes(apply):
    nearly_tied = np.ones((64, 2), np.float32) + np.random.default_rng(0).normal(0, 0.005, (64, 2)).astype(np.float32)
    model = rows("s = MatMul (x, w) y = ArgMax <axis = 1> (s)", y="int64[N,1] y", w=nearly_tied)
    samples = random_feeds(model, 100)
    result, warnings = apply(model, "weights", samples)
    changed = (answers(result, samples)[0] != answers(model, samples)[0]).sum()
    assert f"changes {changed} of 100 elements" in warnings
    apply(model, "weights", samples, (changed + 0.5) / 100)
    with pytest.raises(Invalid, match="past the tolerance"):
        apply(model, "weights", samples, (changed - 0.5) / 100)


@pytest.mark.parametrize("way", ["float16", "auto", "dynamic"])
@pytest.mark.parametrize("samples", [None, {"other": np.ones((20, 64), np.float32)}])
def test_without_samples_the_error_is_measured_on_made_up_inputs(way, samples, apply):
    warnings = apply(dense(), way, samples)[1]
    assert "on made-up inputs" in warnings
    assert stated_error(warnings) > 0
    with pytest.raises(Invalid, match="past the tolerance"):
        apply(dense(), way, samples, 1e-9)


def test_static_quantization_needs_samples(apply):
    with pytest.raises(Invalid, match="calibrated on samples"):
        apply(dense(), "static")


@pytest.mark.parametrize("way", ["float16", "auto"])
def test_the_error_of_a_random_model_is_measured_on_the_same_numbers(way, apply):
    model = rows("m = MatMul (x, w) n = RandomNormalLike (m) y = Add (m, n)", w=(64, 8))
    samples = random_feeds(model, 20)
    # Two draws would differ by over 3 somewhere.
    assert "moves the output 'y' by up to" in apply(model, way, samples, 0.5)[1]


def test_a_new_nan_is_refused_without_any_tolerance(apply):
    # The small weights round to zero.
    w = np.full((64, 1), 1e-4, np.float32)
    w[0] = 1
    x = np.ones((4, 64), np.float32)
    x[:, 0] = 0
    with pytest.raises(Invalid, match="puts NaN or infinity into the output 'y'"):
        apply(rows("m = MatMul (x, w) y = Log (m)", w=w), "weights", {"x": x})


@pytest.mark.parametrize("name", ["dense", "conv"])
def test_with_samples_the_default_computes_in_integers_and_stays_mergeable(name, apply, tmp_path):
    samples = random_feeds(model := MODELS[name], 48)
    result, warnings = apply(model, "auto", samples)
    assert "method static" in warnings
    assert "MatMulInteger" in operators(result)
    assert validate(tmp_path, result, samples)[0].mergeable
    session = bare_session(result)
    alone = np.concatenate([session.run(None, {"x": row[None]})[0] for row in samples["x"]])
    np.testing.assert_allclose(session.run(None, samples)[0], alone, 1e-4, 1e-4)


@pytest.mark.parametrize("count", [0, 15])
def test_with_few_samples_the_default_rounds_only_weights_and_stays_mergeable(count, apply, tmp_path):
    result, warnings = apply(dense(), "auto", random_feeds(dense(), count) if count else None)
    assert "method weights" in warnings
    assert validate(tmp_path, result)[0].mergeable


def test_the_default_gives_up_static_quantization_that_an_outlier_ruins(apply):
    w = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
    samples = random_feeds(model := rows("y = MatMul (x, w)", w=w * (np.arange(64) > 0)[:, None]), 48)
    samples["x"][:, 0] = 1000
    result, warnings = apply(model, "auto", samples)
    assert "static quantization was tried first and given up" in warnings
    assert relative_error(result, model, samples) < 0.01


def test_dynamic_quantization_says_that_it_ends_merging(apply, tmp_path):
    result, warnings = apply(dense(), "dynamic")
    assert "requests cannot share a run" in warnings
    assert not validate(tmp_path, result)[0].mergeable


def test_a_batch_fixed_at_one_is_calibrated_row_by_row(apply):
    model, samples = convolutional(8, batch="1"), random_feeds(convolutional(), 20)
    result, warnings = apply(model, "auto", samples)
    assert "calibrated on 20 rows" in warnings
    assert relative_error(result, model, {"x": samples["x"][-1:]}) < 0.05


LAYERS = {
    "alpha and beta": rows("y = Gemm <alpha = 0.5, beta = 30.0> (x, w, b)", w=(64, 8), b=(1, 8)),
    "a transposed input": rows("t = Transpose (x) y = Gemm <transA = 1> (t, w)", w=(64, 8)),
    "a weight read both ways": rows("h = MatMul (x, w) y = Gemm <transB = 1> (h, w)", w=(64, 32)),
    "three axes": rows("r = Reshape (x, s) y = MatMul (r, w)", y="float[N,2,8] y", s=[0, 2, 32], w=(32, 8)),
    "a column of zeros": rows("y = MatMul (x, w)", w=np.eye(64, 70, dtype=np.float32) / 3),
    "a result that is read and given": rows(
        "h = MatMul (x, w) y = MatMul (h, v)", y="float[N,8] y, float[N,8] h", w=(64, 8), v=(8, 8)
    ),
    "an embedding": rows("i = ArgMax <axis = 1, keepdims = 0> (x) y = Gather (w, i)", w=(64, 32)),
    "a tied embedding": rows(
        "i = ArgMax <axis = 1, keepdims = 0> (x) e = Gather (w, i) y = Gemm <transB = 1> (e, w)", w=(64, 32)
    ),
    "a Constant": rows(
        f"w = Constant <value = float[64,1] {{{', '.join(str(n / 9) for n in range(64))}}}> () y = MatMul (x, w)"
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LAYERS)
def test_forms_of_layers(name, way, apply):
    samples = random_feeds(model := LAYERS[name], 20)
    result, _ = apply(model, way, samples)
    onnx.checker.check_model(result, full_check=True)
    assert relative_error(result, model, samples) < 0.03
    assert all(tensor.data_type != FLOAT for tensor in tensors(result) if tensor.name.split("_")[0] == "w")
    assert operators(result) != operators(model)


@pytest.mark.parametrize("way", ["float16", "auto", "static"])
def test_a_model_with_nothing_to_convert_is_kept_with_a_warning(way, apply):
    result, warnings = apply(weighted("g (int64[N] x) => (int64[N] y) { y = Neg (x) }"), way)
    assert "changed nothing" in warnings
    assert operators(result) == {"Neg": 1}


def test_a_layer_whose_weight_is_computed_is_named(apply):
    model = rows("h = MatMul (x, w) t = Transpose (v) [last] y = MatMul (h, t)", w=(64, 8), v=(4, 8))
    assert "the layers 'last' were not quantized" in apply(model, "weights")[1]


@pytest.mark.parametrize("way", ["float16", "weights"])
def test_a_weight_that_a_request_can_set_stays_float32(way, apply):
    model = weighted("g (float[N,8] x, float[8,8] w) => (float[N,8] y) { y = MatMul (x, w) }", w=(8, 8))
    feeds = random_feeds(model) | {"w": np.eye(8, dtype=np.float32)}
    np.testing.assert_allclose(answers(apply(model, way)[0], feeds)[0], feeds["x"], 1e-3)


def types_by_name(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    return {value.name: value.type.tensor_type.elem_type for value in graph.value_info}


OUT_OF_RANGE = {
    "seen on the samples": rows(
        "m = MatMul (x, w) a = Mul (m, k) risky = Mul (a, k) y = Tanh (risky)", w=(64, 8), k=np.float32(500)
    ),
    "a large constant": rows(
        "m = MatMul (x, w) risky = Add (m, k) y = Softmax (risky)", w=(64, 2), k=np.array([0, -3e38], np.float32)
    ),
    "an epsilon": rows(
        "m = MatMul (x, w) r = Relu (m) risky = Add (r, k) y = Log (risky)", w=(64, 8), k=np.float32(1e-12)
    ),
    "a square": rows("m = MatMul (x, w) risky = Pow (m, k) y = Sqrt (risky)", w=(64, 8), k=np.float32(2)),
    "a count": rows(
        "m = MatMul (x, w) s = Size (x) f = Cast <to = 1> (s) risky = Sqrt (f) y = Div (m, risky)", w=(64, 8)
    ),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_what_float16_cannot_hold_stays_float32(name, apply):
    """By type, since the CPU would hide the overflow that a GPU shows."""
    model = OUT_OF_RANGE[name]
    types = types_by_name(apply(model, "float16", random_feeds(model, 20))[0])
    assert (types["m"], types["risky"]) == (HALF, FLOAT)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_external", [False, True])
def test_bodies_are_converted_and_functions_and_metadata_kept(is_external, way, apply, tmp_path):
    model, both = rewriting.with_everything(), rewriting.for_both_branches()
    source = rewriting.with_weights_outside(model, tmp_path) if is_external else model

    result, warnings = apply(source, way, {"x": np.concatenate([feeds["x"] for feeds in both])})

    assert rewriting.descriptions(result) == rewriting.descriptions(model)
    assert "'Centre'" in warnings
    matrices = [tensor for tensor in tensors(result) if list(tensor.dims) == [32, 32]]
    assert [tensor.data_type != FLOAT for tensor in matrices] == [True] * 5
    for feeds in both:
        assert 0 < relative_error(result, model, feeds, tmp_path) < (0.005 if way == "float16" else 0.05)


@pytest.mark.parametrize("way", WAYS)
def test_the_given_draft_is_left_as_it_is(way, tmp_path):
    before = (draft := settled(model := convolutional(8))).export()
    edit = ToFloat16(op="to_float16") if way == "float16" else Quantize(op="quantize", method=way)
    assert approximate(draft, edit, random_feeds(model, 20), tmp_path).export() != before
    assert (draft.export(), draft.warnings) == (before, [])


@pytest.mark.parametrize("way", WAYS)
def test_equal_graphs_save_to_equal_bytes(way, apply):
    first, second = "p = MatMul (x, w)", "q = MatMul (x, v)"
    one = rows(f"{first} {second} y = Sub (p, q)", w=(64, 8), v=(64, 8))
    other = rows(f"{second} {first} y = Sub (p, q)", w=(64, 8), v=(64, 8))
    other.graph.initializer.reverse()
    samples = random_feeds(one, 20)
    assert apply(one, way, samples)[0].SerializeToString() == apply(other, way, samples)[0].SerializeToString()


def test_the_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    first, second = rewriting.digests_by_hash_seed(f"""
from pathlib import Path
from service.schemas.edits import Quantize, ToFloat16
from service.graph.edits.precision.approximating import approximate
edits = [ToFloat16(op="to_float16"), *(Quantize(op="quantize", method=method) for method in {METHODS})]
samples, scratch = for_both_branches()[0], Path({str(tmp_path)!r})
models = [approximate(settled(with_everything()), edit, samples, scratch).export() for edit in edits]""")
    assert first == second


@pytest.mark.parametrize(("way", "share", "least_cosine"), [("float16", 0.51, 0.9999), ("auto", 0.26, 0.995)])
def test_minilm_shrinks_and_keeps_its_embeddings(way, share, least_cosine, apply, tmp_path):
    model, sentences = onnx.load(download("onnx/model.onnx")), encoded_sentences()
    samples = {name: np.concatenate([feeds[name][:, :4] for feeds in sentences]) for name in sentences[0]}

    result, warnings = apply(model, way, samples)

    assert result.ByteSize() < share * model.ByteSize()
    sessions = bare_session(result), bare_session(model)
    found, expected = (session.run(None, samples)[0] for session in sessions)
    assert stated_error(warnings, "last_hidden_state") == pytest.approx(np.abs(found - expected).max(), rel=0.01)
    for feeds in sentences:
        found, expected = (session.run(None, feeds)[0].mean(axis=(0, 1)) for session in sessions)
        assert found @ expected / np.linalg.norm(found) / np.linalg.norm(expected) > least_cosine
    if way == "auto":
        assert "method per_token" in warnings
        assert validate(tmp_path, result)[0].padding
        for feeds in sentences[:4]:
            padded = {name: np.pad(array, [(0, 2), (0, 19)]) for name, array in feeds.items()}
            (alone,), (together,) = (sessions[0].run(None, each) for each in (feeds, padded))
            np.testing.assert_allclose(together[: len(alone), : alone.shape[1]], alone, 1e-4, 1e-4)
