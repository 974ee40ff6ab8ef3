"""`python -m tests.support.preloaded KIND LISTENER` is a process that `forking.start` forks from."""

import gc
import importlib
import json
import os
import pkgutil
import re
import runpy
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path

from tests.support.forking import NUMBER, fork_sandboxes

# A package of ours stands for all its modules. As in a real process, a server has no onnx.
_IMPORTS = {
    "server": """service.cli.main service.app service.admin service.catalog service.codecs service.store
        service.telemetry service.transport service.workers.startup uvicorn.lifespan.off
        anyio._backends._asyncio""",
    "command": "service.cli service.codecs httpcore rich.progress",
    "sandbox": "service.sandbox.child service.sandbox.isolation service.graph",
}
# These are read as a process starts or imports, so a process that wants other values is not forked.
_READ_AT_START = re.compile(r"(PYTHON|DYLD_|LD_|MALLOC_|GLIBC_|LANG|LC_|TZ|OMP_|NPY_|ONNX_|PROTOCOL_BUFFERS_).*")


def _read_at_start(environment):
    # An installed package needs no PYTHONPATH, and Python itself sets LC_CTYPE in the C locale.
    defaults = {name: os.environ.get(name) for name in ("PYTHONPATH", "LC_CTYPE")}
    return defaults | {name: value for name, value in environment.items() if _READ_AT_START.fullmatch(name)}


def _preload(names):
    """Returns the variables that the imports have set."""
    before = dict(os.environ)
    # Its threads would not survive the fork.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    for name in names:
        module = importlib.import_module(name)
        if name.startswith("service."):
            for inner in pkgutil.walk_packages(getattr(module, "__path__", []), f"{name}."):
                importlib.import_module(inner.name)
    gc.freeze()
    gc.enable()
    return dict(os.environ.items() - before.items())


def _serve(kind, listener):
    """Returns only in a process that is to run a command, which it gives."""
    set_by_imports = None
    # Nothing waits for the monitor processes, so the kernel must reap them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if set_by_imports is None:
            set_by_imports = _preload(_IMPORTS[kind].split())
            if kind != "sandbox":
                fork_sandboxes()
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                return _monitor(connection, set_by_imports)
    os._exit(0)


def _monitor(connection, set_by_imports):
    """Forks the process, and tells the caller its id and later its exit status. An id of 0 is a refusal."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as lines:
        command, environment, folder, process_group = json.loads(lines.readline())
    if _read_at_start(environment) != _read_at_start(os.environ):
        connection.sendall(NUMBER.pack(0))
        os._exit(0)
    if not (pid := os.fork()):
        if process_group is not None:
            os.setpgid(0, process_group)
        _take_over(streams, set_by_imports | environment, folder)
        return command
    for descriptor in streams:
        os.close(descriptor)
    try:
        connection.sendall(NUMBER.pack(pid))
        connection.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def _take_over(streams, environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, (name, descriptor) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(descriptor, number)
        os.close(descriptor)
        # Opened again, since a stream remembers whether it is a terminal and whether it can seek.
        old, buffering = getattr(sys, name), 1 if name == "stderr" else -1
        stream = os.fdopen(number, old.mode, buffering, old.encoding, errors=old.errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _run(command):
    module, *arguments = command[command.index("-m") + 1 :]
    if command[1] != "-P":
        sys.path.insert(0, str(Path.cwd()))
    # The supervisor starts further workers with `orig_argv`.
    sys.orig_argv, sys.argv = command, [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    # Ctrl-C is for the tests and their servers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    wanted = _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _run(wanted)
