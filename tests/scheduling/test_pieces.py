"""A quick model's large request, whose pieces hold several runs."""

import asyncio
import time

import numpy as np
import onnx
import pytest

from service.core.counters import VersionMeter
from service.inference.timings import Timings
from service.scheduling import tuning
from service.scheduling.cost import Cost
from service.scheduling.planning import Plan
from service.scheduling.timeline import Timeline, current_timeline
from tests.scheduling.merged import Merged
from tests.support.models import onnx_text

LOOKUP = onnx_text("g (int64[N] at) => (float[N] y) <float[3] t = {10, 20, 30}> { y = Gather (t, at) }")


@pytest.mark.parametrize(
    ("rows", "cost", "runs"),
    [(10**6, Cost(), 1), (10**6, Cost(0.001, 1e-5), 2), (10**6, Cost(0, 1e-3), 0), (2400, Cost(0, 1e-9), 3)],
    ids=["unmeasured", "quick", "slow", "shared by the slots"],
)
def test_a_piece_is_short_and_leaves_work_for_each_slot(rows, cost, runs):
    assert tuning.runs_in_a_piece(Plan(rows, None, 100, True), cost, slots=2) == runs


def test_no_run_of_a_piece_is_over_max_batch_rows(tmp_path, monkeypatch):
    async def scenario():
        merged = Merged(tmp_path, onnx.parser.parse_model(LOOKUP), max_batch_rows=8)
        at = np.random.default_rng(0).integers(3, size=99)
        current_timeline.set(timeline := Timeline())
        await merged.runs_for([{"at": at}])
        assert (runs, len(timeline.runs)) == ([8] * 12 + [3], 3)
        work = merged.meter.work
        assert (work.batches, work.batches_by_rows, work.requests, work.rows) == (13, {8: 12, 3: 1}, 1, 99)
        assert Timings.of(0, time.perf_counter(), timeline, None).fields()["runs"] == 13
        # A failure in a piece's last run fails its request, and no other.
        await merged.runs_for([{"at": np.where(np.arange(99) == 39, 7, at)}, {"at": at[:3]}, {"at": at}])

    runs = []
    monkeypatch.setattr(VersionMeter, "ran", lambda _, device, rows, seconds: runs.append(rows))
    monkeypatch.setattr(tuning, "runs_in_a_piece", lambda *_: 5)
    asyncio.run(scenario())
