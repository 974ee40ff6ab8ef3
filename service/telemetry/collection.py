"""The meters and gauges of one worker."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection

from service.core.counters import UNATTRIBUTED, Readings, RolloutEnd, VersionMeter
from service.runtime.session import Runtime
from service.telemetry.rollout_record import Rollout


class Metrics:
    def __init__(self, runtime: Runtime, started: float | None = None, as_triton: bool = False) -> None:
        self._as_triton = as_triton
        self.unattributed = VersionMeter()
        self._runtime = runtime
        self._started = started or time.time()
        self._meters = defaultdict[str, defaultdict[int, VersionMeter]](lambda: defaultdict(VersionMeter))
        self._versions: dict[str, Collection[int]] = {}
        self._rollouts: dict[str, Rollout] = {}
        self._rollout_ends: set[RolloutEnd] = set()
        self._gauges: dict[str, tuple[str, Callable[[], float], bool]] = {}

    def meter(self, model: str, version: int) -> VersionMeter:
        return self._meters[model][version]

    def retain(self, model: str, versions: Collection[int]) -> None:
        meters, self._versions[model] = self._meters[model], frozenset(versions)
        for version in [version for version in meters if version not in versions]:
            del meters[version]
        if not meters:
            del self._meters[model]
        if not versions:
            del self._versions[model]
            self._rollouts.pop(model, None)

    def note_rollout(self, model: str, latest: Rollout | None) -> None:
        if latest is None:
            self._rollouts.pop(model, None)
            return
        self._rollouts[model] = latest
        # An end from before the server's start would look like a new one after each restart.
        if latest.state != "running" and latest.since >= self._started:
            self._rollout_ends.add(RolloutEnd(model, latest.id, latest.state))

    def add_gauge(self, name: str, meaning: str, read: Callable[[], float], adds_up: bool = True) -> None:
        """Registers a gauge. With `adds_up` it is summed over workers, and otherwise any one worker's value is used."""
        self._gauges[f"ortserve_{name}"] = (meaning, read, adds_up)

    def read(self) -> Readings:
        # Imported late, so that the first prediction does not wait for prometheus_client.
        from service.telemetry.exposition import process_gauges

        readings = Readings(cpu_seconds=time.process_time(), rollout_ends=self._rollout_ends.copy())
        readings.meters[UNATTRIBUTED].add(self.unattributed)
        for model, meters in self._meters.items():
            for version, meter in meters.items():
                readings.meters[model, version].add(meter)
        readings.gauges.update((name, read()) for name, (_, read, adds_up) in self._gauges.items() if adds_up)
        readings.gauges.update(process_gauges())
        return readings

    def render(self, readings: Readings) -> bytes:
        """Renders the readings of one worker or of all. It may run on any thread."""
        from service.telemetry.exposition import render

        meters = [
            ([model, str(version)], meter)
            for (model, version), meter in readings.meters.items()
            # A worker that has ended leaves counts of versions that may be deleted since.
            if version in self._versions.get(model, ())
        ]
        gauges = [
            (name, meaning, readings.gauges[name] if adds_up else read())
            for name, (meaning, read, adds_up) in self._gauges.items()
        ]
        return render(readings, meters, gauges, self._rollouts.copy(), self._runtime, self._started, self._as_triton)
