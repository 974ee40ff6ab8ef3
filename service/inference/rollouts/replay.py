"""Answers a copy of a request on two versions in the same way, so that both their answers and their times compare.

A time that a caller saw would not do: it depends on the queue, the batch, the threads and the priority.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from service.core import logs
from service.core.errors import ServiceError, deadline_passed
from service.core.tensors import Feeds, Value
from service.inference.call import AwaitedCall, Prediction
from service.inference.turn_order import Sender
from service.models.onnx import OnnxServable
from service.models.tasks.kinds import task_of
from service.models.tasks.task import Task
from service.scheduling.background import Mode, one_core_session
from service.scheduling.spare_time import SpareTime

# About what the server spends on a request beside its run. Without it, 10 µs more would count as twice as slow.
_HANDLING_SECONDS = 0.00005
# What a replay is taken to cost beside its runs: the hand-offs, and converting, tokenizing or decoding the body.
_SECONDS_EACH, _SECONDS_A_BYTE = 0.0003, 3e-8
# A shorter run holds the GIL for much of its time, which a thread at idle priority must not.
_LONG_SECONDS = 0.001
# Runs that spread over all cores are slowed by any other, even at idle priority, through the caches and the memory.
# A replay beside them is charged so many times its length.
_STALL_FACTOR = 5
# How often a replay at idle priority checks that cores are still idle. It is also the least time that one is given.
_CHECK_SECONDS = 1


class Dropped(Exception):
    """A copy could not be replayed, through no fault of either version."""


class _NoCaller(AwaitedCall[None]):
    """Takes the place of a copy's call, so that the copy keeps no connection alive."""

    def __init__(self, model: str, version: int) -> None:
        super().__init__()
        self.model, self.version = model, version

    def is_gone(self) -> bool:
        return False

    def sender(self) -> Sender:
        raise AssertionError("a sequence's turn is never copied")

    def refusal(self, error: Exception) -> None:
        return None


def copy_of(prediction: Prediction[Any], version: int = 0) -> Prediction[Any]:
    return prediction.copy_for(_NoCaller(prediction.call.model, version))


@dataclass(eq=False)
class Replay:
    """One version's go at a copy."""

    version: int
    servable: OnnxServable
    # Whether to write the reply too, since that can refuse a request, as for outputs that make no table.
    encodes: bool = False
    # The servable or its task, and what it got.
    target: OnnxServable | Task = field(init=False)
    feeds: Feeds = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    seconds: float = 0
    # The code of its error. A message could quote an input.
    error: str | None = None


class Replayer:
    """Replays one copy at a time, for all models. Used on the event loop only."""

    def __init__(self, cpus: int) -> None:
        self._spare = SpareTime(cpus)
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[None]:
        """Waits for the other models' copies, and for time that callers can spare."""
        async with self._lock:
            await self._spare.wait()
            yield

    async def run(self, copy: Prediction[Any], replays: Sequence[Replay]) -> None:
        """Fills in the replays, or raises Dropped. The caller must hold `permit`."""
        servables = [replay.servable for replay in replays]
        on_one_core = all(one_core_session(each.pool) for each in servables)
        # Where both versions are heavy, so are the callers' runs, and those spread over all cores.
        is_heavy = min(each.background_seconds for each in servables) > _LONG_SECONDS
        # The second finds the inputs in the caches, so neither version is always first.
        for replay in random.sample(replays, len(replays)):
            is_long = replay.servable.background_seconds > _LONG_SECONDS
            mode = Mode(on_one_core, on_one_core and is_long and self._spare.has_idle_cores())
            await self._run_one(copy, replay, mode, is_heavy and not self._spare.has_a_whole_core())
        if max(replay.seconds for replay in replays) > _LONG_SECONDS:
            for each in servables:
                each.pool.single_threaded.want(time.perf_counter())

    async def _run_one(self, copy: Prediction[Any], replay: Replay, mode: Mode, is_in_the_way: bool) -> None:
        servable, runs = replay.servable.in_background(mode)
        deadline = servable.deadline(started := time.perf_counter(), copy.timeout_ms)
        work = asyncio.create_task(_answer(copy_of(copy, replay.version), servable, replay))
        try:
            while not (await asyncio.wait([work], timeout=_CHECK_SECONDS))[0]:
                if mode.at_idle_priority and not self._spare.has_idle_cores():
                    raise Dropped
                if (now := time.perf_counter()) > deadline:
                    replay.error = deadline_passed().code
                    runs.seconds = runs.spent_seconds = now - started
                    break
        finally:
            runs.cancel()
            work.cancel()
            self._spare.spend(runs.spent_seconds * (_STALL_FACTOR if is_in_the_way else 1))
            self._spare.spend(_SECONDS_EACH + _SECONDS_A_BYTE * copy.body_bytes)
        replay.servable.background_seconds = runs.seconds or replay.servable.background_seconds
        replay.seconds = runs.seconds + _HANDLING_SECONDS


async def _answer(copy: Prediction[Any], servable: OnnxServable, replay: Replay) -> None:
    """Each version converts for itself, since its columns, types or tokenizer may differ."""
    try:
        replay.target = target = task_of(servable, copy.tasks) if copy.tasks else servable
        names = copy.output_names(signature := target.signature)
        replay.feeds = await asyncio.to_thread(copy.feeds, signature) if copy.is_large else copy.feeds(signature)
        answer = await target.predict(replay.feeds, names, math.inf, copy.call.is_gone)
        replay.outputs = dict(zip(names, answer.outputs, strict=True))
        if replay.encodes:
            await asyncio.to_thread(copy.encode, signature, names, answer, None)
    except ServiceError as error:
        replay.error = error.code
    except Exception as error:
        replay.error = "internal_error"
        logs.error("a replay failed", **copy.call.log_fields, kind=type(error).__name__)
