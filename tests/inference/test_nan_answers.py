"""Answers with a NaN are counted one by one, however they were computed and encoded."""

from tests.support.load import answered_together
from tests.support.models import onnx_text


def test_each_answer_with_a_nan_counts_once(server):
    server.publish("root", onnx_text("g (float[N] x) => (float[N] y) { y = Sqrt (x) }"))
    # The first round is queued, and the later ones are inline batches.
    for _ in range(3):
        answered_together(server, "root", [[1], [-1, -1], [4], [-4]])
    for values in ([-1], [1], [1] * 100_000 + [-1]):
        server.http.post("/predict?model=root", json={"inputs": values}, headers={"Accept": "text/csv"})
        tensor = {"name": "x", "datatype": "FP32", "shape": [len(values)], "data": values}
        server.http.post("/v2/models/root/infer", json={"inputs": [tensor], "parameters": {"binary_data_output": True}})
    assert server.metric("ortserve_nan_answers_total", model="root", version=1) == 3 * 2 + 2 * 2
