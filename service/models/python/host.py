"""Starts a worker's Python models, and ends their processes."""

import asyncio
import contextlib
import json
import weakref
from functools import partial
from typing import Any

from service.codecs.oip.full_config import full_config
from service.core import logs
from service.core.config import Config
from service.core.counters import VersionMeter
from service.core.errors import Invalid, quote, shut_down
from service.core.settings import Settings
from service.models.calls import ModelCalls
from service.models.interface import signature_of
from service.models.python.code import ModelCode
from service.models.python.dispatcher import Dispatcher
from service.models.python.failures import cannot_start
from service.models.python.instance import Instance
from service.models.python.model_log import ModelLog
from service.models.python.process import Process
from service.models.python.questions import Questions
from service.models.python.servable import PythonServable
from service.sandbox.isolation import can_block_tcp
from service.scheduling.runner import Resources
from service.schemas.triton_config import TritonConfig

# All that Triton takes from `auto_complete_config`.
_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


class PythonHost:
    def __init__(self, config: Config, resources: Resources, calls: ModelCalls) -> None:
        self._config, self._resources, self._calls = config, resources, calls
        self._loop = asyncio.get_running_loop()
        self._processes: set[Process] = set()
        self._dispatchers = weakref.WeakSet[Dispatcher]()
        self._is_stopping = False
        if not config.admin_key and not can_block_tcp():
            logs.warning("Python models can reach the admin routes, since this system cannot block TCP; set admin_key")

    async def complete(self, code: ModelCode, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the configuration with what the model's `auto_complete_config` adds. Check it like any other."""
        triton_config, full = TritonConfig(config), full_config(code.name, config)
        self._require_environment(triton_config)
        file = code.file(triton_config)
        process = self._new_process(ModelLog(code.name, code.version))
        process.connection.most_bytes = 0
        completed = (await process.start("complete", file=file, config=json.dumps(full))).get("config")
        process.stop()
        if not isinstance(completed, dict):
            raise cannot_start("its `auto_complete_config` gave no configuration", "return the ModelConfig")
        return config | {key: completed[key] for key in _COMPLETED if completed.get(key) not in (None, full.get(key))}

    async def start(
        self, code: ModelCode, triton_config: TritonConfig, settings: Settings, meter: VersionMeter
    ) -> PythonServable:
        """Returns once every instance has run `initialize`. The processes end with the last reference to the result."""
        self._require_environment(triton_config)
        _require_numpy_types(triton_config)
        file, arguments = code.file(triton_config), _instance_arguments(code, triton_config)
        log, most_bytes = ModelLog(code.name, code.version), self._resources.max_output_bytes
        dispatcher = Dispatcher(triton_config, settings, meter, self._resources, log, len(arguments), self._config)
        for args in arguments:
            initialize = partial(Process.start, command="initialize", file=file, args=args, most_bytes=most_bytes)
            questions = Questions(self._calls, most_bytes, settings.timeout_ms / 1000)
            new_process = partial(self._new_process, log)
            dispatcher.instances.append(Instance(dispatcher, new_process, initialize, questions, log, most_bytes))
        self._dispatchers.add(dispatcher)
        starts = [asyncio.create_task(instance.start()) for instance in dispatcher.instances]
        try:
            await asyncio.gather(*starts)
            servable = PythonServable(triton_config, meter, dispatcher)
        except BaseException:
            for task in starts:
                task.cancel()
            dispatcher.stop()
            raise
        weakref.finalize(servable, self._release, dispatcher).atexit = False
        return servable

    async def stop(self) -> None:
        """Has every model finalize, and waits until all processes are gone."""
        self._is_stopping = True
        for dispatcher in self._dispatchers:
            dispatcher.stop()
        for process in self._processes:
            process.stop()
        await asyncio.gather(*(asyncio.shield(process.ended) for process in self._processes))

    def _release(self, dispatcher: Dispatcher) -> None:
        # The garbage collector may call this on any thread, and after the loop has closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(dispatcher.stop)

    def _new_process(self, log: ModelLog) -> Process:
        if self._is_stopping:
            raise shut_down()
        self._processes.add(process := Process(self._config, log))
        process.ended.add_done_callback(lambda _: self._processes.discard(process))
        return process

    def _require_environment(self, triton_config: TritonConfig) -> None:
        """The server's own packages may be of other versions than the model's, and so give other answers."""
        packed = triton_config.config.get("parameters", {}).get("EXECUTION_ENV_PATH", {}).get("string_value")
        if packed and self._config.python_interpreter is None:
            raise Invalid(
                "invalid_config",
                f"EXECUTION_ENV_PATH names the environment {quote(packed)}, which is not unpacked here; "
                "unpack it, and set python_interpreter to its bin/python",
            )


def _require_numpy_types(triton_config: TritonConfig) -> None:
    signature = signature_of(triton_config)
    for spec in signature.inputs + signature.outputs:
        if spec.dtype == "bfloat16":
            raise Invalid("invalid_config", f"{quote(spec.name)} is TYPE_BF16, which numpy lacks; use TYPE_FP32")


def _instance_arguments(code: ModelCode, triton_config: TritonConfig) -> list[dict[str, str]]:
    """Returns the `args` of `initialize` for each instance."""
    config = full_config(code.name, triton_config.config)
    shared = {
        "model_config": json.dumps(config),
        # Even for KIND_GPU, since a model that reads this would otherwise ask for a card that may not be there.
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
        "model_repository": str(code.folder),
        "model_version": str(code.version),
        "model_name": code.name,
    }
    return [
        shared | {"model_instance_name": f"{group['name']}_{index}"}
        for group in config["instance_group"]
        for index in range(max(1, group["count"]))
    ]
