"""The batch policy on machines that cannot be had here, with a simulated clock, callers and runs."""

import heapq
import math
import random
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

from service.core.counters import VersionMeter
from service.scheduling import tuning
from service.scheduling.cost import CostFit, Returns
from service.scheduling.policy import BatchLimits, next_batch
from service.scheduling.queue import Job, Queue

SECONDS, WARM_UP = 1, 0.4
# A run that spreads over n cores is n ** SCALING times as fast.
SCALING = 0.8
# So many cores that read weights use up the memory's bandwidth.
BANDWIDTH_CORES = 8


class Model(NamedTuple):
    """Seconds on one core, or on one card."""

    weights: float
    per_row: float
    # What the event loop takes to parse one request, and again to encode it.
    codec: float


class Fixed(NamedTuple):
    """Settings that someone might tune by hand."""

    rows: int
    wait_ms: float
    is_wide: bool


@dataclass
class Run:
    jobs: list
    is_wide: bool
    started: float
    left: float = 1


class Simulation:
    def __init__(self, model, slots, on_cpu=True, fixed=None):
        self._model, self._slots, self._on_cpu, self._fixed = model, slots, on_cpu, fixed
        self._queue, self._fit, self._returns = Queue(VersionMeter()), CostFit(), Returns()
        self._runs, self._arrivals, self._now, self._loop_free = [], [], 0.0, 0.0
        self._random = random.Random(0)
        self.latencies, self.batches = [], []

    def closed_loop(self, callers):
        """Requests a second, from callers that each wait for an answer."""
        self._arrivals = sorted(self._random.uniform(0, 0.01) for _ in range(callers))
        self._simulate(callers_return=True)
        return callers / mean(self.latencies)

    def open_loop(self, rate):
        """The mean latency of requests that come at random, whatever the server does."""
        self._arrivals = sorted(self._random.uniform(0, SECONDS) for _ in range(int(rate * SECONDS)))
        self._simulate(callers_return=False)
        return mean(self.latencies)

    def _simulate(self, callers_return):
        while self._now < SECONDS:
            is_waiting = self._dispatch()
            durations = list(map(self._duration, self._runs))
            ends = [run.left * duration for run, duration in zip(self._runs, durations, strict=True)]
            step = min([*ends, 0.001 if is_waiting else 1, *(at - self._now for at in self._arrivals[:1])])
            self._now += step
            for run, duration in zip(list(self._runs), durations, strict=True):
                run.left -= step / duration
                if run.left < 1e-9:
                    self._end(run, callers_return)
            while self._arrivals and self._arrivals[0] <= self._now + 1e-12:
                arrived = heapq.heappop(self._arrivals)
                assert self._queue.add(Job({}, (), 1, "all", 1, True, 1, False, arrived, math.inf, bool, None), 10**6)
                self._returns.arrived(self._now)

    def _duration(self, run):
        model, rows = self._model, len(run.jobs)
        if not self._on_cpu:
            return model.weights + rows * model.per_row
        wide = sum(each.is_wide for each in self._runs)
        cores = max(1, (self._slots - len(self._runs) + wide) / wide) if run.is_wide else 1
        bandwidth = min(cores**SCALING, BANDWIDTH_CORES / len(self._runs))
        # Runs that share a session's threads also wait for each other's.
        crowding = 1.25 if run.is_wide and len(self._runs) > self._slots / 2 else 1
        return crowding * (model.weights / bandwidth + rows * model.per_row / cores**SCALING)

    def _end(self, run, callers_return):
        cores = self._slots / len(self._runs) if self._on_cpu and run.is_wide else 1
        self._runs.remove(run)
        self._fit.observe(len(run.jobs), self._now - run.started, cores)
        self._returns.answered(len(run.jobs), self._now)
        # The event loop encodes all the answers, and only then reads the next requests.
        self._loop_free = max(self._loop_free, self._now) + len(run.jobs) * self._model.codec
        for job in run.jobs:
            self._loop_free += self._model.codec
            if callers_return:
                heapq.heappush(self._arrivals, self._loop_free)
            if self._now > WARM_UP:
                self.latencies.append(self._loop_free - job.arrived)
        self.batches.append(len(run.jobs))

    def _dispatch(self):
        """Returns whether requests are held back."""
        queue, expected = self._queue, self._returns.expected(self._now)
        while queue and len(self._runs) < self._slots:
            if not (pieces := next_batch(queue, self._limits(expected))):
                return True
            for piece in pieces:
                queue.take(piece)
            is_busy = tuning.is_busy(self._slots, len(self._runs) + 1, len(pieces), queue.rows + expected)
            is_wide = self._fixed.is_wide if self._fixed else not is_busy
            self._runs.append(Run([piece.job for piece in pieces], is_wide, self._now))
        return False

    def _limits(self, expected):
        if self._fixed:
            return BatchLimits(self._fixed.rows, arrived_by=self._now - self._fixed.wait_ms / 1000 + 1e-12)
        runs = self._runs
        is_filled = self._on_cpu and any(run.is_wide for run in runs)
        rows = sum(len(run.jobs) for run in runs)
        callers = expected, self._returns.gap, self._returns.come_in_bursts
        load = tuning.Load(self._on_cpu, self._slots, len(runs), rows, is_filled, True, *callers)
        return tuning.batch_limits(self._queue, load, self._fit.cost, 64, "auto", False, self._now)
