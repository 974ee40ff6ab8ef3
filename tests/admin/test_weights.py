import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.models import parse
from tests.support.server import refusal

NAME = "/layer.0/w?a=1&b=%20 #é"


def test_a_stored_external_weight_is_read_by_any_name(server, tmp_path):
    weight = np.random.default_rng(0).normal(size=(30, 20)).astype(np.float32)
    model = parse(f'g (float[N, 30] x) => (float[N, 20] y) {{ y = MatMul (x, "{NAME}") }}')
    model.graph.initializer.append(numpy_helper.from_array(weight, NAME))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    files = {"model": (tmp_path / "m.onnx").read_bytes(), "data": ("w.bin", (tmp_path / "w.bin").read_bytes())}
    assert server.http.post("/models/weighed", files=files).status_code == 201

    def read(**query):
        return server.http.get("/models/weighed/weight", params={"name": NAME} | query)

    reply = read(offset=590)
    assert reply.headers["x-model-version"] == "1"
    assert np.array_equal(np.float32(reply.json()["values"]), weight[29, 10:])
    assert np.float32(reply.json()["statistics"]["max"]) == weight.max()
    refusal(read(name="y"), 404, "weight_not_found")
    for wrong in ({"offset": 600}, {"offset": -1}, {"limit": 4097}, {"page": 2}):
        refusal(read(**wrong), 422, "invalid_request")
