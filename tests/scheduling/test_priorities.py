"""Priorities and queue policies, on a real session that the test holds at a gate."""

import asyncio
import random
import time

import numpy as np
import pytest

from service.core.counters import VersionMeter
from service.core.errors import DeadlinePassed, Unavailable
from service.core.request_context import RequestContext
from service.scheduling.queue import Job, Queue
from service.schemas.queue_policy import QueuePolicy
from service.schemas.triton_config import TritonConfig
from tests.scheduling.test_scheduler import Rig, anyio_backend  # noqa: F401

pytestmark = pytest.mark.anyio
LEVELS = {"priority_levels": 3, "default_priority_level": 2}


def policy_of(dynamic_batching, **request):
    config = TritonConfig() if dynamic_batching is None else TritonConfig({"dynamic_batching": dynamic_batching})
    return config.queue_policies.of(RequestContext(**request))


def submit(rig, order, value, policy, rows=1):
    feeds = {"x": np.full((rows, 1), value, np.float32), "t": np.array(1, np.float32)}
    result = rig.scheduler.submit(feeds, ("y",), time.perf_counter() + 60, bool, policy)
    result.add_done_callback(lambda _: order.append(value))
    return result


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (LEVELS, [3, 5, 1, 2, 4, 0]),
        (None, [3, 5, 1, 4, 0, 2]),
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"priority_levels": 3}, [3, 5, 4, 0, 1, 2]),
    ],
)
@pytest.mark.parametrize("max_batch_rows", [1, 2])
async def test_the_most_urgent_runs_first(tmp_path, policy, expected, max_batch_rows):
    rig, order = Rig(tmp_path, max_batch_rows=max_batch_rows), []
    await rig.occupy()
    results = [submit(rig, order, n, policy_of(policy, priority=each)) for n, each in enumerate([3, 0, 9, 1, 2, 1])]
    assert await rig.release(*results) == [[[n]] for n in range(6)]
    assert order == expected
    assert rig.session.shapes == [(max_batch_rows, 1)] * (6 // max_batch_rows)


async def test_the_pieces_of_an_urgent_request_stay_ahead(tmp_path):
    rig, order = Rig(tmp_path, max_batch_rows=2), []
    await rig.occupy()
    await rig.release(submit(rig, order, 0, QueuePolicy()), submit(rig, order, 1, QueuePolicy(-2), rows=6))
    assert order == [1, 0]


async def test_no_inline_batch_passes_more_urgent_work(tmp_path):
    rig = Rig(tmp_path)
    rig.runner.short_runs.most_size = 100
    assert rig.scheduler.inline_rows
    result = submit(rig, [], 0, QueuePolicy(-2))
    assert not rig.scheduler.inline_rows
    await result


async def test_a_timeout_ends_a_wait_but_not_a_run(tmp_path):
    rig = Rig(tmp_path)
    rig.session.gate.clear()
    running = submit(rig, [], 1, QueuePolicy(timeout_seconds=0.3))
    while not rig.session.shapes:
        await asyncio.sleep(0)
    with pytest.raises(DeadlinePassed, match="queue policy"):
        await submit(rig, [], 2, QueuePolicy(timeout_seconds=0.31))
    rig.session.gate.set()
    assert (await running).outputs[0].tolist() == [[1]]


async def test_a_delayed_request_goes_behind_its_level_only(tmp_path):
    rig, order = Rig(tmp_path, max_batch_rows=1), []
    await rig.occupy()
    policy = LEVELS | {"default_queue_policy": {"timeout_action": "DELAY", "allow_timeout_override": True}}
    requests = [{"timeout_microseconds": 1}, {"priority": 3}, {}]
    results = [submit(rig, order, n, policy_of(policy, **each)) for n, each in enumerate(requests)]
    await asyncio.sleep(0)
    await asyncio.sleep(0.005)
    await rig.release(*results)
    assert order == [2, 0, 1]


async def test_each_level_has_its_own_room(tmp_path):
    rig, policy = Rig(tmp_path), LEVELS | {"default_queue_policy": {"max_queue_size": 1}}
    await rig.occupy()
    results = [submit(rig, [], 0, policy_of(policy, priority=each)) for each in (1, 2, 3)]
    for priority in (1, 2, 3):
        with pytest.raises(Unavailable):
            submit(rig, [], 0, policy_of(policy, priority=priority))
    await rig.release(*results)


def test_a_request_can_only_shorten_the_timeout():
    policy = {"default_queue_policy": {"default_timeout_microseconds": 2_000_000, "allow_timeout_override": True}}
    asked = [policy_of(policy, timeout_microseconds=each).timeout_seconds for each in (0, 1_000_000, 3_000_000)]
    assert asked == [2, 1, 2]


def test_the_queue_is_a_stable_sort_by_rank():
    draw, queue = random.Random(0), Queue(VersionMeter())
    ranks = [QueuePolicy(draw.choice([-4, -2, 0, 0, 2])) for _ in range(200)]
    jobs = [Job({}, (), 1, n % 2, 1, True, 1, False, n, 0, bool, None, each) for n, each in enumerate(ranks)]
    assert all(queue.add(job, 1000) for job in jobs)
    expected = sorted(jobs, key=lambda job: job.policy.rank)
    assert (list(queue), queue.oldest) == (expected, jobs[0])
    assert list(queue.group_of(jobs[0])) == [job for job in expected if job.group == 0]
    assert queue.ahead_of(-2, 200)[0] == sum(each.rank <= -2 for each in ranks)


async def test_a_full_queue_gives_the_places_of_the_least_urgent_to_more_urgent_requests(tmp_path):
    rig = Rig(tmp_path, max_queue_rows=4)
    await rig.occupy()
    results = [submit(rig, [], n, policy_of(LEVELS, priority=each)) for n, each in enumerate([3, 2, 3, 2])]
    with pytest.raises(Unavailable):
        submit(rig, [], 4, policy_of(LEVELS, priority=3))
    # It needs two places, and only two are less urgent.
    results.append(submit(rig, [], 5, policy_of(LEVELS, priority=2), rows=2))
    with pytest.raises(Unavailable):
        submit(rig, [], 6, policy_of(LEVELS, priority=2))
    for refused in (results.pop(2), results.pop(0)):
        assert refused.exception().code == "queue_full"
    assert await rig.release(*results) == [[[1]], [[3]], [[5], [5]]]
