"""Requests that arrive in one turn of the event loop are answered together, each as it would be alone."""

import json

import numpy as np
import pytest

from tests.support.models import adding, bare_session, onnx_text
from tests.support.server import Server, wait_until
from tests.support.wire import Wire, at_once, request

# Its Gather fails for an index out of range, and its Div gives NaN for a row of zeros.
LOOKUP = onnx_text(f"""g (float[N, 2] x, int64[N] i) => (float[N, 2] y, int64[N] "50%", float[N, 1, 2] z)
    <int64[200] table = {{{", ".join(map(str, range(7, 207)))}}}, int64[1] axis = {{1}}> {{
    y = Div (x, x) "50%" = Gather (table, i) z = Unsqueeze (x, axis) }}""")
ROW = {"x": [[1, 2]], "i": [0]}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("convoy"), predict_key="secret-key")
    server.http.headers["Authorization"] = "Bearer secret-key"
    server.publish("m", LOOKUP)
    yield server
    assert server.stop() == 0
    assert "traceback" not in server.log


def sent(body, *headers, model="m", chunked=False):
    text = body if isinstance(body, str) else json.dumps(body)
    return request(
        text, "Authorization: Bearer secret-key", *headers, target=f"/predict?model={model}", chunked=chunked
    )


def warm(server, model="m", inputs=ROW):
    """Only a run that is known to be short may stay on the event loop."""
    for rows in (1, 32, 32):
        server.outputs(model, {name: value * rows for name, value in inputs.items()})


def rows(*values):
    return {"inputs": {"x": [[value, -value] for value in values], "i": [value % 3 for value in values]}}


@pytest.mark.parametrize(
    "bodies",
    [
        [rows(n) for n in range(1, 9)],
        [rows(1, 2), rows(3), rows(4, 5, 6)],
        [rows(1), rows(0), rows(2)],
        [rows(1), rows(2) | {"outputs": ["z"]}, rows(3) | {"outputs": ["z"]}, rows(4) | {"outputs": ["nope"]}],
        [rows(1), rows(2) | {"timeout_ms": 1e-6}, rows(3) | {"timeout_ms": 1e6}],
        [{"inputs": {"x": [n, 2], "i": [1]}} for n in (1, 2)],
        *(
            [rows(1), {"inputs": odd}, rows(2)]
            for odd in (
                {"x": [5, 6], "i": [1]},
                {"x": [[5, 6]], "i": 1},
                {"x": [[5, 6]], "i": [200]},
                {"x": [[5, 6]], "i": [1.5]},
                {"x": [[5, True]], "i": [1]},
                {"x": [[5, 1e40]], "i": [1]},
                {"x": [[5, 6, 7]], "i": [1]},
                {"x": [[5, 6]], "j": [1]},
                {"x": [], "i": []},
                {"x": {"shape": [1, 2], "data": [5, 6]}, "i": [1]},
                [[5, 6]],
            )
        ),
        # Each has the wrong rows, and their sums agree.
        [{"inputs": {"x": [[1, 2], [3, 4]], "i": [0]}}, {"inputs": {"x": [[5, 6]], "i": [1, 2]}}],
        [rows(1), "{", rows(2) | {"sequence": {"id": "a", "start": True}}, rows(3) | {"model": "other"}],
    ],
)
def test_each_gets_the_reply_of_the_asgi_path(own, bodies):
    alone = [at_once(own, [sent(body, chunked=True)])[0] for body in bodies]
    # The second time, their heads are known.
    for _ in range(2):
        warm(own)
        assert at_once(own, [sent(body) for body in bodies]) == alone


def test_they_share_one_run_and_are_all_counted(own):
    own.publish("counted", LOOKUP, max_batch_rows=32)
    warm(own, "counted")
    replies = at_once(own, [sent(rows(n), f"X-Request-Id: {n}", model="counted") for n in range(1, 41)])
    session = bare_session(LOOKUP)
    for n, (_, headers, body) in enumerate(replies, 1):
        expected = session.run(None, {"x": np.float32([[n, -n]]), "i": np.int64([n % 3])})
        assert list(json.loads(body)["outputs"].values()) == [each.tolist() for each in expected]
        assert headers["x-request-id"] == str(n)
    for name in ("requests_total", "request_duration_seconds_count", "queue_duration_seconds_count"):
        assert own.metric(f"ortserve_{name}", model="counted") == 43
    assert own.metric("ortserve_batch_rows_sum", model="counted") == 105
    assert own.metric("ortserve_batch_rows_count", model="counted") == 5


