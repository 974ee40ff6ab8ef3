"""One instance of a Python model: a process, and each one that replaces it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from service.core.errors import ServiceError
from service.models.python.failures import process_lost
from service.models.python.job import Batch
from service.models.python.model_log import ModelLog
from service.models.python.process import Process
from service.models.python.questions import Questions
from service.models.python.tensors import Received
from service.sandbox.python.wire import Block, alike, note, pack

# The first replacement starts at once. The delay then doubles until a process answers, or lasts a while.
_FIRST_DELAY, _LONGEST_DELAY, _STABLE_SECONDS = 0.1, 30, 60
# One caller whose requests crash the model must not keep it from the others for long.
_LONGEST_DELAY_AFTER_REQUEST = 1
# So many early ends in a row, with no request to blame, make a crash loop.
_CRASH_LOOP = 3


# A request's fields, its block, and its index there.
Result: TypeAlias = tuple[dict[str, Any], Received, int]


class Owner(Protocol):
    def finished(self, instance: "Instance", batch: Batch, results: list[Result] | ServiceError) -> None: ...

    def lost(self, instance: "Instance", reason: str) -> None: ...

    def changed(self, instance: "Instance") -> None: ...


@dataclass(eq=False)
class Instance:
    _owner: Owner
    _new_process: Callable[[], Process]
    _initialize: Callable[[Process], Awaitable[object]]
    _questions: Questions
    _log: ModelLog
    # The limit on each request's outputs.
    _most_bytes: float

    def __post_init__(self) -> None:
        self.batch: Batch | None = None
        # Why it is down with no end in sight.
        self.failure: str | None = None
        self._process: Process | None = None
        self._is_up = False
        self._early_ends = 0
        self._keeper: asyncio.Task[None] | None = None

    @property
    def is_free(self) -> bool:
        return self._is_up and self.batch is None and self._process is not None and self._process.takes_work

    @property
    def memory(self) -> int:
        return self._process.memory if self._process else 0

    async def start(self) -> None:
        process = await self._bring_up()
        # In a context of its own, or it would hold that of the request which loaded the model.
        self._keeper = asyncio.create_task(self._keep_up(process), context=Context())

    def stop(self) -> None:
        self._is_up = False
        if self._keeper is not None:
            self._keeper.cancel()
        if self._process is not None:
            self._process.stop()

    def run(self, batch: Batch, command: str = "execute") -> None:
        assert self._process is not None
        self.batch, self._questions.origin = batch, batch.origin
        blocks = [each[0] if isinstance(each[0], Block) else pack(each) for each in alike(batch.items)]
        self._process.connection.most_bytes = self._most_bytes * batch.size
        self._process.connection.send(command, blocks)

    def watch(self, now: float) -> None:
        """Tells the model which of its requests nobody waits for, and kills it if it hangs."""
        if (batch := self.batch) is None or self._process is None:
            return
        if places := batch.newly_cancelled():
            self._process.connection.send("cancel", note(places=places))
        if now > batch.stuck_at:
            self._process.kill("stuck", f"did not return from `execute` in {now - batch.run.started:.0f} s")

    async def _bring_up(self) -> Process:
        self._process = process = self._new_process()
        process.on_question, process.connection.most_bytes = self._questions.ask, self._most_bytes
        await self._initialize(process)
        process.on_done, process.on_leak = self._done, self._retire_if_leaking
        self._is_up, self.failure = True, None
        return process

    async def _keep_up(self, process: Process) -> None:
        while True:
            started = time.perf_counter()
            await asyncio.shield(process.ended)
            self._is_up, batch = False, self._take_batch()
            self._log.always("a Python model's process is replaced", reason=process.reason, cause=process.cause)
            if time.perf_counter() - started > _STABLE_SECONDS:
                self._early_ends = 0
            if batch is None and self._early_ends + 1 >= _CRASH_LOOP:
                self.failure = f"the Python model's process keeps ending, and last {process.cause}; see the log"
            self._owner.lost(self, process.reason)
            if batch is not None:
                self._owner.finished(self, batch, process_lost(process.cause))
            longest = _LONGEST_DELAY if batch is None else _LONGEST_DELAY_AFTER_REQUEST
            del batch
            process = await self._replace(longest)

    async def _replace(self, longest_delay: float) -> Process:
        while True:
            self._owner.changed(self)
            if self._early_ends:
                await asyncio.sleep(min(longest_delay, _FIRST_DELAY * 2 ** min(self._early_ends - 1, 20)))
            self._early_ends += 1
            try:
                process = await self._bring_up()
            except ServiceError as error:
                self.failure, longest_delay = error.message, _LONGEST_DELAY
                self._log.always("a Python model's process cannot be replaced", cause=error.message)
            else:
                self._owner.changed(self)
                return process

    def _done(self, blocks: list[Block]) -> None:
        results: list[Result] = []
        for block in blocks:
            received = Received(block, self._most_bytes)
            results += [(fields, received, index) for index, fields in enumerate(block.fields)]
        if (batch := self.batch) is None or len(results) != batch.size:
            raise ValueError("not the results of its batch")
        if batch.run.requests > 1 and results[0][0].get("is_shared"):
            if batch.split():
                self._log.write("warning", "a Python model raised for a batch, so each request runs alone")
                self.run(batch, "execute_each")
                return
            # The message could quote another caller's input.
            for fields, _, _ in results:
                fields["error"] = fields["exception"]
        self._take_batch()
        self._early_ends = 0
        self._retire_if_leaking()
        self._owner.finished(self, batch, results)

    def _take_batch(self) -> Batch | None:
        batch, self.batch, self._questions.origin = self.batch, None, None
        return batch

    def _retire_if_leaking(self) -> None:
        if self._process is not None and self._process.is_leaking and self.batch is None:
            self._process.stop("memory", self._process.excess)
