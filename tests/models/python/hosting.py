"""Python models in real processes, without a server around them."""

import asyncio
import contextlib
import functools
import inspect
import textwrap
import time
from pathlib import Path

import numpy as np
import uvloop

from service.codecs.oip.config_text import parse_pbtxt
from service.core.config import Config
from service.core.counters import VersionMeter
from service.core.errors import ServiceError
from service.core.request_context import RequestContext, current_request
from service.core.settings import Settings
from service.models.python.code import ModelCode
from service.models.python.host import PythonHost
from service.scheduling.runner import Resources
from service.schemas.triton_config import TritonConfig

PORTS = """
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
"""
_HEAD = """
import json, os, sys, time
import numpy as np
import triton_python_backend_utils as pb

def x_of(request):
    return pb.get_input_tensor_by_name(request, "x").as_numpy()

def reply(value):
    return pb.InferenceResponse([pb.Tensor("y", np.asarray(value))])

def report(value):
    return reply(json.dumps(value))

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        return reply(x_of(request))

"""


def write_model(repository: Path, name: str, methods: str, config: str = PORTS) -> Path:
    """`methods` are added to a class whose `execute` calls `answer` for each request."""
    folder = repository / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "1/model.py").write_text(_HEAD + textwrap.indent(textwrap.dedent(methods), "    "))
    (folder / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    return folder


class Hosting:
    def __init__(self, folder: Path) -> None:
        self.folder, self.hosts = folder, []

    def host(self, most_bytes=2**28, **server):
        resources = Resources(lambda: None, max_output_bytes=most_bytes)
        self.hosts.append(PythonHost(Config(**server), resources, None))
        return self.hosts[-1]

    def write(self, methods, config=PORTS):
        folder = write_model(self.folder, "m", methods, config)
        return ModelCode("m", 1, folder), parse_pbtxt((folder / "config.pbtxt").read_bytes()).config

    async def start(self, methods="", config=PORTS, settings=None, **server):
        code, parsed = self.write(methods, config)
        return await self.host(**server).start(code, TritonConfig(parsed), Settings(**settings or {}), VersionMeter())


def hosted(test):
    """Runs an async test, whose first argument is a Hosting, and ends its processes."""

    @functools.wraps(test)
    def run(tmp_path, **arguments):
        async def main():
            hosting = Hosting(tmp_path)
            try:
                await asyncio.wait_for(test(hosting, **arguments), 60)
            finally:
                await asyncio.gather(*(host.stop() for host in hosting.hosts))

        uvloop.run(main())

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *rest])
    return run


async def ask(servable, x=(1,), seconds=30, outputs=("y",), **context):
    """Returns the first output."""
    feeds = x if isinstance(x, dict) else {"x": np.asarray(x, np.float32)}
    current_request.set(RequestContext(**context))
    return (await servable.predict(feeds, outputs, time.perf_counter() + seconds, lambda: False)).outputs[0]


async def refusal(work) -> ServiceError:
    try:
        answer = await work
    except ServiceError as error:
        return error
    raise AssertionError(f"it succeeded, with {answer!r}")


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_alive(process: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
