"""Imports a model.py, and calls its methods as the worker says."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import CoroutineType
from typing import Any

from . import backend_utils
from .channel import Channel
from .errors import TritonError, TritonModelException
from .model_config import ModelConfig
from .requests import InferenceRequest, InferenceResponse
from .tensor import arrays_of
from .wire import Block, Item, alike, note, pack

_LONGEST_MESSAGE = 4096
_MOST_FRAMES = 20


class Instance:
    def __init__(self, file: Path) -> None:
        """Imports the file as Triton does: as `VERSION.model`, with its folder and the model's last on the path."""
        backend_utils._model_dir = str(file.parent)
        sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = backend_utils
        sys.path += [str(file.parent), str(file.parent.parent)]
        module = importlib.import_module(f"{file.parent.name}.{file.stem}")
        if not hasattr(module, "TritonPythonModel"):
            raise TritonModelException(f"{file.name} has no class TritonPythonModel")
        self._class = module.TritonPythonModel
        self._loop: Any = None

    def complete(self, config: str) -> Any:
        completed = ModelConfig(config)
        if hasattr(self._class, "auto_complete_config"):
            completed = self._class.auto_complete_config(completed)
        if not isinstance(completed, ModelConfig):
            raise TritonModelException("`auto_complete_config` must return the ModelConfig that it was given")
        return json.loads(str(completed))

    def initialize(self, args: dict[str, str], most_bytes: float) -> None:
        self._model, self._most_bytes = self._class(), most_bytes
        if hasattr(self._model, "initialize"):
            self._model.initialize(args)
        if not hasattr(self._model, "execute"):
            raise TritonModelException("TritonPythonModel has no method `execute`")

    def execute(self, items: list[Item], first_place: int = 0) -> list[Block]:
        try:
            requests = [InferenceRequest._received(*each) for each in enumerate(items, first_place)]
            responses = self._model.execute(requests)
            if isinstance(responses, CoroutineType):
                responses = self._await(responses)
            if not isinstance(responses, list) or len(responses) != len(items):
                given = f"{len(responses)}" if isinstance(responses, list) else f"a {type(responses).__name__}"
                raise TritonModelException(f"`execute` must return a list of {len(items)} responses, and gave {given}")
        except Exception as error:
            return [Block([{**_described(error), "is_shared": len(items) > 1}] * len(items), [])]
        return [block for results in alike(map(_result, items, responses)) for block in self._packed(results)]

    def execute_each(self, items: list[Item]) -> list[Block]:
        blocks = []
        for place, item in enumerate(items):
            if InferenceRequest.channel.is_cancelled(place):
                blocks += note(error="nobody waits for the answer", code=TritonError.CANCELLED)
                continue
            ((fields, tensors),) = self.execute([item], place)
            # Copied, since the model may write its next answer into the same array.
            blocks.append(Block(fields, [each._replace(data=bytes(each.data)) for each in tensors]))
        return blocks

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _packed(self, results: list[Item]) -> list[Block]:
        """Packs them together, or each alone if one of them may be at fault."""
        try:
            block = pack(results)
            if sum(len(each.data) for each in block.tensors) <= self._most_bytes:
                return [block]
            failure: dict[str, Any] = {"is_too_large": True}
        except Exception as error:
            failure = _described(error)
        return [self._packed([each])[0] for each in results] if len(results) > 1 else [Block([failure], [])]

    def _await(self, coroutine: Any) -> Any:
        # Imported late, since it is slow and few models need it.
        import asyncio

        if self._loop is None:
            # On a thread, so that tasks which `execute` leaves behind go on between requests.
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _result(request: Item, response: Any) -> Item:
    if not isinstance(response, InferenceResponse):
        mistake = TritonModelException(f"`execute` gave a {type(response).__name__} for an InferenceResponse")
        return Item(_described(mistake), {})
    error = response.error()
    if error is not None:
        return Item({"error": error.message()[:_LONGEST_MESSAGE], "code": error.code()}, {})
    wanted = request.fields["outputs"]
    return Item({}, {name: array for name, array in arrays_of(response.output_tensors()).items() if name in wanted})


def _described(error: BaseException) -> dict[str, Any]:
    """The traceback has no message and no values, so that the log may hold it."""
    own = str(Path(__file__).parent)
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith((own, "<frozen"))
    ]
    return {
        "error": f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE],
        "exception": type(error).__name__,
        "traceback": frames[-_MOST_FRAMES:],
        "missing": error.name if isinstance(error, ModuleNotFoundError) else None,
    }


def _serve(channel: Channel) -> None:
    command, ((fields, _),) = channel.next_command()
    try:
        instance = Instance(Path(fields["file"]))
        if command == "complete":
            channel.tell("done", config=instance.complete(fields["config"]))
            return
        instance.initialize(fields["args"], fields["most_bytes"])
    except Exception as error:
        channel.tell("done", **_described(error))
        return
    channel.tell("done")
    with contextlib.suppress(EOFError, ConnectionError):
        while (message := channel.next_command())[0] != "stop":
            command, items = message
            channel.send("done", instance.execute(items) if command == "execute" else instance.execute_each(items))
    instance.finalize()


def main(descriptor: int) -> None:
    # On a crash or a hang, the log then says where the model was.
    faulthandler.enable()
    # A service manager may signal every process at once, while the worker still needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    InferenceRequest.channel = channel = Channel(descriptor)
    status = 0
    try:
        _serve(channel)
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        # Without waiting for threads that the model has left running.
        os._exit(status)
