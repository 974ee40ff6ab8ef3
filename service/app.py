"""Builds the server and runs it. The only place that wires the parts together."""

import asyncio
import gc
import ipaddress
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import uvloop
from starlette.types import ASGIApp

from service.catalog.analyses import Analyses
from service.catalog.busy_sessions import follow_load
from service.catalog.catalog import Catalog
from service.catalog.compatibility import Compatibility
from service.catalog.describer import Describer
from service.catalog.loader import Loader
from service.catalog.merge_checks import StoredMergeChecks
from service.catalog.model_manager import ModelManager
from service.catalog.opener import Opener
from service.catalog.publisher import Publisher
from service.catalog.readiness import Readiness
from service.catalog.repository import Repository
from service.catalog.rollouts.controller import Controller
from service.catalog.rollouts.reporting import Reporting
from service.catalog.sizes import Sizes
from service.catalog.startup_models import StartupModels
from service.catalog.states import States
from service.catalog.store_watcher import StoreWatcher
from service.catalog.task_checks import Tasks
from service.catalog.triton.configuration import Interpreter
from service.catalog.triton.control import Control
from service.catalog.triton.ensembles import Ensembles
from service.catalog.triton.left_out import LeftOut
from service.catalog.triton.mirror import Mirror
from service.catalog.triton.python_models import PythonModels
from service.catalog.triton.survey import Surveyor
from service.core import logs
from service.core.assets import ModelFiles
from service.core.config import Config, mebibytes
from service.core.errors import StartupError
from service.http.access import Access
from service.inference.in_flight import InFlightBytes
from service.inference.inference import Inference
from service.inference.inner_turns import inner_turn
from service.inference.request_log import RequestLog
from service.inference.rollouts.replay import Replayer
from service.inference.rollouts.step import Steps
from service.inference.router import Router
from service.inference.sequences import Limits, Sequences
from service.inference.tracing import start_tracing
from service.models.budget import budgets, run_limits
from service.models.kept_requests import KeptRequests
from service.models.registry import Registry
from service.protocols.native.route import PredictRoute
from service.protocols.oip.facts import Facts
from service.protocols.oip.route import InferRoute
from service.protocols.openai.embeddings import EmbeddingsRoute
from service.protocols.openai.rerank import RerankRoute
from service.runtime.cpus import usable_cpus
from service.runtime.devices import CPU
from service.runtime.memory import cgroup_limit, usable_memory
from service.runtime.ort_runtime import OrtRuntime
from service.runtime.run_memory import RunMemory
from service.runtime.session import Runtime
from service.sandbox.launcher import Sandbox
from service.scheduling.runner import Resources
from service.store.store import open_store
from service.telemetry.collection import Metrics
from service.transport.asgi_app import AsgiApp, LazyApp
from service.transport.http_protocol import HttpProtocol
from service.transport.polling import Polling
from service.transport.uvicorn_config import http_config
from service.workers.context import WorkerContext
from service.workers.draining import DrainingServer
from service.workers.lifecycle import Duties, Lifecycle
from service.workers.watchdog import WatchedRuntime, WatchedSession

# Loads, disk writes and large bodies share these threads, and some of them block for a long time.
_MOST_CHORE_THREADS = 64
# Lets the predictions that waited for the start finish first. Building the control plane would compete for the GIL.
_HEAD_START_SECONDS = 0.1
# A thread needs the GIL between two runs. By default, a busy event loop would keep it waiting for 5 ms.
_SWITCH_SECONDS = 0.0005


def serve(config: Config, startup_files: Mapping[str, ModelFiles], context: WorkerContext) -> int:
    """Serves until a signal or a fault stops the server, and returns the exit status."""
    logs.hide([*config.admin_key, *config.predict_key])
    sys.setswitchinterval(_SWITCH_SECONDS)
    runtime = OrtRuntime()
    if problem := runtime.hardware.unknown(config.provider):
        raise StartupError(problem)
    runtime.run_memory = RunMemory(run_limits(config, context.workers, usable_cpus(), cgroup_limit()))
    return uvloop.run(_Server(config, runtime, context).run(startup_files))


