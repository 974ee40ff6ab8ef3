"""Splitting, shedding and devices, through a real server. The `gpu` cases need a card."""

import numpy as np
import pytest

from service.runtime.cuda import discover
from service.serving.placement import cpu_layout
from service.settings import Settings
from tests.support.load import concurrently, runs_and_rows
from tests.support.models import ENDLESS, adding, bare_session, onnx_text
from tests.support.server import refusal

WEIGHTS = ", ".join(map(str, np.random.default_rng(0).normal(size=4 * 3 * 3 * 3).round(3)))
CONVOLUTION = onnx_text(f"""g (float[N,3,8,8] x) => (float[N,4] y) <float[4,3,3,3] w = {{{WEIGHTS}}}> {{
    c = Conv (x, w) p = GlobalAveragePool (c) f = Flatten (p) y = Softmax (f) }}""")
OVER_ROWS = onnx_text("g (float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Softmax <axis = 0> (x) }")
ROWS = np.random.default_rng(1).normal(size=(103, 3, 8, 8)).astype(np.float32)

TWO_SESSIONS = [
    pytest.param({"device": "cpu", "sessions": 2}, "cpu", 1e-4, id="cpu"),
    pytest.param({"device": "gpu", "gpus": "0,0"}, "cuda:0", 1e-3, id="gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("settings", "device", "tolerance"), TWO_SESSIONS)
@pytest.mark.parametrize(("model", "runs"), [(CONVOLUTION, 2), (OVER_ROWS, 1)], ids=["split", "whole"])
def test_103_rows_over_two_sessions_equal_one_sessions_answer(server, model, runs, settings, device, tolerance):
    name = f"two-{settings['device']}-{runs}"
    server.publish(name, model, **settings)
    reply = server.predict(name, ROWS.tolist()).json()
    expected = bare_session(model).run(None, {"x": ROWS})[0]
    np.testing.assert_allclose(reply["outputs"]["y"], expected, rtol=tolerance, atol=tolerance)
    assert reply["device"] == device
    assert runs_and_rows(server, name) == (runs, 103)


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({}, (1, 8, 8)),
        ({"sessions": 2}, (2, 4, 1)),
        ({"sessions": 16}, (16, 1, 1)),
        ({"threads": 1}, (1, 1, 8)),
        ({"threads": 3}, (2, 3, 1)),
        ({"sessions": 3, "threads": 5}, (3, 5, 1)),
    ],
)
def test_sessions_and_threads_divide_the_cpus(settings, layout):
    assert cpu_layout(Settings(**settings), cpus=8) == layout


def test_a_full_queue_is_a_503_with_retry_after(start_server):
    server = start_server(probe_timeout_s=0.5)
    server.publish("stuck", ENDLESS, sessions=1, max_queue_rows=2, timeout_ms=2000)
    replies = concurrently(lambda _: server.predict("stuck", [1]), range(32))
    assert {reply.status_code for reply in replies} == {503, 504}
    shed = [reply for reply in replies if reply.status_code == 503]
    assert "max_queue_rows" in refusal(shed[0], 503, "queue_full")
    assert shed[0].headers["retry-after"] == "1"
    assert server.metric("ortserve_requests_total", status=503) == len(shed)
    assert server.metric("ortserve_queue_rows") == 0


def test_auto_uses_a_card_exactly_where_one_works_and_says_why_not(server):
    description, problem = server.publish("anywhere", adding(1)), discover().cuda_problem
    assert description["fallback_reason"] == problem
    assert (description["devices"] == ["cpu"]) == (problem is not None)
    assert server.metric("ortserve_device_fallbacks_total", model="anywhere") == (problem is not None)


@pytest.mark.gpu
def test_concurrent_requests_on_a_card_agree_with_the_cpu(server):
    assert server.publish("card", CONVOLUTION, device="gpu")["placement"]["cuda:0"] > 0
    answers = concurrently(lambda row: server.outputs("card", row.tolist())["y"][0], ROWS)
    np.testing.assert_allclose(answers, bare_session(CONVOLUTION).run(None, {"x": ROWS})[0], rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_a_card_that_runs_out_of_memory_leaves_the_answer_to_the_cpu(server):
    text = onnx_text("""g (float[N] x) => (float[N] y) <int64[1] axes = {1}> {
        column = Unsqueeze (x, axes) square = Mul (column, x) y = ReduceMax <keepdims = 0> (square, axes) }""")
    server.publish("card-memory", text, gpus="0", gpu_memory_mb=16)
    assert server.predict("card-memory", [1.0]).json()["device"] == "cuda:0"
    reply = server.predict("card-memory", [1.0] * 4096).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", [1.0] * 4096)


@pytest.mark.gpu
def test_a_card_refuses_an_index_out_of_range(server):
    text = onnx_text("g (int64[N] i) => (float[N] y) <float[3] w = {1, 2, 3}> { g = Gather (w, i) y = Neg (g) }")
    server.publish("card-lookup", text, device="gpu")
    refusal(server.predict("card-lookup", [3]), 422, "run_failed")
