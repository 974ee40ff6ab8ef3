"""The limits on the numbers of requests that share a run."""

import numpy as np
import onnxruntime
import pytest

from service.graph.analysis.rounding import Rounding
from service.graph.probes import probe_threads
from tests.graph.analysis.validating import validate
from tests.support.models import parse

# ReduceMax on a middle axis treats a NaN differently when merged, so `x` must stay too small to overflow into one.
PEAKS = """g (float[N,3,2] x, float[N,2] b) => (float[N,2] y) <int64[1] axes = {1}> {
    peaks = ReduceMax <keepdims = 0> (x, axes)
    y = Add (peaks, b)
}"""
OVERFLOW = 2.0**24


@pytest.mark.parametrize(
    ("of_rounding", "expected"),
    [
        ({}, {"x": [OVERFLOW]}),
        ({"x": [8.0]}, {"x": [8.0]}),
        ({"x": [2.0**40]}, {"x": [OVERFLOW]}),
        ({"x": [8.0, 2.0**40], "b": [2.0**40]}, {"x": [8.0, OVERFLOW], "b": [2.0**40]}),
    ],
)
def test_the_smaller_of_the_limits_on_rounding_and_on_overflow_counts(tmp_path, monkeypatch, of_rounding, expected):
    # What the probes of rounding find depends on the CPU's kernels.
    monkeypatch.setattr(Rounding, "of_merging", lambda self: of_rounding)
    analysis, _ = validate(tmp_path, parse(PEAKS))
    assert analysis.mergeable, analysis.reason
    assert analysis.largest == expected


@pytest.mark.parametrize("factor", [0, 10_000])
def test_a_graph_that_magnifies_the_rounding_of_its_threads_is_kept_off_a_single_thread(tmp_path, factor):
    # Each thread takes some columns of the product, and their number sets the order of the sums.
    model = parse(
        f"""g (float[N,2,8192] a, float[8192,40] b) => (float[N,2,40] y) <float k = {{{factor}}}> {{
        product = MatMul (a, b) large = Mul (product, k) y = Sin (large) }}"""
    )
    draw = np.random.default_rng(0).standard_normal
    feeds = {"a": draw((1, 2, 8192), np.float32), "b": draw((8192, 40), np.float32)}
    answers = []
    for threads in (1, probe_threads()):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        answers += session.run(None, feeds)
    analysis, _ = validate(tmp_path, model)
    assert analysis.threads_agree == (analysis.mergeable and np.array_equal(*answers))
    assert factor or analysis.threads_agree
