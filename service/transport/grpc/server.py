"""The gRPC server, on the event loop of the HTTP one."""

import asyncio
import logging
import time
from collections.abc import Mapping

import grpc

from service.catalog.repository import Repository
from service.codecs.oip.schema import INFERENCE_SERVICE
from service.core.config import Config, mebibytes
from service.core.errors import NotFound, StartupError, quote
from service.http.access import Access
from service.inference.inference import Inference
from service.protocols.oip.facts import Facts
from service.transport.grpc.control import control_methods
from service.transport.grpc.health import health_methods
from service.transport.grpc.infer import Inferring
from service.transport.grpc.rpc import Method, Rpc, served

_LARGEST_MESSAGE_BYTES = 2**31 - 1
_MOST_CALLS_ON_A_CONNECTION = 1024
_MOST_CALLS_NOT_BEGUN = 16_384
_PING_MS = 60_000
# These are answered while the store is still being read.
_AT_ONCE = ("ServerLive", "ServerReady", "ServerMetadata")
_STREAMING = ("/ModelStreamInfer", "/Watch")


class GrpcServer:
    def __init__(
        self,
        config: Config,
        address: str,
        inference: Inference,
        facts: Facts,
        repository: Repository,
        access: Access,
        opened: asyncio.Event,
    ) -> None:
        self._config = config
        self._address = address
        # Tells open streams to end. They would otherwise last through the whole grace period.
        self._closing = asyncio.Event()
        inferring = Inferring(inference, repository, access, self._closing)
        named = {"ModelInfer": inferring.once, "ModelStreamInfer": inferring.stream}
        methods = {
            f"/{INFERENCE_SERVICE}/{name}": method if name in _AT_ONCE else _after(opened, method)
            for name, method in {**named, **control_methods(facts, repository, access, address)}.items()
        }
        self._router = _Router(methods | health_methods(facts.why_not_ready, self._closing))

    async def start(self) -> None:
        """Binds the port only now, since the kernel sends this worker callers as soon as it is bound."""
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._server = grpc.aio.server(handlers=[self._router], options=list(_options(self._config).items()))
        certificate, key = self._config.tls_cert_file, self._config.tls_key_file
        try:
            if certificate is None:
                self._server.add_insecure_port(self._address)
            else:
                pair = (key or certificate).read_bytes(), certificate.read_bytes()
                self._server.add_secure_port(self._address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            # grpc does not say whether the port or the certificate is at fault.
            doubt = "" if certificate is None else ", or else try a certificate with an RSA or ECDSA key"
            raise StartupError(
                f"cannot listen for gRPC on {self._address}; choose a free port with --grpc-port{doubt}"
            ) from None
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        self._closing.set()
        await self._server.stop(grace_seconds)


class _Router(grpc.GenericRpcHandler):
    def __init__(self, methods: Mapping[str, Method]) -> None:
        self._handlers = {path: served(path, method, path.endswith(_STREAMING)) for path, method in methods.items()}

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes]":
        return self._handlers.get(details.method) or served(details.method, _unknown)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpc logs an error when a call ends just before its status is sent, which any caller can cause."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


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


def _options(config: Config) -> dict[str, int]:
    patience_ms = max(1, int(config.client_timeout_s * 1000))
    return {
        "grpc.so_reuseport": int(config.workers > 1),
        "grpc.max_receive_message_length": min(mebibytes(config.max_body_mb), _LARGEST_MESSAGE_BYTES),
        "grpc.max_concurrent_streams": _MOST_CALLS_ON_A_CONNECTION,
        # Without these, some calls of a burst are refused or cancelled before the queues have seen them.
        "grpc.http.overload_protection": 0,
        "grpc.server.max_pending_requests": _MOST_CALLS_NOT_BEGUN,
        "grpc.server.max_pending_requests_hard_limit": _MOST_CALLS_NOT_BEGUN,
        # Nothing serves these statistics, which cost time in every call.
        "grpc.enable_channelz": 0,
        "grpc.server_handshake_timeout_ms": patience_ms,
        # A peer that has vanished would keep its streams for ever.
        "grpc.keepalive_time_ms": _PING_MS,
        "grpc.keepalive_timeout_ms": patience_ms,
        # Clients are not cut off for the pings that they were set up to send.
        "grpc.http2.max_ping_strikes": 0,
    }
