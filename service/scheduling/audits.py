"""Runs a few merged requests again alone, since the proofs rest on probes and on what is known of each operator."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from service.core.settings import Settings
from service.core.tensors import Value
from service.runtime.agreement import first_disagreement, tolerances
from service.runtime.devices import CPU
from service.schemas.analysis import Analysis

# The share of a version's run time that audits may use. The first audit is free, so this is a little under 1%.
AUDIT_SHARE = 0.009


class Audit(NamedTuple):
    seconds: float
    # Why the merged answer was wrong, if it was.
    mismatch: str | None


class Auditor:
    """`earn` and `settle` are for the event loop, and the rest for any thread."""

    def __init__(self, analysis: Analysis, settings: Settings, share: float) -> None:
        names, in_float16 = analysis.signature.output_names, analysis.float16_outputs
        self._on_cpu = tolerances(names, in_float16)
        # Both answers may be the tolerance away from the CPU's.
        on_gpu = tolerances(names, in_float16, on_gpu=True, reduced_precision=settings.precision != "exact")
        self._on_gpu = {name: 2 * each for name, each in on_gpu.items()}
        self._share = share
        self._credit = 0.0
        self._is_auditing = not share

    def earn(self, seconds: float) -> None:
        self._credit += self._share * seconds

    def choose(self, requests: int) -> int | None:
        """Returns the index of the request to audit, if an audit is due. The caller must then call `settle`."""
        if self._credit < 0 or self._is_auditing:
            return None
        self._is_auditing = True
        return random.randrange(requests)

    def settle(self, audit: Audit | None) -> None:
        # Credit saved while nothing merged is dropped, since it would pay for a burst of audits.
        self._credit = min(0, self._credit - (audit.seconds if audit else 0))
        self._is_auditing = False

    def judge(self, names: Sequence[str], alone: Sequence[Value], merged: Sequence[Value], device: str) -> str | None:
        output = first_disagreement(names, alone, merged, self._on_cpu if device == CPU else self._on_gpu)
        return output and f"the output {output[-80:]!r} of a merged request differs from its answer alone"
