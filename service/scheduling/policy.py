"""Which queued requests run next. These functions change nothing and read no clock."""

import math
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from service.scheduling.queue import Job, Piece, Queue

# Only so many of a group's oldest jobs are searched for near lengths, so that a long queue costs no more.
_MOST_SEARCHED = 256


class BatchLimits(NamedTuple):
    max_rows: int
    # Rows times their length. A larger run outgrows the caches.
    max_positions: float = math.inf
    # The share of a run that may be padding.
    max_waste: float = 0
    # So many positions may be padding even beyond that share, up to half of the run.
    cheap_padding: float = 0
    # With fewer rows in the queue, nothing runs.
    min_queued_rows: float = 0
    # A job that arrived after this waits for a full batch.
    arrived_by: float = math.inf


def next_batch(queue: Queue, limits: BatchLimits) -> list[Piece]:
    """The first job that is ready, with the jobs that can share its run. Empty while it is better to wait."""
    first = next((job for job in queue if _is_ready(queue, job, limits)), None)
    if first is None or queue.rows < limits.min_queued_rows:
        return []
    # A more urgent job of its group need not be ready to lead the batch.
    first = next(iter(queue.group_of(first)))
    if first.piece_rows < first.rows:
        return [Piece(first, first.rows_taken, min(first.piece_rows, first.rows - first.rows_taken))]
    jobs = (_nearest_in_length if first.may_be_padded else _oldest)(queue, first, limits)
    return [Piece(job, 0, job.rows) for job in jobs]


def _is_ready(queue: Queue, job: Job, limits: BatchLimits) -> bool:
    if job.group is None or job.arrived <= limits.arrived_by:
        return True
    group = queue.group_of(job)
    return next(iter(group)) is job and any(rows >= limits.max_rows for rows in accumulate(j.rows for j in group))


def _oldest(queue: Queue, first: Job, limits: BatchLimits) -> list[Job]:
    group, most = queue.group_of(first), min(limits.max_rows, limits.max_positions / max(1, first.length))
    fitting = takewhile(lambda rows: rows <= most, accumulate(job.rows for job in group))
    return [job for _, job in zip(fitting, group, strict=False)] or [first]


def _nearest_in_length(queue: Queue, first: Job, limits: BatchLimits) -> list[Job]:
    others = islice(queue.group_of(first), 1, max(_MOST_SEARCHED, limits.max_rows))
    jobs, rows, longest, real = [first], first.rows, first.length, first.rows * first.length
    for job in sorted(others, key=lambda job: abs(job.length - first.length)):
        padded = (rows + job.rows) * max(longest, job.length)
        fits = rows + job.rows <= limits.max_rows and padded <= limits.max_positions
        waste = padded - real - job.rows * job.length
        if fits and waste <= max(padded * limits.max_waste, min(limits.cheap_padding, padded / 2)):
            jobs.append(job)
            rows, longest, real = rows + job.rows, max(longest, job.length), real + job.rows * job.length
    return jobs
