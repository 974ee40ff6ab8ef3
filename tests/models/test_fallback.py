"""The device policies in a real server: on CUDA's real provider with libraries that can fail, and on a real GPU."""

import numpy as np
import onnx
import pytest

from service.scheduling.pool import Fallback, Pool
from tests.runtime.providers import null_cuda
from tests.support import gpus
from tests.support.load import concurrently
from tests.support.models import DOUBLING, adding, onnx_text, parse
from tests.support.server import Server, refusal, wait_until
from tests.support.streaming import turn

TREE = onnx_text("""g (double[N,1] x) => (float[N,1] y) { f = Cast <to = 1> (x)
    y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0], nodes_nodeids = [0],
        nodes_featureids = [0], nodes_modes = ["LEAF"], nodes_values = [0.0], nodes_truenodeids = [0],
        nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
        target_weights = [4.0]> (f) }""")
WIDTH = 2**16


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("cards"), environment=null_cuda.environment(cards=2))
    yield server
    assert server.stop() == 0
    assert "hostname=" not in server.log
    assert "traceback" not in server.log


def column(*values):
    return [[value] for value in values]


def wide(graph):
    """`spread` makes 256 KB of each number, and `gather` makes the number of that again."""
    model = parse(graph)
    weights = {"spread": np.ones((1, WIDTH), np.float32), "gather": np.full((WIDTH, 1), 1 / WIDTH, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def fallbacks(server, model, **labels):
    return server.metric("ortserve_device_fallbacks_total", model=model, **labels)


def test_auto_takes_every_card_and_splits_a_large_request_over_them(cards):
    description = cards.publish("spread", DOUBLING)
    assert (description["devices"], description["fallback_reason"]) == (["cuda:0", "cuda:1"], None)
    assert description["placement"] == {"cuda:0": 1, "cuda:1": 1}
    reply = cards.predict("spread", column(*range(103))).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0,cuda:1", column(*range(0, 206, 2)))
    assert fallbacks(cards, "spread") == 0
    assert [gpu["device"] for gpu in cards.http.get("/devices").json()["gpus"]] == ["cuda:0", "cuda:1"]

    assert cards.http.patch("/models/spread", json={"gpus": [1, 1]}).json()["devices"] == ["cuda:1"]
    assert cards.predict("spread", column(*range(103))).json()["device"] == "cuda:1"
    assert "0, 1" in refusal(cards.http.patch("/models/spread", json={"gpus": [2]}), 409, "no_such_gpu")
    assert cards.http.patch("/models/spread", json={"device": "cpu"}).json()["fallback_reason"] is None
    assert cards.predict("spread", [[1]]).json()["device"] == "cpu"


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ({"memory_mb": 0}, "load_failed", "out of memory"),
        ({"run_error": 209}, "load_failed", "CUDA error 209"),
        ({"wrong_values": True}, "disagreement", "differs"),
        ({"capability": "10.0"}, "no_gpu", "no code for"),
    ],
)
def test_a_card_that_fails_its_proof_never_serves(start_server, fault, kind, cause):
    server = start_server(environment=null_cuda.environment(**fault), provider="cuda")
    description = server.publish("m", DOUBLING)
    assert description["devices"] == ["cpu"]
    assert cause in description["fallback_reason"]
    assert server.predict("m", [[1]]).json() == {"model": "m", "version": 1, "device": "cpu", "outputs": {"y": [[2]]}}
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


def test_a_node_that_cannot_be_checked_keeps_the_model_on_the_cpu(cards):
    text = onnx_text("""g (int64[N] i) => (float[M] y) <float[3] t = {1, 2, 3}> { s = SequenceConstruct (i, i)
        m = SequenceMap (s) <body = b (int64[N] j) => (float[N] g) { [look] g = Gather (t, j) }>
        c = ConcatFromSequence <axis = 0> (m) y = Neg (c) }""")
    assert (
        "the Gather node 'look' can be neither checked nor kept" in cards.publish("unchecked", text)["fallback_reason"]
    )
    assert fallbacks(cards, "unchecked", reason="unchecked") == 1
    refusal(cards.http.patch("/models/unchecked", json={"device": "gpu"}), 409, "gpu_unavailable")


