"""Starts the workers of `--workers`, replaces those that end, and passes messages among them. It serves nothing."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import Counter
from dataclasses import dataclass, field, replace

from service import __version__, logs
from service.config import Config
from service.meters import Readings
from service.workers.channel import Channel
from service.workers.seat import Seat, grpc_address_of, own_command, url_of

# The exit status of a worker whose event loop no longer turns.
STUCK = 71
_READING_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 10
_PING_SECONDS = 1
_MOST_FAILED_STARTS = 5


@dataclass(eq=False)
class _Worker:
    process: asyncio.subprocess.Process
    channel: Channel = field(init=False)
    is_ready: bool = False
    # Why it is leaving, once that is known. Its successor need not wait for its end.
    leaving: asyncio.Future[str] = field(default_factory=asyncio.Future)
    readings: Readings = field(default_factory=Readings)

    def leave(self, reason: str) -> None:
        if not self.leaving.done():
            self.leaving.set_result(reason)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)


def supervise(config: Config, seat: Seat) -> int:
    url, grpc = url_of(seat, config), grpc_address_of(seat)
    logs.info("listening", url=url, grpc=grpc, ortserve=__version__, workers=seat.workers)

    async def run() -> int:
        return await _Supervisor(config, seat).run()

    status = asyncio.run(run())
    logs.info("stopped", status=status)
    return status


class _Supervisor:
    def __init__(self, config: Config, seat: Seat) -> None:
        self._config = config
        self._seat = seat
        self._workers: set[_Worker] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # What the workers that have ended counted, so that no counter ever goes back.
        self._past = Readings()
        self._restarts = Counter[str]()
        self._seeded = asyncio.Event()
        self._stopping = asyncio.Event()
        self._has_been_ready = False
        self._status = 0

    async def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        keepers = [asyncio.create_task(self._keep_filled(index)) for index in range(self._seat.workers)]
        await self._stopping.wait()
        self._seeded.set()
        await asyncio.gather(*keepers)
        os.close(self._seat.listener)
        await asyncio.gather(*self._tasks)
        return self._status

    def _stop(self, number: int) -> None:
        self._stopping.set()
        for worker in self._workers:
            worker.leave("stopped")
            worker.send(number)

    async def _keep_filled(self, index: int) -> None:
        # The first worker alone publishes the models of the command line, and finds what is wrong with the settings.
        if index:
            await self._seeded.wait()
        failed_starts = 0
        while not self._stopping.is_set():
            worker = await self._start(index)
            reason = await worker.leaving
            if self._stopping.is_set():
                return
            is_hopeless = not self._seeded.is_set() or (
                failed_starts >= _MOST_FAILED_STARTS - 1 and not self._serving()
            )
            if is_hopeless and not worker.is_ready and (worker.process.returncode or 0) in (1, 2):
                self._status = worker.process.returncode or 0
                self._stop(signal.SIGINT)
                return
            self._restarts[reason] += 1
            logs.error("a worker is replaced", worker=index, pid=worker.process.pid, reason=reason)
            failed_starts = 0 if worker.is_ready else min(failed_starts + 1, 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), min(_LONGEST_PAUSE_SECONDS, 0.1 * (2**failed_starts - 1)))

    async def _start(self, index: int) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            seat = replace(
                self._seat,
                channel=theirs.fileno(),
                index=index,
                plants_seeds=not self._seeded.is_set(),
                accepts_at_once=not self._serving(),
            )
            process = await asyncio.create_subprocess_exec(
                *own_command(),
                env=seat.environment(),
                pass_fds=(seat.listener, theirs.fileno()),
                # Ctrl-C would otherwise reach it twice, and the second ends it at once.
                start_new_session=True,
            )
        worker = _Worker(process)
        worker.channel = await Channel.over(
            ours,
            {
                "ready": lambda _: self._note_ready(worker, index),
                "leaving": lambda reason: self._note_leaving(worker, reason),
                "last_readings": lambda readings: self._note_readings(worker, readings),
                "readings": lambda _: self._gather_readings(),
                "changed": lambda name: self._announce(worker, name),
            },
        )
        self._workers.add(worker)
        self._tasks.add(task := asyncio.create_task(self._follow(worker)))
        task.add_done_callback(self._tasks.discard)
        if self._stopping.is_set():
            worker.leave("stopped")
            worker.send(signal.SIGINT)
        return worker

    async def _follow(self, worker: _Worker) -> None:
        pinging = asyncio.create_task(self._ping(worker))
        status = await worker.process.wait()
        await worker.channel.closed
        pinging.cancel()
        self._workers.remove(worker)
        self._past.add(worker.readings.counters())
        worker.leave({0: "stopped", STUCK: "stuck", -signal.SIGKILL: "killed"}.get(status, "crashed"))

    async def _ping(self, worker: _Worker) -> None:
        """A worker watches itself, and this is for one that cannot: frozen, or stuck holding the interpreter's lock."""
        missed = 0
        # Counted and not timed, since the whole machine may have been paused.
        while missed * _PING_SECONDS < 2 * self._config.stuck_after_s:
            if await worker.channel.ask("ping", seconds=_PING_SECONDS) or not worker.is_ready:
                missed = 0
                await asyncio.sleep(_PING_SECONDS)
            elif worker.channel.closed.done():
                return
            else:
                missed += 1
        worker.leave("stuck")
        worker.send(signal.SIGKILL)

    def _serving(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.is_ready and not worker.leaving.done()]

    async def _note_ready(self, worker: _Worker, index: int) -> None:
        worker.is_ready = True
        self._seeded.set()
        logs.info("worker ready", worker=index, pid=worker.process.pid)
        if not self._has_been_ready and len(self._serving()) == self._seat.workers:
            self._has_been_ready = True
            logs.info("ready")

    async def _note_leaving(self, worker: _Worker, reason: str) -> None:
        worker.leave(reason)

    async def _note_readings(self, worker: _Worker, readings: Readings | None) -> None:
        worker.readings = readings or worker.readings

    async def _gather_readings(self) -> Readings:
        async def update(worker: _Worker) -> None:
            await self._note_readings(worker, await worker.channel.ask("readings", seconds=_READING_SECONDS))

        await asyncio.gather(*map(update, self._workers))
        total = Readings(restarts=self._restarts.copy())
        for readings in (self._past, *(worker.readings for worker in self._workers)):
            total.add(readings)
        return total

    async def _announce(self, sender: _Worker, name: str) -> None:
        others = (worker for worker in self._workers if worker.is_ready and worker is not sender)
        await asyncio.gather(*(each.channel.ask("changed", name, self._config.admission_timeout_s) for each in others))
