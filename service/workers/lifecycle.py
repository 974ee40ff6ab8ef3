"""A worker's lifecycle: what it tells the supervisor, and how it ends."""

import asyncio
import os
import pickle
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from service.core import logs
from service.core.config import Config
from service.core.counters import Readings
from service.core.names import KeptKind
from service.models.kept_requests import KeptRequests
from service.workers.channel import Channel, Handlers
from service.workers.context import WorkerContext
from service.workers.draining import DrainingServer
from service.workers.supervisor import STUCK
from service.workers.watchdog import Watch

# The exit status after a GPU error that only a new process can recover from.
_POISONED = 70
_LAST_WORDS_SECONDS = 5


class Duties(NamedTuple):
    read: Callable[[], Readings]
    # Given the name of a model that another worker has changed.
    take_over: Callable[[str], Awaitable[object]]
    unload_disabled: Callable[[], None]
    kept: KeptRequests


class Lifecycle:
    def __init__(self, config: Config, context: WorkerContext) -> None:
        self.watch = Watch(config.store, config.stuck_after_s)
        self._config = config
        self._context = context
        self._status = 0

    async def begin(self, http: DrainingServer, duties: Duties) -> None:
        self._http, self._duties = http, duties
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, http.handle_exit)
        if self._context.accepts_at_once:
            http.may_accept.set()
        handlers: Handlers = {
            "ping": _pong,
            "readings": self._read,
            "changed": self._take_over,
            "kept_requests": self._read_kept,
            "clear_kept_requests": self._clear_kept,
        }
        self._channel = await Channel.over(socket.socket(fileno=self._context.channel), handlers)
        http.before_accepting = lambda: self._channel.ask("accepting")
        http.is_last = lambda: self._channel.ask("is_last", seconds=_LAST_WORDS_SECONDS)
        # Without its supervisor, nothing would ever stop it.
        self._channel.closed.add_done_callback(lambda _: http.stop())
        self.watch.start(lambda: self._retire(STUCK, "stuck"), lambda: os._exit(STUCK), duties.unload_disabled)

    @property
    def is_shutting_down(self) -> bool:
        """Whether the whole server is stopping, and not only this worker."""
        return self._http.should_exit and not self._http.is_retiring

    async def become_ready(self) -> None:
        self._http.may_accept.set()
        await self._channel.ask("ready")

    async def announce(self, name: str) -> None:
        await self._channel.ask("changed", name)

    async def readings(self) -> Readings:
        """Returns the metrics of all workers, or this worker's alone if the supervisor does not answer."""
        gathered: Readings | None = await self._channel.ask("readings")
        return gathered or self._duties.read()

    async def ask_workers(self, question: str, argument: object) -> list[Any] | None:
        """Returns the answers of all workers, this one included, or None if one does not answer."""
        answers: list[Any] | None = await self._channel.ask("ask_workers", (question, argument))
        return answers

    def on_poisoned(self) -> None:
        if self._status != _POISONED:
            logs.error("the GPU cannot recover in this worker, which drains and is replaced")
            self._retire(_POISONED, "sticky_error")

    async def end(self) -> int:
        self.watch.close()
        await self._channel.ask("last_readings", self._duties.read(), _LAST_WORDS_SECONDS)
        return self._status

    def _retire(self, status: int, reason: str) -> None:
        # This may be called on a thread, when a load finds that a provider is broken.
        self._status = _POISONED if self._status == _POISONED else status
        self._http.retire(self._config.stuck_after_s if status == STUCK else self._config.drain_timeout_s)
        asyncio.run_coroutine_threadsafe(self._channel.ask("leaving", reason), self._channel.closed.get_loop())

    async def _read(self, _: None) -> Readings:
        return self._duties.read()

    async def _read_kept(self, wanted: tuple[str, KeptKind]) -> bytes:
        # As bytes, so that the supervisor need not import numpy to pass them on.
        return await asyncio.to_thread(pickle.dumps, self._duties.kept.read(*wanted))

    async def _clear_kept(self, model: str) -> bool:
        self._duties.kept.clear(model)
        return True

    async def _take_over(self, name: str) -> None:
        await self._duties.take_over(name)


async def _pong(_: Any) -> bool:
    return True
