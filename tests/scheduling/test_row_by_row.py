"""A classifier that was exported for one row answers several, one by one."""

import numpy as np
import pytest

from tests.graph.trace.running import run
from tests.support.models import bare_session, onnx_text

CLASSIFIER = onnx_text("""g (float[1,2] x) => (int64[1] label, seq(map(int64, float)) scores) {
    label, raw = ai.onnx.ml.LinearClassifier
        <classlabels_ints = [3, 7], coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.0, 0.5]> (x)
    scores = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 7]> (raw) }""")
ROWS = np.array([[4, 1], [1, 2], [0, -3]], np.float32)


@pytest.fixture(scope="module")
def expected():
    alone = [bare_session(CLASSIFIER).run(None, {"x": row[None]}) for row in ROWS]
    return {
        "label": [label.item() for label, _ in alone],
        "scores": [{str(key): score for key, score in scores.items()} for _, (scores,) in alone],
    }


def test_a_prediction_has_a_map_for_each_row(server, expected):
    server.publish("one-row-classifier", CLASSIFIER)
    assert server.outputs("one-row-classifier", ROWS.tolist()) == expected


def test_a_trace_has_a_map_for_each_row(expected):
    assert run(CLASSIFIER, inputs=ROWS)["outputs"] == expected
