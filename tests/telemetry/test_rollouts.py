"""The metrics of rollouts, over several workers."""

from tests.support.load import concurrently
from tests.support.models import adding
from tests.support.server import wait_until


def test_a_rollout_counts_once_and_its_copies_add_up(start_server):
    server = start_server(workers=2)
    server.http.headers["Connection"] = "close"
    server.publish("m", adding(1))
    server.publish("m", adding(2), activate=False)
    assert server.http.post("/models/m/rollout", json={"version": 2, "steps": [0], "step_s": 0}).is_success
    concurrently(lambda value: server.outputs("m", [value]), range(20))
    wait_until(lambda: server.metric("ortserve_shadow_requests_total", version=2) == 20, "every copy")
    assert server.metric("ortserve_shadow_requests_total", result="agreed") == 0
    assert server.metric("ortserve_rollout_overdue_seconds") == 0
    assert server.http.delete("/models/m/rollout").is_success

    assert server.http.post("/models/m/rollout", json={"version": 2, "steps": [0.25, 1], "step_s": 0}).is_success
    for _ in range(4):
        assert server.metric("ortserve_rollouts_total") == server.metric("ortserve_rollouts_total", outcome="cancelled")
        assert server.metric("ortserve_rollouts_total") == 1
        assert server.metric("ortserve_rollout_state") == server.metric("ortserve_rollout_state", state="running") == 1
        assert (server.metric("ortserve_rollout_step"), server.metric("ortserve_rollout_share_ratio")) == (1, 0.25)
        assert server.metric("ortserve_rollout_overdue_seconds", model="m", version=2) > 0

    assert server.http.delete("/models/m/rollout").is_success
    assert server.http.delete("/models/m?all=true").is_success
    assert 'model="m"' not in server.http.get("/metrics").text
