"""Runs a program in isolation, reports its memory and its end, and leaves none of its descendants behind.

Its standard input is a socket, which brings a `Program` and takes back lines of JSON. When the other side closes it,
or dies, the program is killed.
"""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from service.sandbox.isolation import adopt_orphans, isolate

_REPORT_SECONDS = 0.25
_CANNOT_START = 127
# The orders that may follow the program: to report its memory now, and to let it write its stack before it is killed.
MEASURE, ABORT = b"m", b"a"


class Program(NamedTuple):
    command: list[str]
    # The one descriptor that it inherits, beside its standard streams.
    descriptor: int
    hidden_files: list[str]
    # The TCP ports that it may connect to.
    ports: list[int]
    cache_folders: list[str]


def _run(control: socket.socket) -> None:
    with control.makefile("rb", buffering=0) as lines:
        program = Program(*json.loads(lines.readline()))
    adopt_orphans()
    # A service manager may signal every process at once, while the worker still needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if not (child := os.fork()):
        _become(program)
    os.close(program.descriptor)
    status = None
    with contextlib.suppress(ConnectionError):
        status = _watch(child, control, woken)
    _kill_all(child)
    with contextlib.suppress(ConnectionError):
        _report(control, status=-signal.SIGKILL if status is None else status)


def _become(program: Program) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # When a container runs out of memory first, the kernel should pick this process and not the server.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        if sys.platform == "linux":
            # On a busy machine it would otherwise take the worker's core as soon as it gets a batch.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # Whatever is made later in a folder above a hidden file cannot be read.
        for folder in program.cache_folders if program.hidden_files else ():
            with contextlib.suppress(OSError, RuntimeError):
                Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
        isolate(program.hidden_files, program.ports, kept=program.descriptor)
        os.execvp(program.command[0], program.command)
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(_CANNOT_START)


def _watch(child: int, control: socket.socket, woken: socket.socket) -> int | None:
    """Returns the child's exit status, or None if it is to be killed."""
    is_aborted = False
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        if is_aborted:
            return None
        ready = select.select([control, woken], [], [], _REPORT_SECONDS)[0]
        if woken in ready:
            woken.recv(4096)
        order = control.recv(1) if control in ready else MEASURE
        if order == MEASURE:
            _report(control, memory=sum(map(_memory, _descendants(os.getpid()))))
        elif is_aborted := order == ABORT:
            os.kill(child, signal.SIGABRT)
            select.select([woken], [], [], _REPORT_SECONDS)
        else:
            return None


def _kill_all(child: int) -> None:
    """Those that left the child's process group become this process's children as their parents die."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in _descendants(os.getpid()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            os.wait()


def _descendants(process: int) -> Iterator[int]:
    """Empty outside Linux."""
    children = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            with contextlib.suppress(OSError):
                children += (thread / "children").read_bytes().split()
    for child in map(int, children):
        yield child
        yield from _descendants(child)


def _memory(process: int) -> int:
    """Returns the resident memory that is not backed by a file."""
    try:
        resident, mapped = map(int, Path(f"/proc/{process}/statm").read_bytes().split()[1:3])
    except OSError:
        return 0
    return (resident - mapped) * resource.getpagesize()


def _report(control: socket.socket, **fields: int) -> None:
    control.sendall(json.dumps(fields).encode() + b"\n")


if __name__ == "__main__":
    _run(socket.socket(fileno=sys.stdin.fileno()))
    os._exit(0)
