"""The gRPC server, on the event loop of the HTTP one."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

from service.catalog.repository import Repository
from service.codecs.oip.schema import INFERENCE_SERVICE
from service.core.config import Config, mebibytes
from service.core.errors import NotFound, quote
from service.http.access import Access
from service.http.bodies import Limit, load_limit
from service.inference.inference import Inference
from service.protocols.oip.facts import Facts
from service.transport.client_timeouts import ClientTimeouts
from service.transport.grpc.connection import Connection
from service.transport.grpc.control import control_methods
from service.transport.grpc.health import health_methods
from service.transport.grpc.infer import Inferring
from service.transport.grpc.reflection import reflection_methods
from service.transport.grpc.rpc import Method, Rpc
from service.transport.grpc.stream import Stream
from service.transport.tls import tls_context

# These are answered while the store is still being read.
_AT_ONCE = ("ServerLive", "ServerReady", "ServerMetadata")
_POLL_SECONDS = 0.02
# How long clients have to read their last replies and close. One that writes to a closed socket drops what is unread.
_LINGER_SECONDS = 0.5


class GrpcServer:
    def __init__(
        self,
        config: Config,
        inference: Inference,
        facts: Facts,
        repository: Repository,
        access: Access,
        opened: asyncio.Event,
    ) -> None:
        self._in_flight = inference.in_flight
        self._timeouts = ClientTimeouts(config.client_timeout_s)
        self._connections: set[Connection] = set()
        self._tls: dict[str, Any] = {}
        if (context := tls_context(config)) is not None:
            context.set_alpn_protocols(["h2"])
            # HTTP/2 forbids renegotiation, and the other ciphers of TLS 1.2.
            context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
            context.options |= ssl.OP_NO_RENEGOTIATION
            self._tls = {"ssl": context, "ssl_handshake_timeout": config.client_timeout_s}
        # Tells open streams to end. They would otherwise last through the whole grace period.
        self._closing = asyncio.Event()
        body_limit = Limit(mebibytes(config.max_body_mb), "max_body_mb")
        inferring = Inferring(inference, repository, access, body_limit, self._closing)
        named: dict[str, Method] = {"ModelInfer": inferring.once, "ModelStreamInfer": inferring.stream}
        named |= control_methods(
            facts, repository, access, self._in_flight, load_limit(mebibytes(config.max_upload_mb))
        )
        self._methods = {
            f"/{INFERENCE_SERVICE}/{name}": method if name in _AT_ONCE else _after(opened, method)
            for name, method in named.items()
        }
        self._methods |= health_methods(facts.why_not_ready, self._closing) | reflection_methods(access, self._closing)

    async def start(self, listener: socket.socket, backlog: int) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(self._new_connection, sock=listener, backlog=backlog, **self._tls)

    async def adopt(self, accepted: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, accepted, **self._tls)

    async def stop(self, is_out_of_time: Callable[[], bool]) -> None:
        self._closing.set()
        busy = time.monotonic()
        while self._connections and not is_out_of_time():
            if not all(each.is_finished for each in self._connections):
                busy = time.monotonic()
            elif time.monotonic() - busy > _LINGER_SECONDS:
                break
            # Each time, since a handshake may have ended meanwhile.
            for connection in self._connections:
                connection.go_away()
            await asyncio.sleep(_POLL_SECONDS)
        if self._connections:
            for connection in list(self._connections):
                connection.transport.abort()
            # Lets the calls that were cut off be counted and logged.
            await asyncio.sleep(_POLL_SECONDS)

    def _new_connection(self) -> Connection:
        return Connection(self._serve, self._connections, self._timeouts, self._in_flight)

    def _serve(self, stream: Stream) -> None:
        rpc = Rpc(stream)
        stream.task = asyncio.create_task(rpc.answer(self._methods.get(rpc.path, _unknown)))


async def _unknown(rpc: Rpc) -> None:
    raise NotFound("route_not_found", f"there is no method {quote(rpc.path)}; call one of {INFERENCE_SERVICE}")


def _after(opened: asyncio.Event, method: Method) -> Method:
    """Delays a method until the store has been read. Before that, a model that exists would not be found."""

    async def waiting(rpc: Rpc) -> bytes | None:
        if not opened.is_set():
            rpc.waited_since = time.perf_counter()
            await opened.wait()
        return await method(rpc)

    return waiting
