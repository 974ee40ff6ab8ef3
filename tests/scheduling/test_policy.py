"""The choice of the next batch, without a clock or a session."""

import pytest

from service.core.counters import VersionMeter
from service.scheduling.policy import BatchLimits, next_batch
from service.scheduling.queue import Job, Queue


def job(rows=1, group="a", length=1, padded=False, piece_rows=None):
    return rows, group, piece_rows or rows, True, length, padded


def chosen(plans, **limits):
    """The jobs by their order of arrival, which is also its time, each with the rows that are taken."""
    queue = Queue(VersionMeter())
    for arrived, plan in enumerate(plans):
        assert queue.add(Job({}, (), *plan, arrived, 0, bool, None), 1000)
    pieces = next_batch(queue, BatchLimits(**{"max_rows": 4} | limits))
    assert len(queue) == len(plans)
    return {piece.job.arrived: piece.rows for piece in pieces}


@pytest.mark.parametrize(
    ("plans", "limits", "batch"),
    [
        ([job(), job(group="b"), job(2), job(2), job()], {}, {0: 1, 2: 2}),
        ([job(group=None), job(group=None)], {}, {0: 1}),
        ([job(9), job()], {}, {0: 9}),
        ([job(9, None, piece_rows=3), job()], {}, {0: 3}),
        ([job(length=100)] * 4, {"max_positions": 250}, {0: 1, 1: 1}),
        ([job()] * 2, {"min_queued_rows": 3}, {}),
        ([job()] * 3, {"min_queued_rows": 3}, {0: 1, 1: 1, 2: 1}),
        ([job()] * 3, {"arrived_by": -1}, {}),
        ([job()] * 3, {"arrived_by": 0}, {0: 1, 1: 1, 2: 1}),
        ([job(), job(2, "b"), job(2, "b")], {"arrived_by": -1}, {1: 2, 2: 2}),
        ([job(length=n, padded=True) for n in (10, 30, 11, 9)], {"max_waste": 0.1}, {0: 1, 2: 1, 3: 1}),
        ([job(length=n, padded=True) for n in (10, 30, 90)], {"cheap_padding": 20}, {0: 1, 1: 1}),
        ([job(3, length=1, padded=True), job(length=9, padded=True)], {"cheap_padding": 99}, {0: 3}),
    ],
    ids=[
        "the oldest and those of its group that fit, in order",
        "no group shares nothing",
        "a job over the limit runs alone",
        "a split job gives its next piece",
        "long rows make small batches",
        "too few rows wait",
        "enough rows run",
        "young jobs wait for a full batch",
        "an old job waits no longer",
        "a full batch passes a job that waits",
        "near lengths are padded together",
        "far lengths too if that costs less than another run",
        "but never more than half of a run",
    ],
)
def test_the_next_batch(plans, limits, batch):
    assert chosen(plans, **limits) == batch
