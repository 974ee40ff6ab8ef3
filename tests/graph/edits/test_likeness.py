import numpy as np
import pytest

from service.graph.edits.likeness import with_likeness
from service.runtime.agreement import difference

NAN = float("nan")


@pytest.mark.parametrize(
    ("before", "after", "cosine", "labels"),
    [
        ([[3.0, 4], [1, 0]], [[4.0, 3], [2, 0]], (0.96, 0.98), (1, 2)),
        ([[3e300, 4e300]], [[4e-300, 3e-300]], (0.96, 0.96), (1, 1)),
        ([[0.0, 0], [NAN, 1]], [[0.0, 0], [NAN, 1]], (1, 1), (0, 2)),
        ([[1.0, 0], [1, 0]], [[0.0, 0], [NAN, 0]], (0, 0), (0, 2)),
        ([1, 2, 3], [1, 2, 0], None, (1, 3)),
        (["a", "b"], ["a", "c"], None, (1, 2)),
        ([1.0, 2], [2.0, 1], None, None),
        ([[1.0], [2]], [[2.0], [1]], None, None),
        ([[1.0, 2]], [[1.0, 2, 3]], None, None),
        (np.zeros((0, 3)), np.zeros((0, 3)), None, None),
    ],
)
def test_cosines_and_labels(before, after, cosine, labels):
    pairs = [(np.array(before), np.array(after))]
    found = with_likeness(difference(pairs, 1e-4, 1e-4), pairs, [{}])
    assert (found.cosine and (found.cosine.min, found.cosine.mean)) == (cosine and pytest.approx(cosine))
    assert (found.labels and (found.labels.changed, found.labels.total)) == labels


def test_the_maps_of_a_classifier_are_scores():
    pairs = [([{"a": 0.6, "b": 0.8}], [{"b": 0.6, "a": 0.8}])]
    found = with_likeness(difference(pairs, 1e-4, 1e-4), pairs, [{}])
    assert (found.cosine.min, found.labels.changed) == (pytest.approx(0.96), 1)


@pytest.mark.parametrize(("name", "least", "total"), [("attention_mask", 0.96, 1), ("token_type_ids", -1, 2)])
def test_padding_is_left_out(name, least, total):
    pairs = [(np.array([[[3.0, 4], [1, 0]]]), np.array([[[4.0, 3], [-1, 0]]]))]
    found = with_likeness(difference(pairs, 1e-4, 1e-4), pairs, [{name: np.array([[1, 0]])}])
    assert (found.cosine.min, found.labels.total) == (pytest.approx(least), total)
