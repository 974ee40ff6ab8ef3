import numpy as np
import pytest

from service.runtime.agreement import first_disagreement

NAMES = ("label", "scores")


def answer(label, scores, as_maps=False):
    return [np.array([label]), [dict(enumerate(scores))] if as_maps else np.array([scores], np.float32)]


@pytest.mark.parametrize("as_maps", [False, True])
@pytest.mark.parametrize(
    ("expected", "found", "differing"),
    [
        ((0, [0.7, 0.3]), (0, [0.7005, 0.2995]), None),
        ((0, [0.7, 0.3]), (0, [0.71, 0.29]), "scores"),
        ((0, [0.7, 0.3]), (1, [0.7, 0.3]), "label"),
        ((0, [0.5001, 0.4999]), (1, [0.4999, 0.5001]), None),
        ((0, [np.nan, np.inf]), (0, [np.nan, np.inf]), None),
        ((0, [np.nan, 1]), (0, [0, 1]), "scores"),
    ],
)
def test_floats_may_round_and_a_label_may_differ_only_on_a_tie(expected, found, differing, as_maps):
    assert first_disagreement(NAMES, answer(*expected, as_maps), answer(*found, as_maps), 1e-3) == differing