def test_a_model_that_quantizes_computed_values_stays_on_the_cpu_though_its_proof_would_pass(gpu, gpu_server):
    text = onnx_text("""g (float[N,2] x) => (float[N,2] y) { t = Tanh (x)
        q, scale, zero = DynamicQuantizeLinear (t) y = DequantizeLinear (q, scale, zero) }""")
    assert "DynamicQuantizeLinear nodes round" in gpu_server.publish("quantized", text)["fallback_reason"]
    assert fallbacks(gpu_server, "quantized", reason="quantized") == 1
    refusal(gpu_server.http.patch("/models/quantized", json={"device": "gpu"}), 409, "gpu_unavailable")


def test_out_of_memory_halves_a_mergeable_batch_and_sends_any_other_to_the_cpu(cards):
    model = wide("g (float[N,1] x) => (float[N,1] y) { h = MatMul (x, spread) y = MatMul (h, gather) }")
    settings = {"gpus": "0", "gpu_memory_mb": 16, "max_batch_rows": 1000}
    cards.publish("halved", model, **settings)
    reply = cards.predict("halved", rows := column(*range(200))).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0", rows)
    assert fallbacks(cards, "halved") == 0

    cards.publish("whole", model, batching="off", **settings)
    reply = cards.predict("whole", rows).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", rows)
    assert cards.predict("whole", [[1]]).json()["device"] == "cuda:0"


def test_out_of_memory_halves_a_turn_along_the_rows_of_its_state(cards):
    model = wide("""g (float[N,1] x, float[1,N,1] h0) => (float[N,1] y, float[1,N,1] hn) <int64[1] first = {0}> {
        h = MatMul (h0, spread) g = MatMul (h, gather) y = Squeeze (g, first)
        s = MatMul (x, spread) t = MatMul (s, gather) hn = Unsqueeze (t, first) }""")
    cards.publish("halved-turn", model, state="h0=hn", gpus="0", gpu_memory_mb=16, max_batch_rows=1000)
    x = np.arange(200, dtype=np.float32).reshape(-1, 1)
    turn(cards, "halved-turn", "a", x, start=True)
    reply = turn(cards, "halved-turn", "a", -x, end=True).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cuda:0", x.tolist())


def test_a_tensor_that_the_card_cannot_hold_falls_back_under_auto_and_is_a_503_under_gpu(gpu, start_server):
    if gpu.provider == "webgpu" and not gpu.is_software:
        pytest.skip("WebGPU has no cap, and a card's own limit is too large to reach here")
    # Of 2.1 GB: past the cap on CUDA, and past what one shader can bind with WebGPU's software driver.
    model = onnx_text("""g (float[N] x) => (float[N] y) <int64[1] last = {1}> {
        column = Unsqueeze (x, last) square = Mul (column, x) y = ReduceMax <keepdims = 0> (square, last) }""")
    server, x = start_server(environment=gpus.ENVIRONMENT, max_run_memory_mb=8192), [2.0] * 23_200
    server.publish("m", model, provider=gpu.provider, gpus=gpu.id, gpu_memory_mb=1024)
    reply = server.predict("m", x).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", [4.0] * len(x))
    assert gpu.label in reply["fallback_reason"]
    assert fallbacks(server, "m", reason="out_of_memory") == 1

    server.http.patch("/models/m", json={"device": "gpu"}).raise_for_status()
    assert gpu.label in refusal(server.predict("m", x), 503, "device_unavailable")
    after = server.predict("m", [1, 3]).json()
    assert (after["device"], after["outputs"]["y"]) == (gpu.label, [3, 9])


