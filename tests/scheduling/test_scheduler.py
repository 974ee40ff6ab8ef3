"""The scheduler's rules, on a real session that the test can hold at a gate."""

import asyncio
import gc
import threading
import time
import weakref

import numpy as np
import pytest

from service.core.counters import VersionMeter
from service.core.errors import CallerGone, DeadlinePassed, Invalid, Unavailable
from service.core.settings import Settings
from service.runtime.ort_runtime import OrtRuntime
from service.scheduling.cost import Cost
from service.scheduling.pool import Pool
from service.scheduling.runner import Resources, Runner
from service.scheduling.scheduler import Scheduler
from tests.graph.analysis.validating import validate
from tests.support.models import parse
from tests.support.server import wait_until

SCALED = "g (float[N,W] x, float t) => (float[N,W] y) { y = Mul (x, t) }"


class Gated:
    """Records each run, and holds it while the gate is shut."""

    device = "cpu"

    def __init__(self, session):
        self._session = session
        self.gate = threading.Event()
        self.gate.set()
        self.shapes = []
        self.threads = []

    def run(self, outputs, feeds, cancellation=None):
        self.shapes.append(feeds["x"].shape)
        self.threads.append(threading.current_thread())
        assert self.gate.wait(60)
        return self._session.run(outputs, feeds, cancellation)


class Rig:
    def __init__(self, folder, graph=SCALED, max_queue_wait_s=10, slots=1, **settings):
        analysis, file = validate(folder, parse(graph))
        self.session, self.meter = Gated(OrtRuntime().open_cpu(file, 1)), VersionMeter()
        resources = Resources(on_poisoned=pytest.fail, audit_share=0, max_queue_wait_s=max_queue_wait_s)
        pool = Pool([self.session] * slots)
        self.runner = Runner("m", 1, analysis, pool, Settings(**settings), self.meter, resources)
        self.scheduler = Scheduler(self.runner)

    def submit(self, x, t=2, timeout_ms=None, is_gone=bool):
        feeds = {"x": np.array(x, np.float32), "t": np.array(t, np.float32)}
        return self.scheduler.submit(feeds, ("y",), time.perf_counter() + (timeout_ms or 60_000) / 1000, is_gone)

    async def occupy(self):
        """Keeps the only slot busy until `release`."""
        self.session.gate.clear()
        self._first = self.submit([[0]])
        while not self.session.shapes:
            await asyncio.sleep(0)
        self.session.shapes.clear()

    async def release(self, *results):
        self.session.gate.set()
        await self._first
        answers = await asyncio.gather(*results, return_exceptions=True)
        return [answer if isinstance(answer, Exception) else answer.outputs[0].tolist() for answer in answers]


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


async def test_a_free_slot_takes_what_has_gathered_up_to_the_limit(tmp_path):
    rig = Rig(tmp_path, max_batch_rows=4)
    await rig.occupy()
    answers = await rig.release(rig.submit([[1]]), rig.submit([[2], [3]]), rig.submit([[4]]), rig.submit([[5]]))
    assert answers == [[[2]], [[4], [6]], [[8]], [[10]]]
    assert rig.session.shapes == [(4, 1), (1, 1)]


@pytest.mark.parametrize(
    ("lone_row_seconds", "pool_threads", "max_wait_ms", "rows_of_runs"),
    [(0.01, 1, "auto", [6, 3]), (0.0007, 1, "auto", [6, 1, 2]), (0.01, 0, "auto", [6, 1, 2]), (0.01, 1, 0, [6, 1, 2])],
)
async def test_the_last_slot_gathers_half_a_batch_only_where_that_is_cheaper(
    tmp_path, monkeypatch, lone_row_seconds, pool_threads, max_wait_ms, rows_of_runs
):
    monkeypatch.setattr("service.scheduling.tuning.longest_wait", lambda *_: 20)
    rig = Rig(tmp_path, slots=2, max_wait_ms=max_wait_ms)
    rig.runner.pool.threads = pool_threads
    for rows, seconds in ((1, lone_row_seconds), (32, 0.02)):
        rig.runner.fit.observe(rows, seconds)
    rig.session.gate.clear()
    waiting = []
    for callers in (6, 1, 1, 1):
        waiting += [rig.submit([[len(waiting) + caller]]) for caller in range(callers)]
        await asyncio.sleep(0)
    rig.session.gate.set()
    answers = await asyncio.gather(*waiting)
    assert [answer.outputs[0].item() for answer in answers] == [2 * caller for caller in range(9)]
    assert sorted(rows for rows, _ in rig.session.shapes) == sorted(rows_of_runs)


