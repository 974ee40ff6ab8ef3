"""Opens the server's ports, and splits its process into the supervisor and the first worker."""

import contextlib
import fcntl
import importlib.util
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from service import __version__
from service.core import logs
from service.core.config import Config
from service.core.errors import StartupError, without_extra
from service.sandbox.isolation import end_with_parent
from service.workers.context import WorkerContext, grpc_address_of, url_of
from service.workers.supervisor import STOP_SIGNALS, Supervision, become_supervisor

_STORE_PREFIX = "ortserve-temporary-store-"


def start_supervised(config: Config, has_startup_models: bool) -> WorkerContext:
    """Turns this process into the supervisor, and returns in the first worker. Forking saves importing twice."""
    context = replace(first_context(config, has_startup_models), settings=_write_settings(config))
    url, grpc = url_of(context, config.tls_cert_file is not None), grpc_address_of(context)
    logs.info("listening", url=url, grpc=grpc, ortserve=__version__, workers=context.workers)
    ours, theirs = socket.socketpair()
    # Block the stop signals until the supervisor can pass them on.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if pid := os.fork():
        supervision = Supervision(
            first_pid=pid,
            first_channel=ours.fileno(),
            stuck_after_s=config.stuck_after_s,
            admission_timeout_s=config.admission_timeout_s,
            log_level=config.log_level,
            log_format=config.log_format,
        )
        become_supervisor(context, supervision)
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    ours.close()
    return replace(context, channel=theirs.detach())


def inherited_config(context: WorkerContext) -> Config:
    """Returns the supervisor's settings. Files are not read again, since a key that came from a pipe would be gone."""
    config: Config = pickle.loads(os.pread(context.settings, os.fstat(context.settings).st_size, 0))
    return config


def _write_settings(config: Config) -> int:
    # Kept in memory where possible, since it holds the keys and the disk may be full.
    with os.fdopen(os.memfd_create("settings"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
        pickle.dump(config, file)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return descriptor


def begin_as_worker(context: WorkerContext) -> None:
    os.close(context.settings)
    for descriptor in (*context.listeners, context.channel):
        os.set_inheritable(descriptor, False)
    # The worker is not in the terminal's foreground group, so under `stty tostop` a write would suspend it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # A worker that outlived a killed supervisor would keep the port from the next server.
    end_with_parent()


def first_context(config: Config, has_startup_models: bool) -> WorkerContext:
    if config.grpc_port is not None and importlib.util.find_spec("hpack") is None:
        raise StartupError(without_extra("grpc_port needs hpack", "grpc"))
    with _listen(config.host, config.port, "--port") as http:
        grpc = None if config.grpc_port is None else _listen(config.host, config.grpc_port, "--grpc-port").detach()
        listener = http.detach()
    # Such a server has nothing to keep, so a container needs no volume.
    is_fleeting = config.read_only and has_startup_models and not _exists(config.store)
    store = _temporary_store() if is_fleeting else None
    return WorkerContext(listener, grpc, workers=config.workers, temporary_store=store)


def _temporary_store() -> str:
    """Creates a store that stays locked while its server lives, and removes those that killed servers left."""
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
    # It must also outlast the exec that starts the supervisor.
    os.set_inheritable(descriptor, True)
    return folder


def _exists(store: str) -> bool:
    return "://" in store or any(Path(store).expanduser().glob("*"))


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first, since that is what clients mean by a name such as localhost.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another with --host and {flag}") from None
