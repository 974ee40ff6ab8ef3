"""Starting and cancelling a rollout, and what other changes do to it."""

import pytest

from service.store import layout
from tests.catalog.rollouts.rolling import aliases, ended, post, start, status, with_candidate
from tests.catalog.uploading import put_alias
from tests.support.models import adding, onnx_text
from tests.support.server import refusal, wait_until
from tests.support.streaming import TOTAL_STATE, answer, total


@pytest.fixture(scope="module")
def idle(server):
    with_candidate(server, "idle")
    return "idle"


def test_without_traffic_it_waits_and_keeps_both_versions_until_it_is_cancelled(server):
    with_candidate(server, "m")
    started = start(server, "m")
    defaults = {
        "steps": [0, 0.1, 0.5, 1],
        "step_requests": 200,
        "step_s": 60,
        "max_error_rate": 0.01,
        "max_slowdown": 2,
    }
    assert started.items() >= (defaults | {"state": "running", "step": 0, "max_disagreement": None}).items()
    assert "waiting for traffic" in status(server, "m")["reason"]
    assert aliases(server, "m") == {"live": {"version": 1}}
    assert "--cancel" in refusal(post(server, "m"), 409, "rollout_running")
    assert "rollout" in refusal(server.http.delete("/models/m:2"), 409, "version_in_use")
    refusal(server.http.delete("/models/m/aliases/_rollout"), 404, "alias_not_found")

    server.http.patch("/models/m", json={"keep_versions": 1})
    described = server.publish("m", adding(3), activate="false")
    assert (described["versions"], described["rollout"]["state"]) == ([1, 2, 3], "running")
    assert server.http.get("/models/m:2").json()["loaded"]

    for _ in range(2):
        assert server.http.delete("/models/m/rollout").json()["state"] == "cancelled"
    assert server.http.get("/models/m").json()["versions"] == [1, 3]
    assert [each["state"] for each in server.events("rollout changed") if each["model"] == "m"] == [
        "running",
        "cancelled",
    ]


@pytest.mark.parametrize(
    "plan",
    [
        {"steps": []},
        {"steps": [0.5, 0.1]},
        {"steps": [0, 0, 1]},
        {"steps": [0, 10]},
        {"steps": [True]},
        {"steps": [each / 100 for each in range(33)]},
        {"steps": [0.5, 1], "max_disagreement": 0.1},
        {"step_requests": 0},
        {"step_s": -1},
        {"max_slowdown": 0.5},
        {"version": None},
        {"state": "promoted"},
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(server, idle, plan):
    assert next(reversed(plan)) in refusal(post(server, idle, **plan), 422, "invalid_request")


def test_a_candidate_must_be_fit_to_replace_one_live_version(server, idle):
    refusal(post(server, "absent"), 404, "model_not_found")
    refusal(post(server, f"{idle}:1"), 422, "invalid_name")
    refusal(post(server, idle, version=9), 404, "version_not_found")
    refusal(post(server, idle, version=1), 409, "already_live")
    refusal(post(server, idle, headers={"If-Match": "2"}), 412, "precondition_failed")
    server.publish(idle, onnx_text("g (float[N] z) => (float[N] y) { y = Neg (z) }"), activate="false")
    assert "drops the input 'x'" in refusal(post(server, idle, version=3, steps=[0]), 409, "breaking_change")
    server.http.put(f"/models/{idle}/aliases/live", json={"weights": {"1": 1, "2": 1}})
    refusal(post(server, idle), 409, "live_is_split")
    for method in ("GET", "DELETE"):
        refusal(server.http.request(method, f"/models/{idle}/rollout"), 404, "rollout_not_found")


def test_any_other_move_of_live_cancels_it_and_stands(server):
    with_candidate(server, "moved")
    triton = "/v2/repository/models/moved"
    moves = [
        (0, 1, lambda: put_alias(server, "moved", "live", 1)),
        (0.5, 2, lambda: put_alias(server, "moved", "live", 2)),
        (0.5, 3, lambda: server.publish("moved", adding(3))),
        (1, 4, lambda: server.edited("moved", {"op": "optimize"}, activate=True)),
        (0.1, 5, lambda: server.http.post(f"{triton}/load", json={"parameters": {"config": '{"name": "moved"}'}})),
        (1, 1, lambda: server.http.post(f"{triton}/unload")),
    ]
    for share, live, move in moves:
        put_alias(server, "moved", "live", 1)
        start(server, "moved", steps=[share])
        move()
        assert (status(server, "moved")["state"], aliases(server, "moved")) == (
            "cancelled",
            {"live": {"version": live}},
        )
    refusal(post(server, "moved"), 409, "model_unloaded")


def test_a_repeat_with_an_idempotency_key_starts_and_cancels_nothing(server):
    with_candidate(server, "keyed")
    starting, cancelling = {"Idempotency-Key": "start"}, {"Idempotency-Key": "cancel"}
    first = start(server, "keyed", headers=starting)
    server.http.delete("/models/keyed/rollout", headers=cancelling)
    assert start(server, "keyed", headers=starting) == first
    second = start(server, "keyed")
    # As if the server had been killed before it stored its replies.
    for reply in (server.store / layout.REPLIES).iterdir():
        reply.unlink()
    assert start(server, "keyed", headers=starting)["id"] == second["id"]
    assert server.http.delete("/models/keyed/rollout", headers=cancelling).json()["state"] == "running"


def test_the_counts_outlast_a_cancel_and_are_collected_with_the_model(server):
    with_candidate(server, "counted")
    start(server, "counted", steps=[0])
    for _ in range(3):
        assert server.outputs("counted", {"x": [0]}) == {"y": [1]}
    wait_until(lambda: status(server, "counted")["comparison"]["requests"] == 3, "the shadow's answers")
    found = server.http.delete("/models/counted/rollout").json()["comparison"]
    assert (found["requests"], found["disagreements"], found["max_abs_diff"]) == (3, 3, 1)
    reports = (server.store / layout.report("counted", 0, "0")).parent
    wait_until(lambda: list(reports.glob("*")), "the report")
    server.http.delete("/models/counted?all=true")
    wait_until(lambda: not list(reports.glob("*")), "the collection")


def test_a_sequence_keeps_its_version_through_a_promotion_that_turns_alone_earn(server):
    server.publish("turns", total(), state=TOTAL_STATE)
    server.publish("turns", total(2), activate="false")
    assert "leave 0 out" in start(server, "turns")["warnings"][0]
    assert answer(server, "turns", "old", [1], start=True) == [1]
    server.http.delete("/models/turns/rollout")

    assert start(server, "turns", steps=[1], step_requests=2, step_s=0)["warnings"] == []
    for first in (True, False):
        answer(server, "turns", "new", [1], start=first)
    assert ended(server, "turns")["state"] == "promoted"
    assert answer(server, "turns", "old", [1]) == [2]