async def test_a_thread_takes_its_next_batch_while_the_event_loop_is_blocked(tmp_path):
    rig = Rig(tmp_path, max_batch_rows=2)
    await rig.occupy()
    waiting = [rig.submit([[value]]) for value in range(6)]
    rig.session.gate.set()
    wait_until(lambda: rig.session.shapes == [(2, 1)] * 3, "three more runs")
    assert await rig.release(*waiting) == [[[2 * value]] for value in range(6)]
    assert (rig.meter.work.batches, rig.meter.queue_rows, sum(rig.meter.queue_seconds.counts)) == (4, 0, 7)


class Differing(Gated):
    """A session whose rounding goes wrong for rows of three."""

    def run(self, outputs, feeds, cancellation=None):
        return [each + (each.shape[1] == 3) for each in super().run(outputs, feeds, cancellation)]


def with_second_session(folder, **settings):
    rig = Rig(folder, slots=2, max_batch_rows=1, **settings)
    rig.runner.short_runs.observe = lambda *_: None
    rig.runner.pool.threads = 1
    rig.runner.pool.single_threaded.session = single = Differing(rig.session._session)
    return rig, single


async def crowd(rig, width):
    answers = await asyncio.gather(*(rig.submit([[1] * width]) for _ in range(20)))
    assert [answer.outputs[0].tolist() for answer in answers] == [[[2] * width]] * 20


async def test_only_runs_that_have_company_use_the_single_threaded_session(tmp_path):
    rig, single = with_second_session(tmp_path)
    await rig.submit([[1]])
    assert not single.shapes
    await crowd(rig, 1)
    rig.session.shapes.clear()
    await crowd(rig, 1)
    assert len(single.shapes) >= 36
    assert len(rig.session.shapes) <= 2


async def test_a_shape_at_which_the_threads_change_the_answer_closes_that_session_and_reaches_no_caller(tmp_path):
    rig, single = with_second_session(tmp_path)
    for width in (1, 2, 3):
        assert rig.runner.pool.single_threaded.session is single
        await crowd(rig, width)
    assert (rig.runner.pool.single_threaded.session, rig.runner.planner.merges) == (None, True)


@pytest.mark.parametrize("batching", ["off", "force"])
async def test_without_the_proof_and_the_audits_of_merging_no_run_uses_it(tmp_path, batching):
    rig, single = with_second_session(tmp_path, batching=batching)
    await crowd(rig, 1)
    assert not single.shapes


async def test_all_runs_that_have_ended_are_delivered_together(tmp_path):
    rig = Rig(tmp_path, batching="off")
    await rig.occupy()
    waiting = [rig.submit([[value]]) for value in range(50)]
    rig.session.gate.set()
    wait_until(lambda: len(rig.session.shapes) == 50, "all the runs")
    for _ in range(5):
        await asyncio.sleep(0)
    assert sum(each.done() for each in waiting) >= 49
    await asyncio.gather(*waiting)


async def test_a_caller_that_finds_no_company_runs_when_the_batch_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("service.scheduling.tuning.longest_wait", lambda *_: 20)
    rig = Rig(tmp_path, slots=2)
    rig.runner.pool.threads, rig.runner.fit.cost = 1, Cost(0.01, 0.0001)
    rig.session.gate.clear()
    batch = [rig.submit([[1]]) for _ in range(6)]
    await asyncio.sleep(0)
    lone = rig.submit([[4]])
    await asyncio.sleep(0)
    assert rig.meter.queue_requests == 1
    rig.session.gate.set()
    *_, answer = await asyncio.gather(*batch, lone)
    assert answer.outputs[0].item() == 8


