"""uvicorn's server, extended to delay accepting and to shut down without dropping a request."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType
from typing import Protocol

import uvicorn

from service.core import logs
from service.workers.ports import close_port

_POLL_SECONDS = 0.05
# For a connection that was accepted just before the end, and whose request is still on its way.
_LINGER_SECONDS = 1
_CLOSE = (b"connection", b"close")


class Companion(Protocol):
    """A second server, which accepts callers for as long as this one does."""

    async def start(self, listener: socket.socket, backlog: int) -> asyncio.Server: ...

    async def adopt(self, accepted: socket.socket) -> None: ...

    async def stop(self, is_out_of_time: Callable[[], bool]) -> None:
        """Ends its connections, each after its last answer if there is time."""


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: int, delay_seconds: float, timeout_seconds: float) -> None:
        super().__init__(config)
        # The server uses a duplicate of this descriptor, so this one stays open after the server has closed its own.
        self._listener = listener
        self.may_accept = asyncio.Event()
        self._delay_seconds = delay_seconds
        self._timeout_seconds = timeout_seconds
        # Whether the socket stays open after this server, for its successor or other workers.
        self.is_retiring = False
        # With the descriptor of its listening socket.
        self.companion: tuple[Companion, int] | None = None
        self.before_accepting: Callable[[], Awaitable[object]] | None = None
        # Tells whether the port closes with this worker. A signal may have been meant for the worker alone.
        self.is_last: Callable[[], Awaitable[object]] | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._delay_seconds, self.force_exit = 0, self.should_exit
        self.should_exit, self.is_retiring = True, False

    def stop(self) -> None:
        self.should_exit, self._delay_seconds = True, 0

    def retire(self, timeout_seconds: float) -> None:
        if not self.should_exit:
            self.should_exit = self.is_retiring = True
            self._timeout_seconds = min(self._timeout_seconds, timeout_seconds)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        while not self.may_accept.is_set():
            if self.should_exit:
                return
            await asyncio.sleep(_POLL_SECONDS)
        if self.before_accepting is not None:
            await self.before_accepting()
        await super().startup(sockets)
        if self.companion is not None:
            companion, listener = self.companion
            self.servers.append(await companion.start(socket.socket(fileno=os.dup(listener)), self.config.backlog))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logs.info("draining")
        # Close each busy connection with a reply, so that none is closed while a request is being sent.
        self.config.encoded_headers.append(_CLOSE)
        self.server_state.default_headers = [*self.server_state.default_headers, _CLOSE]
        began = time.monotonic()
        if not self.is_retiring:
            await self._serve_on(began)
        end = began + self._delay_seconds + self._timeout_seconds
        for server in self.servers:
            server.close()
        if not self.is_retiring:
            await self._close_ports()
        companion_stopped = asyncio.create_task(self._stop_companion(max(end, time.monotonic() + _LINGER_SECONDS)))
        lingered = time.monotonic() + _LINGER_SECONDS
        while self._expects_requests() and time.monotonic() < lingered:
            await asyncio.sleep(_POLL_SECONDS)
        self.config.timeout_graceful_shutdown = max(1, round(end - time.monotonic()))
        aborting = asyncio.create_task(self._abort_finished())
        await super().shutdown(sockets)
        aborting.cancel()
        # Requests that outlasted the timeout have been cancelled. Let them send their errors.
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LINGER_SECONDS)
        await companion_stopped

    async def _stop_companion(self, end: float) -> None:
        if self.companion is not None:
            await self.companion[0].stop(lambda: self.force_exit or time.monotonic() > end)

    async def _abort_finished(self) -> None:
        """Aborts closing TLS connections, which wait for a close_notify that an idle client never sends."""
        finished: set[asyncio.Transport] = set()
        while True:
            await asyncio.sleep(_LINGER_SECONDS)
            transports = {each.transport for each in self.server_state.connections}
            earlier, finished = finished, {t for t in transports if t.is_closing() and not t.get_write_buffer_size()}
            for transport in earlier & finished:
                transport.abort()

    async def _serve_on(self, began: float) -> None:
        """Keeps accepting until load balancers have had time to see /readyz fail, and the accepted work is done."""
        accepted = [cycle for each in self.server_state.connections if (cycle := getattr(each, "cycle", None))]
        while (
            not self.force_exit and (elapsed := time.monotonic() - began - self._delay_seconds) < self._timeout_seconds
        ):
            if elapsed >= 0 and all(cycle.response_complete or cycle.disconnected for cycle in accepted):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _close_ports(self) -> None:
        """Closes the ports, and serves the callers that were in their backlogs."""
        is_last = self.is_last is not None and bool(await self.is_last())
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        protocol = partial(self.config.http_protocol_class, **arguments)
        connect = partial(asyncio.get_running_loop().connect_accepted_socket, protocol, ssl=self.config.ssl)
        connecting: list[Awaitable[object]] = [*map(connect, close_port(self._listener, is_last))]
        if self.companion is not None:
            companion, listener = self.companion
            connecting += map(companion.adopt, close_port(listener, is_last))
        if connecting:
            await asyncio.wait([asyncio.gather(*connecting, return_exceptions=True)], timeout=_LINGER_SECONDS)

    def _expects_requests(self) -> bool:
        """Whether a request may still be on its way. A retiring worker had no delay, so any connection may send one."""
        connections = self.server_state.connections
        return any(self.is_retiring or getattr(each, "cycle", None) is None for each in connections)
