"""Makes new gRPC callers wait while no worker listens, where a closed port would refuse them.

grpc cannot take over a backlog. So a placeholder socket listens and drops every packet, and the callers' kernels resend
their SYN about once a second.
"""

import asyncio
import socket
import sys

from service.workers.context import WorkerContext
from service.workers.packets import drop_packets

_RETRY_SECONDS = 0.005


class GrpcPlaceholder:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._socket: socket.socket | None = None
        self._retry: asyncio.TimerHandle | None = None

    def open(self) -> None:
        if self._context.grpc_port is None or self._socket is not None or sys.platform != "linux":
            return
        self.close()
        try:
            self._socket = self._listen()
        except OSError:
            # A worker that is leaving may still have the port.
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.open)

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._socket is not None:
            self._socket.close()
        self._socket = self._retry = None

    def _listen(self) -> socket.socket:
        with self._context.socket() as http, socket.socket(http.family) as own:
            host, _, *scope = http.getsockname()
            drop_packets(own)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, self._context.workers > 1)
            own.bind((host, self._context.grpc_port, *scope))
            own.listen()
            return own.dup()
