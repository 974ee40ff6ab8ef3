"""The second, single-threaded session of a version that stays busy."""

import asyncio
from types import SimpleNamespace

import numpy as np

from service.catalog import busy_sessions
from service.core.errors import Unavailable
from service.scheduling.pool import Pool
from tests.support.load import answered_together
from tests.support.models import onnx_text
from tests.support.server import wait_until

# It takes some milliseconds a row, and has next to no weights.
SLOW = """g (int64[N,1] x) => (float[N,1] y)
    <int64[2] wide = {1, 1000000}, int64[1] last = {1}, float[3] t = {1, 2, 3}> {
    g = Gather (t, x) e = Expand (g, wide) s = Sin (e) y = ReduceMin (s, last) }"""
ROWS = [[[row % 3]] * 4 for row in range(32)]
# What a session of so small a file counts as.
SESSION_MB = 0.26


def keep_busy(server):
    found = [outputs["y"] for outputs in answered_together(server, "slow", ROWS)]
    np.testing.assert_allclose(found, np.sin(np.add(ROWS, 1)), atol=1e-4)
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
    """Stands in for the registry and the loader."""

    def __init__(self):
        self.pool, self.error = Pool(["the first session"]), None
        self.pool.single_threaded.not_before = 0

    def onnx_versions(self):
        return [("m", 1, SimpleNamespace(pool=self.pool))]

    async def open_single_threaded(self, pool):
        if self.error:
            raise self.error
        pool.single_threaded.session = "the second"
        return True

    def close_single_threaded(self, pool):
        pool.single_threaded.session = None

    def has_it_after(self, busy_seconds, now):
        single = self.pool.single_threaded
        if busy_seconds:
            single.wanted_seconds, single.last_wanted = busy_seconds, now
        asyncio.run(busy_sessions.adjust(self, self, now))
        return single.session is not None


def test_a_moment_of_load_opens_none_and_a_long_pause_closes_it():
    rig = Rig()
    assert [rig.has_it_after(*each) for each in ((0.01, 1), (1, 2), (0, 300), (0, 303))] == [False, True, True, False]


def test_after_a_failure_it_is_tried_again_later():
    rig = Rig()
    rig.error = Unavailable("store_unavailable", "try again")
    assert not rig.has_it_after(1, now=1)
    rig.error = None
    assert [rig.has_it_after(1, now) for now in (2, 32)] == [False, True]
