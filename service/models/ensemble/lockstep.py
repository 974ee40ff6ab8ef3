"""Takes alike requests through an ensemble together, at about the cost of one.

Their tensors stay stacked from step to step, while a Python model still gets each as a request of its own. Once a step
cannot take the stack, or its answers differ in form, each request goes on alone from there. No step runs twice.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from service.core import logs
from service.core.errors import CallerGone, ServiceError
from service.core.request_context import RequestContext, current_request
from service.core.tensors import Feeds
from service.models.calls import Held, ModelCalls, Reply, is_nested
from service.models.ensemble.flow import Flow
from service.models.ensemble.graph import Step
from service.models.servable import Stack
from service.scheduling.timeline import Timeline, current_timeline

# Copying a larger input costs more than lockstep saves.
_MOST_STACKED_ELEMENTS = 2**14
# A step's larger outputs count towards the bytes that their request holds, so that request goes on alone.
MOST_UNCOUNTED_BYTES = 2**16
# The requests of a stack share the last of their deadlines, which are at most so far apart.
_DEADLINE_SPREAD_SECONDS = 0.01


class Progress(NamedTuple):
    """How far one request has come."""

    held: Held
    # By the number of each step that has run. It is empty if there are `outputs`.
    steps: dict[int, Reply | ServiceError]
    outputs: Feeds | None


@dataclass(slots=True)
class _Request:
    feeds: Feeds
    context: RequestContext
    deadline: float
    is_gone: Callable[[], bool]
    timeline: Timeline
    progress: asyncio.Future[Progress | None]


class Lockstep:
    def __init__(self, calls: ModelCalls, most_rows: int) -> None:
        self._calls, self._most_rows = calls, most_rows
        # The stacks that more requests can join, during this iteration of the event loop.
        self._open: dict[Hashable, list[_Request]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(
        self,
        feeds: Feeds,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
        prepare: Callable[[tuple[str, ...], float], Awaitable[tuple[Held, Flow]]],
    ) -> Progress | None:
        """Returns None if no step has run. `prepare` is called once for a stack, with its outputs and deadline."""
        context = current_request.get()
        if not (self._most_rows and context.is_plain and (rows := _rows_of(feeds))) or is_nested():
            return None
        key = outputs, deadline // _DEADLINE_SPREAD_SECONDS, *[(name, each.shape) for name, each in feeds.items()]
        loop, timeline = asyncio.get_running_loop(), current_timeline.get() or Timeline()
        if (requests := self._open.get(key)) is None or rows * (len(requests) + 1) > self._most_rows:
            requests = self._open[key] = []
            self._tasks.add(task := loop.create_task(self._lead(key, requests, outputs, prepare)))
            task.add_done_callback(self._tasks.discard)
        requests.append(request := _Request(feeds, context, deadline, is_gone, timeline, loop.create_future()))
        timeline.job_queued()
        try:
            return await request.progress
        finally:
            timeline.job_ended()

    async def _lead(
        self,
        key: Hashable,
        requests: list[_Request],
        outputs: tuple[str, ...],
        prepare: Callable[[tuple[str, ...], float], Awaitable[tuple[Held, Flow]]],
    ) -> None:
        if self._open.get(key) is requests:
            del self._open[key]
        current_timeline.set(timeline := Timeline())
        found: list[Progress] = []
        try:
            if len(requests) > 1:
                deadline = max(request.deadline for request in requests)
                found = await self._advance(requests, deadline, *await prepare(outputs, deadline))
        except (ServiceError, CallerGone):
            # No step has run, or nobody waits. Alone, each request gets its own error.
            pass
        except Exception as error:
            logs.error("requests in lockstep failed", error)
        for index, request in enumerate(requests):
            if not request.progress.done():
                request.timeline.runs += timeline.runs
                request.progress.set_result(found[index] if found else None)

    async def _advance(self, requests: list[_Request], deadline: float, held: Held, flow: Flow) -> list[Progress]:
        if flow.changes_batch_axis:
            return []
        first = requests[0].feeds
        stack = Stack([request.context for request in requests], _rows_of(first))
        replies: dict[int, Reply | list[Reply | ServiceError]] = {}
        is_split = False

        def are_gone() -> bool:
            return all(request.progress.done() or request.is_gone() for request in requests)

        async def run_step(step: Step, inputs: Feeds) -> Feeds:
            """It raises no step's error, which would cancel the steps beside it."""
            nonlocal is_split
            callee, names = held[step.ref], tuple(step.outputs)
            reply = None if is_split else await self._calls.call_stack(callee, stack, inputs, names, deadline, are_gone)
            if reply is not None:
                replies[step.number] = reply
            if isinstance(reply, Reply) and reply.size <= MOST_UNCOUNTED_BYTES * len(requests):
                return reply.outputs
            is_split = True
            return {}

        stacked = {name: np.concatenate([request.feeds[name] for request in requests]) for name in first}
        values = await flow.run(stacked, run_step)
        if not is_split:
            return [Progress(held, {}, part) for part in stack.split(values)]
        steps = {
            number: [Reply(part, reply.devices) for part in stack.split(reply.outputs)]
            if isinstance(reply, Reply)
            else reply
            for number, reply in replies.items()
        }
        return [
            Progress(held, {number: each[index] for number, each in steps.items()}, None)
            for index in range(len(requests))
        ]


def _rows_of(feeds: Feeds) -> int:
    """Returns 0 unless all inputs are small, and have the same number of rows."""
    counts = {len(each) if each.ndim and each.size <= _MOST_STACKED_ELEMENTS else 0 for each in feeds.values()}
    return counts.pop() if len(counts) == 1 else 0
