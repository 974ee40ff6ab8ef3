"""The clients against a repository as teams keep them for Triton."""

import numpy as np
import pytest

from tests.clients.conftest import COMMAND
from tests.clients.triton.calling import Client
from tests.support.models import bare_session, parse
from tests.support.server import Server
from tests.support.triton import BATCHED, ROWS, layer, with_external_weights, write

GROWING = """max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
sequence_batching { state { input_name: "past" output_name: "next" data_type: TYPE_FP32 dims: -1
    initial_state { data_type: TYPE_FP32 dims: %s zero_data: true } } }
"""
APPENDING = parse("""g (float[N, 1] x, float[N, T] past) => (float[N, U] y, float[N, U] next) {
    y = Concat <axis = 1> (past, x) next = Identity (y) }""")
FILES = {
    "image/config.pbtxt": """platform: "onnxruntime_onnx" max_batch_size : 0
        input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 2, 2] reshape { shape: [1, 3, 2, 2] } } ]
        output [ { name: "y" data_type: TYPE_FP32 dims: 3 reshape { shape: [1, 3, 1, 1] } label_filename: "l" } ]""",
    "image/l": "cat\n\nfish\n",
    "image/1/model.onnx": parse("g (float[1, 3, 2, 2] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool (x) }"),
    "text/config.pbtxt": """max_batch_size: 4 dynamic_batching { }
        input { name: "x" data_type: TYPE_STRING dims: 1 reshape { shape: [] } }
        output { name: "y" data_type: TYPE_STRING dims: 1 }""",
    "text/1/model.onnx": parse("g (string[N] x) => (string[N] y) { y = Identity (x) }"),
    "versions/config.pbtxt": BATCHED + "version_policy { all { } }",
    "versions/3/model.onnx": layer(3),
    "versions/10/model.onnx": layer(10),
    "labelled/config.pbtxt": 'output { name: "y" label_filename: "l" }',
    "labelled/l": "a\nb\n",
    "labelled/1/model.onnx": parse("g (float[N, 2] x) => (float[N, 2] y) { y = Abs (x) }"),
    "pooling/1/model.onnx": parse("""g (float[T, 2] x) => (float[2] y) <int64[1] axis = {0}> {
        y = ReduceSum <keepdims = 0> (x, axis) }"""),
    "growing/config.pbtxt": GROWING % "3",
    "growing/1/model.onnx": APPENDING,
    "misfit/config.pbtxt": GROWING % "[3, 3]",
    "misfit/1/model.onnx": APPENDING,
    "python/config.pbtxt": 'backend: "python"',
    "python/1/model.py": "",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("repository"), FILES)
    with_external_weights(layer(5), root / "external/1/model.onnx")
    started = Server(tmp_path_factory.mktemp("triton"), "--triton-repository", root, command=COMMAND, grpc_port=0)
    yield started
    assert started.stop() == 0
    assert '"traceback"' not in started.log


@pytest.fixture
def client(kind, repository):
    with Client(kind, repository) as opened:
        yield opened


def answer(client, name, x, classes=0, **options):
    wanted = [client.module.InferRequestedOutput("y", class_count=classes)]
    return client.infer(name, client.inputs({"x": x}), outputs=wanted, **options).as_numpy("y").tolist()


def config_of(client, name):
    reply = client.get_model_config(name)
    return reply["config"] if client.is_grpc else reply


def test_an_image_is_sent_as_the_metadata_says_and_gets_its_labels(client):
    config, (tensor,) = config_of(client, "image"), client.get_model_metadata("image")["inputs"]
    assert (config["max_batch_size"], config["input"][0]["format"]) == (0, "FORMAT_NCHW")
    image = np.arange(12, dtype=np.float32).reshape([int(size) for size in tensor["shape"]])
    assert answer(client, "image", image, 3) == [b"9.500000:2:fish", b"5.500000:1", b"1.500000:0:cat"]


def test_one_value_for_each_row_has_its_configured_axis(client):
    assert answer(client, "text", np.array([["雪"], [""]], object)) == [["雪".encode()], [b""]]
    assert answer(client, "text", np.empty((0, 1), object)) == []


def test_classes_are_of_each_row_only_where_the_output_has_rows(client):
    x = np.float32([[1, 2], [5, 3]])
    assert answer(client, "labelled", x, 1) == [[b"2.000000:1:b"], [b"5.000000:0:a"]]
    assert answer(client, "pooling", x, 2) == [b"6.000000:0", b"5.000000:1"]


@pytest.mark.parametrize(("name", "version", "seed"), [("versions", "", 10), ("versions", "3", 3), ("external", "", 5)])
def test_each_version_answers_after_an_unload_and_a_load(client, name, version, seed):
    client.unload_model(name)
    assert not client.is_model_ready(name, version)
    client.load_model(name)
    expected = bare_session(layer(seed)).run(["y"], {"x": ROWS})[0]
    np.testing.assert_allclose(answer(client, name, ROWS, model_version=version), expected, atol=1e-4)
    client.refused(409, "FAILED_PRECONDITION", "load_model", name, config="{}")


def test_a_state_starts_with_its_configured_size(client):
    x = np.float32([[1], [2]])
    assert answer(client, "growing", x, sequence_id=7, sequence_start=True) == [[0, 0, 0, 1], [0, 0, 0, 2]]
    assert answer(client, "growing", x, sequence_id=7, sequence_end=True) == [[0, 0, 0, 1, 1], [0, 0, 0, 2, 2]]
    (state,) = config_of(client, "growing")["sequence_batching"]["state"]
    assert [int(size) for size in state["initial_state"][0]["dims"]] == [3]


@pytest.mark.parametrize(
    ("name", "reason"), [("python", "TritonPythonModel"), ("misfit", "[-1, 3, 3]"), ("absent", "no model")]
)
def test_a_call_to_a_model_that_was_left_out_says_why(client, name, reason):
    assert reason in client.refused(404, "NOT_FOUND", "infer", name, client.inputs({"x": ROWS}))
