"""Starts `python -m MODULE` by forking a process that has done the imports, which are most of the time of a start.

The module's real `__main__` runs, with the arguments, variables, folder and streams that it is given. A test about
start-up, imports, memory, crashes or the tree of processes has the marker `fresh_interpreter`, and forks nothing.
Neither does anything outside pytest, such as a benchmark.
"""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Names the folder with a socket for each preloaded process.
SOCKETS = "TESTS_PRELOADED"
NUMBER = struct.Struct("i")
_SERVERS = ("service", "tests.support.gated", "tests.inference.hooked")


@contextlib.contextmanager
def preloaded_processes(environment):
    """While this lasts, this process and its children can fork. Each imports nothing until it is first needed."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preloaded-"))
        for kind in ("server", "command", "sandbox"):
            with socket.create_server(f"{folder}/{kind}", family=socket.AF_UNIX) as listener:
                command = [sys.executable, "-P", "-m", "tests.support.preloaded", kind, str(listener.fileno())]
                # It ends when its standard input closes.
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
                )
            stack.enter_context(process)
        os.environ[SOCKETS] = folder
        stack.callback(os.environ.pop, SOCKETS)
        yield


@contextlib.contextmanager
def fresh_interpreters():
    """While this lasts, nothing is forked."""
    folder = os.environ.pop(SOCKETS, None)
    try:
        yield
    finally:
        if folder is not None:
            os.environ[SOCKETS] = folder


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, pid, connection):
        self.args, self.pid, self._connection = args, pid, connection
        self.returncode = None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            readable = select.poll()
            readable.register(self._connection, select.POLLIN)
            if not readable.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            # Left in the socket, since another thread may wait too.
            (self.returncode,) = NUMBER.unpack(self._connection.recv(NUMBER.size, socket.MSG_PEEK))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._connection.close()


def start(command, *, env, cwd=None, stdin=0, stdout=1, stderr=2, process_group=None):
    """As `subprocess.Popen`, to which it falls back. Each stream is a descriptor or `subprocess.DEVNULL`."""
    command = list(map(str, command))
    if (kind := _kind(command)) and (folder := os.environ.get(SOCKETS)):
        request = [command, dict(env), str(Path(cwd or ".").absolute()), process_group]
        connection = socket.socket(socket.AF_UNIX)
        if pid := _fork(connection, f"{folder}/{kind}", request, (stdin, stdout, stderr)):
            return Forked(command, pid, connection)
        connection.close()
    return subprocess.Popen(
        command, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr, process_group=process_group
    )


def run(command, *, env, cwd=None, stdin=b"", stderr=subprocess.PIPE, timeout=None):
    """As `subprocess.run`, with `stdin` as its input and its output captured."""
    (their_input, our_input), (output, their_output), (errors, their_errors) = os.pipe(), os.pipe(), os.pipe()
    target = {subprocess.PIPE: their_errors, subprocess.STDOUT: their_output}.get(stderr, stderr)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(_write, our_input, stdin)
        printed, complained = pool.submit(_read, output), pool.submit(_read, errors)
        try:
            process = start(command, env=env, cwd=cwd, stdin=their_input, stdout=their_output, stderr=target)
        finally:
            for descriptor in (their_input, their_output, their_errors):
                os.close(descriptor)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, status, printed.result(), complained.result())


def fork_sandboxes():
    """Makes this process fork the sandbox's fork server too."""
    from service.sandbox import processes

    assert processes.Popen is subprocess.Popen
    processes.Popen = start


def _kind(command):
    match command:
        case [sys.executable, "-P", "-m", "service.sandbox.fork_server"]:
            return "sandbox"
        case [sys.executable, "-m", module, "serve", *_] if module in _SERVERS:
            return "server"
        case [sys.executable, "-m", "service", *_]:
            return "command"
    return None


def _fork(connection, address, request, streams):
    """The new process's id, or 0 if it needs a fresh interpreter."""
    try:
        connection.connect(address)
        with Path(os.devnull).open("r+b") as null:
            socket.send_fds(connection, [b"."], [null.fileno() if s == subprocess.DEVNULL else s for s in streams])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return NUMBER.unpack(connection.recv(NUMBER.size))[0]
    except ConnectionError:
        # One of its imports has failed, and a fresh interpreter shows that error where it belongs.
        return 0


def _write(descriptor, content):
    with contextlib.suppress(BrokenPipeError), os.fdopen(descriptor, "wb") as pipe:
        pipe.write(content)


def _read(descriptor):
    with os.fdopen(descriptor, "rb") as pipe:
        return pipe.read()
