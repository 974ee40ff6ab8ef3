"""Answers one batch on one slot, whatever goes wrong. It may run on any thread, and shares no state."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from service.core.errors import Invalid, ServiceError, TooLarge, Unavailable
from service.core.tensors import Feeds, Value
from service.runtime.agreement import has_nan
from service.runtime.devices import CPU
from service.runtime.padding import length_of, pad, unpad
from service.runtime.session import Cancellation, Fault, Session, SessionError
from service.scheduling import rows as row_ops
from service.scheduling.audits import Audit, Auditor
from service.scheduling.pool import Fallback
from service.scheduling.timeline import Run
from service.schemas.analysis import Padding


@dataclass(slots=True)
class Answer:
    outputs: list[Value]
    devices: tuple[str, ...]
    fallback: Fallback | None = None
    # Only for an inline batch. A queued request's runs are in its timeline.
    run: Run | None = None
    # Only for a Python model: the outputs' names in the order of its response, which Triton's replies keep.
    order: tuple[str, ...] = ()
    # Only for an ensemble. It gives an output's labels, which come from the versions that answered.
    labels: Callable[[str], Sequence[str]] | None = None


@dataclass(frozen=True)
class Rules:
    """What a version allows an execution to do."""

    # The axis of the rows in each input that has them, and in each output where it is not the first.
    row_inputs: dict[str, int]
    output_axes: dict[str, int]
    cpu: Session
    gpu_only: bool
    padding: Padding | None
    auditor: Auditor

    def axes_of(self, outputs: Sequence[str]) -> list[int]:
        return [self.output_axes.get(name, 0) for name in outputs]


def join_answers(parts: Sequence[Answer], axes: Sequence[int]) -> Answer | ServiceError:
    try:
        outputs = row_ops.join([part.outputs for part in parts], axes)
    except row_ops.RowsMismatch:
        return Invalid("run_failed", "the rows' outputs differ in shape and cannot be joined; send one row a call")
    devices = tuple(sorted({device for part in parts for device in part.devices}))
    return Answer(outputs, devices, next((part.fallback for part in parts if part.fallback), None))


def device_unavailable(reason: str) -> Unavailable:
    return Unavailable("device_unavailable", f"{reason}; try again, or set `device` to auto")


@dataclass(eq=False, slots=True)
class Execution:
    slot: Session
    # The slot's own session, or the pool's single-threaded one. An audit uses the slot's, and so compares the two.
    session: Session
    _rules: Rules
    _outputs: Sequence[str]
    _divisible: bool
    # A piece with more rows is answered in several runs.
    _most_rows: int
    cancellation: Cancellation | None
    # The index of the request to run again alone, and the result of that audit.
    audited: int | None
    audit: Audit | None = None
    # The session whose answer failed the audit.
    suspect: Session | None = None
    # Each run's device, rows and seconds. All exclude audits, and `cpu_seconds` also the wait for the GIL.
    runs: list[tuple[str, int, float]] = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0
    # An error after which the slot's device is unusable.
    fatal: SessionError | None = None
    # Remembered so that the halves of a failed batch do not each wait for a busy device again.
    _busy: SessionError | None = None

    def answer(self, requests: Sequence[Feeds], sizes: Sequence[int]) -> Sequence[Answer | ServiceError]:
        if len(requests) == 1:
            answer = self._alone(requests[0], sizes[0])
            is_audited = self.audited is not None and self.audit is None and self.session is not self.slot
            if is_audited and type(answer) is Answer and not self._passes_audit(requests[0], answer.outputs):
                answer = self._alone(requests[0], sizes[0])
            return [answer]
        padding = self._rules.padding
        lengths = [length_of(feeds, padding) for feeds in requests] if padding else []
        longest = max(lengths, default=0)
        even = [pad(feeds, padding, longest) for feeds in requests] if padding else requests
        merged = row_ops.stack(even, self._rules.row_inputs)
        try:
            devices = (self.slot.device,)
            outputs = self._run(self.session, merged, sum(sizes))
            parts = row_ops.unstack(outputs, self._rules.axes_of(self._outputs), sizes)
            if padding and min(lengths) < longest:
                parts = [
                    _trim(part, self._outputs, padding, longest, length)
                    for part, length in zip(parts, lengths, strict=True)
                ]
        except (SessionError, row_ops.RowsMismatch):
            pass
        else:
            if self.audited is not None and self.audit is None:
                chosen = self.audited % len(requests)
                if not self._passes_audit(requests[chosen], parts[chosen]):
                    return list(map(self._alone, requests, sizes))
            return [Answer(part, devices) for part in parts]
        # Halving finds the failing request in few runs, and also helps when memory ran out.
        half = len(requests) // 2
        return [*self.answer(requests[:half], sizes[:half]), *self.answer(requests[half:], sizes[half:])]

    def answer_stacked(self, feeds: Feeds, rows: int, sizes: Sequence[int]) -> list[Value] | None:
        """Runs stacked requests with these row counts, or one request if `sizes` is empty. None if anything fails."""
        try:
            outputs = self._run(self.session, feeds, rows)
            if sizes:
                row_ops.require_rows(outputs, [0] * len(outputs), rows)
        except (SessionError, row_ops.RowsMismatch):
            return None
        if self.audited is None:
            return outputs
        own = slice(start := sum(sizes[: self.audited]), start + sizes[self.audited])
        has_passed = self._passes_audit({n: v[own] for n, v in feeds.items()}, [each[own] for each in outputs])
        return outputs if has_passed else None

    def _passes_audit(self, feeds: Feeds, merged: list[Value]) -> bool:
        """Whether a request gives alone what it gave in a batch."""
        started, counted = time.perf_counter(), (self.runs.copy(), self.seconds, self.cpu_seconds)
        try:
            alone = self._run(self.slot, feeds, 0)
            mismatch = self._rules.auditor.judge(self._outputs, alone, merged, self.slot.device)
        except SessionError as error:
            is_cancelled = self.cancellation is not None and self.cancellation.requested
            if is_cancelled or error.fault is not Fault.MODEL or self.slot.device != CPU:
                return True
            mismatch = "a request that fails alone was answered when merged"
        finally:
            self.runs, self.seconds, self.cpu_seconds = counted
        self.audit = Audit(time.perf_counter() - started, mismatch)
        if mismatch is not None:
            self.suspect, self.session = self.session, self.slot
        return mismatch is None

    def _alone(self, feeds: Feeds, rows: int) -> Answer | ServiceError:
        if rows > self._most_rows and self._divisible:
            return self._in_parts(feeds, rows, self._most_rows)
        try:
            return Answer(self._run(self.session, feeds, rows), (self.slot.device,))
        except SessionError as error:
            if error.fault is Fault.OUT_OF_MEMORY and rows > 1 and self._divisible:
                return self._in_parts(feeds, rows, (rows + 1) // 2)
            return _run_failed(error) if self.slot.device == CPU else self._after_gpu_failure(feeds, rows, error)

    def _in_parts(self, feeds: Feeds, rows: int, step: int) -> Answer | ServiceError:
        parts = []
        for start, stop in pairwise((*range(0, rows, step), rows)):
            part = self._alone(row_ops.cut(feeds, self._rules.row_inputs, start, stop), stop - start)
            if isinstance(part, ServiceError):
                return part
            parts.append(part)
        return join_answers(parts, self._rules.axes_of(self._outputs))

    def _after_gpu_failure(self, feeds: Feeds, rows: int, error: SessionError) -> Answer | ServiceError:
        reason = f"the run failed on {self.slot.device} ({error})"
        if self._rules.gpu_only and error.fault is not Fault.MODEL:
            return device_unavailable(reason)
        # The CPU's result is the right one, be it an answer or a refusal.
        result = self._on_cpu(feeds, rows)
        if isinstance(result, ServiceError):
            return result
        if self._rules.gpu_only:
            return device_unavailable(reason)
        result.fallback = Fallback("run_failed" if error.fault is Fault.MODEL else error.fault.value, reason)
        return result

    def _on_cpu(self, feeds: Feeds, rows: int) -> Answer | ServiceError:
        try:
            return Answer(self._run(self._rules.cpu, feeds, rows), (CPU,))
        except SessionError as error:
            return _run_failed(error)

    def _run(self, session: Session, feeds: Feeds, rows: int) -> list[Value]:
        if self.cancellation is not None and self.cancellation.requested:
            raise SessionError(Fault.MODEL, "no caller is waiting")
        if session is self.slot and (lasting := self.fatal or self._busy) is not None:
            raise lasting
        started, spent = time.perf_counter(), time.thread_time()
        try:
            return session.run(self._outputs, feeds, self.cancellation)
        except SessionError as error:
            if error.fault in (Fault.DEVICE_LOST, Fault.STICKY_ERROR):
                self.fatal = error
            elif error.fault is Fault.BUSY:
                self._busy = error
            raise
        finally:
            self.cpu_seconds += time.thread_time() - spent
            self.runs.append((session.device, rows, seconds := time.perf_counter() - started))
            self.seconds += seconds


def _run_failed(error: SessionError) -> ServiceError:
    if error.fault is Fault.OUT_OF_MEMORY:
        return TooLarge(
            "run_too_large",
            "the model runs out of memory on these inputs; send smaller ones, or raise max_run_memory_mb "
            "and any memory limit of the container",
        )
    return Invalid("run_failed", f"the model fails on these inputs ({error}); check their values and shapes")


def _trim(outputs: Sequence[Value], names: Sequence[str], padding: Padding, padded: int, length: int) -> list[Value]:
    """Cuts the padding off the outputs. Raises RowsMismatch if the request must run again without padding."""
    trimmed = list(outputs)
    for index, name in enumerate(names):
        if axes := padding.outputs.get(name):
            if any(outputs[index].shape[axis] != padded for axis in axes):
                raise row_ops.RowsMismatch
            trimmed[index] = unpad(outputs[index], axes, length)
    # The bounds on the padding rest partly on probes. Had it overflowed, zero times infinity would be NaN.
    if length < padded and has_nan(trimmed):
        raise row_ops.RowsMismatch
    return trimmed