def test_auto_takes_webgpu_only_where_it_is_faster_and_says_so(webgpu, start_server):
    server = start_server(environment=gpus.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    description = server.publish("m", adding(1))
    assert description["devices"] == ["cpu"]
    assert "webgpu:0 is not faster than the CPU for this model (a batch of 64" in description["fallback_reason"]
    assert fallbacks(server, "m", reason="slower") == 1
    for chosen in ({"provider": "webgpu"}, {"provider": None, "device": "gpu"}):
        assert server.http.patch("/models/m", json=chosen).json()["devices"] == ["webgpu:0"]


def test_auto_prefers_cuda_and_takes_webgpu_for_a_card_that_cuda_lacks(webgpu, start_server):
    for capability, device in (("9.0", "cuda:0"), ("7.0", "webgpu:0")):
        server = start_server(environment=gpus.ENVIRONMENT | null_cuda.environment(capability=capability), device="gpu")
        server.upload("m", DOUBLING).raise_for_status()
        assert server.predict("m", [[3]]).json() == {
            "model": "m",
            "version": 1,
            "device": device,
            "outputs": {"y": [[6]]},
        }
        server.stop()


def test_a_passing_fault_moves_only_its_own_request_to_the_cpu(cards):
    cards.publish("passing", DOUBLING, max_wait_ms=100)
    faults = {
        null_cuda.OUT_OF_MEMORY: "out_of_memory",
        null_cuda.DRIVER_ERROR: "driver_error",
    }
    values = [*range(10), *faults, *range(10)]
    for value, reply in zip(
        values, concurrently(lambda x: cards.predict("passing", [[x]]).json(), values), strict=True
    ):
        assert reply["outputs"]["y"] == [[2 * value]]
        assert (reply["device"] == "cpu") == ("fallback_reason" in reply) == (value in faults)
    assert [fallbacks(cards, "passing", reason=kind) for kind in faults.values()] == [1, 1]
    assert {event["cause"] for event in cards.events("using the CPU") if event["model"] == "passing"} == {
        *faults.values()
    }
    description = cards.http.get("/models/passing").json()
    assert description["devices"] == ["cuda:0", "cuda:1"]
    assert any("2 runs" in warning for warning in description["warnings"])


def test_a_description_does_not_quote_the_error_of_a_callers_run():
    pool = Pool([object()])
    pool.note_rescue(Fallback("run_failed", "the run failed on cuda:0 (idx=43217)"))
    assert pool.warnings == ["the CPU has taken over 1 runs, the last because it failed on the GPU"]


def test_gpu_never_answers_from_the_cpu(cards):
    cards.publish("strict", DOUBLING, device="gpu")
    for value in (null_cuda.OUT_OF_MEMORY, null_cuda.DRIVER_ERROR):
        reply = cards.predict("strict", [[value]])
        assert "hostname" not in refusal(reply, 503, "device_unavailable")
        assert "retry-after" in reply.headers
    assert cards.predict("strict", [[1]]).json()["device"].startswith("cuda:")


def test_a_lost_card_is_dropped_and_after_the_last_the_cpu_serves(cards):
    cards.publish("losing", DOUBLING)
    for _ in range(2):
        assert cards.outputs("losing", [[null_cuda.FIRST_CARD_LOST]]) == {"y": [[2 * null_cuda.FIRST_CARD_LOST]]}
    assert cards.http.get("/models/losing").json()["devices"] == ["cuda:1"]
    assert {cards.predict("losing", [[1]]).json()["device"] for _ in range(4)} == {"cuda:1"}

    assert cards.predict("losing", [[null_cuda.LOST]]).json()["device"] == "cpu"
    description = cards.http.get("/models/losing").json()
    assert description["devices"] == ["cpu"]
    assert "CUDA error 46" in description["fallback_reason"]
    assert cards.predict("losing", [[1]]).json()["device"] == "cpu"
    assert fallbacks(cards, "losing", reason="device_lost") == 2


def test_gpu_without_its_card_is_not_ready_until_it_is_moved(cards):
    cards.publish("stranded", DOUBLING, device="gpu", gpus="0")
    for value in (null_cuda.LOST, 1):
        refusal(cards.predict("stranded", [[value]]), 503, "device_unavailable")
    assert "stranded:1" in refusal(cards.http.get("/readyz"), 503, "not_ready")
    cards.http.patch("/models/stranded", json={"gpus": [1]}).raise_for_status()
    assert cards.predict("stranded", [[1]]).json()["device"] == "cuda:1"
    assert cards.http.get("/readyz").status_code == 200


def test_a_sticky_error_is_answered_from_the_cpu_and_then_replaces_the_worker(start_server):
    server = start_server(environment=null_cuda.environment())
    server.publish("m", DOUBLING)
    reply = server.predict("m", [[null_cuda.STICKY]]).json()
    assert (reply["device"], reply["outputs"]["y"]) == ("cpu", [[2 * null_cuda.STICKY]])
    assert "CUDA error 700" in reply["fallback_reason"]
    wait_until(lambda: len(server.events("worker ready")) == 2, "the worker to be replaced")
    assert server.predict("m", [[1]]).json()["device"] == "cuda:0"


def test_a_sticky_error_during_a_load_replaces_the_worker_too(start_server):
    server = start_server(environment=null_cuda.environment(run_error=700))
    assert "CUDA error 700" in server.publish("m", DOUBLING)["fallback_reason"]
    replaced = wait_until(lambda: server.events("a worker is replaced"), "the worker to be replaced")
    assert replaced[0]["reason"] == "sticky_error"
