"""Each change to a rollout, as a pure function from a model's record to the next one."""

import time

from service.catalog import changes
from service.core import logs
from service.core.errors import Conflict, NotFound, listing, quote
from service.core.names import LIVE, ROLLOUT, without_rollout
from service.schemas.rollouts import RolloutPlan, RolloutState
from service.store.records import ModelRecord, RolloutRecord


def start(record: ModelRecord, plan: RolloutPlan) -> ModelRecord:
    name = record.name
    changes.require_not_unloaded(record)
    if (running := record.running_rollout) is not None:
        raise Conflict(
            "rollout_running",
            f"version {running.version} of {quote(name)} is being rolled out; wait for its end, "
            f"or cancel it with DELETE /models/{name}/rollout (`ortserve rollout {name} --cancel`)",
        )
    baseline, *others = (number for number, weight in record.aliases[LIVE].items() if weight)
    record = changes.set_alias(record, ROLLOUT, {baseline: 1, plan.version: 1})
    if others:
        raise Conflict(
            "live_is_split",
            f"`live` is split between the versions {listing([baseline, *others])}, and a candidate is judged against "
            f"one; move it to one first, as with `ortserve alias {name} live {baseline}`",
        )
    if plan.version == baseline:
        raise Conflict(
            "already_live",
            f"version {baseline} of {quote(name)} is live already; "
            "upload the candidate with activate=false (`ortserve push --no-activate`), and roll that out",
        )
    now = time.time()
    rollout = RolloutRecord(**plan.model_dump(), id=record.revision + 1, baseline=baseline, started=now, since=now)
    return _at_step(record, rollout)


def advance(record: ModelRecord) -> ModelRecord:
    """Begins the next step, or promotes the candidate after the last."""
    rollout = latest(record)
    if rollout.is_at_last_step:
        return _end(record, "promoted", f"version {rollout.version} passed every step, and is live")
    return _at_step(record, rollout.model_copy(update={"index": rollout.index + 1, "since": time.time()}))


def roll_back(record: ModelRecord, reason: str) -> ModelRecord:
    return _end(_restore(record), "rolled_back", reason)


def cancel(record: ModelRecord) -> ModelRecord:
    rollout = latest(record)
    if rollout.state == "cancelled":
        return record
    if rollout.state != "running":
        raise Conflict(
            "rollout_ended",
            f"the rollout of {record.name}:{rollout.version} has ended as {rollout.state}; "
            f"to change what is live, use `ortserve alias {record.name} live VERSION`",
        )
    return _end(_restore(record), "cancelled", f"it was cancelled, and version {rollout.baseline} is live")


def overrule(record: ModelRecord) -> ModelRecord:
    """Cancels a running rollout, and leaves `live` where someone else has put it."""
    if record.rollout is None or record.rollout.state != "running":
        return record
    return _end(record, "cancelled", f"`live` was moved to version {listing(record.aliases[LIVE])}")


def settle(record: ModelRecord) -> ModelRecord:
    """Cancels a rollout that another change has overruled. That change may be from a release without rollouts."""
    rollout = record.rollout
    if rollout is None or rollout.state != "running" or record.running_rollout:
        return record
    if record.aliases[LIVE] != rollout.weights or rollout.baseline not in record.versions:
        return overrule(record)
    reason = "the model was unloaded" if record.unloaded else f"the alias {ROLLOUT} was deleted"
    return _end(_restore(record), "cancelled", reason)


def latest(record: ModelRecord) -> RolloutRecord:
    if record.rollout is None:
        remedy = f"start one with `ortserve rollout {record.name} VERSION`"
        if record.repository is not None:
            remedy = "a model of the Triton repository has none, so add a version to its folder and load it"
        raise NotFound("rollout_not_found", f"{quote(record.name)} has had no rollout; {remedy}")
    return record.rollout


def log(before: ModelRecord, after: ModelRecord) -> None:
    if (rollout := after.rollout) is not None and rollout != before.rollout:
        write = logs.warning if rollout.state == "rolled_back" else logs.info
        fields = rollout.model_dump(include={"version", "baseline", "state", "reason"})
        write("rollout changed", model=after.name, step=rollout.share, **fields)


def _at_step(record: ModelRecord, rollout: RolloutRecord) -> ModelRecord:
    return changes.set_alias(record, LIVE, rollout.weights).model_copy(update={"rollout": rollout})


def _restore(record: ModelRecord) -> ModelRecord:
    return changes.set_alias(record, LIVE, {latest(record).baseline: 1})


def _end(record: ModelRecord, state: RolloutState, reason: str) -> ModelRecord:
    rollout = latest(record).model_copy(update={"state": state, "reason": reason, "since": time.time()})
    return record.model_copy(update={"rollout": rollout, "aliases": without_rollout(record.aliases)})
