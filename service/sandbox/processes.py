"""Starts children through the fork server, and stops that server when no jobs arrive for a while."""

import asyncio
import json
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from subprocess import DEVNULL, Popen
from typing import IO

from service.sandbox import fork_server
from service.sandbox.fork_server import Launch

# It holds about 100 MB, which a server that only predicts should not pay for.
_IDLE_SECONDS = 30


class Processes:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._control: socket.socket | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run(self, launch: Launch, log: IO[bytes], seconds: float) -> int:
        """Runs a child until it has ended. Returns its exit status or minus its signal, SIGALRM on a timeout."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                ours.sendall(json.dumps(launch).encode() + b"\n")
                self._send([theirs.fileno(), log.fileno()])
            ours.setblocking(False)
            ended = asyncio.ensure_future(_read_status(ours))
            try:
                return await asyncio.wait_for(asyncio.shield(ended), seconds)
            except TimeoutError:
                return -signal.SIGALRM
            finally:
                if not ended.done():
                    ours.shutdown(socket.SHUT_WR)
                    await ended
                self._postpone_stop()

    def _send(self, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._control or self._start(), [b"."], descriptors)
        except ConnectionError:
            # The fork server was killed, perhaps because memory ran out.
            socket.send_fds(self._start(), [b"."], descriptors)

    def _start(self) -> socket.socket:
        self._stop()
        ours, theirs = socket.socketpair()
        with theirs:
            process = Popen(
                # -P keeps the working folder off its path.
                [sys.executable, "-P", "-m", fork_server.__name__],
                env=self._environment,
                stdin=theirs.fileno(),
                stdout=DEVNULL,
                # Ctrl-C must reach only the server, which lets a validation finish.
                process_group=0,
            )
        threading.Thread(target=process.wait, name="fork server", daemon=True).start()
        self._control = ours
        return ours

    def _postpone_stop(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._stop)

    def _stop(self) -> None:
        """Tells the fork server to exit. It still starts the jobs that were sent, and running children go on."""
        if self._control is not None:
            self._control.close()
            self._control = None


async def _read_status(connection: socket.socket) -> int:
    try:
        return int(await asyncio.get_running_loop().sock_recv(connection, 16) or -signal.SIGKILL)
    except ConnectionError:
        return -signal.SIGKILL
