"""Changes what this process knows of each model: its record, its loaded versions and its failures. Nothing waits."""

import math
import time
from dataclasses import dataclass

from service.catalog.loader import Loader
from service.catalog.opener import Opened, Opener
from service.core import logs
from service.core.errors import Conflict, ServiceError
from service.core.names import LIVE
from service.core.tally import Tally
from service.models.onnx import OnnxServable
from service.models.registry import FailedRevision, ModelState, Registry, triton_config_of
from service.models.servable import Servable
from service.store.records import ModelRecord
from service.store.store import is_damage
from service.telemetry.collection import Metrics

# For this long, a version that failed to load answers with the same error without another try.
RETRY_SECONDS = 10


@dataclass(eq=False)
class States:
    _registry: Registry
    _opener: Opener
    _loader: Loader
    _metrics: Metrics
    _idle_seconds: float

    def publish(self, record: ModelRecord, opened: dict[int, Opened]) -> None:
        """Makes the record take effect, with these versions and those that are loaded and still fit it."""
        previous = self._registry.find(record.name)
        state = ModelState(record, frozenset(record.versions), self._opener.settings(record).timeout_ms)
        state.tally = _tally(record, previous)
        if record.unloaded:
            opened = {}
        for number in () if record.unloaded else record.versions:
            if number in opened:
                state.loaded[number] = self._opener.servable(record, number, opened[number])
            elif (servable := self._opener.carried_over(record, number)) is not None:
                state.loaded[number] = servable
            elif previous is not None and number in previous.failures:
                state.failures[number] = previous.failures[number]
        for number in opened.keys() - record.aliased:
            state.loaded[number].last_pinned = time.perf_counter()
        for number, servable in state.loaded.items():
            servable.triton_config = state.triton_config(number)
        self._unload_idle(state)
        self._registry.put(state)
        if opened:
            self._loader.make_room(record.name, spared=opened.keys())
        if previous is not None:
            self.set_refusal(previous, None)
        self.retry_failed(record.name)
        self._metrics.retain(record.name, record.versions)

    def add(self, state: ModelState, record: ModelRecord, number: int, opened: Opened) -> Servable:
        state.failures.pop(number, None)
        state.loaded[number] = servable = self._opener.servable(record, number, opened)
        servable.triton_config = triton_config_of(record, number)
        self._loader.make_room(record.name, spared=[number])
        return servable

    def unload(self, name: str, number: int) -> None:
        """Unloads a version. Its next use loads it again, or reports why it cannot."""
        if self._registry.unload(name, number):
            logs.info("version unloaded", model=name, version=number)

    def unload_idle(self) -> None:
        for state in self._registry:
            self._unload_idle(state)

    def fail(self, state: ModelState, number: int, error: ServiceError) -> None:
        error = self._registry.with_usable_remedy(state.name, error)
        logs.error("version cannot be loaded", model=state.name, version=number, reason=error.message)
        if number not in state.loaded:
            state.failures[number] = (error, time.monotonic())

    def refusal(self, name: str) -> FailedRevision | None:
        return state.refusal if (state := self._registry.find(name)) else None

    def set_refusal(self, state: ModelState, refusal: FailedRevision | None) -> None:
        for each, is_stale in ((state.refusal, 0), (refusal, 1)):
            for number in each.stale if each else ():
                self._metrics.meter(state.name, number).stale = is_stale
        state.refusal = refusal

    def why_stale(self, name: str) -> str | None:
        """Why this process goes on serving the model as it was before a change in the store."""
        return refusal.error.message if (refusal := self.refusal(name)) else None

    def retry_failed(self, name: str) -> None:
        """Lets the next use try again at once, since the cause may have been mended."""
        if (state := self._registry.find(name)) is not None:
            state.failures = {number: (error, -math.inf) for number, (error, _) in state.failures.items()}
            state.refusal = state.refusal and state.refusal._replace(when=-math.inf)

    def due_for_retry(self) -> set[str]:
        """Returns the models whose failed loads are worth retrying now. A damaged file is not."""
        failures = [(each.name, each.refusal.error, each.refusal.when) for each in self._registry if each.refusal]
        for each in self._registry:
            if each.failures:
                failures += [(each.name, *each.failures[n]) for n in each.aliased & each.failures.keys()]
        return {name for name, error, when in failures if is_due(when) and not is_damage(error)}

    def live_problems(self) -> list[str]:
        """The faults of this process or machine, for which another replica should get the traffic."""
        problems = []
        for state in self._registry:
            if state.refusal and isinstance(state.refusal.error, Conflict):
                problems.append(f"{state.name}: {state.refusal.error.message}")
            for number in state.aliases[LIVE]:
                servable, failure = state.loaded.get(number), state.failures.get(number)
                # A damaged file or a faulty model.py fails on every replica alike, and taking all out helps nobody.
                if isinstance(servable, OnnxServable) and servable.failure is not None:
                    problems.append(f"{state.name}:{number}: {servable.failure}")
                elif servable is None and failure is not None and isinstance(failure[0], Conflict):
                    problems.append(f"{state.name}:{number}: {failure[0].message}")
        return problems

    def _unload_idle(self, state: ModelState) -> None:
        """Unloads the versions that no alias names and that nobody has lately requested by number."""
        for number in state.loaded.keys() - state.aliased:
            if time.perf_counter() - state.loaded[number].last_pinned > self._idle_seconds:
                del state.loaded[number]
                logs.info("version unloaded", model=state.name, version=number)


def is_due(failed: float) -> bool:
    return time.monotonic() - failed > RETRY_SECONDS


def _tally(record: ModelRecord, previous: ModelState | None) -> Tally | None:
    """Each step of a rollout gets a new tally, which it keeps through other changes to the model."""
    if (rollout := record.running_rollout) is None:
        return None
    return previous.tally if previous and previous.record.running_rollout == rollout else Tally()
