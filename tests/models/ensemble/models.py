"""A registry of real ONNX servables, ensembles and plain functions, in the test's own process."""

import asyncio
import functools
import inspect
import time

import onnx.parser

from service.codecs.oip.config_text import parse_pbtxt
from service.core.counters import VersionMeter
from service.core.settings import Settings
from service.models.calls import ModelCalls, triton_ref
from service.models.ensemble.servable import Ensemble
from service.models.interface import signature_of
from service.models.registry import ModelState, Registry
from service.models.servable import Servable
from service.scheduling.execution import Answer
from service.schemas.triton_config import TritonConfig
from service.store.records import ModelRecord, TritonConfigRecord, VersionRecord
from tests.scheduling.merged import Merged
from tests.support.ensembles import ports


def configured(text, labels=None):
    return TritonConfig(parse_pbtxt(text.encode()).config, labels or {}).in_repository


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class Function(Servable):
    """Stands in for a Python model. Its function takes and gives tensors by name, and may be a coroutine."""

    def __init__(self, triton_config, function):
        super().__init__(signature_of(triton_config), Settings(), VersionMeter())
        self.function, self.requests, self.refusal = function, [], None

    def require_room(self):
        if self.refusal:
            raise self.refusal

    async def predict(self, feeds, outputs, deadline, is_gone):
        self.requests.append(feeds)
        if inspect.isawaitable(values := self.function(**feeds)):
            values = await values
        return Answer([values.get(name) for name in outputs], ("cpu",))


class Models:
    def __init__(self, folder):
        self._folder, self.registry = folder, Registry()
        self.calls = ModelCalls(self.registry, self)
        # What `load` finds, by name and version.
        self.stored = {}

    async def refresh(self, name):
        pass

    async def explained(self, name, error):
        return error

    async def load(self, name, version):
        self.registry.find(name).loaded[version] = servable = self.stored[name, version]
        return servable

    def onnx(self, name, model, config=None, version=1):
        model = onnx.parser.parse_model(model) if isinstance(model, str) else model
        (folder := self._folder / f"{name}-{version}").mkdir()
        return self._put(name, version, configured(config or ports()), Merged(folder, model).servable)

    def function(self, name, function, config=None, version=1, labels=None):
        triton_config = configured('backend: "python"' + (config or ports()), labels)
        return self._put(name, version, triton_config, Function(triton_config, function))

    def ensemble(self, name, config, labels=None):
        triton_config = configured(config, labels)
        return self._put(name, 1, triton_config, Ensemble(name, triton_config, Settings(), VersionMeter(), self.calls))

    async def infer(self, name, outputs=(), seconds=60, is_gone=bool, **inputs):
        reply = await self.calls.infer(triton_ref(name, -1), inputs, outputs, time.perf_counter() + seconds, is_gone)
        return reply.outputs

    def _put(self, name, number, triton_config, servable):
        before = self.registry.find(name)
        servable.triton_config = triton_config
        face = TritonConfigRecord.of(triton_config)
        versions = {**(before.record.versions if before else {}), number: VersionRecord.model_construct(face=face)}
        record = ModelRecord.model_construct(
            name=name, versions=versions, aliases={"live": {number: 1}}, repository="models"
        )
        self.registry.put(ModelState(record, set(versions), 0, {**(before.loaded if before else {}), number: servable}))
        return servable
