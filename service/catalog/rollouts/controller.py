"""Moves running rollouts along. Every process does so, and the first to commit a step's verdict decides for all."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from service.catalog.model_manager import ModelManager
from service.catalog.rollouts import transitions
from service.catalog.rollouts.judge import judge
from service.catalog.rollouts.reporting import Reporting
from service.core import logs
from service.core.errors import ServiceError, Unavailable
from service.models.registry import ModelState, Registry
from service.store.records import ModelRecord, RolloutRecord
from service.store.store import is_outage

_TICK_SECONDS = 0.5
# Each look reads every report. With more processes than this, each looks less often, so the reads grow only linearly.
_LOOKS_PER_TICK = 4
# An error is counted later than an answer, once the baseline has tried the request. So a pass must stand this long.
_CONFIRM_SECONDS = 1


@dataclass(eq=False)
class Controller:
    _registry: Registry
    _manager: ModelManager
    _reporting: Reporting
    # Why the first model file, and not the second, has ended a worker on this host since a time, if it has. It blocks.
    _incident: Callable[[str, str, float], str | None]
    # A read-only server reports its counts, and leaves the decisions to others.
    _read_only: bool
    _following: set[str] = field(default_factory=set)
    # By model, the step that has passed at every look since this time, by time.monotonic.
    _passed: dict[str, tuple[RolloutRecord, float]] = field(default_factory=dict)

    async def run(self) -> None:
        """Follows each rollout in a task of its own, so that none waits for another's load."""
        async with asyncio.TaskGroup() as group:
            while True:
                due = {state.name for state in self._registry if _needs_following(state)} | self._reporting.unfinished
                for name in due - self._following:
                    self._following.add(name)
                    group.create_task(self._follow(name))
                await asyncio.sleep(_TICK_SECONDS)

    async def _follow(self, name: str) -> None:
        next_look, problem = 0.0, None
        while (state := self._registry.find(name)) is not None and _needs_following(state):
            has_traffic = await self._reporting.write(name)
            try:
                if time.monotonic() >= next_look:
                    reports = await self._look(name, has_traffic)
                    next_look = time.monotonic() + _TICK_SECONDS * (reports / _LOOKS_PER_TICK - 1)
                problem = None
            except ServiceError as error:
                if problem != error.code and not is_outage(error):
                    logs.error("a rollout cannot be moved along", model=name, reason=error.message)
                problem = error.code
            await asyncio.sleep(_TICK_SECONDS)
        await self._reporting.write(name)
        self._passed.pop(name, None)
        self._following.remove(name)

    async def _look(self, name: str, has_traffic: bool) -> int:
        """Judges the step, and acts on the verdict. Returns how many reports there are."""
        # The journal misses the decision of a process that was killed just after it.
        record = await self._manager.refresh(name)
        if (rollout := record.running_rollout) is None:
            if transitions.settle(record) != record:
                await self._commit(name, None, transitions.settle)
            return 0
        totals, reports = await self._reporting.totals(name, rollout.id)
        action, reason = judge(rollout, totals[rollout.index], time.time(), totals[rollout.index - 1])
        if action != "roll_back" and (failure := await self._load(name, rollout, has_traffic)):
            action, reason = "roll_back", f"on one of the servers, {failure}"
        if cause := await self._ended_a_worker(record, rollout):
            action, reason = "roll_back", f"version {rollout.version} ended its worker ({cause})"
        passed, since = self._passed.pop(name, (None, 0.0))
        if action == "roll_back":
            await self._commit(name, rollout, partial(transitions.roll_back, reason=reason))
        elif action == "advance":
            self._passed[name] = (rollout, since if passed == rollout else time.monotonic())
            if time.monotonic() - self._passed[name][1] >= _CONFIRM_SECONDS:
                await self._commit(name, rollout, transitions.advance)
        return reports

    async def _ended_a_worker(self, record: ModelRecord, rollout: RolloutRecord) -> str | None:
        """Such a request is in no tally, since its counts die with the worker."""
        candidate, baseline = (record.versions[n].content.runnable for n in (rollout.version, rollout.baseline))
        return await asyncio.to_thread(self._incident, candidate, baseline, rollout.started)

    async def _load(self, name: str, rollout: RolloutRecord, has_traffic: bool) -> str | None:
        """Returns why the candidate cannot be loaded here. No caller loads a shadow that the memory budget unloaded."""
        state = self._registry.find(name)
        if state is None or not (has_traffic or state.refusal or rollout.version in state.failures):
            return None
        for number in (rollout.version, rollout.baseline):
            try:
                if number not in state.loaded:
                    await self._manager.load(name, number, in_background=True)
            except Unavailable as error:
                if is_outage(error):
                    raise
                if number == rollout.version:
                    return error.message
        return None

    async def _commit(
        self, name: str, judged: RolloutRecord | None, transition: Callable[[ModelRecord], ModelRecord]
    ) -> None:
        """Applies the transition, unless the rollout is no longer at the step that was judged."""
        if not self._read_only:
            await self._manager.change(name, lambda now: transition(now) if now.running_rollout == judged else now)


def _needs_following(state: ModelState) -> bool:
    # The change that could not be loaded may have started a rollout.
    return state.refusal is not None or (state.record.rollout is not None and state.record.rollout.state == "running")
