import io
import json
import socket
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.graph.trace.running import HIDDEN_NAN, SUMMING, WITH_MAPS, npz_bytes
from tests.support import minilm
from tests.support.footprint import jobs
from tests.support.models import ENDLESS, adding, bare_session, onnx_text
from tests.support.server import refusal, wait_until

NPZ = {"Accept": "application/x-npz"}


@pytest.fixture(scope="module")
def hidden(server):
    server.publish("run-hidden", HIDDEN_NAN)
    return "/models/run-hidden/run"


def test_a_failed_assertion_is_a_200_that_names_the_node(server, hidden):
    request = {"inputs": {"x": [[1, -1]]}, "steps": True, "profile": True, "assert": {"sane_floats": True}}
    reply = server.http.post(hidden, json=request).json()
    assert (reply["model"], reply["version"], reply["device"], reply["ok"]) == ("run-hidden", 1, "cpu", False)
    assert [(each["assertion"], each["node"]) for each in reply["failures"]] == [("sane_floats", "log")]
    assert reply["outputs"] == {"y": [[0, 0]]}
    names = [node["name"] for node in server.http.get("/models/run-hidden/graph").json()["nodes"]]
    assert [step["node"] for step in reply["steps"]] == [each["node"] for each in reply["profile"]] == names


def test_an_empty_body_runs_on_generated_inputs(server, hidden):
    assert server.http.post(hidden).json()["generated"] == ["x"]


def test_npz_goes_in_and_comes_back_compressed(server, hidden):
    body = npz_bytes({f"turn_{n}/x": np.full((1, 2), n + 1.0) for n in range(2)})
    reply = server.http.post(
        hidden, content=body, params={"steps": True}, headers=NPZ | {"Content-Type": NPZ["Accept"]}
    )
    assert (reply.headers["x-model-version"], reply.headers["x-device"]) == ("1", "cpu")
    assert {each.compress_type for each in zipfile.ZipFile(io.BytesIO(reply.content)).infolist()} == {
        zipfile.ZIP_DEFLATED
    }
    saved = np.load(io.BytesIO(reply.content))
    assert list(saved) == [f"turn_{n}/{node}" for n in range(2) for node in ("log", "find", "hide")]
    np.testing.assert_allclose(saved["turn_1/log"], np.log([[2, 2]]), 1e-6)


def test_an_npz_reply_counts_failures_and_refuses_maps(server):
    server.publish("run-maps", WITH_MAPS)
    refusal(server.http.post("/models/run-maps/run", headers=NPZ), 406, "not_acceptable")
    reply = server.http.post(
        "/models/run-maps/run", headers=NPZ, json={"outputs": ["p"], "assert": {"output_count": 1}}
    )
    assert (list(np.load(io.BytesIO(reply.content))), reply.headers["x-failures"]) == (["p"], "1")


def test_turns_use_the_versions_state(server):
    server.publish("run-summing", SUMMING, state=json.dumps({"sum": "next"}))
    reply = server.http.post("/models/run-summing/run", json={"turns": [{"x": [[1, 2]]}] * 2}).json()
    assert [turn["outputs"]["next"] for turn in reply["turns"]] == [[[1, 2]], [[2, 4]]]


def test_two_versions_are_compared(server):
    for amount in (1, 3):
        server.publish("run-adding", adding(amount))
    sides = {"a": {"model": "run-adding:1"}, "b": {"model": "run-adding", "device": "reference"}}
    reply = server.http.post("/compare", json=sides | {"inputs": [1, 2]}).json()
    assert (reply["ok"], reply["outputs"]["y"]["max_abs_diff"], reply["first_divergence"]["node"]) == (
        False,
        2,
        "Add_y",
    )
    assert reply["b"] == {"model": "run-adding", "version": 2, "device": "reference"}


