"""The limits on the numbers of requests that share a run."""

import pytest

from service.graph.analysis.rounding import Rounding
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
