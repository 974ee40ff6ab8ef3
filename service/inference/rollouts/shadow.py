"""Counts what the two replays of a copy showed."""

import asyncio

from service.codecs.limits import output_bytes
from service.core.counters import ShadowMeter
from service.core.tally import ShadowComparison
from service.inference.rollouts.replay import Replay
from service.models.tasks.task import Task
from service.models.tasks.text import COUNTS
from service.runtime.agreement import Change, change, tolerances

# Larger answers are compared on a thread.
_QUICK_BYTES = 2**12


async def compare(baseline: Replay, candidate: Replay) -> Change:
    expected, both = baseline.outputs, (baseline.servable, candidate.servable)
    in_float16 = {name for each in both for name in each.analysis.float16_outputs}
    if isinstance(baseline.target, Task):
        # Another tokenizer may count other tokens and give the same answer.
        expected = {name: value for name, value in expected.items() if all(name != spec.name for spec in COUNTS)}
        in_float16 = set(expected if in_float16 else ())
    on_gpus = [each for each in both if not each.pool.on_cpu]
    is_reduced = any(each.settings.precision != "exact" for each in on_gpus)
    allowed = tolerances(expected, in_float16, on_gpu=bool(on_gpus), reduced_precision=is_reduced)
    if sum(map(output_bytes, [*expected.values(), *candidate.outputs.values()])) > _QUICK_BYTES:
        return await asyncio.to_thread(change, expected, candidate.outputs, allowed)
    return change(expected, candidate.outputs, allowed)


def count(found: Change, comparison: ShadowComparison, meter: ShadowMeter) -> None:
    comparison.add(ShadowComparison(1, found.disagrees, found.changes_label, found.has_new_nan, found.max_abs_diff))
    meter.results["disagreed" if found.disagrees else "agreed"] += 1
    meter.changed_labels += found.changes_label
    meter.new_nans += found.has_new_nan
