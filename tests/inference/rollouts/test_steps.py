"""What the requests to `live` add to a rollout, through a server."""

import json
import weakref
from unittest.mock import MagicMock, Mock

import pytest

from service.core.tally import Tally
from service.inference.rollouts.step import Steps
from service.models.registry import ModelState, Registry
from service.store.records import ModelRecord
from tests.models.tasks.test_images import CONFIG, RED, classify
from tests.support import text
from tests.support.load import answered_together
from tests.support.models import adding, onnx_text
from tests.support.server import Server, wait_until
from tests.support.streaming import TOTAL_STATE, answer, total, turn
from tests.transport.grpc.calls import Calls, request_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    own = Server(tmp_path_factory.mktemp("steps"), "--grpc-port", 0)
    yield own
    assert own.stop() == 0
    assert "traceback" not in own.log
    assert "a replay failed" not in own.log


def lookup(size):
    """It refuses an index from `size` on."""
    table = f"float[{size}] table = {{{', '.join(map(str, range(size)))}}}"
    return onnx_text(f"g (int64[N] i) => (float[N] y) <{table}> {{ y = Gather (table, i) }}")


def begin(server, name, *models, steps=(0,), **options):
    for index, model in enumerate(models):
        server.publish(name, model, activate=not index)
    reply = server.http.post(f"/models/{name}/rollout", json={"version": 2, "steps": steps, **options})
    assert reply.status_code == 202, reply.text


def status(server, name):
    return server.http.get(f"/models/{name}/rollout").json()


def compared(server, name, requests):
    wait_until(lambda: status(server, name)["comparison"]["requests"] >= requests, "the copies")
    found = status(server, name)["comparison"]
    assert found["requests"] == requests
    return found


def blamed(server, name):
    return [line for line in server.events("only the candidate failed") if line["model"] == name]


def rolled_back(server, name, send):
    wait_until(lambda: (send(), status(server, name)["state"] != "running")[1], "a decision")
    assert status(server, name)["state"] == "rolled_back"


def test_requests_to_live_are_copied_from_every_protocol_and_no_caller_sees_the_shadow(server):
    begin(server, "all", adding(1), adding(3))
    assert [server.outputs(ref, [0]) for ref in ("all:1", "all:2")] == [{"y": [1]}, {"y": [3]}]
    for _ in range(3):
        assert answered_together(server, "all", [[0]] * 4) == [{"y": [1]}] * 4
    assert server.outputs("all:live", [0] * 100_000) == {"y": [1] * 100_000}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}
    assert server.http.post("/v2/models/all/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"] == [1]
    with Calls(server) as calls:
        assert calls.infer(request_for("all", [0])) == [1]
    found = compared(server, "all", 15)
    assert (found["disagreements"], found["max_abs_diff"], found["changed_labels"]) == (15, 2, 0)
    served = ("ortserve_requests_total", "ortserve_batch_rows_count")
    assert [server.metric(name, model="all", version=2) for name in served] == [1, 1]


def test_each_version_converts_a_table_for_its_own_columns(server):
    for columns, weights in (("a,b", "1, 10"), ("b,a", "10, 1")):
        graph = f"g (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {{{weights}}}> {{ y = MatMul (x, w) }}"
        server.publish("table", onnx_text(graph), columns=columns, activate=columns == "a,b")
    begin(server, "table")
    server.http.post("/predict?model=table", content="a,b\n1,2\n", headers={"Content-Type": "text/csv"})
    server.http.post("/predict", json={"model": "table", "records": [{"a": 1, "b": 2}]})
    assert compared(server, "table", 2)["disagreements"] == 0


def test_each_version_tokenizes_for_itself(server):
    cased = text.TOKENIZER | {"normalizer": text.TOKENIZER["normalizer"] | {"lowercase": False}}
    text.publish(server, "text", text.model(), text.sentence_files())
    text.publish(server, "text", text.model(), text.sentence_files() | {"tokenizer.json": cased}, activate=False)
    begin(server, "text")
    server.http.post("/predict", json={"model": "text", "text": ["the cat", "a dog ran"]})
    server.http.post("/v1/embeddings", json={"model": "text", "input": "The Cat"})
    found = compared(server, "text", 2)
    assert (found["disagreements"], found["changed_labels"]) == (1, 0)


def test_an_image_that_gets_another_label_is_counted(server):
    for operator in ("Identity", "Neg"):
        graph = f"""g (float[N, 3, 8, 8] pixel_values) => (float[N, 3] logits) {{
            means = GlobalAveragePool (pixel_values) flat = Flatten (means) logits = {operator} (flat) }}"""
        files = {"config.json": CONFIG, "preprocessor_config.json": {"size": 8}}
        text.publish(server, "image", onnx_text(graph).encode(), files, activate=operator == "Identity")
    begin(server, "image")
    assert classify(server, RED, model="image").json()["outputs"]["label"] == ["red"]
    assert compared(server, "image", 1)["changed_labels"] == 1