def test_a_model_that_may_not_merge_does_not(own):
    own.publish("mean", onnx_text("g (float[N] x) => (float[N] y) { m = ReduceMean (x) y = Add (x, m) }"))
    warm(own, "mean", {"x": [1]})
    replies = at_once(own, [sent({"inputs": [n]}, model="mean") for n in range(8)])
    assert [json.loads(body)["outputs"]["y"] for _, _, body in replies] == [[2 * n] for n in range(8)]


def test_a_canary_is_drawn_for_each_request(own):
    for version in (1, 2):
        own.publish("canary", adding(version))
    own.http.put("/models/canary/aliases/live", json={"weights": {"1": 0.5, "2": 0.5}})
    for version in (1, 2):
        warm(own, f"canary:{version}", {"x": [1]})
    replies = [json.loads(body) for _, _, body in at_once(own, [sent({"inputs": [0]}, model="canary")] * 60)]
    assert {(reply["version"], *reply["outputs"]["y"]) for reply in replies} == {(1, 1), (2, 2)}


def test_a_canary_that_no_inline_batch_answers_keeps_its_share(own):
    own.publish("uneven", adding(1))
    own.publish("uneven", onnx_text("g (float[N] x) => (float[M] y) { y = Unique (x) }"))
    own.http.put("/models/uneven/aliases/live", json={"weights": {"1": 0.5, "2": 0.5}}).raise_for_status()
    warm(own, "uneven:1", {"x": [1]})
    versions = [own.predict("uneven", [1]).json()["version"] for _ in range(600)]
    # Six standard deviations from both a half and a quarter.
    assert 225 < versions.count(2) < 375
    assert own.metric("ortserve_requests_total", model="uneven", version=2) == versions.count(2)


def test_a_known_head_lends_its_key_to_no_other_request(own):
    warm(own)
    whole = sent(rows(1))
    body = whole.partition(b"\r\n\r\n")[2]
    assert at_once(own, [whole, b"\r\n\r\n" + whole])[1][0] == 200
    strangers = [whole.replace(b"secret-key", b"secret-kez"), b"\r\n\r\n" + body]
    for _ in range(2):
        assert [status for status, _, _ in at_once(own, strangers)] == [401, 400]


def test_a_known_head_may_come_with_less_or_more_than_its_body(own):
    warm(own)
    whole = sent(rows(1))
    with Wire(own) as wire:
        wire.send(whole)
        expected = wire.reply()
        wire.send(whole[:-3])
        wait_until(lambda: own.http.get("/healthz").is_success, "the server to read")
        wire.send(whole[-3:] + whole)
        wire.send(whole + whole)
        assert [wire.reply() for _ in range(4)] == [expected] * 4


@pytest.mark.parametrize(
    "odd", [[[0.5] * 999], [0.5] * 1000, [[0.5] * 1000] * 2, [[1] * 1000], [[0.5] * 999 + [1e40]], [[[0.5] * 1000]]]
)
def test_wide_rows_get_the_reply_of_the_asgi_path(own, odd):
    own.upload("wide", onnx_text("g (float[N, 1000] x) => (float[N, 1000] y) { y = Neg (x) }"))
    row = np.random.default_rng(0).random((1, 1000)).tolist()
    bodies = [{"inputs": row}, {"inputs": odd}, {"inputs": row}]
    alone = [at_once(own, [sent(body, model="wide", chunked=True)])[0] for body in bodies]
    np.testing.assert_array_equal(np.float32(json.loads(alone[0][2])["outputs"]["y"]), -np.float32(row))
    warm(own, "wide", {"x": row})
    assert at_once(own, [sent(body, model="wide") for body in bodies]) == alone
