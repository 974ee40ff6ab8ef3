import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

from service.runtime.capped_session import CappedSession
from service.runtime.memory import RunLimits, anonymous_bytes, return_freed_memory
from service.runtime.run_memory import RunMemory
from service.runtime.session import Cancellation, Fault, SessionError, SessionSpec
from tests.support.models import parse
from tests.support.server import wait_until

MB = 2**20
FILLING = "g (int64[1] n) => (float y) { all = ConstantOfShape <value = float[1] {1}> (n)  y = ReduceMax (all) }"
# It keeps its tensor until it is cancelled.
HOLDING = """g (int64[1] n) => (float y) { all = ConstantOfShape (n)  first = ReduceMax <keepdims = 0> (all)
    y = Loop ("", "", first) <body = b (int64 i, bool c, float v) => (bool c, float w) {
        top = ReduceMax <keepdims = 0> (all)  w = Add (v, top) }> }"""
# Each iteration leaves an empty tensor, which takes no room in an arena.
GATHERING = """g (int64[1] n) => (float[K,0] y) <float[0] none = {}> {
    y = Loop (n, "") <body = b (int64 i, bool c) => (bool c, float[0] w) {
        f = Cast <to = 1> (i)  w = Mul (f, none) }> }"""


@pytest.fixture
def open_session(tmp_path):
    memories = set()

    def opened(graph, memory, **weights):
        memories.add(memory)
        model = parse(graph)
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
        (tmp_path / "m").write_bytes(model.SerializeToString())
        return CappedSession(SessionSpec(tmp_path / "m"), memory)

    yield opened
    # Now, or its thread would later replace the arena that the next test has registered.
    gc.collect()
    for memory in memories:
        memory.arenas.follow_sessions()


def fill(session, megabytes, cancellation=None):
    return session.run(["y"], {"n": np.array([megabytes * MB // 4])}, cancellation or Cancellation())[0]


def shared(megabytes):
    return RunMemory(RunLimits(2**31, megabytes * MB, 2**31, math.inf))


def test_sessions_under_one_limit_work_through_with_memory_that_only_one_can_have(open_session):
    memory, before = shared(150), anonymous_bytes()
    holding, *filling = (open_session(graph, memory) for graph in (HOLDING, FILLING, FILLING))
    assert [fill(session, 100) for session in filling] == [1, 1]
    assert anonymous_bytes() - before < 150 * MB
    with ThreadPoolExecutor() as pool:
        filling[0].shrink()
        pool.submit(fill, holding, 100, cancellation := Cancellation())
        try:
            wait_until(lambda: anonymous_bytes() - before > 90 * MB, "the first run to take its memory")
            waiting = pool.submit(fill, filling[0], 100)
            wait_until(memory.retrying.locked, "the second run to wait")
            assert fill(filling[1], 1) == 1
            with pytest.raises(SessionError, match="out of memory"):
                fill(filling[1], 200)
        finally:
            cancellation.request()
        assert waiting.result() == 1


@pytest.mark.parametrize(
    "graph", ["g (int64[N] i) => (y) { y = Gather (w, i) }", "g (float[N,1024] x) => (y) { y = MatMul (x, w) }"]
)
def test_weights_count_once_against_a_shared_limit_whether_onnxruntime_repacks_them_or_not(open_session, graph):
    filling = open_session(FILLING, memory := shared(150))
    heavy = open_session(graph, memory, w=np.ones((1024, 60 * 256), np.float32))
    # As a warm-up does. onnxruntime plans later runs by the first.
    fill(filling, 1)
    assert fill(filling, 80) == 1
    with pytest.raises(SessionError, match="out of memory"):
        fill(filling, 100)
    del heavy
    gc.collect()
    assert fill(filling, 140) == 1


@pytest.mark.parametrize("last", ["Optional (top)", "SequenceConstruct (top)", "Cast <to = 16> (top)"])
def test_an_arena_shrinks_whatever_the_models_output_is(open_session, last):
    graph = f"g (int64[1] n) => (y) {{ all = ConstantOfShape (n)  top = ReduceMax (all)  y = {last} }}"
    session, before = open_session(graph, RunMemory(RunLimits(2**31, None, 2**31, math.inf))), anonymous_bytes()
    fill(session, 100)
    session.shrink()
    # After earlier tests, malloc may have taken the block from a gap in its heap, which it keeps when that is freed.
    return_freed_memory()
    assert anonymous_bytes() - before < 50 * MB


def test_a_shared_arena_goes_with_its_last_session(open_session, monkeypatch):
    monkeypatch.setattr("service.runtime.run_memory._TICKS_IN_A_PERIOD", 1)
    memory, before = shared(150), anonymous_bytes()
    fill(open_session(FILLING, memory), 100)
    wait_until(lambda: anonymous_bytes() - before < 50 * MB, "the memory to be given back")
    assert fill(open_session(FILLING, memory), 100) == 1


@pytest.mark.parametrize("limit", ["growth_bytes", "process_bytes"])
def test_a_run_that_grows_outside_its_arena_is_stopped(open_session, limit):
    most = {"growth_bytes": 20 * MB, "process_bytes": 0}[limit]
    session = open_session(GATHERING, RunMemory(RunLimits(2**31, None, 2**31, math.inf)._replace(**{limit: most})))
    with pytest.raises(SessionError) as caught:
        session.run(["y"], {"n": np.array([10**7])}, Cancellation())
    assert caught.value.fault is Fault.OUT_OF_MEMORY
