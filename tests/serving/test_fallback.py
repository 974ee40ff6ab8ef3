"""The device policies, in a real server whose two cards are stand-ins."""

import sys

import numpy as np
import pytest

from service.workers.life import POISONED
from tests.support import faulty
from tests.support.load import concurrently
from tests.support.models import adding, bare_session, onnx_text
from tests.support.server import Server, refusal
from tests.support.streaming import signal, stacked_gru, turn

FAULTY = (sys.executable, "-m", "tests.support.faulty")
OVER_ROWS = onnx_text("g (float[N] x) => (float[N] y) { y = Softmax <axis = 0> (x) }")
LOOKUP = onnx_text("g (int64[N] i) => (float[N] y) <float[3] w = {1, 2, 3}> { y = Gather (w, i) }")
TREE = onnx_text("""g (double[N,1] x) => (float[N,1] y) { f = Cast <to = 1> (x)
    y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0], nodes_nodeids = [0],
        nodes_featureids = [0], nodes_modes = ["LEAF"], nodes_values = [0.0], nodes_truenodeids = [0],
        nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
        target_weights = [4.0]> (f) }""")


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("cards"), command=FAULTY, environment={"FAULTY_MOST_ROWS": "60"})
    yield server
    assert server.stop() == 0
    assert faulty.HOST_NAME not in server.log
    assert "traceback" not in server.log


def fallbacks(server, model, **labels):
    return server.metric("ortserve_device_fallbacks_total", model=model, **labels)


def test_auto_takes_every_card_and_splits_a_large_request_over_them(cards):
    description = cards.publish("spread", adding(1))
    assert (description["devices"], description["fallback_reason"]) == (["cuda:0", "cuda:1"], None)
    assert description["placement"] == {"cuda:0": 1, "cuda:1": 1}
    reply = cards.predict("spread", list(range(103))).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0,cuda:1", list(range(1, 104)))
    assert fallbacks(cards, "spread") == 0
    assert [gpu["device"] for gpu in cards.http.get("/devices").json()["gpus"]] == ["cuda:0", "cuda:1"]

    assert cards.http.patch("/models/spread", json={"gpus": [1, 1]}).json()["devices"] == ["cuda:1"]
    assert cards.predict("spread", list(range(103))).json()["device"] == "cuda:1"
    assert "0, 1" in refusal(cards.http.patch("/models/spread", json={"gpus": [2]}), 409, "no_such_gpu")
    assert cards.http.patch("/models/spread", json={"device": "cpu"}).json()["fallback_reason"] is None
    assert cards.predict("spread", [1]).json()["device"] == "cpu"


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("open", "load_failed", "out of memory"),
        ("run", "load_failed", "cuDNN"),
        ("disagree", "disagreement", "differs"),
    ],
)
def test_a_card_that_fails_its_proof_never_serves(start_server, fault, kind, cause):
    server = start_server(command=FAULTY, environment={"FAULTY_AT_LOAD": fault})
    description = server.publish("m", adding(1))
    assert description["devices"] == ["cpu"]
    assert cause in description["fallback_reason"]
    assert server.predict("m", [1]).json() == {"model": "m", "version": 1, "device": "cpu", "outputs": {"y": [2]}}
    assert fallbacks(server, "m", reason=kind) == 1
    assert cause in server.events("using the CPU")[0]["reason"]
    assert cause in refusal(server.http.patch("/models/m", json={"device": "gpu"}), 409, "gpu_unavailable")
    assert server.http.get("/models/m").json()["settings"]["device"] == "auto"


def test_a_model_with_no_compute_on_cuda_is_the_cpus(cards):
    assert cards.publish("tree", TREE)["devices"] == ["cpu"]
    assert "tensorize_trees" in refusal(
        cards.http.patch("/models/tree", json={"device": "gpu"}), 409, "gpu_unavailable"
    )


def test_a_model_that_never_ran_cannot_prove_a_card(cards):
    text = onnx_text("g (seq(float[N]) x) => (int64 y) { y = SequenceLength (x) }")
    assert "`samples`" in cards.publish("unproven", text)["fallback_reason"]


def test_random_numbers_skip_the_comparison_with_a_warning(cards):
    description = cards.publish("noise", onnx_text("g (float[N] x) => (float[N] y) { y = RandomNormalLike (x) }"))
    assert description["devices"] == ["cuda:0", "cuda:1"]
    assert any("not compared" in warning for warning in description["warnings"])


def test_out_of_memory_halves_a_mergeable_batch_and_sends_any_other_to_the_cpu(cards):
    cards.publish("halved", adding(1), gpus="0", max_batch_rows=1000)
    reply = cards.predict("halved", list(range(200))).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0", list(range(1, 201)))
    assert fallbacks(cards, "halved") == 0

    cards.publish("whole", OVER_ROWS)
    reply = cards.predict("whole", [0] * 200).json()
    assert reply["device"] == "cpu"
    np.testing.assert_allclose(reply["outputs"]["y"], [1 / 200] * 200, rtol=1e-5)


def test_out_of_memory_halves_a_turn_along_the_rows_of_its_state(cards):
    cards.publish("halved-turn", stacked_gru(), state="h0=hn", gpus="0", max_batch_rows=1000)
    x = signal(0, 100, 4, 3)
    turn(cards, "halved-turn", "a", x[:, :2], start=True)
    reply = turn(cards, "halved-turn", "a", x[:, 2:], end=True).json()
    (expected,) = bare_session(stacked_gru()).run(["hn"], {"x": x, "h0": np.zeros((2, 100, 4), np.float32)})
    assert reply["device"] == "cuda:0"
    np.testing.assert_allclose(reply["outputs"]["hn"], expected, atol=1e-5)


