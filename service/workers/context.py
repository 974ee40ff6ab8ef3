"""What a serving process is given by its supervisor: its socket, and its share of the machine."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field

_VARIABLE = "_ORTSERVE_WORKER"


@dataclass(frozen=True)
class WorkerContext:
    # File descriptors. The channel leads to the supervisor, and each worker is given its own.
    listener: int
    grpc_listener: int | None = None
    channel: int = -1
    # The descriptor of an unnamed file that holds the server's settings.
    settings: int = -1
    index: int = 0
    workers: int = 1
    # These override the configured values.
    temporary_store: str | None = None
    publishes_startup_models: bool = True
    # While other workers serve, a new one leaves the callers to them until it has loaded its models.
    accepts_at_once: bool = True
    started: float = field(default_factory=time.time)

    def environment(self) -> dict[str, str]:
        return {**os.environ, _VARIABLE: json.dumps(asdict(self))}

    @property
    def listeners(self) -> list[int]:
        return [each for each in (self.listener, self.grpc_listener) if each is not None]

    def socket(self) -> socket.socket:
        """Returns a duplicate of the listening socket, which the caller may close."""
        return socket.socket(fileno=os.dup(self.listener))


def inherited_context() -> WorkerContext | None:
    if (inherited := os.environ.pop(_VARIABLE, None)) is None:
        return None
    return WorkerContext(**json.loads(inherited))


def url_of(context: WorkerContext, has_tls: bool) -> str:
    return f"{'https' if has_tls else 'http'}://{_address_of(context.listener)}"


def grpc_address_of(context: WorkerContext) -> str | None:
    return None if context.grpc_listener is None else _address_of(context.grpc_listener)


def _address_of(descriptor: int) -> str:
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
