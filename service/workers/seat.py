"""What a serving process is given by the one that starts it: its socket, and its share of the machine."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

from service.config import Config
from service.errors import StartupError
from service.workers.grpc_port import claim_grpc_port

_VARIABLE = "_ORTSERVE_SEAT"
_STORE_PREFIX = "ortserve-temporary-store-"


@dataclass(frozen=True)
class Seat:
    # File descriptors. Only a supervisor's worker has a channel.
    listener: int
    channel: int | None = None
    index: int = 0
    workers: int = 1
    # In place of the configured ones.
    grpc_port: int | None = None
    temporary_store: str | None = None
    plants_seeds: bool = True
    # While other workers serve, a new one leaves the callers to them until it has loaded its models.
    accepts_at_once: bool = True
    started: float = field(default_factory=time.time)
    # Of a lone worker, by reason.
    restarts: dict[str, int] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        return {**os.environ, _VARIABLE: json.dumps(asdict(self))}

    def socket(self) -> socket.socket:
        """One of the caller's own, which it may close."""
        return socket.socket(fileno=os.dup(self.listener))


def inherited_seat() -> Seat | None:
    if (inherited := os.environ.pop(_VARIABLE, None)) is None:
        return None
    seat = Seat(**json.loads(inherited))
    os.set_inheritable(seat.listener, False)
    return seat


def first_seat(config: Config, has_seeds: bool) -> Seat:
    with _listen(config) as http:
        grpc_port = claim_grpc_port(config, http)
        listener = http.detach()
    # Such a server has nothing to keep, so a container needs no volume.
    is_fleeting = config.read_only and has_seeds and not _exists(config.store)
    store = _temporary_store() if is_fleeting else None
    return Seat(listener, workers=config.workers, grpc_port=grpc_port, temporary_store=store)


def own_command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


def start_afresh(seat: Seat) -> NoReturn:
    """Ends every thread, and keeps the process id and the socket, in whose backlog callers wait."""
    os.set_inheritable(seat.listener, True)
    os.execve(sys.executable, own_command(), seat.environment())


def url_of(seat: Seat, config: Config) -> str:
    scheme = "http" if config.tls_cert_file is None else "https"
    return f"{scheme}://{_address_of(seat)}"


def grpc_address_of(seat: Seat) -> str | None:
    return None if seat.grpc_port is None else _address_of(seat, seat.grpc_port)


def _address_of(seat: Seat, port: int | None = None) -> str:
    with seat.socket() as listener:
        host, http_port = listener.getsockname()[:2]
    return f"[{host}]:{port or http_port}" if ":" in host else f"{host}:{port or http_port}"


def _temporary_store() -> str:
    """Locked for as long as its server lives, so that the one of a killed server can be told apart and removed."""
    for left in Path(tempfile.gettempdir()).glob(f"{_STORE_PREFIX}*"):
        # An empty one may be about to be locked.
        with contextlib.suppress(OSError, StopIteration):
            next(left.iterdir())
            descriptor = os.open(left, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(left)
            finally:
                os.close(descriptor)
    folder = tempfile.mkdtemp(prefix=_STORE_PREFIX)
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    # It must also outlast `start_afresh`.
    os.set_inheritable(descriptor, True)
    return folder


def _exists(store: str) -> bool:
    return "://" in store or any(Path(store).expanduser().glob("*"))


def _listen(config: Config) -> socket.socket:
    try:
        # IPv4 first, since that is what clients mean by a name such as localhost.
        family, *_, address = min(socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(
            f"cannot listen on {config.host}:{config.port}: {cause}; choose another with --host and --port"
        ) from None
