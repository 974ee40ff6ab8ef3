"""The metrics of rollouts."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from service.core.counters import RolloutEnd
from service.schemas.rollouts import RolloutState
from service.telemetry.rollout_record import Rollout

_STATES = get_args(RolloutState)


def rollout_families(latest: Mapping[str, Rollout], ends: Collection[RolloutEnd]) -> Iterator[Metric]:
    """`latest` is by model. It comes from the store, so all workers and replicas report the same."""

    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ortserve_rollout_{name}", meaning, labels=["model", "version", *labels])

    states = gauge("state", "1 for the state of the model's latest rollout.", "state")
    step = gauge("step", "The position of its step, from 1.")
    share = gauge("share_ratio", "The candidate's share of live.")
    overdue = gauge("overdue_seconds", "How long the step has lasted past step_s.")
    ended = CounterMetricFamily("ortserve_rollouts", "Rollouts that have ended.", labels=["model", "outcome"])
    counts = Counter((end.model, end.outcome) for end in ends)
    for model, rollout in latest.items():
        for outcome in _STATES[1:]:
            ended.add_metric([model, outcome], counts[model, outcome])
        labels = [model, str(rollout.version)]
        for state in _STATES:
            states.add_metric([*labels, state], int(state == rollout.state))
        if rollout.state == "running":
            step.add_metric(labels, rollout.index + 1)
            share.add_metric(labels, rollout.steps[rollout.index])
            # A shadow alone is meant to last until it is cancelled.
            overdue.add_metric(labels, any(rollout.steps) * max(0, time.time() - rollout.since - rollout.step_s))
    yield from (states, step, share, overdue, ended)