def test_a_passing_fault_moves_only_its_own_request_to_the_cpu(cards):
    cards.publish("passing", adding(1), max_wait_ms=100)
    faults = {
        faulty.OUT_OF_MEMORY: "out_of_memory",
        faulty.DRIVER_ERROR: "driver_error",
        faulty.KERNEL_ERROR: "run_failed",
    }
    values = [*range(10), *faults, *range(10)]
    for value, reply in zip(values, concurrently(lambda x: cards.predict("passing", [x]).json(), values), strict=True):
        assert reply["outputs"]["y"] == [value + 1]
        assert (reply["device"] == "cpu") == ("fallback_reason" in reply) == (value in faults)
    assert [fallbacks(cards, "passing", reason=kind) for kind in faults.values()] == [1, 1, 1]
    assert {event["cause"] for event in cards.events("using the CPU") if event["model"] == "passing"} == {
        *faults.values()
    }
    description = cards.http.get("/models/passing").json()
    assert description["devices"] == ["cuda:0", "cuda:1"]
    assert any("3 runs" in warning for warning in description["warnings"])


def test_gpu_never_answers_from_the_cpu(cards):
    cards.publish("strict", adding(1), device="gpu")
    for value in (faulty.OUT_OF_MEMORY, faulty.DRIVER_ERROR, faulty.KERNEL_ERROR):
        reply = cards.predict("strict", [value])
        assert faulty.HOST_NAME not in refusal(reply, 503, "device_unavailable")
        assert "retry-after" in reply.headers
    assert cards.predict("strict", [1]).json()["device"].startswith("cuda:")


def test_a_lost_card_is_dropped_and_after_the_last_the_cpu_serves(cards):
    cards.publish("losing", adding(1))
    for _ in range(2):
        assert cards.outputs("losing", [faulty.FIRST_CARD_LOST]) == {"y": [faulty.FIRST_CARD_LOST + 1]}
    assert cards.http.get("/models/losing").json()["devices"] == ["cuda:1"]
    assert {cards.predict("losing", [1]).json()["device"] for _ in range(4)} == {"cuda:1"}

    assert cards.predict("losing", [faulty.LOST]).json()["device"] == "cpu"
    description = cards.http.get("/models/losing").json()
    assert description["devices"] == ["cpu"]
    assert "CUDA error 46" in description["fallback_reason"]
    assert cards.predict("losing", [1]).json()["device"] == "cpu"
    assert fallbacks(cards, "losing", reason="device_lost") == 2


def test_gpu_without_its_card_is_not_ready_until_it_is_moved(cards):
    cards.publish("stranded", adding(1), device="gpu", gpus="0")
    for value in (faulty.LOST, 1):
        refusal(cards.predict("stranded", [value]), 503, "device_unavailable")
    assert "stranded:1" in refusal(cards.http.get("/readyz"), 503, "not_ready")
    cards.http.patch("/models/stranded", json={"gpus": [1]}).raise_for_status()
    assert cards.predict("stranded", [1]).json()["device"] == "cuda:1"
    assert cards.http.get("/readyz").status_code == 200


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_an_index_out_of_range_is_refused_though_cuda_would_answer(cards, device):
    name = f"lookup-{device}"
    cards.publish(name, LOOKUP, device=device, max_wait_ms=100)
    good, bad, negative = concurrently(lambda index: cards.predict(name, [index]), [2, 3, -4])
    assert (good.json()["outputs"], good.json()["device"][:4]) == ({"y": [3]}, "cuda")
    for reply in (bad, negative):
        assert "out of data bounds" in refusal(reply, 422, "run_failed")


def test_a_sticky_error_is_answered_from_the_cpu_and_then_ends_the_process(start_server):
    server = start_server(command=FAULTY)
    server.publish("m", adding(1))
    reply = server.predict("m", [faulty.STICKY]).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", [faulty.STICKY + 1])
    assert "CUDA error 700" in reply["fallback_reason"]
    assert server.process.wait(60) == POISONED


def test_a_sticky_error_during_a_load_ends_the_process_too(start_server):
    server = start_server(command=FAULTY, environment={"FAULTY_AT_LOAD": "sticky"})
    assert "CUDA error 700" in server.publish("m", adding(1))["fallback_reason"]
    assert server.process.wait(60) == POISONED


def test_a_text_longer_than_the_table_of_positions_is_refused_though_cuda_would_answer(cards):
    cards.publish(
        "positions",
        onnx_text("""g (float[N,T] text) => (float[N,T] y)
            <float[3] w = {1, 2, 3}, int64 zero = {0}, int64 one = {1}> {
            s = Shape (text) t = Gather (s, one) p = Range (zero, t, one) e = Gather (w, p) y = Add (text, e) }"""),
    )
    reply = cards.predict("positions", [[0, 0, 0]]).json()
    assert (reply["outputs"], reply["device"][:4]) == ({"y": [[1, 2, 3]]}, "cuda")
    refusal(cards.predict("positions", [[0, 0, 0, 0]]), 422, "run_failed")