async def test_a_caller_that_finds_no_company_does_not_wait_for_a_long_run(tmp_path):
    rig = Rig(tmp_path, slots=2)
    rig.runner.pool.threads, rig.runner.fit.cost = 1, Cost(0.01, 0.0001)
    rig.session.gate.clear()
    waiting = [rig.submit([[1]]) for _ in range(6)]
    await asyncio.sleep(0)
    waiting.append(rig.submit([[4]]))
    await asyncio.to_thread(wait_until, lambda: len(rig.session.shapes) == 2, "the second run")
    rig.session.gate.set()
    assert (await asyncio.gather(*waiting))[-1].outputs[0].item() == 8


async def test_groups_follow_shape_and_shared_inputs_and_the_oldest_goes_first(tmp_path):
    rig = Rig(tmp_path)
    await rig.occupy()
    waiting = [
        rig.submit([[1, 1]]),
        rig.submit([[2]]),
        rig.submit([[3]], t=10),
        rig.submit([[4]]),
        rig.submit([[5, 5]]),
    ]
    assert await rig.release(*waiting) == [[[2, 2]], [[4]], [[30]], [[8]], [[10, 10]]]
    assert rig.session.shapes == [(2, 2), (2, 1), (1, 1)]


async def test_off_neither_merges_nor_splits(tmp_path):
    rig = Rig(tmp_path, batching="off", max_batch_rows=2)
    await rig.occupy()
    await rig.release(rig.submit([[1]]), rig.submit([[1]]), rig.submit([[1]] * 5))
    assert rig.session.shapes == [(1, 1), (1, 1), (5, 1)]


async def test_force_merges_against_the_analysis_but_never_splits(tmp_path):
    graph = "g (float[N,W] x, float t) => (float[N,W] y) { y = Softmax <axis = 0> (x) }"
    rig = Rig(tmp_path, graph, batching="force", max_batch_rows=2)
    await rig.occupy()
    await rig.release(rig.submit([[1]]), rig.submit([[1]]), rig.submit([[1]] * 5))
    assert rig.session.shapes == [(2, 1), (5, 1)]


async def test_a_forced_merge_whose_outputs_have_no_rows_is_run_again_apart(tmp_path):
    rig = Rig(tmp_path, "g (float[N,W] x, float t) => (float y) { y = ReduceSum <keepdims = 0> (x) }", batching="force")
    await rig.occupy()
    assert await rig.release(rig.submit([[1]]), rig.submit([[2]])) == [1, 2]


async def test_only_the_guilty_request_of_a_merged_run_fails(tmp_path):
    graph = (
        "g (float[N,W] x, float t) => (y) <float[99] w = {%s}> { m = Abs (x) i = Cast <to = 7> (m) y = Gather (w, i) }"
    )
    rig = Rig(tmp_path, graph % ", ".join(map(str, range(99))))
    await rig.occupy()
    *good, bad, last = await rig.release(*(rig.submit([[index]]) for index in (1, 2, 3, 500, 4)))
    assert rig.session.shapes[0] == (5, 1)
    assert [*good, last] == [[[1]], [[2]], [[3]], [[4]]]
    assert isinstance(bad, Invalid)


async def test_small_requests_pass_between_the_pieces_of_a_large_one(tmp_path):
    rig = Rig(tmp_path, max_batch_rows=4)
    await rig.occupy()
    large, _ = await rig.release(rig.submit([[row] for row in range(11)]), rig.submit([[1, 1]]))
    assert large == [[2 * row] for row in range(11)]
    assert rig.session.shapes == [(4, 1), (1, 2), (4, 1), (3, 1)]


async def test_a_full_queue_refuses_and_loses_nothing_that_it_took(tmp_path):
    rig = Rig(tmp_path, max_queue_rows=4)
    await rig.occupy()
    accepted = [rig.submit([[1]]) for _ in range(4)]
    with pytest.raises(Unavailable, match="queue is full"):
        rig.submit([[1]])
    await asyncio.sleep(0)
    assert rig.meter.queue_rows == 4
    assert await rig.release(*accepted) == [[[2]]] * 4
    assert rig.meter.queue_rows == 0


