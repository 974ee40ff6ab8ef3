import json

import numpy as np
import onnx.parser
import pytest

from tests.clients.cases import ROWS
from tests.support.models import adding

ONE = {"x": np.ones(1, np.float32)}


def numbers(values):
    return [int(each) for each in values]


def test_health(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("plus")
    assert client.is_model_ready("plus", "2")
    assert not client.is_model_ready("plus", "9")
    assert not client.is_model_ready("absent")


def test_server_metadata_lists_only_what_is_built(client):
    metadata = client.get_server_metadata()
    assert metadata["name"] == "ortserve"
    assert {"binary_tensor_data", "classification", "model_repository", "statistics"} <= {*metadata["extensions"]}
    assert not [name for name in metadata["extensions"] if "shared_memory" in name or name in ("trace", "logging")]


@pytest.mark.parametrize(
    ("method", "named"),
    [
        ("get_system_shared_memory_status", "system_shared_memory"),
        ("unregister_cuda_shared_memory", "cuda_shared_memory"),
        ("get_trace_settings", "trace"),
        ("get_log_settings", "logging"),
    ],
)
def test_an_extension_that_is_not_built_says_so(client, method, named):
    assert named in client.refused(404, "UNIMPLEMENTED", method)


def test_an_input_in_shared_memory_is_refused(client):
    tensor = client.module.InferInput("x", [1], "FP32")
    tensor.set_shared_memory("region", 4)
    assert "shared memory" in client.refused(422, "UNIMPLEMENTED", "infer", "plus", [tensor])


def test_model_metadata(client):
    metadata = client.get_model_metadata("scorer")
    assert (metadata["name"], metadata["versions"], metadata["platform"]) == ("scorer", ["1"], "onnxruntime_onnx")
    tensors = [(t["name"], t["datatype"], numbers(t["shape"])) for t in metadata["inputs"] + metadata["outputs"]]
    assert tensors == [
        ("a", "FP32", [-1, 2]),
        ("b", "FP32", [-1, 2]),
        ("scores", "FP32", [-1, 4]),
        ("best", "INT64", [-1]),
    ]
    assert "'absent'" in client.refused(404, "NOT_FOUND", "get_model_metadata", "absent")


def test_model_config_leaves_out_the_batch_axis(client):
    reply = client.get_model_config("mirror-BYTES", "1")
    config = reply["config"] if client.is_grpc else reply
    assert (config["name"], config["max_batch_size"] > 0) == ("mirror-BYTES", True)
    assert [(t["name"], t["data_type"], numbers(t["dims"])) for t in config["input"]] == [("x", "TYPE_STRING", [3])]


def test_statistics_count_rows_runs_and_requests(client):
    def counts():
        (model,) = client.get_inference_statistics("scorer", "1")["model_stats"]
        parts = (model["inference_stats"][part]["count"] for part in ("success", "fail", "queue"))
        return np.array(numbers([model["inference_count"], model["execution_count"], *parts]))

    before = counts()
    client.infer("scorer", client.inputs(ROWS))
    client.infer("scorer", client.inputs(ROWS))
    client.refused(422, "INVALID_ARGUMENT", "infer", "scorer", client.inputs(ONE))
    assert (counts() - before).tolist() == [6, 2, 2, 1, 2]
    assert "scorer" in [model["name"] for model in client.get_inference_statistics()["model_stats"]]


def test_load_with_files_then_unload_and_load_again(client, kind, server):
    name = f"loaded-{kind}"

    def load(content):
        client.load_model(name, config=json.dumps({"backend": "onnxruntime"}), files={"file:1/model.onnx": content})

    def states():
        index = client.get_model_repository_index()
        entries = index["models"] if client.is_grpc else index
        return {entry["version"]: entry["state"] for entry in entries if entry["name"] == name}

    for amount in (10, 20):
        load(onnx.parser.parse_model(adding(amount)).SerializeToString())
        assert client.infer(name, client.inputs(ONE)).as_numpy("y").tolist() == [amount + 1]
    assert (states().keys(), states()["2"]) == ({"1", "2"}, "READY")

    client.unload_model(name)
    assert not client.is_model_ready(name)
    assert states()["2"] == "UNAVAILABLE"
    assert server.http.get(f"/models/{name}:2").json()["versions"] == [1, 2]

    client.load_model(name)
    assert client.is_model_ready(name)
    assert client.infer(name, client.inputs(ONE)).as_numpy("y").tolist() == [21]


def test_a_load_that_cannot_be_done_is_the_clients_error(client):
    assert "'absent'" in client.refused(404, "NOT_FOUND", "load_model", "absent")
    files = {"file:1/model.onnx": b"\xff no model"}
    client.refused(422, "INVALID_ARGUMENT", "load_model", "broken", config="{}", files=files)
    assert not client.is_model_ready("broken")
