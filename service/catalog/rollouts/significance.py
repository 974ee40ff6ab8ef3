"""Whether a difference is more than chance. The tests are strict, since each step is looked at many times."""

import math

from service.core.tally import Outcomes

# By Chernoff's bound, chance gives a log-likelihood ratio this high less than once in 10,000 looks.
_LOG_LIKELIHOOD_RATIO = math.log(10_000)
_STANDARD_DEVIATIONS = 3
_RATES_TRIED = 64


def exceeds(count: int, total: int, rate: float) -> bool:
    """Whether `count` of `total` shows that the true rate is above `rate`."""
    return count > rate * total and _log_likelihood_ratio(count, total, rate) > _LOG_LIKELIHOOD_RATIO


def fails_more(candidate: Outcomes, baseline: Outcomes, margin: float) -> bool:
    """Whether no true error rate of the baseline explains both samples, with the candidate's `margin` above it."""
    least, most = baseline.error_rate, candidate.error_rate - margin
    rates = (least + (most - least) * each / _RATES_TRIED for each in range(_RATES_TRIED + 1))
    return most > least and all(
        _log_likelihood_ratio(baseline.errors, baseline.requests, rate)
        + _log_likelihood_ratio(candidate.errors, candidate.requests, rate + margin)
        > _LOG_LIKELIHOOD_RATIO
        for rate in rates
    )


def quantile_bounds(outcomes: Outcomes, fraction: float) -> tuple[float, float]:
    """A confidence interval for a quantile of latency. It is made of ranks, and so holds however heavy the tail is."""
    count = outcomes.latencies.total()
    spread = _STANDARD_DEVIATIONS * math.sqrt(count * fraction * (1 - fraction))
    return outcomes.latency(math.floor(count * fraction - spread)), outcomes.latency(
        math.ceil(count * fraction + spread) + 1
    )


def _log_likelihood_ratio(count: int, total: int, rate: float) -> float:
    """How much better the observed rate explains the count than `rate` does."""
    parts = ((count, total * rate), (total - count, total * (1 - rate)))
    return sum(seen * math.log(seen / expected) if expected > 0 else math.inf for seen, expected in parts if seen)
