"""Starts the workers, replaces those that end, and passes messages among them.

It serves nothing and imports little, since every server pays for its memory.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from service.core import logs
from service.core.counters import Readings
from service.workers.channel import Channel
from service.workers.context import WorkerContext, inherited_context

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The exit status of a worker whose event loop is blocked.
STUCK = 71
# The exit statuses of a worker that cannot start with its settings or files.
_REFUSALS = (1, 2)
_VARIABLE = "_ORTSERVE_SUPERVISION"
_PROCESS_NAME = Path("/proc/self/comm")
_READING_SECONDS = 2
_ASKING_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 10
# A request can crash a worker before it is ready, and the other callers are waiting.
_LONGEST_PAUSE_AFTER_CRASH_SECONDS = 0.3
_PING_SECONDS = 1
_MOST_FAILED_STARTS = 5
# This exceeds the number of crashes that it takes to disable a version.
_MOST_QUICK_STARTS = 20


class Supervision(NamedTuple):
    """The worker that is running already, and the settings that a supervisor needs."""

    first_pid: int
    first_channel: int
    stuck_after_s: float
    admission_timeout_s: float
    log_level: str
    log_format: str


@dataclass(eq=False)
class _Worker:
    pid: int
    status: asyncio.Future[int] = field(default_factory=asyncio.Future)
    channel: Channel = field(init=False)
    has_accepted: bool = False
    # Set once it has said that it will accept no more.
    has_left_ports: bool = False
    is_ready: bool = False
    # Why it is leaving, once that is known. Its successor need not wait for its end.
    leaving: asyncio.Future[str] = field(default_factory=asyncio.Future)
    readings: Readings = field(default_factory=Readings)

    def leave(self, reason: str) -> None:
        if not self.leaving.done():
            self.leaving.set_result(reason)

    @property
    def cannot_start(self) -> bool:
        """Whether it has ended for a reason that no request or model can have given it."""
        if self.is_ready or not self.status.done():
            return False
        return not self.has_accepted or self.status.result() in _REFUSALS

    def send(self, number: int) -> None:
        if not self.status.done():
            os.kill(self.pid, number)


def become_supervisor(context: WorkerContext, supervision: Supervision) -> NoReturn:
    """Replaces this process with the supervisor. The pid and the socket are kept, and the imports are dropped."""
    for descriptor in (*context.listeners, supervision.first_channel):
        os.set_inheritable(descriptor, True)
    name = _PROCESS_NAME.read_text().strip() if sys.platform == "linux" else ""
    environment = context.environment() | {_VARIABLE: json.dumps([name, *supervision])}
    os.execve(sys.executable, [sys.executable, "-P", "-m", __name__, *sys.orig_argv[1:]], environment)


def _main() -> int:
    name, *fields = json.loads(os.environ.pop(_VARIABLE))
    supervision, context = Supervision(*fields), inherited_context()
    assert context is not None
    # So that `ps` and `killall` know the server by the name that it was started with.
    with contextlib.suppress(OSError):
        _PROCESS_NAME.write_text(name)
    os.set_inheritable(supervision.first_channel, False)
    logs.configure(supervision.log_level, supervision.log_format)
    try:
        status = asyncio.run(_Supervisor(supervision, context, [sys.executable, *sys.argv[1:]]).run())
    finally:
        if context.temporary_store is not None:
            shutil.rmtree(context.temporary_store, ignore_errors=True)
    # After a failed start, the worker's error should stay the last line of the log.
    if status not in _REFUSALS:
        logs.info("stopped", status=status)
    return status


class _Supervisor:
    def __init__(self, supervision: Supervision, context: WorkerContext, command: list[str]) -> None:
        self._supervision = supervision
        self._command = command
        self._context = context
        self._workers: set[_Worker] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # What the workers that have ended counted, so that no counter ever goes back.
        self._past = Readings()
        self._restarts = Counter[str]()
        self._has_published = asyncio.Event()
        self._stopping = asyncio.Event()
        self._has_been_ready = False
        self._status = 0

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        first = await self._adopt(0, self._supervision.first_pid, socket.socket(fileno=self._supervision.first_channel))
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._stop, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        keepers = [
            asyncio.create_task(self._keep_filled(index, None if index else first))
            for index in range(self._context.workers)
        ]
        for keeper in keepers:
            # If no process can be started, stop the server, or it would hold a port that nobody serves.
            keeper.add_done_callback(lambda _: None if self._stopping.is_set() else self._stop(signal.SIGINT))
        await self._stopping.wait()
        self._has_published.set()
        await asyncio.gather(*keepers)
        for listener in self._context.listeners:
            os.close(listener)
        await asyncio.gather(*self._tasks)
        return self._status

    def _stop(self, number: int) -> None:
        self._stopping.set()
        for worker in self._workers:
            worker.leave("stopped")
            worker.send(number)

    async def _keep_filled(self, index: int, running: _Worker | None) -> None:
        # The first worker alone publishes the models of the command line, and finds what is wrong with the settings.
        if index:
            await self._has_published.wait()
        failed_starts = 0
        while not self._stopping.is_set():
            worker, running = running or await self._adopt(index, *self._spawn(index)), None
            reason = await worker.leaving
            if self._stopping.is_set():
                return
            is_hopeless = not self._has_published.is_set() or (
                failed_starts >= _MOST_FAILED_STARTS - 1 and not self._serving()
            )
            if is_hopeless and worker.cannot_start:
                self._status = status if (status := worker.status.result()) >= 0 else 128 - status
                self._stop(signal.SIGINT)
                return
            self._restarts[reason] += 1
            logs.error("a worker is replaced", worker=index, pid=worker.pid, reason=reason)
            failed_starts = 0 if worker.is_ready else failed_starts + 1
            is_lasting = worker.cannot_start or failed_starts > _MOST_QUICK_STARTS
            longest = _LONGEST_PAUSE_SECONDS if is_lasting else _LONGEST_PAUSE_AFTER_CRASH_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), min(longest, 0.1 * (2 ** min(failed_starts, 10) - 1)))

    def _spawn(self, index: int) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            context = replace(
                self._context,
                channel=theirs.fileno(),
                index=index,
                publishes_startup_models=not self._has_published.is_set(),
                accepts_at_once=not self._serving(),
            )
            # A worker gets its own process group, or Ctrl-C would reach it twice, and the second would skip the drain.
            # It gets no session of its own, since Linux would then give it a separate share of the CPUs.
            return os.posix_spawn(sys.executable, self._command, context.environment(), setpgroup=0), ours

    def _reap(self) -> None:
        """Reaps every child. As a container's first process, it also inherits the children of a crashed worker."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for worker in self._workers:
                    if worker.pid == ended[0] and not worker.status.done():
                        worker.status.set_result(os.waitstatus_to_exitcode(ended[1]))

    async def _adopt(self, index: int, pid: int, end: socket.socket) -> _Worker:
        # Register it before any await, during which it could be reaped.
        self._workers.add(worker := _Worker(pid))
        worker.channel = await Channel.over(
            end,
            {
                "accepting": lambda _: self._note_accepting(worker),
                "ready": lambda _: self._note_ready(worker, index),
                "leaving": lambda reason: self._note_leaving(worker, reason),
                "last_readings": lambda readings: self._note_readings(worker, readings),
                "is_last": lambda _: self._note_leaving_ports(worker),
                "readings": lambda _: self._gather_readings(),
                "ask_workers": lambda call: self._ask_workers(*call),
                "changed": lambda name: self._announce(worker, name),
            },
        )
        # It may have ended already.
        self._reap()
        self._tasks.add(task := asyncio.create_task(self._follow(worker)))
        task.add_done_callback(self._tasks.discard)
        if self._stopping.is_set():
            worker.leave("stopped")
            worker.send(signal.SIGINT)
        return worker

    async def _follow(self, worker: _Worker) -> None:
        pinging = asyncio.create_task(self._ping(worker))
        status = await worker.status
        await worker.channel.closed
        pinging.cancel()
        self._workers.remove(worker)
        self._past.add(worker.readings.counters())
        worker.leave({0: "stopped", STUCK: "stuck", -signal.SIGKILL: "killed"}.get(status, "crashed"))

    async def _ping(self, worker: _Worker) -> None:
        """Kills a worker that is frozen or stuck holding the GIL, which its own watchdog cannot notice."""
        missed = 0
        # Counted and not timed, since the whole machine may have been paused.
        while missed * _PING_SECONDS < 2 * self._supervision.stuck_after_s:
            # A load may hold the GIL for long. It is waited for, unless the worker is to end anyway.
            is_excused = not worker.is_ready and not worker.leaving.done()
            has_answered = await worker.channel.ask("ping", seconds=_PING_SECONDS)
            missed = 0 if has_answered or is_excused else missed + 1
            if has_answered or worker.channel.closed.done():
                await asyncio.sleep(_PING_SECONDS)
        worker.leave("stuck")
        worker.send(signal.SIGKILL)

    def _serving(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.is_ready and not worker.leaving.done()]

    async def _note_leaving_ports(self, worker: _Worker) -> bool:
        """Returns whether it is the last to accept. The others may still be running, and may end in any order."""
        worker.has_left_ports = True
        # If it alone was signalled, callers need its successor now. After a failed start, its exit status decides.
        if worker.is_ready:
            worker.leave("stopped")
        accepting = (each.has_accepted and not each.has_left_ports for each in self._workers)
        return self._stopping.is_set() and not any(accepting)

    async def _note_accepting(self, worker: _Worker) -> None:
        worker.has_accepted = True

    async def _note_ready(self, worker: _Worker, index: int) -> None:
        worker.is_ready = True
        self._has_published.set()
        logs.info("worker ready", worker=index, pid=worker.pid)
        if not self._has_been_ready and len(self._serving()) == self._context.workers:
            self._has_been_ready = True
            logs.info("ready")

    async def _note_leaving(self, worker: _Worker, reason: str) -> None:
        worker.has_left_ports = True
        worker.leave(reason)

    async def _note_readings(self, worker: _Worker, readings: Readings | None) -> None:
        worker.readings = readings or worker.readings

    async def _gather_readings(self) -> Readings:
        async def update(worker: _Worker) -> None:
            await self._note_readings(worker, await worker.channel.ask("readings", seconds=_READING_SECONDS))

        await asyncio.gather(*(update(each) for each in self._workers if each.has_accepted))
        total = Readings(restarts=self._restarts.copy())
        for readings in (self._past, *(worker.readings for worker in self._workers)):
            total.add(readings)
        return total

    async def _ask_workers(self, question: str, argument: object) -> list[object] | None:
        """Returns the answer of each worker, or None if one that still runs gives none."""
        workers = [worker for worker in self._workers if worker.has_accepted]
        answers = await asyncio.gather(*(each.channel.ask(question, argument, _ASKING_SECONDS) for each in workers))
        of_running = [answer for each, answer in zip(workers, answers, strict=True) if not each.channel.closed.done()]
        return None if None in of_running else of_running

    async def _announce(self, sender: _Worker, name: str) -> None:
        others = (worker for worker in self._workers if worker.is_ready and worker is not sender)
        seconds = self._supervision.admission_timeout_s
        await asyncio.gather(*(each.channel.ask("changed", name, seconds) for each in others))


if __name__ == "__main__":
    sys.exit(_main())
