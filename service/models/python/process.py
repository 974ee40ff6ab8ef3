"""One process of a Python model, from its start to its end."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import Any, Literal, TypeAlias

from service.core.config import Config, mebibytes
from service.models.python.connection import MALFORMED, Connection
from service.models.python.failures import cannot_start, describe_status, interpreter_of, start_failure, text_of
from service.models.python.model_log import ModelLog, Output
from service.runtime.memory import usable_memory
from service.sandbox import monitor, python
from service.sandbox.environment import cache_folders, python_environment, python_ports, secret_files
from service.sandbox.python.wire import Block, note

Reason: TypeAlias = Literal["crashed", "stuck", "memory"]

_FINALIZE_SECONDS = 10
# With `python_memory_mb: auto`, a process may grow by this much, or by this share of the server's memory if less.
_MOST_GROWTH_BYTES, _MOST_GROWTH_SHARE = 2**32, 0.25
# A process over its limit may finish its batch, until it holds this many times the limit.
_KILLED_AT = 1.5
_SOCKET_BUFFER_BYTES = 2**22


class Process:
    """Its owner sets the callbacks. One that raises any of MALFORMED has the process killed."""

    def __init__(self, config: Config, log: ModelLog) -> None:
        self._config, self._log, self._loop = config, log, asyncio.get_running_loop()
        self.connection = Connection(self._receive, partial(self.kill, "crashed"))
        self.on_done: Callable[[list[Block]], None] = self._started
        self.on_question: Callable[[Process, str, Block], None] = _refuse
        self.on_leak: Callable[[], None] = lambda: None
        # It is done once the process and all its descendants are gone.
        self.ended = self._loop.create_future()
        self.reason: Reason = "crashed"
        # Why it is ending, as in "the process was stopped". Empty until then.
        self.cause = ""
        self.memory = 0
        self._most_memory = math.inf if isinstance(limit := config.python_memory_mb, str) else mebibytes(limit)
        self._first_reply: asyncio.Future[dict[str, Any]] = self._loop.create_future()
        self._control: socket.socket | None = None
        self._reports = b""
        self._reading: asyncio.Future[None] | None = None
        self._status = -int(signal.SIGKILL)

    async def start(self, command: str, **fields: object) -> dict[str, Any]:
        """Starts the process with its first command, and returns the reply. If that raises, the process is ending."""
        try:
            return await self._start(command, fields)
        except OSError as error:
            self.kill("crashed", "could not start")
            raise cannot_start(f"no process can be made ({error.strerror})", "raise the system's limits") from None
        except BaseException:
            self.kill("crashed", "could not start")
            raise

    def stop(self, reason: Reason = "crashed", cause: str = "was stopped") -> None:
        """Lets the model finalize, and kills it if that takes too long."""
        if self._first_reply.done() and not self.cause:
            self.reason, self.cause = reason, cause
            self.connection.send("stop", [])
            self._loop.call_later(_FINALIZE_SECONDS, self.kill, reason, cause)
        elif not self.cause:
            self.kill(reason, cause)

    def kill(self, reason: Reason, cause: str) -> None:
        if not self.cause:
            self.reason, self.cause = reason, cause
        if self._control is None:
            if not self.ended.done():
                self.ended.set_result(None)
            return
        self._tell_monitor(monitor.ABORT if reason == "stuck" else b"")

    @property
    def takes_work(self) -> bool:
        return not self.cause and self.connection.is_open

    @property
    def is_leaking(self) -> bool:
        return self.memory > self._most_memory

    @property
    def excess(self) -> str:
        return f"held {self.memory >> 20} MB, over the {self._most_memory / 2**20:.0f} MB of python_memory_mb"

    async def _start(self, command: str, fields: dict[str, object]) -> dict[str, Any]:
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            self.ended.add_done_callback(lambda _: self.connection.close())
            await self._loop.create_unix_connection(lambda: self.connection, sock=ours)
            if not self.cause:
                self._spawn(theirs.fileno())
        self.connection.send(command, note(**fields))
        seconds = self._config.python_start_timeout_s
        await asyncio.wait([self._first_reply, self.ended], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not self._first_reply.done():
            if self.ended.done():
                raise self._ended_early()
            self.kill("stuck", "did not start")
            raise cannot_start(f"it takes over {seconds:g} s", "see the log for where, or raise python_start_timeout_s")
        reply = self._checked(self._first_reply.result())
        if command == "initialize":
            await self._measure()
        return reply

    async def _measure(self) -> None:
        """Waits for a reading of the memory after `initialize`, which an automatic limit begins from."""
        self._reading = self._loop.create_future()
        self._tell_monitor(monitor.MEASURE)
        await asyncio.wait([self._reading, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if self.is_leaking:
            raise cannot_start(f"its process {self.excess}", "raise that setting")
        if math.isinf(self._most_memory):
            self._most_memory = self.memory + min(_MOST_GROWTH_BYTES, usable_memory() * _MOST_GROWTH_SHARE)

    def _tell_monitor(self, order: bytes) -> None:
        """An empty order kills the process. It may have ended already."""
        assert self._control is not None
        with contextlib.suppress(OSError):
            if order:
                self._control.send(order)
            else:
                self._control.shutdown(socket.SHUT_WR)

    def _checked(self, reply: dict[str, Any]) -> dict[str, Any]:
        try:
            if "error" in reply:
                if reply["traceback"]:
                    self._log.always("a Python model failed to start", traceback=text_of(reply["traceback"]))
                raise start_failure(reply, self._config)
        except MALFORMED:
            raise cannot_start("its process sent a malformed message", "check its model.py") from None
        return reply

    def _ended_early(self) -> Exception:
        if self.reason == "memory":
            return cannot_start(f"its process {self.cause}", "raise that setting")
        last = self._output.last_line if self._control is not None and self._status >= 0 else ""
        remedy = f"see the log, and check that python_interpreter ({interpreter_of(self._config)}) runs and has numpy"
        return cannot_start(f"its process {self.cause}" + (f" ({last})" if last else ""), remedy)

    def _spawn(self, descriptor: int) -> None:
        command = [interpreter_of(self._config), str(Path(python.__file__).with_name("boot.py")), str(descriptor)]
        hidden = secret_files(self._config, os.environ)
        program = monitor.Program(command, descriptor, hidden, python_ports(self._config), cache_folders(os.environ))
        control, theirs = socket.socketpair()
        reading, writing = os.pipe()
        with theirs, os.fdopen(writing, "wb") as output:
            self._control, self._output = control, Output(reading, self._log)
            control.sendall(json.dumps(program).encode() + b"\n")
            self._loop.add_reader(control.fileno(), self._read_reports, control)
            process = Popen(
                [sys.executable, "-P", "-m", monitor.__name__],
                env=python_environment(self._config, os.environ),
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                pass_fds=[descriptor],
                # Ctrl-C must reach only the server, which drains first.
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="python model", daemon=True).start()

    def _receive(self, kind: str, blocks: list[Block]) -> None:
        if kind == "done":
            self.on_done(blocks)
        elif kind == "log":
            (fields,) = blocks[0].fields
            self._log.write(fields["level"], "a Python model logged", text=text_of(fields["text"]))
        else:
            self.on_question(self, kind, blocks[0])

    def _started(self, blocks: list[Block]) -> None:
        if self._first_reply.done():
            raise ValueError("nothing was asked")
        self._first_reply.set_result(dict(blocks[0].fields[0]))

    def _read_reports(self, control: socket.socket) -> None:
        try:
            data = control.recv(2**16)
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(control.fileno())
            control.close()
            self._output.close()
            self.cause = self.cause or describe_status(self._status)
            self.ended.set_result(None)
            return
        *lines, self._reports = (self._reports + data).split(b"\n")
        for report in map(json.loads, lines):
            self.memory, self._status = report.get("memory", self.memory), report.get("status", self._status)
        if self._reading is not None and not self._reading.done():
            self._reading.set_result(None)
        if self.memory > _KILLED_AT * self._most_memory:
            self.kill("memory", self.excess)
        elif self.is_leaking:
            self.on_leak()


def _refuse(process: Process, kind: str, block: Block) -> None:
    raise ValueError("no question is expected")