async def test_a_request_larger_than_the_queue_gets_in_and_leaves_room(tmp_path):
    rig = Rig(tmp_path, max_queue_rows=4)
    await rig.occupy()
    assert await rig.release(rig.submit([[1]] * 100), rig.submit([[3]])) == [[[2]] * 100, [[6]]]


async def test_a_deadline_is_answered_while_the_slot_is_still_busy(tmp_path):
    rig = Rig(tmp_path)
    await rig.occupy()
    patient = rig.submit([[1]])
    with pytest.raises(DeadlinePassed):
        await rig.submit([[2]], timeout_ms=5)
    assert await rig.release(patient) == [[[2]]]
    assert rig.session.shapes == [(1, 1)]


async def test_one_callers_deadline_does_not_stop_the_run_that_it_shares(tmp_path):
    rig = Rig(tmp_path)
    rig.session.gate.clear()
    hasty, patient = rig.submit([[1]], timeout_ms=200), rig.submit([[2]])
    with pytest.raises(DeadlinePassed):
        await hasty
    rig.session.gate.set()
    assert (await patient).outputs[0].tolist() == [[4]]


async def test_callers_that_have_gone_are_skipped(tmp_path):
    rig = Rig(tmp_path)
    await rig.occupy()
    gone, present = await rig.release(rig.submit([[1]], is_gone=lambda: True), rig.submit([[2]]))
    assert (type(gone), present, rig.session.shapes) == (CallerGone, [[4]], [(1, 1)])


async def test_max_wait_holds_a_request_until_the_batch_is_full(tmp_path):
    rig = Rig(tmp_path, max_wait_ms=60_000, max_batch_rows=2)
    first = rig.submit([[1]])
    for _ in range(10):
        await asyncio.sleep(0)
    assert not rig.session.shapes
    await asyncio.gather(first, rig.submit([[2]]))
    assert rig.session.shapes == [(2, 1)]


@pytest.mark.parametrize(
    ("graph", "may_stay"),
    [(SCALED, True), ("g (float[N,W] x, float t) => (y) { y = Range (t, t, t) }", False)],
)
async def test_only_short_runs_of_steady_cost_stay_on_the_event_loop(tmp_path, monkeypatch, graph, may_stay):
    monkeypatch.setattr("service.scheduling.cost._SHORT_RUN_SECONDS", 60)
    rig = Rig(tmp_path, graph)
    for width in (1, 1, 100):
        await rig.submit([[1] * width])
    assert [thread is threading.current_thread() for thread in rig.session.threads] == [False, may_stay, False]


async def test_a_successor_on_the_same_pool_gets_the_slot_that_its_predecessor_frees(tmp_path):
    rig = Rig(tmp_path)
    await rig.occupy()
    rig.scheduler = Scheduler(rig.runner)
    waiting = rig.submit([[1]], timeout_ms=5000)
    await asyncio.sleep(0)
    assert await rig.release(waiting) == [[[2]]]


async def test_a_scheduler_that_nobody_holds_drains_and_then_frees_its_sessions(tmp_path):
    rig = Rig(tmp_path)
    await rig.occupy()
    waiting, pool = rig.submit([[1]]), weakref.ref(rig.runner.pool)
    gc.disable()
    try:
        del rig.scheduler, rig.runner
        assert pool() is not None
        assert await rig.release(waiting) == [[[2]]]
        # The run's thread may still be returning from the call that delivered the answer.
        await asyncio.to_thread(wait_until, lambda: pool() is None, "the pool to be freed")
    finally:
        gc.enable()


async def test_a_request_that_waits_for_company_holds_up_no_other(tmp_path):
    rig = Rig(tmp_path, max_batch_rows=4, max_wait_ms=60_000, timeout_ms=120_000)
    waiting, split = rig.submit([[1]]), rig.submit([[1, 2]] * 12)
    full = [rig.submit([[1, 2, 3]] * 2) for _ in range(2)]
    await asyncio.gather(split, *full)
    assert not waiting.done()
    await asyncio.gather(waiting, rig.submit([[1]] * 3))
    assert rig.session.shapes[-1] == (4, 1)
