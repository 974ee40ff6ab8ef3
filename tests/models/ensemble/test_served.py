"""Ensembles in a real server, by each protocol."""

import io
import struct

import numpy as np
import pytest

from service.codecs.oip.schema import message
from tests.support import streaming
from tests.support.collector import Collector
from tests.support.ensembles import chain, ensemble, port, ports, step
from tests.support.models import bare_session, parse
from tests.support.protocol import binary_input, infer, outputs_of, tensor
from tests.support.server import Server, refusal
from tests.support.triton import BATCHED, ROWS, layer, load, unload, write
from tests.transport.grpc.calls import Calls

ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        array = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        array[array == b"context"] = f"{request.correlation_id()} {request.flags()}"
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", array)])]
"""
DOUBLE = parse("g (float[N, 4] x) => (float[N, 4] y) { y = Add (x, x) }")
SUMMING = parse(
    "g (float[N, 4] x, float[N, 4] h) => (float[N, 4] y, float[N, 4] hn) { y = Add (x, h) hn = Identity (y) }"
)
STATE = """sequence_batching { state {
    input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: 4 initial_state { zero_data: true } } }"""
FOURS, STRINGS = ports(dims=[4], rows=8), ports(data_type="STRING")
TO_SCORES = "\nmax_batch_size: 8\n" + port("input", "x", [4]) + port("output", "y", [3])
ENSEMBLES = {
    "scores": chain("double", "layer", own_ports=TO_SCORES),
    "changing": chain("spare", own_ports=TO_SCORES),
    "files": chain("echo", "echo", own_ports=STRINGS),
    "totals": chain("double", "summing", "double", own_ports=FOURS),
    "outer": ensemble(FOURS, step("totals", "x=x", "y=y")),
}
REPOSITORY = {
    "double/1/model.onnx": DOUBLE,
    "layer/1/model.onnx": layer(1),
    "layer/config.pbtxt": BATCHED.replace("[ 3 ]", '[ 3 ] label_filename: "labels.txt"'),
    "layer/labels.txt": "a\nb\nc\n",
    "spare/1/model.onnx": layer(2),
    "summing/1/model.onnx": SUMMING,
    "summing/config.pbtxt": FOURS + STATE,
    "echo/1/model.py": ECHO,
    "echo/config.pbtxt": 'backend: "python"' + STRINGS,
    **{f"{name}/config.pbtxt": config for name, config in ENSEMBLES.items()},
    **{f"{name}/1/.keep": "" for name in ENSEMBLES},
}
SCORES = bare_session(layer(1)).run(["y"], {"x": 2 * ROWS})[0]
FILE = b"\xff\xd8\x00\xe0 not text"
NPZ = {"Accept": "application/x-npz"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("repository"), REPOSITORY)


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), triton_repository=root, grpc_port=0, keep_requests=4)
    yield server
    server.stop()


def part(folder, *models):
    return write(folder / "models", {path: each for path, each in REPOSITORY.items() if path.split("/")[0] in models})


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def prefixed(item):
    return struct.pack("<I", len(item)) + item


def post_array(server, model, array, headers=None):
    np.save(body := io.BytesIO(), array)
    headers = {"Content-Type": "application/x-npy"} | (headers or {})
    return server.http.post("/predict", params={"model": model}, content=body.getvalue(), headers=headers)


def test_each_form_of_predict_is_answered(server):
    close(server.outputs("scores", {"x": ROWS.tolist()})["y"], SCORES)
    close(np.load(io.BytesIO(post_array(server, "scores", ROWS, NPZ).content))["y"], SCORES)
    headers = {"Content-Type": "text/csv", "Accept": "text/csv"}
    assert server.http.post("/predict?model=files", content="x\nab\ncd\n", headers=headers).text == "y\nab\ncd\n"


def test_classes_have_the_labels_of_the_last_step(server):
    wanted = [{"name": "y", "parameters": {"classification": 1}}]
    found = outputs_of(infer(server, "scores", tensor("x", "FP32", ROWS), outputs=wanted))["y"]["data"]
    assert [each.split(":")[2] for each in found] == ["abc"[best] for best in SCORES.argmax(1)]


def test_steps_count_in_their_statistics_and_in_the_timings(server):
    def counts():
        found = (server.http.get(f"/v2/models/{name}/stats").json()["model_stats"][0] for name in ("scores", "layer"))
        return np.array([(each["inference_count"], each["inference_stats"]["success"]["count"]) for each in found])

    before = counts()
    reply = server.http.post("/predict?timing=true", json={"model": "scores", "inputs": ROWS.tolist()})
    assert (counts() - before).tolist() == [[3, 1], [3, 1]]
    assert 'batch;desc="3"' in reply.headers["server-timing"]


def test_bytes_that_are_not_text_pass_wherever_the_format_can_hold_them(server):
    raw = prefixed(FILE)
    sent = binary_input("x", "BYTES", [1], len(raw))
    assert (
        outputs_of(infer(server, "files", sent, data=raw, parameters={"binary_data_output": True}))["y"]["raw"] == raw
    )
    files = np.array([FILE, "é".encode()])
    assert np.load(io.BytesIO(post_array(server, "files", files, NPZ).content))["y"].tolist() == files.tolist()
    for accepted in ("application/json", "text/csv"):
        assert "not UTF-8" in refusal(post_array(server, "files", files, {"Accept": accepted}), 406, "not_acceptable")
    assert infer(server, "files", sent, data=raw).status_code == 406
    assert server.outputs("files", ["é"]) == {"y": ["é"]}


def test_grpc_carries_bytes_that_are_not_text(server):
    sent = {"name": "x", "datatype": "BYTES", "shape": [2], "contents": {"bytes_contents": [FILE, b"text"]}}
    request = message("ModelInferRequest")(model_name="files", inputs=[sent])
    with Calls(server) as calls:
        replies = [calls.method("ModelInfer")(request), next(calls.stream(iter([request]))).infer_response]
    assert [reply.raw_output_contents for reply in replies] == [[prefixed(FILE) + prefixed(b"text")]] * 2


def test_what_needs_a_graph_is_refused(server):
    assert "ONNX" in refusal(server.http.post("/predict", json={"model": "files", "text": "a"}), 422, "no_task")
    reply = server.http.post("/v1/embeddings", json={"model": "files", "input": "a"})
    assert reply.json()["error"]["code"] == "no_task"


def test_it_follows_its_steps(server, root):
    assert unload(server, "spare").status_code == 200
    assert "'spare'" in refusal(server.predict("changing", ROWS.tolist()), 503, "model_unavailable")
    assert server.http.get("/v2/models/changing/ready").status_code != 200
    write(root, {"spare/2/model.onnx": layer(3)})
    assert load(server, "spare").status_code == 200
    assert server.http.get("/v2/models/changing/ready").status_code == 200
    close(server.outputs("changing", ROWS.tolist())["y"], bare_session(layer(3)).run(["y"], {"x": ROWS})[0])


@pytest.mark.parametrize("model", ["totals", "outer"])
def test_a_step_keeps_the_state_of_each_sequence(server, model):
    for index, row in enumerate(ROWS):
        for factor in (1, 5):
            flags = {"start": index == 0, "end": index == 2}
            reply = streaming.turn(server, model, f"s{factor}", factor * row[None], **flags).json()
            close(reply["outputs"]["y"], [4 * factor * ROWS[: index + 1].sum(0)])
            assert reply["turn"] == index
    assert server.metric("ortserve_sequences_open", model="summing") == 0
    refusal(streaming.turn(server, model, "s1", ROWS[:1]), 409, "sequence_not_found")


def test_a_sequence_is_passed_on_to_steps_that_keep_none(server):
    parameters = {"sequence_id": 7, "sequence_end": True}
    reply = infer(server, "files", tensor("x", "BYTES", ["context"]), parameters=parameters)
    assert outputs_of(reply)["y"]["data"] == ["7 2"]


def test_callers_with_different_keys_do_not_share_the_sequence_of_a_step(start_server, tmp_path):
    server = start_server(
        triton_repository=part(tmp_path, "totals", "double", "summing"), admin_key="first", predict_key="second"
    )

    def turn(key, row, **flags):
        body = {"model": "totals", "inputs": row[None].tolist(), "sequence": {"id": "same", **flags}}
        reply = server.http.post("/predict", json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["outputs"]["y"][0]

    turn("first", ROWS[0], start=True)
    turn("second", ROWS[1], start=True)
    close(turn("first", ROWS[2]), 4 * (ROWS[0] + ROWS[2]))


def test_a_trace_names_the_model_of_each_run(start_server, tmp_path):
    with Collector() as collector:
        server = start_server(triton_repository=part(tmp_path, "files", "echo"), otlp_endpoint=collector.url)
        server.outputs("files", ["a"])
        server.stop()
    assert [span.attributes["ortserve.model"] for span in collector.spans if span.name == "run"] == ["echo", "echo"]
