"""The sequences that an ensemble's steps keep for it, and what else its requests hold between steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.ensembles import chain, ports
from tests.support.models import parse
from tests.support.pipelines import code
from tests.support.server import Server, refusal, wait_until
from tests.support.triton import index, write

ONE = ports(dims=[1], rows=8)
SUMMING = parse("g (float[N, 1] x, float[N, 1] h) => (float[N, 1] y, float[N, 1] n) { y = Add (x, h) n = Abs (y) }")
STATE = 'sequence_batching { state { input_name: "h" output_name: "n" data_type: TYPE_FP32 dims: 1 } }'
# It fails for a sum over 100.
LOOKUP = parse(f"""g (float[N, 1] x) => (float[N, 1] y) <float[101] table = {{{str(list(range(101)))[1:-1]}}}> {{
    at = Cast <to = 7> (x) y = Gather (table, at) }}""")
TOTALS = {
    "summing/1/model.onnx": SUMMING,
    "summing/config.pbtxt": ONE + STATE,
    "lookup/1/model.onnx": LOOKUP,
    **{f"{name}/config.pbtxt": chain("summing", "lookup", own_ports=ONE) for name in ("totals", "other")},
    "outer/config.pbtxt": chain("totals", own_ports=ONE),
    "twice/config.pbtxt": chain("summing", "summing", own_ports=ONE),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("repository"), TOTALS)
    server = Server(tmp_path_factory.mktemp("server"), triton_repository=root)
    yield server
    assert server.stop() == 0
    assert '"traceback"' not in server.log


def total(server, model, value, **sequence):
    return server.outputs(model, [[value]], sequence={"id": "a", **sequence})["y"][0][0]


@pytest.mark.parametrize("model", ["totals", "outer"])
@pytest.mark.parametrize("end", [False, True])
def test_a_turn_that_fails_in_a_later_step_advances_no_state(server, model, end):
    assert total(server, model, 1, start=True) == 1
    assert server.predict(model, [[500]], sequence={"id": "a", "turn": 1, "end": end}).status_code == 422
    assert total(server, model, 2, turn=1, end=True) == 3


def test_a_request_without_a_sequence_is_not_told_to_send_a_steps_state(server):
    message = refusal(server.predict("totals", [[1]]), 422, "missing_input")
    assert message.partition("; ")[2].startswith("send `sequence`")


def test_each_ensemble_has_its_own_ids(server):
    firsts = {"totals": 10, "other": 20, "summing": 30}
    for model, first in firsts.items():
        total(server, model, first, start=True)
    assert [total(server, model, 1, end=True) for model in firsts] == [11, 21, 31]


def test_the_sequences_of_its_steps_end_with_its_own(server):
    total(server, "totals", 1, start=True)
    server.http.post("/predict", json={"model": "totals", "sequence": {"id": "a", "end": True}}).raise_for_status()
    assert server.metric("ortserve_sequences_open", model="summing") == 0


def test_steps_with_one_model_share_its_state(server):
    assert [total(server, "twice", 1, **flags) for flags in ({"start": True}, {"end": True})] == [1, 4]


def test_what_answers_only_sequences_is_not_ready_with_several_workers(start_server, tmp_path):
    files = {path: each for path, each in TOTALS.items() if path.startswith(("summing", "lookup", "totals"))}
    server = start_server(triton_repository=write(tmp_path / "models", files), workers=2)
    assert "--workers 1" in index(server, "totals")[0]["reason"]
    assert server.http.get("/v2/models/totals/ready").status_code != 200
    # Its callers can send the state themselves.
    assert index(server, "summing")[0]["state"] == "READY"


def test_tensors_between_steps_count_towards_max_queued_mb(start_server, tmp_path):
    gate = tmp_path / "gate"
    wait = (
        f"\ndef wait(x):\n    import time\n    while not os.path.exists({str(gate)!r}): time.sleep(0.01)\n    return x"
    )
    files = {
        "grow/1/model.onnx": parse(f"g (float[A] x) => (float[B] y) <int64[1] n = {{{2**19}}}> {{ y = Tile (x, n) }}"),
        "grow/config.pbtxt": ports(),
        "slow/1/model.py": code("wait(x[:1])", more=wait),
        "slow/config.pbtxt": 'backend: "python"' + ports(),
        "both/config.pbtxt": chain("grow", "slow"),
    }
    server = start_server(triton_repository=write(tmp_path / "models", files), max_queued_mb=4, max_body_mb=1)
    with ThreadPoolExecutor(2) as callers:
        replies = [callers.submit(server.predict, "both", [1]) for _ in range(2)]
        try:
            wait_until(lambda: any(reply.done() for reply in replies), "a refusal")
        finally:
            gate.touch()
        answered, refused = sorted((reply.result() for reply in replies), key=lambda reply: reply.status_code)
    assert answered.json()["outputs"] == {"y": [1]}
    assert "max_queued_mb" in refusal(refused, 503, "queue_full")
    assert server.outputs("both", [2]) == {"y": [2]}
