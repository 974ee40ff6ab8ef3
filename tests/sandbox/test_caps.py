"""A model that loops or eats memory costs its own process, never the server."""

import pytest

from tests.support.models import ENDLESS, adding, onnx_text
from tests.support.server import refusal

GREEDY = onnx_text("""g (float[N] x) => (float[N] y) <int64[2] size = {100000, 100000}, int64[1] first = {0}> {
    top = ReduceMax (x) huge = Expand (top, size) totals = CumSum (huge, first)
    most = ReduceMax <keepdims = 0> (totals) y = Add (x, most) }""")


def test_a_model_whose_probes_never_end_is_served_unmerged_and_its_runs_can_expire(start_server):
    server = start_server(probe_timeout_s=1)
    description = server.publish("endless", ENDLESS)
    assert not description["batching"]["mergeable"]
    assert any("time limit" in warning and "`samples`" in warning for warning in description["warnings"])

    # More calls than slots, so each must have got its slot back from the one before.
    calls = server.http.get("/devices").json()["cpus"] + 1
    for _ in range(calls):
        refusal(server.predict("endless", [1], timeout_ms=300), 504, "deadline_exceeded")
    assert server.metric("ortserve_queue_duration_seconds_count", model="endless") == calls


def test_a_model_whose_probes_pass_the_memory_cap_is_served_unmerged(server):
    description = server.publish("greedy", GREEDY)
    assert not description["batching"]["mergeable"]
    assert any("memory" in warning and "`samples`" in warning for warning in description["warnings"])


def test_a_load_past_the_time_cap_is_refused(start_server):
    server = start_server(admission_timeout_s=0.000001)
    assert "admission_timeout_s" in refusal(server.upload("slow", adding(1)), 422, "admission_limit")
    assert server.http.get("/models").json() == {"models": []}


@pytest.mark.fresh_interpreter
def test_a_load_past_the_memory_cap_is_refused(start_server):
    server = start_server(admission_memory_mb=1)
    assert "admission_memory_mb" in refusal(server.upload("big", adding(1)), 422, "admission_limit")
    assert server.http.get("/models").json() == {"models": []}
