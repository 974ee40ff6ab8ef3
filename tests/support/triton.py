"""Triton repositories on disk, and requests of the protocol's repository extension."""

import base64
import json

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.models import bare_session, parse

ROWS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
BATCHED = """max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ 4 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 3 ] } ]
"""


def layer(seed):
    """y = xW and its row sums, with weights that tell one version from another."""
    model = parse("""g (float[N, 4] x) => (float[N, 3] y, float[N] total) <int64[1] axis = {1}> {
        y = MatMul (x, w) total = ReduceSum <keepdims = 0> (y, axis) }""")
    weights = np.random.default_rng(seed).normal(size=(4, 3)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def with_external_weights(model, folder, location="weights.bin"):
    """The files by name."""
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location, size_threshold=40)
    return {name: (folder / name).read_bytes() for name in ("model.onnx", location)}


def write(root, files):
    """Text, bytes or a ModelProto for each path."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_as_bytes(content))
    return root


def load(server, name, files=None, config=None):
    parameters = {f"file:{path}": base64.b64encode(_as_bytes(each)).decode() for path, each in (files or {}).items()}
    if config is not None:
        parameters["config"] = json.dumps(config)
    return server.http.post(f"/v2/repository/models/{name}/load", json={"parameters": parameters})


def unload(server, name):
    return server.http.post(f"/v2/repository/models/{name}/unload", json={"parameters": {"unload_dependents": False}})


def index(server, name, **body):
    return [entry for entry in server.http.post("/v2/repository/index", json=body).json() if entry["name"] == name]


def infer(server, path, x=ROWS, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.ravel().tolist()}
    # A connection of its own, so that any worker may get it.
    headers = {"Connection": "close"}
    return server.http.post(f"/v2/models/{path}/infer", json={"inputs": [tensor], **fields}, headers=headers)


def inferred(server, path, x=ROWS, **fields):
    reply = infer(server, path, x, **fields)
    assert reply.status_code == 200, reply.text
    return {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply.json()["outputs"]}


def assert_answers_as(server, path, model):
    expected = bare_session(model).run(["y"], {"x": ROWS})[0]
    np.testing.assert_allclose(inferred(server, path)["y"], expected, rtol=1e-4, atol=1e-4)


def _as_bytes(content):
    if isinstance(content, onnx.ModelProto):
        return content.SerializeToString()
    return content.encode() if isinstance(content, str) else content
