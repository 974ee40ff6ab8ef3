"""What Triton's source says that it answers, where a client would not notice a difference."""

import numpy as np
import pytest

from tests.support.models import parse
from tests.support.protocol import JSON_LENGTH, infer, outputs_of, tensor
from tests.support.server import Server, refusal
from tests.support.triton import index, load, write
from tests.transport.grpc.calls import Calls, request_for

SPANS = parse(
    "g (float[N] x) => (float[N] start_logits, float[N] end_logits) { start_logits = Neg (x) end_logits = Abs (x) }"
)
FREE = parse("g (float[N, M] x) => (float[N, M] y) { y = Abs (x) }")
ONE_ROW = parse("g (float[1, 2] x) => (float[1, 2] y) { y = Abs (x) }")
ZIPPED = parse(
    "g (float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 3]> (x) }"
)
# onnxruntime's optimizer removes this Dropout.
DROPOUT = parse("""g (float[N] x) => (float[N] y) <float half = {0.5}, bool on = {1}> {
    a = Abs (x) d, mask = Dropout (a, half, on) y = Abs (d) }""")
SCALED = parse(
    "g (float[N] x, float k) => (float[N] y, float total) { y = Mul (x, k) total = ReduceSum <keepdims = 0> (y) }"
)
WAITING = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 30000 %s }"
LEVELS = """priority_levels: 2 default_priority_level: 2
    priority_queue_policy { key: 1 value { default_timeout_microseconds: 60 } }"""
LEVEL_TWO = "optimization { graph { level: 2 } }"
LABELLED = 'output { name: "y" data_type: TYPE_FP32 dims: %s label_filename: "labels.txt" }'
LATIN_1 = "café\nthé\n".encode("latin-1")
X = tensor("x", "FP32", [[1, 2], [5, 3]])
BEST = {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}


def both(dims, more=""):
    return f'input {{ name: "x" dims: {dims} }} output {{ name: "y" dims: {dims} }} {more}'


