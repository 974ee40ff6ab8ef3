"""A real servable and session in the test's own process, beside bare onnxruntime."""

import asyncio
import time

import numpy as np
import pytest

from service.core.counters import VersionMeter
from service.core.errors import ServiceError
from service.core.settings import Settings
from service.graph.analysis.merging import prove_shapes
from service.models.onnx import OnnxServable
from service.runtime.ort_runtime import OrtRuntime
from service.scheduling.pool import Pool
from service.scheduling.runner import Resources, Runner
from service.schemas.jobs.job import Context, Source
from service.schemas.jobs.validate import ProveShapes
from tests.graph.analysis.validating import CAPS, validate
from tests.support.models import bare_session


class Merged:
    """It has no audits unless asked, so that they cannot hide a wrong proof."""

    def __init__(self, folder, model, samples=None, audit_share=0, change=None, **settings):
        self.analysis, self._file = validate(folder, model, samples)
        self.analysis = self.analysis.model_copy(update=change or {})
        # On one thread, like the served session, since onnxruntime's own rounding depends on their number.
        self._folder, self._bare, self.meter = folder, bare_session(self._file, 1), VersionMeter()
        self.stopped = []
        resources = Resources(pytest.fail, audit_share=audit_share, merge_checks=self)
        pool = Pool([OrtRuntime().open_cpu(self._file, 1)])
        self.servable = OnnxServable(Runner("m", 1, self.analysis, pool, Settings(**settings), self.meter, resources))

    async def prove_shapes(self, model, version, analysis, shapes):
        return prove_shapes(ProveShapes(Source(model=self._file), analysis, shapes), Context(self._folder, CAPS))

    async def proofs_done(self):
        await asyncio.gather(*(task for task in asyncio.all_tasks() if task.get_coro().__name__ == "_prove"))

    def stop_merging(self, model, version):
        self.stopped.append((model, version))

    async def runs_for(self, requests):
        """How many runs answered these requests, which arrive together. Each answer must be the one alone."""
        names, before = self.servable.signature.output_names, self.meter.work.batches
        waiting = [self.servable.predict(feeds, names, time.perf_counter() + 60, bool) for feeds in requests]
        for feeds, answer in zip(requests, await asyncio.gather(*waiting, return_exceptions=True), strict=True):
            shapes = {name: value.shape for name, value in feeds.items()}
            try:
                alone = self._bare.run(None, feeds)
            except Exception:
                assert isinstance(answer, ServiceError), f"{shapes} fails alone"
                continue
            assert not isinstance(answer, Exception), (shapes, answer)
            for found, expected in zip(answer.outputs, alone, strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True, err_msg=str(shapes))
        return self.meter.work.batches - before
