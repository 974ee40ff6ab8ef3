"""The second, single-threaded session of a version that stays busy."""

import asyncio
from types import SimpleNamespace

import numpy as np

from service.catalog import busy_sessions
from service.runtime.ort_runtime import OrtRuntime
from service.scheduling.pool import Pool
from tests.graph.analysis.validating import validate
from tests.support.load import answered_together
from tests.support.models import onnx_text, parse
from tests.support.server import wait_until

# It takes some milliseconds a row, and has next to no weights.
SLOW = """g (float[1,1] x) => (float[1,1] y) <int64[2] wide = {1, 1000000}, int64[1] last = {1}> {
    e = Expand (x, wide) s = Sin (e) y = ReduceMax (s, last) }"""
ROWS = [[[row / 32]] for row in range(32)]
# What a session of so small a file counts as.
SESSION_MB = 0.26


def keep_busy(server):
    expected = np.sin(ROWS)[:, 0]
    found = [outputs["y"][0] for outputs in answered_together(server, "slow", ROWS)]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    return server.events("second session opened")


def test_it_opens_under_load_and_is_closed_before_any_version_is_unloaded(start_server):
    server = start_server(device="cpu", memory_budget_mb=2.5 * SESSION_MB)
    server.publish("slow", onnx_text(SLOW))
    alone = server.metric("ortserve_loaded_bytes")
    wait_until(lambda: keep_busy(server), "the second session")
    keep_busy(server)
    assert server.metric("ortserve_loaded_bytes") == 2 * alone

    server.publish("other", onnx_text(SLOW))
    assert (server.metric("ortserve_loaded_versions"), server.metric("ortserve_loaded_bytes")) == (2, 2 * alone)
    assert not server.events("version unloaded")


class Rig:
    """Stands in for the registry and the loader, around real sessions."""

    def __init__(self, folder, second):
        files = []
        for name, graph in (("first", SLOW), ("second", second)):
            (folder / name).mkdir()
            analysis, file = validate(folder / name, parse(graph))
            files.append(file)
        self.pool, self._second = Pool([OrtRuntime().open_cpu(files[0], 2)] * 2), files[1]
        self.pool.may_go_single_threaded = True
        self._states = [SimpleNamespace(name="m", loaded={1: SimpleNamespace(pool=self.pool, analysis=analysis)})]

    async def open_single_threaded(self, pool):
        return OrtRuntime().open_cpu(self._second, 1)

    def close_single_threaded(self, pool):
        pool.single_threaded = None

    def has_it_after(self, busy_seconds):
        if busy_seconds:
            self.pool.note_busy(busy_seconds, {"x": np.ones((1, 1), np.float32)})
        asyncio.run(busy_sessions.adjust(self._states, self))
        return self.pool.single_threaded is not None


def test_a_moment_of_load_opens_none_and_a_long_pause_closes_it(tmp_path):
    rig = Rig(tmp_path, SLOW)
    assert [rig.has_it_after(seconds) for seconds in (0.01, 1, 0)] == [False, True, True]
    rig.pool.last_busy -= 301
    assert not rig.has_it_after(0)


def test_one_that_answers_differently_is_never_used(tmp_path):
    rig = Rig(tmp_path, SLOW.replace("Sin", "Cos"))
    assert (rig.has_it_after(1), rig.pool.may_go_single_threaded) == (False, False)
