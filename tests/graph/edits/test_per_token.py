"""`quantize` with the method `per_token`. The expected values come from numpy, or from the original in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from service.graph.edits.precision.approximating import approximate
from service.graph.gpu.copy import write_copy
from service.schemas.edits import Quantize
from service.schemas.gpu_copy import CopyRequest
from tests.graph.analysis.validating import validate
from tests.graph.edits.rewriting import answers, operators, random_feeds, settled, weighted
from tests.support.models import bare_session

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(0, 0.1, (70, 24)).astype(np.float32)
BIAS = RANDOM.normal(size=24).astype(np.float32)
LAYER = "g (float[N,T,70] x) => (float[N,T,24] y) { m = MatMul (x, w) y = Add (m, b) }"
TOKENS = RANDOM.normal(size=(5, 3, 70)).astype(np.float32)
# Three channels are a hundred times the others.
OUTLIERS = np.where(np.arange(70) % 24 == 5, 100, 1).astype(np.float32)


@pytest.fixture
def quantized(tmp_path):
    def quantized(model, samples=None, method="per_token"):
        draft = approximate(settled(model), Quantize(op="quantize", method=method), samples, tmp_path)
        quantized.warnings = "\n".join(draft.warnings)
        onnx.checker.check_model(result := draft.export(), full_check=True)
        return result

    return quantized


def run(model, x):
    return bare_session(model).run(None, {"x": x})[0]


def error(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 23])
def test_a_token_gets_the_same_bits_in_any_batch_and_with_or_without_fusion(opset, quantized):
    result = quantized(weighted(LAYER, opset, w=WEIGHT, b=BIAS))
    x = TOKENS * np.float32(10) ** RANDOM.integers(-3, 4, (5, 3, 1)).astype(np.float32)
    session = bare_session(result)

    alone = [session.run(None, {"x": token[None, None]})[0] for token in x.reshape(-1, 70)]

    np.testing.assert_array_equal(run(result, x), np.reshape(alone, (5, 3, 24)))
    np.testing.assert_array_equal(run(result, x), answers(result, {"x": x})[0])
    assert error(run(result, x), x @ WEIGHT + BIAS) < 0.02
    assert run(result, x[:0]).shape == (0, 3, 24)


@pytest.mark.parametrize("size", [0, 1e-42, 1e-34, 1e-10, 1e20, 1e35])
def test_tokens_of_any_size_keep_their_precision(size, quantized):
    x = TOKENS * np.float32(size)
    found = run(quantized(weighted(LAYER, w=WEIGHT, b=0 * BIAS)), x)
    np.testing.assert_allclose(found, x.astype(np.float64) @ WEIGHT, atol=size and max(0.05 * size, 1e-37))


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_nan_or_an_infinity_in_any_channel_spoils_its_own_token_and_no_other(bad, opset, quantized):
    result = quantized(weighted(LAYER, opset, w=WEIGHT, b=BIAS))
    clean = RANDOM.normal(size=(70, 2, 70)).astype(np.float32)
    x = clean.copy()
    x[np.arange(70), 0, np.arange(70)] = bad
    session = bare_session(result)

    together = run(result, x)
    alone = np.concatenate([session.run(None, {"x": row[None, :1]})[0] for row in x])

    for found in (together[:, 0], alone):
        assert np.isnan(found).all() if np.isnan(bad) else not np.isfinite(found).any()
    np.testing.assert_array_equal(together[:, 1], run(result, clean)[:, 1])


@pytest.mark.parametrize("sign", [1, -1])
def test_no_pair_of_products_saturates_as_it_would_without_vnni(sign, quantized):
    weight = np.column_stack([np.ones(70), np.arange(70) % 2 + 62.5, RANDOM.uniform(0, 1, (70, 21)), WEIGHT[:, 0]])
    result = quantized(weighted(LAYER, w=np.float32(sign * weight), b=BIAS))
    (codes,) = (onnx.numpy_helper.to_array(each) for each in result.graph.initializer if list(each.dims) == [70, 24])
    assert codes.dtype == np.int8

    # vpmaddubsw adds two products of uint8 and int8, and clips the sum to int16.
    for first, second in ((0, 255), (255, 0), (255, 255)):
        sums = first * codes[:-1].astype(int) + second * codes[1:].astype(int)
        np.testing.assert_array_equal(sums.clip(-(2**15), 2**15 - 1), sums)
    assert np.abs(codes[:, -1]).max() > 64


def test_layers_share_one_rounding_and_onnxruntime_fuses_each_product(quantized, tmp_path):
    graph = """g (float[N,T,70] x) => (float[N,T,24] y)
        { q = MatMul (x, u) k = MatMul (x, v) m = MatMul (x, w) a = Add (m, b) y = Sum (q, k, a) }"""
    result = quantized(weighted(graph, u=(70, 24), v=(70, 24), w=WEIGHT, b=BIAS))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime.InferenceSession(result.SerializeToString(), options, ["CPUExecutionProvider"])
    counts = operators(onnx.load(options.optimized_model_filepath))
    assert (counts["QuantizeLinear"], counts["MatMulIntegerToFloat"]) == (1, 3)
    assert validate(tmp_path, result)[0].mergeable


def test_it_is_kept_off_a_gpu(quantized, tmp_path):
    result = quantized(weighted(LAYER, w=WEIGHT, b=BIAS))
    assert write_copy(result, CopyRequest(), tmp_path, tmp_path / "copy.onnx").quantizer == "QuantizeLinear"


NORMALIZED = "n = LayerNormalization (x, gain, shift)"


@pytest.mark.parametrize(
    ("body", "is_folded"),
    [
        (f"{NORMALIZED} y = MatMul (n, w)", True),
        ("s = Mul (gain, x) n = Add (s, shift) y = MatMul (n, w)", True),
        (f"{NORMALIZED} m = MatMul (n, w) r = ReduceMean <axes = [2]> (n) y = Add (m, r)", False),
        (
            "s = Mul (x, gain) n = Add (s, shift) m = MatMul (n, w) r = ReduceMean <axes = [2]> (s) y = Add (m, r)",
            False,
        ),
        ("s = Mul (x, gain) n = Add (s, x) y = MatMul (n, w)", False),
    ],
)
def test_outliers_are_smoothed_in_the_constants_before_them_if_nothing_else_reads_those(body, is_folded, quantized):
    graph = f"g (float[N,T,70] x) => (float[N,T,24] y) {{ {body} }}"
    model = weighted(graph, 17, gain=OUTLIERS, shift=OUTLIERS / 2, w=WEIGHT / OUTLIERS[:, None])

    result = quantized(model)

    # Without smoothing, the error is over 20%.
    assert error(run(result, TOKENS) - run(model, TOKENS) + TOKENS @ WEIGHT, TOKENS @ WEIGHT) < 0.03
    assert any(each.name.endswith("smoothing") for each in result.graph.initializer) != is_folded


def test_samples_show_outliers_that_the_weights_do_not(quantized):
    model = weighted(LAYER, w=WEIGHT, b=0 * BIAS)
    samples = {"x": RANDOM.normal(size=(40, 3, 70)).astype(np.float32) * OUTLIERS}
    x = TOKENS * OUTLIERS
    with_them, without = (error(run(quantized(model, each), x), x @ WEIGHT) for each in (samples, None))
    assert with_them < 0.5 * without


def test_a_channel_that_the_samples_leave_at_zero_still_counts(quantized):
    samples = {"x": TOKENS * OUTLIERS * (np.arange(70) < 60)}
    x = TOKENS * (np.arange(70) >= 50)
    assert error(run(quantized(weighted(LAYER, w=WEIGHT, b=0 * BIAS), samples), x), x @ WEIGHT) < 0.05


def test_samples_of_one_sign_gain_codes_and_the_other_sign_is_not_clipped(quantized):
    weight = np.eye(70, 24, dtype=np.float32)
    model = weighted(LAYER, w=weight, b=0 * BIAS)
    x = np.abs(TOKENS)
    one_sided, even = quantized(model, {"x": x}), quantized(model, {"x": TOKENS})
    assert error(run(one_sided, x), x @ weight) < 0.7 * error(run(even, x), x @ weight)
    assert error(run(one_sided, -x), -x @ weight) < 0.08


WIDE = "g (float[N,256] x) => (float[N,?] y) { h = MatMul (x, w) r = Relu (h) y = MatMul (r, v) }"
CONVOLVED = "g (float[N,8,4,8] x) => (float[N,?] y) { c = Conv (x, k) f = Flatten (c) y = MatMul (f, w) }"


@pytest.mark.parametrize(
    ("model", "rows", "method"),
    [
        (weighted(WIDE, w=(256, 256), v=(256, 10)), 0, "per_token"),
        (weighted(WIDE, w=(256, 256), v=(256, 10)), 32, "per_token"),
        (weighted(WIDE, w=(256, 32), v=(32, 10)), 0, "weights"),
        (weighted(CONVOLVED, k=(256, 8, 4, 8), w=(256, 256)), 0, "weights"),
    ],
    ids=["large", "large with samples", "small", "mostly a convolution"],
)
def test_auto_chooses_it_where_large_dense_layers_do_the_work(model, rows, method, quantized):
    quantized(model, random_feeds(model, rows) if rows else None, "auto")
    assert f"(method {method}," in quantized.warnings


def test_auto_gives_it_up_where_a_small_difference_is_the_answer(quantized):
    weight = np.tile(np.float32([[1], [-1]]), (128, 256))
    x = np.float32(1000 + RANDOM.normal(size=(8, 256)))
    model = weighted("g (float[N,256] x) => (float[N,256] y) { y = MatMul (x, w) }", w=weight)
    result = quantized(model, {"x": x}, "auto")
    assert "per_token quantization was tried first and given up" in quantized.warnings
    assert error(run(result, x), x @ weight) < 0.01