MODELS = {
    "spans": ("", SPANS),
    "spans-listed": ('output [{ name: "start_logits" }, { name: "end_logits" }]', SPANS),
    "only-output": (LABELLED % "[-1]", FREE),
    "only-output-with-rows": (LABELLED % "[-1, -1]", FREE),
    "one-row": ("", ONE_ROW),
    "zipped": (LABELLED % "[2]", ZIPPED),
    "pairs": (both("[-1, 2]"), FREE),
    "any-shape": (both("[-1, -1]"), FREE),
    "threes": (both("[3]", "max_batch_size: 4"), FREE),
    "latin-1": (LABELLED % "[-1]", FREE),
    "no-mark": (LABELLED % "[-1]", FREE),
    "dropout": (LEVEL_TWO, DROPOUT),
    "basic-dropout": ("optimization { graph { level: -1 } }", DROPOUT),
    "scaled": ("", SCALED),
    "only-input": ('input { name: "x" data_type: TYPE_FP32 dims: 2 }', FREE),
    "waiting": (WAITING % "", FREE),
    "overridable": (WAITING % "default_queue_policy { allow_timeout_override: true }", FREE),
    "levels": (WAITING % LEVELS, FREE),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, (config, model) in MODELS.items():
        labels = {"latin-1": LATIN_1, "no-mark": "a\nb\n".encode("utf-16-le")}.get(name, "a\nb\n")
        write(root / name, {"config.pbtxt": config, "1/model.onnx": model, "labels.txt": labels})
    server = Server(tmp_path_factory.mktemp("triton"), "--triton-repository", root, grpc_port=0)
    yield server
    assert server.stop() == 0
    assert '"traceback"' not in server.log


@pytest.mark.parametrize("asked", [[], ["start_logits", "end_logits"]])
@pytest.mark.parametrize("name", ["spans", "spans-listed"])
def test_outputs_are_sorted_by_name(triton, name, asked):
    wanted = [{"name": each} for each in asked]
    outputs = outputs_of(infer(triton, name, tensor("x", "FP32", [1]), outputs=wanted))
    assert [(each, output["data"]) for each, output in outputs.items()] == [("end_logits", [1]), ("start_logits", [-1])]
    with Calls(triton) as calls:
        assert calls.infer(request_for(name, outputs=wanted)) == [1]


@pytest.mark.parametrize("name", ["only-output", "only-output-with-rows", "zipped"])
def test_listing_an_output_for_its_labels_leaves_each_row_its_classes(triton, name):
    output = outputs_of(infer(triton, name, X, **BEST))["y"]
    assert (output["shape"], output["data"]) == ([2, 1], ["2.000000:1:b", "5.000000:0:a"])


def test_such_a_configuration_is_completed_with_its_batch_axis(triton):
    assert triton.http.get("/v2/models/only-output").json()["outputs"][0]["shape"] == [-1, -1]
    assert triton.http.get("/v2/models/only-output/config").json()["max_batch_size"] == 4


def test_rows_that_run_one_by_one_have_their_own_classes(triton):
    assert outputs_of(infer(triton, "one-row", X, **BEST))["y"]["data"] == ["2.000000:1", "5.000000:0"]
    assert outputs_of(infer(triton, "one-row", tensor("x", "FP32", [[1, 2]]), **BEST))["y"]["shape"] == [1]


def test_a_whole_configuration_without_a_batch_axis_has_one_list_of_classes(triton):
    assert outputs_of(infer(triton, "pairs", X, **BEST))["y"]["data"] == ["5.000000:2"]


def test_a_raw_body_takes_its_shape_from_dims(triton):
    def send(name, floats):
        return triton.http.post(f"/v2/models/{name}/infer", content=bytes(4 * floats), headers={JSON_LENGTH: "0"})

    assert outputs_of(send("pairs", 4))["y"]["shape"] == [2, 2]
    assert outputs_of(send("threes", 3))["y"]["shape"] == [1, 3]
    refusal(send("threes", 4), 422, "invalid_shape")
    assert "several free" in refusal(send("any-shape", 4), 422, "invalid_request")


def test_dims_hold_on_an_axis_that_the_model_leaves_free(triton):
    assert "[-1, 3]" in refusal(infer(triton, "threes", tensor("x", "FP32", np.ones((1, 4)))), 422, "invalid_shape")


def assert_labels_keep_their_bytes(server, name):
    raw = outputs_of(infer(server, name, X, parameters={"binary_data_output": True}, **BEST))["y"]["raw"]
    assert raw == b"\x0e\0\0\0002.000000:1:th\xe9\x0f\0\0\0005.000000:0:caf\xe9"
    assert "UTF-8" in refusal(infer(server, name, X, **BEST), 406, "not_acceptable")


def test_labels_that_are_not_utf8_keep_their_bytes(triton):
    assert_labels_keep_their_bytes(triton, "latin-1")
    assert "line 1 of the label file 'labels.txt'" in " ".join(triton.http.get("/models/latin-1").json()["warnings"])
    assert "'labels.txt'" in index(triton, "no-mark")[0]["reason"]


def test_they_keep_them_through_a_load_and_another_configuration(triton):
    config = {"output": [{"name": "y", "label_filename": "l"}]}
    load(triton, "sent", {"1/model.onnx": FREE, "l": LATIN_1}, config).raise_for_status()
    load(triton, "sent", config=config | {"max_batch_size": 2}).raise_for_status()
    assert_labels_keep_their_bytes(triton, "sent")


def test_without_optimization_a_dropout_in_training_mode_drops(triton):
    load(
        triton, "sent-dropout", {"1/model.onnx": DROPOUT}, {"optimization": {"graph": {"level": 2}}}
    ).raise_for_status()
    for name, values in (("dropout", {0, 2}), ("sent-dropout", {0, 2}), ("basic-dropout", {1})):
        assert set(outputs_of(infer(triton, name, tensor("x", "FP32", np.ones(200))))["y"]["data"]) == values


@pytest.mark.parametrize("shape", [[2], [2, 1]])
@pytest.mark.parametrize("name", ["spans", "spans-listed"])
def test_a_vector_is_taken_with_or_without_tritons_axis_and_answered_alike(triton, name, shape):
    # From the second on, the header is known.
    for _ in range(3):
        output = outputs_of(infer(triton, name, tensor("x", "FP32", np.reshape([1, 2], shape))))["start_logits"]
        assert (output["shape"], output["data"]) == (shape, [-1, -2])
    refusal(infer(triton, name, tensor("x", "FP32", [[1, 2]])), 422, "invalid_shape")


@pytest.mark.parametrize("shape", [[], [1]])
def test_so_is_a_scalar(triton, shape):
    outputs = outputs_of(infer(triton, "scaled", tensor("x", "FP32", [1, 2]), tensor("k", "FP32", np.full(shape, 3))))
    # This model has no batch axis, so Triton leaves its vectors as they are.
    assert [(each["shape"], each["data"]) for each in outputs.values()] == [(shape, [9]), ([2], [3, 6])]


def test_only_an_input_may_be_listed(triton):
    assert outputs_of(infer(triton, "only-input", X))["y"]["data"] == [1, 2, 5, 3]
    assert "[-1, 2]" in refusal(infer(triton, "only-input", tensor("x", "FP32", [[1]])), 422, "invalid_shape")


def test_more_rows_than_max_batch_size_are_answered(triton):
    assert outputs_of(infer(triton, "threes", tensor("x", "FP32", -np.ones((9, 3)))))["y"]["data"] == [1] * 27


def test_timeout_counts_only_where_the_queue_policy_allows_it(triton):
    hurried = {"parameters": {"timeout": 60}}
    assert outputs_of(infer(triton, "waiting", X, **hurried))["y"]["data"] == [1, 2, 5, 3]
    assert "0.06 ms" in refusal(infer(triton, "overridable", X, **hurried), 504, "deadline_exceeded")
    assert outputs_of(infer(triton, "overridable", X))["y"]["data"] == [1, 2, 5, 3]
    triton.publish("uploaded", FREE, max_wait_ms=30)
    refusal(infer(triton, "uploaded", X, **hurried), 504, "deadline_exceeded")


def test_each_priority_has_its_own_queue_policy(triton):
    refusal(infer(triton, "levels", X, parameters={"priority": 1}), 504, "deadline_exceeded")
    for priority in (0, 2, 3):
        assert infer(triton, "levels", X, parameters={"priority": priority}).status_code == 200


def test_a_model_from_a_load_call_keeps_the_order_that_was_asked_for(triton):
    names = ["start_logits", "end_logits"]
    load(triton, "sent-spans", {"1/model.onnx": SPANS}, {"output": [{"name": name} for name in names]})
    for asked in ([], names, names[::-1]):
        reply = infer(triton, "sent-spans", tensor("x", "FP32", [1]), outputs=[{"name": name} for name in asked])
        assert list(outputs_of(reply)) == (asked or names)


def test_its_configuration_gets_no_batch_axis(triton):
    load(triton, "sent-output", {"1/model.onnx": FREE}, {"output": [{"name": "y", "dims": [-1]}]})
    assert triton.http.get("/v2/models/sent-output/config").json()["max_batch_size"] == 0
    assert outputs_of(infer(triton, "sent-output", X, **BEST))["y"]["data"] == ["5.000000:2"]