def test_copies_beyond_the_limit_are_counted_as_dropped(server):
    begin(server, "many", adding(1), adding(2))
    server.outputs("many", [0])
    answered_together(server, "many", [[0]] * 600)

    def settled():
        found = status(server, "many")["comparison"]
        return found["requests"] + found["dropped"] == 601 and found

    assert 0 < wait_until(settled, "every copy to be counted")["dropped"] < 601


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_refusal_that_only_the_candidate_has_counts(server, share):
    name = f"refusing-{share}"
    begin(server, name, lookup(200), lookup(150), steps=[share], step_requests=20)
    statuses = set()
    rolled_back(server, name, lambda: statuses.add(server.predict(name, [170]).status_code))
    assert (422 in statuses) == bool(share)
    if not share:
        assert "0 of 0" not in status(server, name)["reason"]
    (line,) = blamed(server, name)
    assert "170" not in json.dumps({field: line[field] for field in line.keys() - {"time", "pid"}})


@pytest.mark.parametrize("share", [0.5, 1])
def test_what_live_would_refuse_too_is_not_held_against_the_candidate(server, share):
    name = f"blameless-{share}"
    begin(server, name, lookup(200), lookup(150), steps=[share])
    for _ in range(8):
        assert server.predict(name, [0], timeout_ms=1e-6).status_code == 504
        assert server.predict(name, {"unknown": [0]}).status_code == 422
    # Refusals are tried in order, so those have been judged once this one has.
    wait_until(lambda: (server.predict(name, [170]), blamed(server, name))[1], "the candidate's own failure")
    assert [line["code"] for line in blamed(server, name)] == ["run_failed"]


def test_a_reply_that_neither_version_can_write_is_not_held_against_the_candidate(server):
    def no_table(size):
        both = lookup(size).replace("float[N] y)", "float[N] y, int64[M] z)")
        return both.replace("i) }", "i) z = Concat <axis = 0> (i, i) }")

    begin(server, "uneven", no_table(200), no_table(150), steps=[1])
    reply = server.http.post("/predict", json={"model": "uneven", "inputs": [0]}, headers={"Accept": "text/csv"})
    assert reply.status_code == 406
    assert server.predict("uneven", [170]).status_code == 422
    assert wait_until(lambda: blamed(server, "uneven"), "the second refusal")[0]["code"] == "run_failed"


def test_a_step_passes_once_the_refusals_that_live_shares_have_been_tried(server):
    begin(server, "shared", lookup(200), lookup(150), steps=[1], step_requests=2, step_s=0)
    assert [server.predict("shared", [index]).status_code for index in (300, 300, 0, 0)] == [422, 422, 200, 200]
    wait_until(lambda: status(server, "shared")["state"] == "promoted", "the promotion")


def test_a_candidate_that_never_answers_fails_without_holding_up_a_caller(server):
    def looping(steps):
        return onnx_text(f"""g (float[1] x) => (float[1] y) <float each = {{{steps}}}, bool go = {{1}},
            float limit = {{1000}}> {{
            most = ReduceMax <keepdims = 0> (x) is_over = Greater (most, limit) over = Cast <to = 1> (is_over)
            many = Mul (over, each) n = Cast <to = 7> (many)
            y = Loop (n, go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {{
                d = Identity (c) w = Abs (v) }}> }}""")

    begin(server, "endless", looping(1), looping(1e12), step_requests=1)
    assert server.outputs("endless", [1001], timeout_ms=900) == {"y": [1001]}
    assert "waiting for traffic" not in status(server, "endless")["reason"]
    (line,) = wait_until(lambda: blamed(server, "endless"), "the copy")
    assert line["code"] == "deadline_exceeded"


def test_a_sequence_is_not_copied(server):
    server.publish("turns", total(1), state=TOTAL_STATE)
    server.publish("turns", total(2), state=TOTAL_STATE, activate=False)
    begin(server, "turns")
    answer(server, "turns", "one", [1], start=True)
    server.outputs("turns", {"x": [1], "before": [0]})
    assert compared(server, "turns", 1)["dropped"] == 0


def test_turns_that_live_fails_do_not_excuse_a_shadow(server):
    def summing(size):
        return (
            lookup(size)
            .replace("i) => (float[N] y)", "i, float[N] before) => (float[N] y, float[N] after)")
            .replace("i) }", "i) after = Add (before, y) }")
        )

    for size in (200, 150):
        server.publish("mixed", summing(size), state=TOTAL_STATE, activate=size == 200)
    begin(server, "mixed", step_requests=3)
    for number in range(5):
        assert turn(server, "mixed", f"bad-{number}", [300], start=True).json()["code"] == "run_failed"
    assert status(server, "mixed")["figures"]["baseline"]["errors"] == 0
    rolled_back(server, "mixed", lambda: server.outputs("mixed", {"i": [170], "before": [0]}))


def test_an_ended_step_is_not_kept():
    registry = Registry()
    steps = Steps(registry, Mock(), MagicMock(), Mock(), Mock())
    record = ModelRecord.model_construct(name="m", aliases={"live": {1: 1}}, rollout=Mock())
    registry.put(ModelState(record, {1, 2}, 1000, tally=Tally()))
    step = weakref.ref(steps.step_of(Mock(call=Mock(model="m", version=1))))
    assert step() is not None
    registry.put(ModelState(ModelRecord(name="m"), set(), 1000))
    assert step() is None
