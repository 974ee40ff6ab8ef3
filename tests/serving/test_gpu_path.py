"""`gpu_path` in a real server, and the choice of a card. Cards are stand-ins, except in the `gpu` cases."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from service.runtime.session import Gpu, Hardware
from service.serving.placement import planned_gpus
from service.serving.pool import Fallback, Pool
from service.settings import Settings
from tests.support import faulty
from tests.support.load import concurrently
from tests.support.models import adding, bare_session, onnx_text
from tests.support.server import Server, refusal

FAULTY = (sys.executable, "-m", "tests.support.faulty")
BY_ROW = onnx_text("g (float[N,3] x) => (float[N,3] y) { y = Softmax <axis = 1> (x) }")
OVER_ROWS = onnx_text("g (float[N,3] x) => (float[N,3] y) { total = ReduceSum (x) y = Add (x, total) }")


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("cards"), command=FAULTY, environment={"FAULTY_MOST_ROWS": "40"})
    yield server
    assert server.stop() == 0
    assert "traceback" not in server.log


def steps_down(description):
    return [warning for warning in description["warnings"] if "gpu_path" in warning]


@pytest.mark.parametrize("host", ["cards", pytest.param("server", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", ["bound", "graphs"])
@pytest.mark.parametrize(("name", "model"), [("by-row", BY_ROW), ("over-rows", OVER_ROWS)], ids=["merged", "whole"])
def test_concurrent_callers_get_their_own_answers(request, host, path, name, model):
    server, name = request.getfixturevalue(host), f"{name}-{path}"
    description = server.publish(name, model, device="gpu", gpus="0,0", gpu_path=path)
    assert (description["devices"], steps_down(description)) == (["cuda:0"], [])
    inputs = [np.random.default_rng(seed).normal(size=(1 + seed % 7, 3)).astype(np.float32) for seed in range(100)]
    answers, bare = concurrently(lambda x: server.outputs(name, x.tolist())["y"], inputs), bare_session(model)
    for x, answer in zip(inputs, answers, strict=True):
        np.testing.assert_allclose(answer, bare.run(None, {"x": x})[0], rtol=1e-3, atol=1e-3)
    assert not server.events("bound buffers are no longer used")


@pytest.mark.parametrize(("stale", "steps"), [("graphs", ["bound"]), ("graphs,bound", ["bound", "plain"])])
def test_a_failed_proof_goes_down_a_step_and_says_so(start_server, stale, steps):
    server = start_server(command=FAULTY, environment={"FAULTY_STALE": stale})
    assert steps_down(server.publish("stale", adding(1), gpus="0")) == []
    warnings = steps_down(server.http.patch("/models/stale", json={"gpu_path": "graphs"}).json())
    for warning, step in zip(warnings, steps, strict=True):
        assert f"is {step} instead" in warning
        assert "differs from a plain run" in warning
    for value in range(5):
        reply = server.predict("stale", [value]).json()
        assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0", [value + 1])


@pytest.mark.parametrize(
    ("cause", "graph"),
    [
        ("random", "(float[N] x) => (float[N] y) { r = RandomUniformLike (x) y = Add (x, r) }"),
        ("shapes", "(float[N] x) => (int64[1,M] y) { y = NonZero (x) }"),
    ],
)
def test_a_model_that_does_not_allow_it_runs_plainly_on_the_card(cards, cause, graph):
    description = cards.publish(cause, onnx_text(f"g {graph}"), gpu_path="graphs")
    (warning,) = steps_down(description)
    assert "is plain instead of graphs" in warning
    assert cause in warning
    assert description["devices"] == ["cuda:0", "cuda:1"]


def test_a_fault_beside_the_buffers_still_reaches_the_cpu(cards):
    cards.publish("rescued", adding(1), gpu_path="bound", max_batch_rows=1, batching="off")
    reply = cards.predict("rescued", [faulty.DRIVER_ERROR] * 13).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", [faulty.DRIVER_ERROR + 1] * 13)
    assert "'graphs'" in refusal(
        cards.http.patch("/models/rescued", json={"gpu_path": "graph"}), 422, "invalid_setting"
    )


def test_the_budget_counts_the_session_that_holds_the_graphs():
    hardware = Hardware(1, (Gpu(0, "Card", "GPU-0", 1024, "9.0"),))
    assert [planned_gpus(Settings(gpu_path=path), hardware) for path in ("bound", "graphs")] == [[0], [0, 0]]


class Lane(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


def pool_on(*cards):
    return Pool([Lane(device="cpu")], [Lane(device=f"cuda:{card}") for card in cards])


def test_a_run_goes_to_the_card_with_the_fewest_in_flight():
    pool = pool_on(0, 0, 1, 1)
    lanes = [pool.acquire() for _ in range(4)]
    for lane in lanes:
        pool.release(lane)
    assert [lane.device for lane in lanes] == ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]


def test_the_runs_of_other_models_count_until_they_end_even_on_a_lost_card():
    def next_two():
        devices = set()
        for _ in range(2):
            pool.release(lane := pool.acquire())
            devices.add(lane.device)
        return devices

    pool, other = pool_on(0, 1), pool_on(0)
    busy = other.acquire()
    assert next_two() == {"cuda:1"}
    other.lose("cuda:0", Fallback("device_lost", "gone"))
    other.release(busy)
    assert next_two() == {"cuda:0", "cuda:1"}
