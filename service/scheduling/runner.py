"""Starts and ends a version's executions, and acts on what they show: their cost, failed audits and lost devices."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from service.core import logs
from service.core.counters import VersionMeter
from service.core.settings import Settings
from service.runtime.session import Cancellation, Fault, Session, SessionError
from service.scheduling.audits import AUDIT_SHARE, Auditor
from service.scheduling.cost import CostFit, ShortRuns
from service.scheduling.execution import Execution, Rules
from service.scheduling.planning import Planner
from service.scheduling.pool import Fallback, Pool
from service.schemas.analysis import Analysis, Shapes

# They start only as slots need them. Tens of thousands would exhaust the host's limit for all processes.
_MOST_THREADS = 1024


class MergeChecks(Protocol):
    async def prove_shapes(
        self, model: str, version: int, analysis: Analysis, shapes: list[Shapes]
    ) -> list[bool] | None:
        """For each combination of shapes, whether its requests may share a run."""

    def stop_merging(self, model: str, version: int) -> None:
        """Turns merging off for the version in every other process too."""


@dataclass
class Resources:
    # Called when a provider can no longer work in this process.
    on_poisoned: Callable[[], None]
    max_queue_wait_s: float = math.inf
    max_output_bytes: float = math.inf
    audit_share: float = AUDIT_SHARE
    merge_checks: MergeChecks | None = None
    # When any version last ran on the event loop, by time.perf_counter.
    last_inline_run: float = -math.inf
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_MOST_THREADS, "run"))


@dataclass(eq=False)
class Runner:
    """Every `begin` is followed by an `end`. Threads may `begin`, and the rest is for the event loop."""

    _model: str
    _version: int
    analysis: Analysis
    pool: Pool
    # The queue's limits in them may be replaced at any time. The others are read only once.
    settings: Settings
    meter: VersionMeter
    resources: Resources

    def __post_init__(self) -> None:
        self.owner = self._model, self._version
        analysis, pool, checks = self.analysis, self.pool, self.resources.merge_checks
        prover = partial(checks.prove_shapes, self._model, self._version, analysis) if checks else None
        self.planner = plan = Planner(analysis, self.settings, prover)
        self.short_runs, self.fit = ShortRuns(analysis.steady_cost), CostFit()
        # With batching forced, the user has accepted that merged answers may differ, so nothing is audited.
        share = self.resources.audit_share if self.settings.batching == "auto" else 0
        self._auditor = Auditor(analysis, self.settings, share)
        self.rules = Rules(plan.row_inputs, plan.output_axes, pool.cpu, pool.gpu_only, plan.padding, self._auditor)
        if pool.fallback is not None:
            self.report_fallback(pool.fallback)

    def begin(
        self,
        slot: Session,
        session: Session,
        outputs: tuple[str, ...],
        requests: int,
        divisible: bool,
        cancellation: Cancellation | None = None,
    ) -> Execution:
        audited = self._auditor.choose(requests) if requests > 1 or session is not slot else None
        most_rows = self.settings.max_batch_rows
        return Execution(slot, session, self.rules, outputs, divisible, most_rows, cancellation, audited)

    def end(self, execution: Execution, size: int, has_answered: bool) -> None:
        """`size` is the batch's `input_size`."""
        if execution.fatal is not None:
            self.lose_device(execution.slot.device, execution.fatal)
        for run in execution.runs:
            self.meter.ran(*run)
        self._auditor.earn(execution.seconds)
        if execution.audited is not None:
            self._settle_audit(execution)
        if self.pool.on_cpu:
            self.short_runs.observe(size, execution.cpu_seconds, has_answered)

    def report_fallback(self, fallback: Fallback) -> None:
        self.meter.fallbacks[fallback.kind] += 1
        reason = fallback.public_reason
        logs.warning("using the CPU", model=self._model, version=self._version, cause=fallback.kind, reason=reason)

    def _settle_audit(self, execution: Execution) -> None:
        if execution.suspect not in (None, execution.slot):
            # If merging is at fault and not the threads, the next audit will show that.
            self._auditor.settle(None)
            self.pool.single_threaded.forbid()
            reason = "the model's answer depends on the number of threads"
            logs.warning("no second session", model=self._model, version=self._version, reason=reason)
            return
        self._auditor.settle(audit := execution.audit)
        if audit is None:
            return
        self.meter.audits["mismatch" if audit.mismatch else "ok"] += 1
        if audit.mismatch and self.planner.merges:
            device = execution.slot.device
            logs.error(
                "merging stopped", model=self._model, version=self._version, device=device, reason=audit.mismatch
            )
            self.planner.stop_merging()
            if self.resources.merge_checks is not None:
                self.resources.merge_checks.stop_merging(self._model, self._version)

    def lose_device(self, device: str, error: SessionError) -> None:
        logs.error("device lost", model=self._model, version=self._version, device=device, reason=str(error))
        fallback = Fallback(error.fault.value, f"{device} failed ({error})")
        for lost in self.pool.devices if error.fault is Fault.STICKY_ERROR else [device]:
            self.pool.lose(lost, fallback)
        self.fit = CostFit()
        if error.fault is Fault.STICKY_ERROR:
            self.resources.on_poisoned()
