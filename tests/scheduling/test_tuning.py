"""The size of a batch and the wait for it, by themselves and in a simulation beside settings that are tuned by hand."""

from itertools import product

import pytest

from service.core.counters import VersionMeter
from service.scheduling.cost import Cost
from service.scheduling.queue import Job, Queue
from service.scheduling.tuning import Load, batch_limits, is_busy
from tests.scheduling.simulation import Fixed, Model, Simulation

IDLE = Load(True, 2, 0, 0, False, True, 0, 1, False)
# One batch of 32 is running, and the 32 callers of the other are on their way back.
RETURNING = IDLE._replace(runs=1, running_rows=32, expected=31, gap=0.0002, come_in_bursts=True)
WEIGHTY = Cost(0.006, 0.0003)


def limits(rows, load=IDLE, cost=WEIGHTY, wait="auto", now=0, lengths_vary=False, deadline=60):
    queue = Queue(VersionMeter())
    for _ in range(rows):
        assert queue.add(Job({}, (), 1, "all", 1, True, 1, False, 0, deadline, bool, None), 1000)
    return batch_limits(queue, load, cost, 64, wait, lengths_vary, now)


def test_a_request_waits_only_for_callers_that_are_expected():
    assert limits(1).min_queued_rows <= 1
    assert limits(1, RETURNING).min_queued_rows == 32
    assert limits(1, RETURNING._replace(gap=0.01, come_in_bursts=False)).min_queued_rows <= 1


def test_auto_waits_for_at_most_50_ms():
    slow = Cost(1, 0.01)
    assert [limits(1, RETURNING, slow, now=now).min_queued_rows > 1 for now in (0.049, 0.051)] == [True, False]


def test_auto_does_not_hold_a_request_whose_deadline_is_near():
    assert limits(1, RETURNING, deadline=0.03).min_queued_rows == 0


@pytest.mark.parametrize("wait", [0, 2])
def test_a_number_is_a_firm_bound(wait):
    found = limits(1, RETURNING._replace(is_filled=True), wait=wait, now=wait / 1000)
    assert (found.min_queued_rows, found.arrived_by >= 0) == (0, True)


def test_a_queue_is_shared_among_the_free_cores_only_if_each_share_is_worth_a_run():
    assert [limits(rows).max_rows for rows in (64, 8)] == [32, 8]
    assert limits(64, IDLE._replace(has_separate_slots=False)).max_rows == 64


def test_long_runs_shrink_the_batch_on_a_cpu_but_never_to_a_few_rows_or_tokens():
    assert [round(limits(1, cost=Cost(0, each)).max_positions) for each in (0.001, 0.1)] == [60, 16]
    assert limits(1, cost=Cost(0, 0.1), lengths_vary=True).max_positions == 256
    assert limits(1, IDLE._replace(on_cpu=False), Cost(0, 0.1)).max_positions > 10**9


@pytest.mark.parametrize(
    ("cores", "runs", "waiting", "busy"),
    [(2, 1, 0, False), (2, 2, 0, True), (2, 1, 8, True), (32, 4, 8, False), (32, 4, 200, True)],
)
def test_a_run_keeps_to_one_core_once_the_others_are_needed(cores, runs, waiting, busy):
    assert is_busy(cores, runs, 8, waiting) == busy


ON_CPU = {"dense": Model(0.006, 0.0003, 0.00006), "encoder": Model(0.003, 0.0045, 0.0002)}
ON_GPU = {"encoder": Model(0.002, 0.00003, 0.00003), "convolution": Model(0.002, 0.0006, 0.00003)}
MACHINES = pytest.mark.parametrize(
    ("model", "slots", "on_cpu"),
    [pytest.param(ON_CPU[name], cores, True, id=f"{name}, {cores} cores") for name, cores in product(ON_CPU, (2, 32))]
    + [pytest.param(ON_GPU[name], gpus, False, id=f"{name}, {gpus} GPUs") for name, gpus in product(ON_GPU, (1, 4))],
)


@MACHINES
def test_a_lone_caller_never_waits(model, slots, on_cpu):
    at_once = Simulation(model, slots, on_cpu, Fixed(1, 0, True)).closed_loop(1)
    assert Simulation(model, slots, on_cpu).closed_loop(1) == pytest.approx(at_once)


@MACHINES
@pytest.mark.parametrize("callers", [8, 64])
def test_the_rate_is_near_that_of_the_best_fixed_settings(model, slots, on_cpu, callers):
    grid = [Fixed(rows, *rest) for rows in (4, 16, 32) for rest in product((0, 4), {True, not on_cpu})]
    best = max(Simulation(model, slots, on_cpu, fixed).closed_loop(callers) for fixed in grid)
    assert Simulation(model, slots, on_cpu).closed_loop(callers) > 0.85 * best


@MACHINES
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_requests_that_come_at_random_are_hardly_slower_than_with_no_wait(model, slots, on_cpu, share):
    rate = share * Simulation(model, slots, on_cpu).closed_loop(64)
    at_once = min(Simulation(model, slots, on_cpu, Fixed(64, 0, wide)).open_loop(rate) for wide in {True, not on_cpu})
    assert Simulation(model, slots, on_cpu).open_loop(rate) < 1.25 * at_once
