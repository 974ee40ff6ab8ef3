"""Builds the server and runs it. The only place that wires the parts together."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
import uvloop

from service import __version__, logs
from service.api.access import Access
from service.api.editing import edit_routes
from service.api.front import Front
from service.api.models import model_routes
from service.api.operations import operation_routes
from service.api.predict import PredictRoute
from service.api.runs import run_routes
from service.api.shortcut import ShortcutConnection
from service.api.transport import http_config
from service.catalog.catalog import Catalog
from service.catalog.deployer import Deployer
from service.catalog.editor import Editor
from service.catalog.follower import Follower
from service.catalog.publisher import Publisher
from service.catalog.runner import Runner
from service.catalog.seeds import Seeder
from service.catalog.verdicts import Verdicts
from service.config import Config, ignored_variables, mebibytes
from service.errors import StartupError
from service.lab.launcher import Lab
from service.metrics import Metrics
from service.runtime.onnxruntime_sessions import OrtRuntime
from service.runtime.session import Runtime
from service.serving.batcher import Worker
from service.serving.predictor import Predictor
from service.serving.registry import Registry
from service.serving.sequences import Limits, Sequences
from service.store.folder import FolderStore

# The exit status after a CUDA error that only a new process cures.
POISONED = 70
# Threads start only as lanes need them, so this is a bound and not a cost.
_MOST_RUN_THREADS = 1024
# Loads, disk writes and large bodies share these, and some of them block for long.
_MOST_CHORE_THREADS = 64


def serve(config: Config, seeds: Mapping[str, Path], runtime: Runtime | None = None) -> int:
    """Runs until a signal or a poisoned GPU ends it, and gives the exit status."""
    logs.configure(config.log_level, config.log_format)
    for variable in ignored_variables(os.environ):
        logs.warning("a variable is not a setting, and is ignored", variable=variable)
    with _listen(config) as listener:
        return uvloop.run(_Server(config, runtime or OrtRuntime(), listener).run(seeds))


class _Server:
    def __init__(self, config: Config, runtime: Runtime, listener: socket.socket) -> None:
        self._runtime = runtime
        self._listener = listener
        self._opened = asyncio.Event()
        self._has_loaded = False
        self._status = 0

        self._store = store = FolderStore(config.store)
        lab, registry, metrics = Lab(config), Registry(), Metrics(runtime)
        verdicts = Verdicts(store, lab, runtime.version)
        self._deployer = deployer = Deployer(
            store=store,
            verdicts=verdicts,
            registry=registry,
            runtime=runtime,
            worker=Worker(ThreadPoolExecutor(_MOST_RUN_THREADS, "run"), self._on_poisoned),
            observer=metrics,
            defaults=config.model_defaults,
            idle_seconds=config.unload_after_s,
            announce=lambda name: asyncio.sleep(0),
        )
        catalog = Catalog(store, verdicts, registry, deployer, runtime.hardware)
        publisher = Publisher(store, lab, verdicts, deployer, catalog)
        self._seeder = Seeder(lab, deployer, publisher)
        self._follower = Follower(store, registry, deployer)

        access = Access(config, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        predictor = Predictor(registry, deployer, metrics, config.default_model)
        limits = Limits(config.max_sequences, config.sequence_idle_s, mebibytes(config.max_state_mb))
        sequences = Sequences(predictor, limits)
        predict = PredictRoute(predictor, sequences, access, metrics.unattributed, mebibytes(config.max_body_mb))
        routers = (
            model_routes(catalog, publisher, access, mebibytes(config.max_upload_mb)),
            edit_routes(Editor(store, lab, catalog, publisher), access, mebibytes(config.max_body_mb)),
            run_routes(Runner(store, lab, catalog), access, mebibytes(config.max_body_mb)),
            operation_routes(runtime, metrics, access, self._why_not_ready),
        )
        front, connection = Front(predict, routers, self._opened), ShortcutConnection.to(predict, self._opened)
        self._http = uvicorn.Server(http_config(config, front, connection))

    async def run(self, seeds: Mapping[str, Path]) -> int:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_CHORE_THREADS, "chore"))
        # uvicorn raises a signal again after draining; this makes that an ordinary exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._http.handle_exit)
        host, port = self._listener.getsockname()[:2]
        logs.info(
            "listening",
            url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
            store=self._store.root,
            ortserve=__version__,
            cpus=self._runtime.hardware.cpus,
            gpus=[gpu.name for gpu in self._runtime.hardware.gpus],
        )
        background = asyncio.create_task(self._start_and_follow(seeds))
        background.add_done_callback(lambda _: self._stop())
        await self._http.serve([self._listener])
        if background.done():
            background.result()
        background.cancel()
        logs.info("stopped", status=self._status)
        return self._status

    async def _start_and_follow(self, seeds: Mapping[str, Path]) -> None:
        try:
            await self._follower.collect()
            await self._follower.read_store()
            for name, file in seeds.items():
                await self._seeder.plant(name, file)
        finally:
            self._opened.set()
        await self._follower.load_aliased()
        # What exists now lives as long as the process, and the collector need not walk it again.
        gc.freeze()
        self._has_loaded = True
        logs.info("ready")
        await self._follower.run()

    def _why_not_ready(self) -> str | None:
        if self._http.should_exit:
            return "the server is shutting down; use another replica"
        if not self._has_loaded:
            return "the server is still loading its models; try again shortly"
        return "; ".join(self._deployer.live_problems()) or None

    def _on_poisoned(self) -> None:
        if not self._status:
            logs.error("CUDA cannot recover in this process, which drains and exits to be restarted")
        self._status = POISONED
        self._stop()

    def _stop(self) -> None:
        self._http.should_exit = True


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
