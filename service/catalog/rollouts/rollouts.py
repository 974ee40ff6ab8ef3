"""What users do with a rollout: start it, read its status and cancel it."""

import time
from dataclasses import dataclass

from service.catalog import changes
from service.catalog.catalog import Catalog
from service.catalog.compatibility import Compatibility
from service.catalog.rollouts import transitions
from service.catalog.rollouts.judge import judge
from service.catalog.rollouts.reporting import Reporting
from service.core.names import LIVE, ROLLOUT
from service.core.tally import Outcomes, ShadowComparison
from service.schemas.rollouts import RolloutPlan, RolloutStatus, StepFigures
from service.store.records import ModelRecord

_SEQUENCES = "turns of sequences are not copied to a shadow; if `live` gets only those, leave 0 out of `steps`"


@dataclass(eq=False)
class Rollouts:
    _catalog: Catalog
    _compatibility: Compatibility
    _reporting: Reporting

    async def start(self, name: str, plan: RolloutPlan, if_match: str | None) -> RolloutStatus:
        def transform(record: ModelRecord) -> ModelRecord:
            changes.require_match(record, LIVE, if_match)
            return transitions.start(record, plan)

        async def check(before: ModelRecord, after: ModelRecord) -> None:
            # Whatever the first step is, the candidate must be fit for a canary.
            canary = changes.set_alias(after, LIVE, after.aliases[ROLLOUT])
            await self._compatibility.require_canary(before, canary, LIVE)

        _, after = await self._catalog.change(name, transform, check)
        return await self._status(after)

    async def status(self, name: str) -> RolloutStatus:
        return await self._status(await self._catalog.record(name))

    async def cancel(self, name: str) -> RolloutStatus:
        _, after = await self._catalog.change(name, transitions.cancel)
        return await self._status(after)

    async def _status(self, record: ModelRecord) -> RolloutStatus:
        rollout = transitions.latest(transitions.settle(record))
        totals, _ = await self._reporting.totals(record.name, rollout.id)
        comparison, tally, previous = ShadowComparison(), totals[rollout.index], totals[rollout.index - 1]
        for each in totals.values():
            comparison.add(each.comparison)
        verdict = judge(rollout, tally, time.time(), previous) if rollout.state == "running" else None
        may_starve = verdict and not rollout.share and await self._catalog.state(record, rollout.baseline)
        return RolloutStatus(
            **rollout.model_dump(include={*RolloutPlan.model_fields, "id", "baseline", "state"}),
            step=rollout.share,
            reason=verdict.reason if verdict else rollout.reason,
            holding=verdict is not None and verdict.action == "hold",
            figures={"candidate": _figures(tally.candidate), "baseline": _figures(tally.baseline)},
            comparison=comparison,
            warnings=[_SEQUENCES] if may_starve else [],
        )


def _figures(outcomes: Outcomes) -> StepFigures:
    median, tail = (seconds and round(seconds * 1000, 3) for seconds in map(outcomes.quantile, (0.5, 0.9)))
    return StepFigures(requests=outcomes.requests, errors=outcomes.errors, median_ms=median, p90_ms=tail)