class _Server:
    def __init__(self, config: Config, whole_runtime: Runtime, context: WorkerContext) -> None:
        self._lifecycle = lifecycle = Lifecycle(config, context)
        self._config = config = config.model_copy(
            update={"store": context.temporary_store or config.store, "workers": context.workers}
        )
        self._runtime = runtime = WatchedRuntime(whole_runtime, lifecycle.watch, context)
        self._context = context
        self._listener = listener = context.socket()
        self._opened = asyncio.Event()
        self._has_loaded = False

        self._store = store = open_store(config, str(context.started))
        sandbox, registry, metrics = (
            Sandbox(config),
            Registry(),
            Metrics(runtime, context.started, config.has_triton_metrics),
        )
        self._registry, self._metrics = registry, metrics
        analyses = Analyses(store, sandbox, runtime.version)
        tasks = Tasks(store, sandbox, analyses)
        shares = budgets(config, runtime.hardware, usable_memory())
        self._loader = loader = Loader(
            store, sandbox, analyses, tasks, registry, runtime, shares, lifecycle.on_poisoned, lifecycle.watch.loading
        )
        resources = Resources(lifecycle.on_poisoned, config.max_queue_wait_s, mebibytes(config.max_output_mb))
        opener = Opener(loader, registry, resources, metrics, config.model_defaults)
        states = States(registry, opener, loader, metrics, config.unload_after_s)
        left_out = LeftOut(root := config.triton_repository, store)
        self._manager = manager = ModelManager(
            store, loader, opener, states, tasks, registry, left_out, lifecycle.announce
        )
        resources.merge_checks = StoredMergeChecks(store, sandbox, analyses, registry, manager, config.read_only)
        compatibility = Compatibility(store, sandbox, analyses, manager)
        ensembles = Ensembles(registry, analyses, manager, metrics)
        opener.kinds["ensemble"] = ensembles.open
        interpreter = Interpreter(runtime.hardware, config.device, config.provider)
        surveyor = None if root is None else Surveyor(root, interpreter)
        python = PythonModels(surveyor, config, resources, manager, metrics) if surveyor else None
        self._python_models = python
        self._readiness = readiness = Readiness(
            registry, manager, ensembles, python, left_out, runtime.hardware, context.workers
        )
        describer = Describer(registry, analyses, manager, readiness, runtime.hardware, Sizes(store))
        catalog = Catalog(store, analyses, registry, manager, runtime.hardware, compatibility, describer)
        publisher = Publisher(store, sandbox, analyses, manager, catalog, compatibility)
        self._startup_models = StartupModels(manager, publisher, config.republish)
        self._watcher = StoreWatcher(store, registry, manager)
        reporting = Reporting(store, registry)
        self._controller = Controller(registry, manager, reporting, lifecycle.watch.cause_since, config.read_only)
        self._mirror: Mirror | None = None
        if surveyor and python:
            opener.kinds["python"] = python.open
            self._mirror = Mirror(surveyor, left_out, store, analyses, manager, catalog, publisher, python, ensembles)
        control = Control(registry, manager, catalog, self._mirror, ensembles, left_out)
        repository = Repository(
            registry, analyses, manager, catalog, publisher, interpreter, control, readiness, left_out
        )
        manager.calls.is_ready = repository.is_ready

        access = Access(config, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        self._kept = KeptRequests(manager.settings, mebibytes(config.max_kept_mb) // context.workers)
        registry.observers.append(self._kept.follow)
        registry.observers.append(lambda record: metrics.note_rollout(record.name, record.rollout))
        router = Router(registry, manager, metrics, config.default_model)
        limits = Limits(config.max_sequences, config.sequence_idle_s, mebibytes(config.max_state_mb), context.workers)
        in_flight, output_limit = InFlightBytes(mebibytes(config.max_queued_mb)), mebibytes(config.max_output_mb)
        steps = Steps(registry, router, metrics, self._kept, Replayer(runtime.hardware.cpus))
        sequences = Sequences(router, limits)
        manager.calls.turn = partial(inner_turn, sequences)
        inference = Inference(router, sequences, in_flight, metrics.unattributed, output_limit, steps, self._kept)
        inference.hooks.append(Polling().answered)
        # Tracing comes first, so that a request's log line can name its trace.
        if tracing := start_tracing(config, os.environ):
            inference.early_hooks.append(tracing.record)
        self._tracing, self._request_log = tracing, RequestLog(config.slow_request_ms, config.access_log)
        inference.early_hooks.append(self._request_log.write)
        facts = Facts(registry, manager.refresh, lifecycle.readings, self._why_not_ready)
        body_limit = mebibytes(config.max_body_mb)
        direct = (
            PredictRoute(inference, access, body_limit),
            InferRoute(inference, access, body_limit, repository),
            EmbeddingsRoute(inference, access, body_limit),
            RerankRoute(inference, access, body_limit),
        )

        def build_control_plane() -> ASGIApp:
            # Imported late: FastAPI and the routes cost as much as all the rest of the start.
            from service.admin.application import control_plane
            from service.admin.console_routes import console_routes
            from service.admin.editing import edit_routes
            from service.admin.idempotency import Idempotency
            from service.admin.kept_requests import kept_request_routes
            from service.admin.models import model_routes
            from service.admin.oip.repository import repository_routes
            from service.admin.oip.server import server_routes
            from service.admin.openai import openai_routes
            from service.admin.operations import operation_routes
            from service.admin.rollouts import rollout_routes
            from service.admin.runs import run_routes
            from service.admin.weights import weight_routes
            from service.catalog.editor import Editor
            from service.catalog.kept_samples import KeptSamples
            from service.catalog.repeats import Repeats
            from service.catalog.rollouts.rollouts import Rollouts
            from service.catalog.runner import VersionRunner
            from service.catalog.weight_reader import WeightReader

            repeats = Repeats(store, manager)
            rollouts = Rollouts(catalog, compatibility, reporting)
            kept = KeptSamples(catalog, manager, analyses, lifecycle.ask_workers, body_limit)
            routers = (
                model_routes(catalog, publisher, access, mebibytes(config.max_upload_mb)),
                edit_routes(Editor(store, sandbox, catalog, publisher, repeats, kept), access, body_limit),
                run_routes(VersionRunner(store, sandbox, catalog, kept, analyses, manager), access, body_limit),
                weight_routes(WeightReader(store, sandbox, catalog), access),
                kept_request_routes(kept, access),
                rollout_routes(rollouts, access),
                operation_routes(whole_runtime, self._scrape, access, self._why_not_ready),
                server_routes(facts, access),
                repository_routes(repository, access, mebibytes(config.max_upload_mb)),
                openai_routes(catalog, registry, access),
                console_routes(),
            )
            idempotency = Idempotency(
                store, repeats, catalog, repository, rollouts, access, mebibytes(config.max_upload_mb)
            )
            return control_plane(routers, idempotency)

        self._control_plane = LazyApp(build_control_plane)
        application = AsgiApp(direct, self._control_plane, self._opened, config)
        connection = HttpProtocol.to(direct, self._opened, config)
        self._http = DrainingServer(
            http_config(config, application, connection), context.listener, config.drain_delay_s, config.drain_timeout_s
        )
        if context.grpc_listener is not None:
            # Imported late, since hpack is an optional extra and protobuf is slow to import.
            from service.transport.grpc.server import GrpcServer

            grpc = GrpcServer(config, inference, facts, repository, access, self._opened)
            self._http.companion = grpc, context.grpc_listener
        self._add_gauges(loader)

    def _add_gauges(self, loader: Loader) -> None:
        metrics, lifecycle = self._metrics, self._lifecycle
        metrics.add_gauge("workers", "Serving processes.", lambda: 1)
        metrics.add_gauge("store_up", "Whether the store answers.", lambda: int(self._watcher.store_is_up), False)
        store, may_write = self._store, not self._config.read_only
        metrics.add_gauge("damaged_records", "Records that cannot be read.", lambda: store.damaged_records, False)
        metrics.add_gauge(
            "collection_failed", "Whether the last one failed.", lambda: int(may_write and store.cannot_collect), False
        )
        metrics.add_gauge("loaded_versions", "Versions in memory.", lambda: sum(len(d.loaded) for d in self._registry))
        metrics.add_gauge("loaded_bytes", "Main memory that loaded versions count as.", lambda: loader.used()[CPU])
        metrics.add_gauge("kept_request_bytes", "Memory that kept requests take.", lambda: self._kept.size)
        metrics.add_gauge("memory_budget_bytes", "The budget of main memory.", lambda: loader.budgets[CPU])
        metrics.add_gauge(
            "disabled_versions",
            "Model files disabled for ending workers.",
            lambda: len(lifecycle.watch.disabled),
            False,
        )

    async def run(self, startup_files: Mapping[str, ModelFiles]) -> int:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_CHORE_THREADS, "chore"))
        await self._lifecycle.begin(
            self._http, Duties(self._metrics.read, self._manager.refresh, self._unload_disabled, self._kept)
        )
        logs.info(
            "worker started",
            store=self._store.location,
            cpus=self._runtime.hardware.cpus,
            gpus=[f"{gpu.name} ({gpu.label})" for gpu in self._runtime.hardware.gpus],
        )
        background = asyncio.create_task(self._start_and_follow(startup_files))
        background.add_done_callback(lambda _: self._http.stop())
        await self._http.serve([self._listener])
        failure = background.exception() if background.done() else None
        background.cancel()
        if self._python_models is not None:
            await self._python_models.stop()
        self._request_log.sum_up()
        if self._tracing is not None:
            await asyncio.to_thread(self._tracing.close)
        status = await self._lifecycle.end()
        if failure is not None:
            raise failure
        return status

    async def _start_and_follow(self, startup_files: Mapping[str, ModelFiles]) -> None:
        try:
            await self._watcher.collect()
            await self._watcher.read_store()
            if self._mirror is not None and self._context.publishes_startup_models:
                await self._mirror.read_all()
            for name, file in startup_files.items():
                await self._startup_models.publish(name, file)
        finally:
            self._opened.set()
        await self._watcher.load_aliased()
        self._has_loaded = True
        if self._context.publishes_startup_models:
            await self._readiness.report_ensembles()
        await asyncio.sleep(_HEAD_START_SECONDS)
        # Built even if no request has needed it, so that a failure stops the start and a ready server is complete.
        await self._control_plane.built()
        # What exists now lives as long as the process, and the collector need not walk it again.
        gc.freeze()
        await self._lifecycle.become_ready()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watcher.run())
            group.create_task(self._controller.run())
            group.create_task(follow_load(self._registry, self._loader))

    def _why_not_ready(self) -> str | None:
        if self._lifecycle.is_shutting_down:
            return "the server is shutting down; use another replica"
        if not self._has_loaded:
            return "the server is still loading its models; try again shortly"
        return "; ".join(self._manager.states.live_problems()) or None

    async def _scrape(self) -> bytes:
        return await asyncio.to_thread(self._metrics.render, await self._lifecycle.readings())

    def _unload_disabled(self) -> None:
        for name, number, servable in self._registry.onnx_versions():
            if isinstance(cpu := servable.pool.cpu, WatchedSession) and cpu.digest in self._lifecycle.watch.disabled:
                self._manager.states.unload(name, number)
