"""Decides what a rollout does next, as a pure function of its step's tally."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from service.catalog.rollouts.significance import exceeds, fails_more, quantile_bounds
from service.core.tally import Outcomes, ShadowComparison, Tally
from service.store.records import RolloutRecord

# Nothing is judged on fewer requests, unless `step_requests` is less.
_LEAST_REQUESTS = 10
# One stall delays all callers in flight, so their latencies are not independent, and need more.
_LEAST_FOR_MEDIAN = 100
_LEAST_FOR_TAIL = 1000
# A smaller difference can come from which thread ran a request.
_LEAST_SLOWDOWN_SECONDS = 0.001
# A figure past its limit that may still be chance extends the step, to this multiple of `step_requests`.
_EXTENSION = 5
_LEAST_EXTENDED = 1000


class Verdict(NamedTuple):
    # `hold` is for a last step below 1 that has been passed.
    action: Literal["wait", "hold", "advance", "roll_back"]
    reason: str


class _Excess(NamedTuple):
    """A figure that is past its limit."""

    figures: str
    is_significant: bool
    # Whether the figure decides once the extension is over. A quantile does not, since it may lie in a gap
    # between quick and slow requests, and jump across it by chance however many there are.
    decides: bool


def judge(rollout: RolloutRecord, tally: Tally, now: float, previous: Tally | None = None) -> Verdict:
    """`tally` has the counts of all processes, and `previous` those of the step before. `now` is by time.time."""
    # At a share of 1 the baseline takes no turns of sequences, so only the canary can show how many it fails.
    baseline = previous.baseline if rollout.share == 1 and previous and previous.baseline.errors else tally.baseline
    requests, least = tally.candidate.requests, min(_LEAST_REQUESTS, rollout.step_requests)
    excesses = [
        *_errors(rollout, tally.candidate, baseline),
        *_disagreement(rollout, tally),
        *_slowdown(rollout, tally),
    ]
    if requests >= least and (proven := [each for each in excesses if each.is_significant]):
        return _roll_back(rollout, proven)
    if requests < rollout.step_requests:
        return Verdict("wait", _lack_of_requests(rollout, tally))
    if rollout.shadow is None and tally.baseline.requests < least:
        return Verdict("wait", f"waiting for traffic: version {rollout.baseline} has too little to compare with")
    if (seconds := now - rollout.since) < rollout.step_s and rollout.step_s:
        return Verdict("wait", f"waiting for time: the step has had {max(seconds, 0):.0f} of {rollout.step_s:g} s")
    if requests < max(_EXTENSION * rollout.step_requests, _LEAST_EXTENDED):
        if excesses:
            return Verdict("wait", f"waiting for more requests, since this may be chance: {excesses[0].figures}")
        at_worst = Outcomes(requests + tally.unjudged, tally.candidate.errors + tally.unjudged)
        if any(_errors(rollout, at_worst, baseline)):
            refused = f"{tally.unjudged} requests that version {rollout.version} refused"
            return Verdict("wait", f"waiting for version {rollout.baseline} to try {refused}")
        # Turns of sequences give no copies at all.
        if rollout.share == 1 and tally.comparison.requests < least and tally.comparison != ShadowComparison():
            return Verdict("wait", f"waiting for version {rollout.baseline} to answer copies to compare with")
    if deciding := [each for each in excesses if each.decides]:
        return _roll_back(rollout, deciding)
    if rollout.is_at_last_step and rollout.share < 1:
        return Verdict("hold", f"the last step has passed, and the share stays {rollout.share:g} until it is cancelled")
    return Verdict("advance", "the step has passed")


def _errors(rollout: RolloutRecord, candidate: Outcomes, baseline: Outcomes) -> Iterator[_Excess]:
    limit = rollout.max_error_rate
    if candidate.error_rate <= baseline.error_rate + limit:
        return
    if baseline.errors or (rollout.shadow is None and baseline.requests):
        is_significant = fails_more(candidate, baseline, limit)
    else:
        # Both versions got the same requests, so the baseline's rate is no mere sample.
        is_significant = exceeds(candidate.errors, candidate.requests, baseline.error_rate + limit)
    figures = (
        f"version {rollout.version} failed {_part(candidate.errors, candidate.requests)}, and version "
        f"{rollout.baseline} failed {_part(baseline.errors, baseline.requests)}; max_error_rate is {limit:g}"
    )
    # Where both fail often, as on turns, chance alone can put their rates further apart than the limit.
    yield _Excess(figures, is_significant, decides=not baseline.errors)


def _disagreement(rollout: RolloutRecord, tally: Tally) -> Iterator[_Excess]:
    found, limit = tally.comparison, rollout.max_disagreement
    if limit is not None and found.disagreements > limit * found.requests:
        figures = (
            f"version {rollout.version} disagreed with version {rollout.baseline} on "
            f"{_part(found.disagreements, found.requests)}, with changed labels in {found.changed_labels}, "
            f"new NaNs in {found.new_nans} and a largest difference of {found.max_abs_diff:.3g}; "
            f"max_disagreement is {limit:g}"
        )
        yield _Excess(figures, exceeds(found.disagreements, found.requests, limit), decides=True)


def _slowdown(rollout: RolloutRecord, tally: Tally) -> Iterator[_Excess]:
    def is_slower(seconds: float, than: float) -> bool:
        return seconds > max(than * rollout.max_slowdown, than + _LEAST_SLOWDOWN_SECONDS)

    candidate, baseline = tally.candidate, tally.baseline
    timed = candidate.latencies.total()
    quantiles = [("median", 0.5), *([("90th percentile", 0.9)] if timed >= _LEAST_FOR_TAIL else [])]
    for name, fraction in quantiles:
        ours, theirs = candidate.quantile(fraction), baseline.quantile(fraction)
        if ours is None or theirs is None or not is_slower(ours, theirs):
            continue
        figures = (
            f"version {rollout.version} was {ours / theirs:.1f} times as slow as version {rollout.baseline}, with a "
            f"{name} latency of {ours * 1000:.2f} ms against {theirs * 1000:.2f} ms on {timed} and "
            f"{baseline.latencies.total()} requests; max_slowdown is {rollout.max_slowdown:g}"
        )
        is_apart = is_slower(quantile_bounds(candidate, fraction)[0], quantile_bounds(baseline, fraction)[1])
        is_enough = rollout.shadow is not None or timed >= min(_LEAST_FOR_MEDIAN, rollout.step_requests)
        yield _Excess(figures, is_apart and is_enough, decides=False)


def _roll_back(rollout: RolloutRecord, excesses: list[_Excess]) -> Verdict:
    where = f"at a share of {rollout.share:g}" if rollout.share else "in the shadow"
    return Verdict("roll_back", f"{where}, {'; '.join(each.figures for each in excesses)}")


def _lack_of_requests(rollout: RolloutRecord, tally: Tally) -> str:
    had = f"version {rollout.version} has had {tally.candidate.requests} of {rollout.step_requests} requests"
    dropped = f", and {count} copies were dropped" if (count := tally.comparison.dropped) else ""
    awaited = f"{tally.waiting_copies} copies to be run on both versions" if tally.waiting_copies else "traffic"
    return f"waiting for {awaited}: {had} in this step{dropped}"


def _part(count: int, total: int) -> str:
    # More decimals where one could round a few requests to 0.0%, or all but a few to 100.0%.
    decimals = len(str(total)) - 2 if 0 < 1000 * min(count, total - count) < total else 1
    return f"{count} of {total} requests ({count / max(total, 1):.{decimals}%})"
