"""The judge, on simulated traffic and on exact counts."""

import random

import pytest

from service.catalog.rollouts.judge import judge
from service.core.tally import Outcomes, ShadowComparison, Tally
from service.store.records import RolloutRecord


def rollout(**fields):
    return RolloutRecord(**{"version": 2, "baseline": 1, "id": 3, "since": 0, "step_s": 0} | fields)


def heavy_tailed(draw):
    """About 10 ms, and one in twenty is stalled for a time whose variance is infinite."""
    return 0.01 * draw.lognormvariate(0, 0.8) + (0.05 * draw.paretovariate(1.1) if draw.random() < 0.05 else 0)


def two_kinds(slow_share):
    """Puts a quantile in the gap between short and long requests."""
    return lambda draw: draw.uniform(1, 1.2) * (0.1 if draw.random() < slow_share else 0.005)


def simulated(seed, seconds=heavy_tailed, slowdown=1, errors=(0.002, 0.002), changed=0, **fields):
    """The last verdict of a rollout that is judged after every few requests, while the machine's speed drifts."""
    draw, plan = random.Random(seed), rollout(**fields)
    for index, share in enumerate(plan.steps):
        step, tally = plan.model_copy(update={"index": index}), Tally()
        versions = [(tally.baseline, errors[0], 1), (tally.candidate, errors[1], slowdown)]
        while (verdict := judge(step, tally, 0)).action == "wait":
            noise = draw.lognormvariate(0, 0.3)
            for _ in range(max(25, tally.candidate.requests // 4)):
                for outcomes, rate, factor in versions if share in (0, 1) else [versions[draw.random() < share]]:
                    if draw.random() < rate:
                        outcomes.failed()
                    else:
                        outcomes.answered(seconds(draw) * noise * factor)
                if share in (0, 1):
                    differs = draw.random() < changed
                    tally.comparison.add(ShadowComparison(1, differs, differs))
        if verdict.action != "advance":
            break
    return verdict


@pytest.mark.parametrize(
    "traffic",
    [
        {},
        {"step_requests": 20},
        {"seconds": two_kinds(0.5), "steps": [0, 0.5]},
        {"errors": (0.01, 0.01), "steps": [0.5]},
        {"errors": (0.3, 0.3), "steps": [0.5], "step_requests": 1000},
    ],
)
def test_a_hundred_rollouts_of_an_identical_version_roll_back_at_most_once(traffic):
    verdicts = [simulated(seed, **traffic) for seed in range(100)]
    assert len([each.reason for each in verdicts if each.action == "roll_back"]) <= 1


@pytest.mark.parametrize(
    ("fault", "limit"),
    [
        ({"errors": (0, 0.05)}, "max_error_rate"),
        ({"errors": (0.05, 0.2), "steps": [0.1, 1]}, "max_error_rate"),
        ({"slowdown": 4}, "max_slowdown"),
        ({"slowdown": 4, "steps": [0.1]}, "max_slowdown"),
        ({"slowdown": 4, "steps": [1]}, "max_slowdown"),
        ({"changed": 0.05, "max_disagreement": 0.01}, "max_disagreement"),
    ],
)
def test_a_worse_version_is_always_rolled_back(fault, limit):
    for seed in range(20):
        action, reason = simulated(seed, **fault)
        assert action == "roll_back"
        assert limit in reason


def outcomes(answered, seconds=0.01, failed=0):
    found = Outcomes()
    found.answered(seconds, answered)
    found.failed(failed)
    return found


def test_a_clear_breach_does_not_wait_for_the_step_and_gives_the_figures():
    verdict = judge(rollout(step_s=60), Tally(outcomes(6), outcomes(6, failed=6)), 1)
    assert verdict == (
        "roll_back",
        "in the shadow, version 2 failed 6 of 12 requests (50.0%), and version 1 failed 0 of 6 requests (0.0%); "
        "max_error_rate is 0.01",
    )


def test_a_rare_failure_is_not_rounded_away_in_the_reason():
    tally = Tally(candidate=outcomes(9999, failed=1), baseline=outcomes(10_000))
    assert "failed 1 of 10000 requests (0.010%)" in judge(rollout(max_error_rate=0), tally, 0).reason


def test_a_step_needs_both_its_requests_and_its_time():
    step, full = rollout(step_s=60), Tally(outcomes(200), outcomes(200))
    assert judge(step, Tally(), 1e6) == (
        "wait",
        "waiting for traffic: version 2 has had 0 of 200 requests in this step",
    )
    assert judge(step, Tally(outcomes(199), outcomes(199)), 1e6).action == "wait"
    assert judge(step, full, 59) == ("wait", "waiting for time: the step has had 59 of 60 s")
    assert judge(step, full, 60).action == "advance"
    assert judge(rollout(index=1), Tally(Outcomes(), outcomes(200)), 0).action == "wait"


def test_a_rate_just_past_its_limit_extends_the_step_and_then_decides():
    assert "may be chance" in judge(rollout(), Tally(outcomes(197), outcomes(197, failed=3)), 0).reason
    assert judge(rollout(), Tally(outcomes(985), outcomes(985, failed=15)), 0).action == "roll_back"
    assert judge(rollout(), Tally(outcomes(995), outcomes(995, failed=5)), 0).action == "advance"


def test_disagreement_counts_only_with_a_limit_and_a_limit_of_zero_allows_none():
    tally = Tally(outcomes(200), outcomes(200), ShadowComparison(200, 200))
    assert judge(rollout(), tally, 0).action == "advance"
    tally.comparison.disagreements = 1
    assert judge(rollout(max_disagreement=0), tally, 0).action == "roll_back"


def test_a_slow_tail_counts_and_a_fraction_of_a_millisecond_does_not():
    candidate = outcomes(800)
    candidate.answered(0.5, 200)
    assert "90th percentile" in judge(rollout(index=2), Tally(outcomes(1000), candidate), 0).reason
    assert judge(rollout(), Tally(outcomes(200, 0.00005), outcomes(200, 0.0005)), 0).action == "advance"


@pytest.mark.parametrize("steps", [[0], [0.25]])
def test_a_last_step_below_one_is_held_and_still_judged(steps):
    assert judge(rollout(steps=steps), Tally(outcomes(200), outcomes(200)), 0).action == "hold"
    assert judge(rollout(steps=steps), Tally(outcomes(200), outcomes(200, failed=50)), 0).action == "roll_back"


def test_the_last_step_waits_for_copies_unless_the_traffic_gives_none():
    turns = Tally(Outcomes(), outcomes(200, None))
    assert judge(rollout(steps=[1]), turns, 0).action == "advance"
    turns.comparison.dropped = 200
    assert "copies" in judge(rollout(steps=[1]), turns, 0).reason


def test_a_step_waits_for_refusals_that_could_breach_its_limit():
    step = rollout(index=1)
    assert judge(step, Tally(outcomes(200), outcomes(200), unjudged=50), 0) == (
        "wait",
        "waiting for version 1 to try 50 requests that version 2 refused",
    )
    assert judge(step, Tally(outcomes(200), outcomes(200), unjudged=2), 0).action == "advance"
    # A process that was killed never tries its own.
    assert judge(step, Tally(outcomes(1000), outcomes(1000), unjudged=50), 0).action == "advance"


@pytest.mark.parametrize(("failed", "action"), [(120, "advance"), (400, "roll_back")])
def test_failed_turns_at_the_last_step_are_compared_with_the_baselines_in_the_canary(failed, action):
    canary = Tally(outcomes(180, failed=20), outcomes(180, failed=20))
    assert judge(rollout(index=3), Tally(Outcomes(), outcomes(1000 - failed, None, failed)), 0, canary).action == action
