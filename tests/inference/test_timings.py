"""Server-Timing, the log of slow requests and the access log."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.inference.timings import Timings
from service.scheduling.timeline import Run
from tests.support import text
from tests.support.models import adding, onnx_text
from tests.support.protocol import tensor
from tests.support.server import Server, refusal, wait_until
from tests.support.wire import at_once, request
from tests.transport.grpc.calls import Calls, request_for, values_of

PHASES = ["parse", "queue", "run", "encode"]
GATED = (sys.executable, "-m", "tests.support.gated")
ORIGIN = "https://app.example"
# It loops for as long as its input is above 0.
COUNTING = onnx_text("""g (float[1] x) => (float[1] y) <bool go = {1}> {
    y = Loop ("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        zero = Constant <value = float[1] {0}> ()  one = Constant <value = float[1] {1}> ()
        w = Sub (v, one)  above = Greater (w, zero)  d = Squeeze (above) }> }""")
SUMMING = onnx_text("g (float[1] x, float[1] s) => (float[1] y, float[1] t) { y = Add (x, s)  t = Identity (y) }")


def parsed(header):
    """Durations as numbers, and descriptions as text."""
    found = [re.fullmatch(r'(\w+);(?:dur=(\d+\.\d+)|desc="([^"]+)")', part) for part in header.split(", ")]
    timing = {each[1]: each[3] or float(each[2]) for each in found}
    assert list(timing)[:4] == PHASES
    return timing


def timed(server, path="/predict", status=200, **body):
    began = time.perf_counter()
    reply = server.http.post(path, params={"timing": "true"}, json=body)
    timing = parsed(reply.headers["server-timing"])
    assert reply.status_code == status, reply.text
    assert sum(timing[phase] for phase in PHASES) <= 1000 * (time.perf_counter() - began)
    return timing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("timed")


@pytest.fixture(scope="module")
def server(folder):
    server = Server(folder, command=GATED, grpc_port=0, slow_request_ms=150, cors_origins=ORIGIN)
    server.publish("m", adding(1))
    server.publish("waiting", adding(1), max_wait_ms=200)
    yield server
    assert server.stop() == 0
    assert "traceback" not in server.log


@contextmanager
def shut_for_a_while(folder, stage):
    (gate := folder / f"{stage}.shut").touch()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (time.sleep(0.4), gate.unlink()))
        yield


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 15)), max_size=6), st.sets(st.integers(0, 40), max_size=6))
def test_each_moment_counts_in_exactly_one_phase(spans, changes):
    runs = [Run("cpu", 1, 1, start, start + length) for start, length in sorted(spans)]
    marks = [(moment, ("queue", "parse")[index % 2]) for index, moment in enumerate(sorted(changes))]
    expected = dict.fromkeys([*PHASES, "load"], 0)
    for moment in range(40):
        phase = ["parse", *(phase for start, phase in marks if start <= moment)][-1]
        is_running = phase == "queue" and any(run.started <= moment < run.ended for run in runs)
        expected["run" if is_running else phase] += 1000
    assert Timings(0, 40, marks, runs, ()).milliseconds() == expected


def test_every_route_tells_its_timings_when_asked(server):
    text.publish(server, "embedder", text.model(), text.sentence_files())
    text.publish(server, "ranker", text.model("logits", 1), text.classifier_files("score"))
    server.publish("sum", SUMMING, state='{"s": "t"}')
    for timing in (
        timed(server, model="m", inputs=[1]),
        timed(server, model="sum", inputs={"x": [1]}, sequence={"id": "a", "start": True}),
        timed(server, model="embedder", text=text.TEXTS * 20),
        timed(server, "/v2/models/m/infer", inputs=[tensor("x", "FP32", [1.0])]),
        timed(server, "/v1/embeddings", model="embedder", input="cat"),
        timed(server, "/v1/rerank", model="ranker", query="cat", documents=["dog", "mat"]),
    ):
        assert (timing["version"], timing["device"], int(timing["batch"]) > 0) == ("1", "cpu", True)
        assert min(timing["parse"], timing["run"], timing["encode"]) > 0
    assert "server-timing" not in server.predict("m", [1]).headers
    assert "server-timing" not in server.http.post("/predict?model=m&timing=false", json={"inputs": [1]}).headers
    refusal(server.http.post("/predict?model=m&timing=1", json={"inputs": [1]}), 422, "invalid_request")


def test_errors_have_timings_which_a_listed_origin_may_read(server):
    assert list(timed(server, status=404, model="absent", inputs=[1]))[4:] in ([], ["load"])
    assert timed(server, status=422, model="m", inputs={"z": [1]})["version"] == "1"
    headers = server.http.get("/predict?timing=true", headers={"Origin": ORIGIN}).headers
    assert (parsed(headers["server-timing"])["run"], headers["timing-allow-origin"]) == (0, ORIGIN)
    assert "Server-Timing" in headers["access-control-expose-headers"]


@pytest.mark.parametrize("model", ["m", "waiting"])
def test_merged_requests_tell_the_size_and_time_of_the_run_that_they_shared(server, model):
    for _ in range(20 if model == "m" else 0):
        server.outputs(model, [1] * 8)
    replies = at_once(server, [request([1] * n, target=f"/predict?model={model}&timing=true") for n in (1, 2, 3)])
    timings = [parsed(headers["server-timing"]) for _, headers, _ in replies]
    assert {(each["batch"], each["run"]) for each in timings} == {("6", timings[0]["run"])}


def test_a_split_request_tells_the_size_of_its_runs(server):
    server.publish("narrow", adding(1), max_batch_rows=4)
    assert {timed(server, model="narrow", inputs=[1] * 50)["batch"] for _ in range(5)} == {"4"}


def test_a_deadline_shows_where_the_request_was(server):
    queued = timed(server, status=504, model="waiting", inputs=[1], timeout_ms=100)
    assert (queued["parse"] + queued["queue"] > 95, queued["queue"] > queued["parse"], queued["run"]) == (True, True, 0)
    server.publish("counting", COUNTING)
    running = timed(server, status=504, model="counting", inputs=[1e30], timeout_ms=300)
    assert (max(PHASES, key=running.get), running["device"]) == ("run", "cpu")


def test_slow_conversion_counts_as_parsing(server, folder):
    with shut_for_a_while(folder, "convert"):
        timing = timed(server, model="m", inputs=[1])
    assert max(PHASES, key=timing.get) == "parse"


def test_a_wait_for_a_load_is_part_of_the_queue(tmp_path, start_server):
    server = start_server(command=GATED, unload_after_s=0.01)
    server.publish("m", adding(1))
    server.publish("m", adding(2))
    wait_until(lambda: server.metric("ortserve_loaded_versions") == 1, "the old version to be unloaded")
    with shut_for_a_while(tmp_path, "load"):
        timing = timed(server, model="m:1", inputs=[1])
    assert timing["queue"] >= float(timing["load"].removesuffix(" ms")) > timing["parse"] + timing["run"]


def test_a_wait_for_the_servers_start_counts_as_a_load(tmp_path, start_server):
    (model := tmp_path / "m.onnx").write_bytes(text.model())
    (gate := tmp_path / "load.shut").touch()
    server = start_server(model, command=GATED, wait_ready=False)
    with ThreadPoolExecutor(1) as thread:
        timing = thread.submit(timed, server, status=422, inputs={"z": [1]})
        time.sleep(0.3)
        gate.unlink()
    assert max(PHASES, key=timing.result().get) == "queue"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_slow_request_is_logged_under_an_id_that_its_caller_knows(server, chunked):
    sent = [
        request([31337.5], *own, target="/predict?model=waiting&timing=true", chunked=chunked)
        for own in ([], ["X-Request-Id: mine"])
    ]
    replies = at_once(server, sent)
    assert replies[1][1]["x-request-id"] == "mine"
    for _, headers, _ in replies:
        line = [each for each in server.events("slow request") if each["request_id"] == headers["x-request-id"]][-1]
        facts = {"model": "waiting", "version": 1, "device": "cpu", "batch_size": 2, "status": 200, "path": "/predict"}
        assert facts.items() <= line.items()
        assert [line[f"{phase}_ms"] for phase in PHASES] == [*parsed(headers["server-timing"]).values()][:4]
        assert line["total_ms"] == pytest.approx(sum(line[f"{phase}_ms"] for phase in PHASES), abs=0.01)
    assert "31337.5" not in server.log
    assert not server.events("request")


def test_a_flood_of_slow_requests_is_counted(server):
    server.publish("flooded", adding(1), max_wait_ms=400)
    at_once(server, [request([1], target="/predict?model=flooded")] * 50)

    def lines(event):
        return [line for line in server.events(event) if line.get("model") == "flooded"]

    wait_until(lambda: len(lines("slow request")) + sum(n["count"] for n in lines("more slow requests")) == 50, "all")
    assert len(lines("slow request")) <= 20
    assert lines("more slow requests")[0]["longest_ms"] > 150


def test_the_access_log_has_one_line_for_each_prediction(start_server):
    server = start_server(access_log=True, slow_request_ms=0)
    server.publish("m", adding(1))
    replies = at_once(server, [request([1], target=f"/predict?model={model}") for model in ["m"] * 30 + ["absent"]])
    lines = server.events("request") + server.events("slow request")
    assert sorted((line["request_id"], line["status"]) for line in lines) == sorted(
        (headers["x-request-id"], status) for status, headers, _ in replies
    )
    # An empty id is echoed as any other is.
    assert server.http.post("/predict", headers={"X-Request-Id": ""}).headers.get_list("x-request-id") == [""]


def test_grpc_tells_timings_and_ids_in_its_metadata_and_parameters(server):
    asking = [("x-timing", "true")]
    with Calls(server) as calls:
        response, call = calls.method("ModelInfer").with_call(request_for("waiting"), metadata=asking)
        trailers = dict(call.trailing_metadata())
        assert (values_of(response), parsed(trailers["server-timing"])["batch"]) == ([2], "1")
        assert response.parameters["server_timing"].string_param == trailers["server-timing"]
        assert server.events("slow request")[-1]["request_id"] == trailers["x-request-id"]
        with pytest.raises(grpc.RpcError) as caught:
            calls.infer(request_for("absent"), metadata=asking)
        assert parsed(dict(caught.value.trailing_metadata())["server-timing"])["run"] == 0
        good, bad = calls.stream(iter([request_for("waiting", id="a"), request_for("absent")]), metadata=asking)
    parameters, line = good.infer_response.parameters, server.events("slow request")[-1]
    assert (values_of(good.infer_response), parsed(parameters["server_timing"].string_param)["device"]) == ([2], "cpu")
    assert (line["request_id"], line["message_id"]) == (parameters["request_id"].string_param, "a")
    assert (bool(bad.error_message), parsed(bad.infer_response.parameters["server_timing"].string_param)["run"]) == (
        True,
        0,
    )
