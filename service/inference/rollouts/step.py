"""Fills in the tally of one step of a rollout, from the requests to `live` and from replays of their copies."""

import asyncio
import contextvars
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from service.core import logs
from service.core.errors import CallerGone, ServiceError
from service.core.names import LIVE
from service.core.tally import Tally
from service.inference.call import Prediction
from service.inference.rollouts import shadow
from service.inference.rollouts.copies import Copies, Copy
from service.inference.rollouts.replay import Dropped, Replay, Replayer
from service.inference.router import Router
from service.models.kept_requests import KeptRequests
from service.models.onnx import OnnxServable
from service.models.registry import Registry
from service.store.records import ModelRecord, RolloutRecord
from service.telemetry.collection import Metrics

MOST_COPIES = 256
# Few, so that errors are counted about as soon as answers are.
_MOST_REFUSED = 16
_QUEUE_FULL, _DEADLINE, _BUG = "queue_full", "deadline_exceeded", "internal_error"
# An overload has hit both versions if the baseline refuses anything from so long before until so long after.
_BEFORE_SECONDS, _AFTER_SECONDS = 5, 0.5
# The baseline has no backlog while it answers within this time.
_PROMPT_SECONDS = 0.25
# A replay that takes this many times as long as the baseline's is slower beyond noise.
_CLEARLY_SLOWER = 2


@dataclass(eq=False)
class Steps:
    """Finds the step that a request belongs to. Used on the event loop only."""

    registry: Registry
    router: Router
    metrics: Metrics
    kept: KeptRequests
    replayer: Replayer

    def __post_init__(self) -> None:
        self._by_model: dict[str, Step] = {}
        self.registry.observers.append(self._forget_ended)

    def _forget_ended(self, record: ModelRecord) -> None:
        if record.running_rollout is None:
            self._by_model.pop(record.name, None)

    def step_of(self, prediction: Prediction[Any]) -> "Step | None":
        """For a request whose version has been chosen. One that names a version or another alias has none."""
        state = self.registry.find(model := prediction.call.model)
        if state is None or state.tally is None or (rollout := state.record.rollout) is None:
            return None
        if prediction.call.version not in state.aliases[LIVE] or not self.router.names_live(prediction.model):
            return None
        if (step := self._by_model.get(model)) is None or step.tally is not state.tally:
            step = self._by_model[model] = Step(self, model, rollout, state.tally)
        return step


