"""How a shadow's answer differs from live's."""

import ml_dtypes
import numpy as np
import pytest

from service.runtime.agreement import Change, change, has_nan

NAN, INF = np.nan, np.inf


def outputs(values):
    return {name: each if type(each[0]) is dict else np.array(each) for name, each in values.items()}


@pytest.mark.parametrize(
    ("live", "shadow", "expected"),
    [
        ({"y": [1.0, NAN]}, {"y": np.float32([1, NAN]), "more": [1]}, Change(False, False, False, 0)),
        ({"y": [1.0]}, {"y": [1.00001]}, Change(False, False, False, 1e-5)),
        ({"y": [[1.0, 2.0]]}, {"y": [[4.0, 2.0]]}, Change(True, False, False, 3)),
        ({"logits": [[1.0, 2.0]]}, {"logits": [[4.0, 2.0]]}, Change(True, True, False, 3)),
        ({"logits": [[1.0, 2.0]]}, {"logits": [[1.0, 5.0]]}, Change(True, False, False, 3)),
        ({"y": [[0.25, 0.75]]}, {"y": [[0.75, 0.25]]}, Change(True, True, False, 0.5)),
        ({"y": [[0.5, 0.5]]}, {"y": [[0.25, 0.75]]}, Change(True, False, False, 0.25)),
        ({"y": [{"a": 1.0, "b": 2.0}]}, {"y": [{"b": 2.0, "a": 3.0}]}, Change(True, True, False, 2)),
        ({"y": [{"a": 1.0}]}, {"y": [{"b": 1.0}]}, Change(True, True, False, 0)),
        ({"y": ["cat"]}, {"y": ["dog"]}, Change(True, True, False, 0)),
        ({"y": [3]}, {"y": [7]}, Change(True, True, False, 4)),
        ({"y": [3], "z": [1.0]}, {"y": [7], "z": [1.5]}, Change(True, True, False, 0.5)),
        ({"y": [0], "z": [[0.5, 0.5]]}, {"y": [1], "z": [[0.5, 0.5]]}, Change(False, False, False, 0)),
        ({"y": [NAN, 1.0, 1.0, 1.0]}, {"y": [NAN, NAN, INF, 3.0]}, Change(True, False, True, 2)),
        ({"y": [NAN]}, {"y": [1.0]}, Change(True, False, False, 0)),
        ({"y": [1.0]}, {"y": [1.0, NAN]}, Change(True, False, True, 0)),
        ({"y": [1.0]}, {"z": [1.0]}, Change(True, False, False, 0)),
    ],
)
def test_change(live, shadow, expected):
    found = change(outputs(live), outputs(shadow), dict.fromkeys(live, 1e-4))
    assert found[:3] == expected[:3]
    assert found.max_abs_diff == pytest.approx(expected.max_abs_diff)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_nan_is_found_anywhere_and_an_infinity_is_none(dtype):
    values = np.array([INF, -INF, 0] * 33, dtype).reshape(9, 11)
    assert not has_nan([values, values[:0], None, np.array(["nan"], object), [{1: INF, 2: -INF}]])
    for index in range(values.size):
        spoiled = values.copy()
        spoiled.flat[index] = NAN
        assert has_nan([values, spoiled.T])
    assert has_nan([[values, spoiled]])
    assert has_nan([[{1: 0.0}, {1: NAN}]])
