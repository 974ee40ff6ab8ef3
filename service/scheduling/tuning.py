"""Chooses the next batch's size, wait and threads from what was measured. These functions read no clock."""

import math
import sys
from typing import NamedTuple

from service.scheduling.cost import Cost
from service.scheduling.planning import Plan
from service.scheduling.policy import BatchLimits
from service.scheduling.queue import Queue

# A batch is worth a run of its own, and is efficient, once its rows cost these multiples of a run's fixed cost.
_WORTH_A_RUN, _EFFICIENT = 0.5, 4
# The least that a run counts as fixed, for handing it to a thread and back.
_HAND_OFF_SECONDS = 0.00025
# On a CPU, a run that is longer than this has outgrown the caches, and only makes its callers wait...
_LONG_RUN_SECONDS = 0.06
# ...unless it has so few rows, or tokens, that reading the weights may still be most of its cost.
_FEW_ROWS, _FEW_POSITIONS = 16, 256
# `max_wait_ms: auto` holds a request for at most this many times its own run, and never for longer than this.
_MOST_RUNS_WAITED, LONGEST_AUTO_WAIT_MS = 8, 50
# The share of a run that may be padding. A GPU has width to spare, and gains more from fewer runs.
_WASTE_ON_CPU, _WASTE_ON_GPU = 0.1, 0.5
# Fewer waiting rows than this share of a batch are no reason to leave them a core.
_PART_OF_A_RUN = 0.25
# A large request's piece may hold its slot for this long, if each slot still gets so many pieces.
_PIECE_SECONDS, _PIECES_FOR_A_SLOT = 0.005, 4


class Load(NamedTuple):
    """A version's pool and callers at one moment."""

    on_cpu: bool
    slots: int
    # The version's runs that are under way, and their rows.
    runs: int
    running_rows: int
    # Whether those runs can use all the cores or cards, so that one more would only slow them.
    is_filled: bool
    # Whether another run would get cores or a card of its own.
    has_separate_slots: bool
    # The requests that are expected from callers that were just answered, and the usual seconds between two of them.
    expected: int
    gap: float
    come_in_bursts: bool


def batch_limits(
    queue: Queue, load: Load, cost: Cost, max_rows: int, max_wait_ms: float | str, lengths_vary: bool, now: float
) -> BatchLimits:
    """The limits for the next batch of a queue that is not empty."""
    oldest = queue.oldest
    waste = _WASTE_ON_CPU if load.on_cpu else _WASTE_ON_GPU
    if max_wait_ms and not isinstance(max_wait_ms, str):
        # Whoever sets a wait asks for full batches.
        return BatchLimits(max_rows, max_waste=waste, arrived_by=now - max_wait_ms / 1000)
    if not cost.per_position:
        return BatchLimits(max_rows, max_waste=waste)
    slope, length = cost.per_position, max(1, oldest.length)
    most = max(_FEW_POSITIONS if lengths_vary else _FEW_ROWS, (_LONG_RUN_SECONDS - cost.fixed) / slope)
    most = most if load.on_cpu else sys.maxsize
    enough = min(max_rows, most // length, _rows_worth_awaiting(queue, load, cost, length)) if max_wait_ms else 0
    return BatchLimits(
        max_rows=min(max_rows, _share(queue, load, cost, length)) if load.has_separate_slots else max_rows,
        max_positions=most,
        max_waste=waste,
        # Padding that costs less than another run's fixed part is worth its waste.
        cheap_padding=0 if cost.untried else cost.fixed / slope,
        min_queued_rows=enough if queue.rows >= enough or _may_wait(queue, cost, now) else 0,
    )


def runs_in_a_piece(plan: Plan, cost: Cost, slots: int) -> int:
    """For a split request. A quick model's runs are queued several at a time, since queuing costs as much as one."""
    if not cost.per_position:
        return 1
    seconds = max(cost.fixed, 0) + cost.per_position * plan.piece_rows * max(1, plan.length)
    return int(min(_PIECE_SECONDS / seconds, plan.rows / plan.piece_rows / (_PIECES_FOR_A_SLOT * slots)))


def _may_wait(queue: Queue, cost: Cost, now: float) -> bool:
    oldest = queue.oldest
    until = oldest.arrived + (longest := longest_wait(cost, oldest.length))
    # Each must have time for its run after the wait, even if that is several times as slow as usual.
    return now < until and all(job.group is not None and job.deadline > until + longest for job in queue)


def longest_wait(cost: Cost, length: int) -> float:
    return min(_MOST_RUNS_WAITED * (cost.fixed + cost.per_position * length), LONGEST_AUTO_WAIT_MS / 1000)


def _share(queue: Queue, load: Load, cost: Cost, length: int) -> int:
    """The rows that share the callers evenly among the slots, so that some run while others get their answers."""
    even = max(_cost_rows(_WORTH_A_RUN, cost, length), (queue.rows + load.expected + load.running_rows) / load.slots)
    batches = max(1, round(queue.rows / even))
    # What the last free slot leaves in the queue joins the next callers.
    return math.ceil(even if batches >= load.slots - load.runs else queue.rows / batches)


def _cost_rows(multiple: float, cost: Cost, length: int) -> float:
    """How many rows cost this multiple of a run's fixed cost."""
    return max(multiple * max(cost.fixed, _HAND_OFF_SECONDS) / cost.per_position, cost.untried) / length


def _rows_worth_awaiting(queue: Queue, load: Load, cost: Cost, length: int) -> float:
    coming: float = len(queue) + load.expected
    # A burst is worth waiting out while runs have half of the cores, since reading it keeps another one busy.
    if not (load.on_cpu and load.runs >= load.slots / 2 and load.come_in_bursts):
        # One more request saves a run's fixed cost, which must clearly outweigh the gap for which the others wait.
        coming = min(coming, cost.fixed / 2 / max(load.gap, 1e-9))
    soon = coming * queue.rows / len(queue)
    is_crowded = load.is_filled or (load.on_cpu and load.runs > load.slots / 2)
    # In a crowded pool, waiting leaves nothing idle, and a small batch would mostly repeat the fixed cost.
    worthwhile = min((load.running_rows + load.expected) / 2, _cost_rows(1, cost, length)) if is_crowded else 0
    return min(max(soon, worthwhile), _cost_rows(_EFFICIENT, cost, length))


def is_busy(cores: int, runs: int, batch_rows: int, waiting_rows: int) -> bool:
    """Whether a batch should keep to one core, since the runs under way and to come will fill the others.

    `runs` counts those of all versions, with this one. `waiting_rows` are queued behind it, or expected.
    """
    return runs + waiting_rows / max(1, batch_rows) >= cores // 2 + _PART_OF_A_RUN