class Step:
    def __init__(self, steps: Steps, model: str, rollout: RolloutRecord, tally: Tally) -> None:
        self.tally = tally
        self._steps, self._model, self._rollout = steps, model, rollout
        self._has_shadow = rollout.shadow is not None
        self._meter = steps.metrics.meter(model, rollout.version).shadow
        self._baseline_statuses = steps.metrics.meter(model, rollout.baseline).statuses
        self._copies, self._refused = Copies(MOST_COPIES), Copies(_MOST_REFUSED)
        # The candidate's refusals that were not copied, by code. The next one that is tried stands for them too.
        self._untried = Counter[str]()
        self._logged = set[str]()
        self._worker: asyncio.Task[None] | None = None
        self._overloads, self._overloaded = self._baseline_statuses[503] + self._baseline_statuses[504], -math.inf
        self._baseline_seconds = 0.0

    def wants_inputs(self, version: int) -> bool:
        """Whether a request that this version is about to answer may be copied afterwards."""
        may_be_tried = version == self._rollout.version and self._refused.has_room
        return may_be_tried or (self._has_shadow and self._copies.has_room)

    def answered(self, predictions: Sequence[Prediction[Any]], has_inputs: bool = True) -> None:
        """Counts requests that one version has just answered."""
        first, now = predictions[0].call, time.perf_counter()
        is_candidate = first.version == self._rollout.version
        outcomes = self.tally.candidate if is_candidate else self.tally.baseline
        if not self._has_shadow:
            for prediction in predictions:
                outcomes.answered(now - prediction.call.started)
            if not is_candidate:
                self._baseline_seconds = now - first.started
                self._note_overloads()
            return
        # No caller's time can be compared, so the replays give the times.
        if is_candidate:
            outcomes.answered(None, len(predictions))
        if not first.is_turn:
            self._copy(predictions, has_inputs)

    def failed(self, prediction: Prediction[Any], error: Exception, has_inputs: bool) -> None:
        call, code = prediction.call, error.code if isinstance(error, ServiceError) else _BUG
        if isinstance(error, CallerGone) or call.is_gone():
            return
        is_candidate = call.version == self._rollout.version
        if call.is_turn:
            # No other version can take a turn. Both count their failed runs, and their rates are compared.
            # A shadow gets no turns, so there the baseline's would excuse its failures on other requests.
            if code in ("run_failed", "run_too_large", _BUG) and self._rollout.share:
                (self.tally.candidate if is_candidate else self.tally.baseline).failed()
        elif is_candidate:
            self.tally.unjudged += 1
            if has_inputs and self._refused.has_room:
                self._refused.add(prediction, code)
                self._wake()
            else:
                self._untried[code] += 1

    def _copy(self, predictions: Sequence[Prediction[Any]], has_inputs: bool) -> None:
        copied = 0
        while has_inputs and copied < len(predictions) and self._copies.has_room:
            self._copies.add(predictions[copied])
            copied += 1
        self.tally.waiting_copies += copied
        self._drop(len(predictions) - copied)
        self._wake()

    def _drop(self, count: int) -> None:
        self.tally.comparison.dropped += count
        self._meter.results["dropped"] += count

    def _blame(self, code: str, count: int = 1) -> None:
        self.tally.candidate.failed(count)
        if code not in self._logged:
            self._logged.add(code)
            logs.warning("only the candidate failed", model=self._model, version=self._rollout.version, code=code)

    def _note_overloads(self) -> None:
        # The meter also has the requests that were refused before they were parsed.
        if (count := self._baseline_statuses[503] + self._baseline_statuses[504]) != self._overloads:
            self._overloads, self._overloaded = count, time.perf_counter()

    def _wake(self) -> None:
        if self._worker is None and (self._copies or self._refused):
            # In a context of its own, so that nothing is added to the timeline of the request that woke it.
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())

    @property
    def _is_current(self) -> bool:
        state = self._steps.registry.find(self._model)
        return state is not None and state.tally is self.tally

    async def _work(self) -> None:
        try:
            while (self._copies or self._refused) and self._is_current:
                async with self._steps.replayer.permit():
                    copy = (self._refused or self._copies).take()
                    await (self._compare(copy) if copy.error is None else self._try(copy, copy.error))
                    self.tally.waiting_copies = len(self._copies)
        except Exception as error:
            logs.error("a replay failed", model=self._model, kind=type(error).__name__)
        finally:
            self._drop(len(self._copies))
            self._copies.clear()
            self._refused.clear()
            self._worker, self.tally.waiting_copies = None, 0

    async def _replay(self, copy: Copy, *versions: int, encodes: bool = False) -> list[Replay]:
        state = self._steps.registry.find(self._model)
        loaded = {n: each for n, each in state.loaded.items() if isinstance(each, OnnxServable)} if state else {}
        if not loaded.keys() >= set(versions):
            raise Dropped
        replays = [Replay(version, loaded[version], encodes) for version in versions]
        await self._steps.replayer.run(copy.prediction, replays)
        return replays

    async def _compare(self, copy: Copy) -> None:
        try:
            baseline, candidate = await self._replay(copy, self._rollout.baseline, self._rollout.version)
            if baseline.error or (candidate.error == _DEADLINE and not _is_well_in_time(baseline, copy)):
                raise Dropped
        except Dropped:
            self._drop(1)
            return
        if candidate.error:
            self._meter.results["failed"] += 1
            self.tally.baseline.answered(None)
            self._blame(candidate.error)
            is_notable = True
        else:
            found = await shadow.compare(baseline, candidate)
            shadow.count(found, self.tally.comparison, self._meter)
            self._meter.seconds.observe(candidate.seconds)
            self.tally.baseline.answered(baseline.seconds)
            self.tally.candidate.answered(candidate.seconds)
            # At a share of 1, this request was counted when its caller got the answer.
            self.tally.candidate.requests -= self._rollout.share == 1
            is_notable = found.disagrees
        if is_notable and baseline.servable.settings.keep_requests:
            self._steps.kept.offer(self._model, baseline.target, baseline.feeds, disagreed=True)

    async def _try(self, copy: Copy, code: str) -> None:
        """Counts a refusal of the candidate's, if the baseline answers that request."""
        try:
            if code in (_QUEUE_FULL, _DEADLINE):
                is_at_fault = await self._is_own_overload(copy)
            else:
                (baseline,) = await self._replay(copy, self._rollout.baseline, encodes=True)
                is_at_fault = baseline.error is None
        except Dropped:
            self._untried[code] += 1
            return
        count = 1 + self._untried.pop(code, 0)
        self.tally.unjudged -= count
        if is_at_fault:
            self._blame(code, count)

    async def _is_own_overload(self, copy: Copy) -> bool:
        await asyncio.sleep(max(0, copy.made + _AFTER_SECONDS - time.perf_counter()))
        self._note_overloads()
        if self._overloaded > copy.made - _BEFORE_SECONDS:
            return False
        baseline, candidate = await self._replay(copy, self._rollout.baseline, self._rollout.version)
        if baseline.error or not _is_well_in_time(baseline, copy):
            return False
        # With the smaller share, the baseline may be spared an overload that it would not have stood either.
        copes = self._rollout.share <= 0.5 and self._baseline_seconds < _PROMPT_SECONDS
        is_slower = candidate.error is not None or candidate.seconds > _CLEARLY_SLOWER * baseline.seconds
        return is_slower or (copes and copy.error == _QUEUE_FULL)


def _is_well_in_time(replay: Replay, copy: Copy) -> bool:
    return _CLEARLY_SLOWER * replay.seconds < replay.servable.deadline(0, copy.prediction.timeout_ms)