def test_refusals_have_their_statuses(server, hidden):
    side = {"model": "run-hidden"}
    refusal(server.http.post("/models/run-absent/run"), 404, "model_not_found")
    refusal(server.http.post(hidden, content="{"), 400, "invalid_json")
    refusal(server.http.post(hidden, params={"step": 1}), 422, "invalid_request")
    refusal(server.http.post(hidden, json={"symbols": {"S": 10**9}}), 413, "run_too_large")
    refusal(
        server.http.post(hidden, json={"device": "cuda:99"}),
        409,
        "gpu_unavailable" if server.http.get("/devices").json()["cuda_problem"] else "no_such_gpu",
    )
    refusal(server.http.post(hidden, headers={"X-Forwarded-For": "192.0.2.1"}), 403, "admin_required")
    refusal(server.http.post("/compare", headers={"X-Forwarded-For": "192.0.2.1"}), 403, "admin_required")
    refusal(server.http.post("/compare", json={"a": side, "b": {"model": "run-hidden:9"}}), 404, "version_not_found")
    assert "'b' is missing" in refusal(server.http.post("/compare", json={"a": side}), 422, "invalid_request")


@pytest.mark.fresh_interpreter
def test_an_endless_run_holds_up_no_prediction_and_ends_when_its_caller_leaves(start_server):
    server = start_server(probe_timeout_s=0.2)
    server.publish("endless", ENDLESS)
    server.publish("adding", adding(1))
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(b"POST /models/endless/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
        wait_until(lambda: jobs(server), "the run to start")
        assert server.outputs("adding", [1]) == {"y": [2]}
        assert jobs(server)
    wait_until(lambda: not jobs(server), "the run to be stopped")


def test_runs_are_capped_in_time_and_memory(start_server):
    server = start_server(probe_timeout_s=0.2, admission_memory_mb=1500)
    server.publish("endless", ENDLESS)
    server.publish("greedy", onnx_text("g (int64[1] n) => (float[M] y) { y = ConstantOfShape (n) }"))
    greedy = server.http.post("/models/greedy/run", json={"inputs": [2**29]})
    assert "admission_memory_mb" in refusal(greedy, 413, "run_too_large")
    server.stop()
    server = start_server(run_timeout_s=1)
    assert "run_timeout_s" in refusal(server.http.post("/models/endless/run"), 504, "deadline_exceeded")


def test_minilm_is_traced_node_by_node(server):
    path, inputs = minilm.download("onnx/model.onnx"), minilm.encoded_sentences()[4]
    server.publish("run-minilm", Path(path).read_bytes())
    headers = NPZ | {"Content-Type": NPZ["Accept"]}
    reply = server.http.post("/models/run-minilm/run?steps=true", content=npz_bytes(inputs), headers=headers)
    saved, nodes = np.load(io.BytesIO(reply.content)), server.http.get("/models/run-minilm/graph").json()["nodes"]
    assert list(saved) == [node["name"] for node in nodes]
    np.testing.assert_allclose(saved[nodes[-1]["name"]], bare_session(Path(path)).run(None, inputs)[0], atol=1e-4)
    assert server.http.delete("/models/run-minilm?all=true").is_success


def test_a_comparison_takes_the_samples_of_either_side_row_by_row_if_it_must(server):
    np.savez(samples := io.BytesIO(), z=np.float32([[1], [2], [-3]]))
    server.publish("run-one-row", onnx_text("g (float[1, 1] x) => (float[1, 1] y) { y = Abs (x) }"))
    files = {"model": onnx_text("g (float[N, 1] z) => (float[N, 1] y) { y = Relu (z) }"), "samples": samples.getvalue()}
    assert server.http.post("/models/run-sampled", files=files).status_code == 201
    body = {"a": {"model": "run-one-row"}, "b": {"model": "run-sampled"}, "samples": True}
    reply = server.http.post("/compare", json=body).json()
    assert (reply["samples_of"], reply["turns"], reply["generated"]) == ("run-sampled:1", 3, [])
    assert (reply["first_divergence"]["turn"], reply["outputs"]["y"]["max_abs_diff"]) == (2, 3)
    refusal(server.http.post("/compare", json=body | {"inputs": {}}), 422, "invalid_request")
