"""With default settings, one request does not harm the rest."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from service.codecs.npy import NPZ, write_npz
from tests.soak.hostile import HOSTILE
from tests.support.footprint import peak_mb, resident_mb, weighing
from tests.support.models import onnx_text, parse
from tests.support.server import ORTSERVE, refusal, wait_until

pytestmark = pytest.mark.fresh_interpreter

FILLING = onnx_text("g (int64[1] n) => (float y) { all = ConstantOfShape (n)  y = ReduceMax <keepdims = 0> (all) }")


def classifier(classes):
    model = parse("g (float[N,1] x) => (y) { label, p = ai.onnx.ml.LinearClassifier (x)  y = ai.onnx.ml.ZipMap (p) }")
    labels, zeros = list(range(classes)), [0.0] * classes
    held = {"coefficients": zeros, "intercepts": zeros, "classlabels_ints": labels}
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in held.items())
    model.graph.node[1].attribute.append(helper.make_attribute("classlabels_int64s", labels))
    return model


def test_an_integer_division_wraps_and_merges_whatever_happens_to_its_guarded_copy(server):
    assert server.publish("dividing", HOSTILE["dividing"].graph)["batching"]["mergeable"]
    request, right = {"a": [-(2**63), 7], "b": [-1, 2]}, {"y": [-(2**63), 3]}
    assert server.outputs("dividing", request) == right
    assert "by zero" in refusal(server.predict("dividing", {"a": [1], "b": [0]}), 422, "run_failed")

    (digest,) = filter(None, (json.loads(file.read_bytes())["guarded"] for file in server.store.glob("verdicts/*")))
    copy, garbage = server.store / "blobs" / digest, server.store / "blobs" / ("0" * 64)
    garbage.touch()
    server.publish("gone", HOSTILE["dividing"].graph)
    server.http.delete("/models/gone?all=true").raise_for_status()
    wait_until(lambda: not garbage.exists(), "a collection")

    content = copy.read_bytes()
    copy.write_bytes(content.replace(b"Div", b"Sub"))
    assert server.outputs("dividing", request) == right
    # A load makes it again, as it does once the collector of an older release has removed it.
    server.http.patch("/models/dividing", json={"sessions": 2}).raise_for_status()
    assert (server.outputs("dividing", request), copy.read_bytes()) == (right, content)
    assert not server.events("a worker is replaced")


def test_an_empty_loop_frees_its_slot_at_the_deadline(server):
    server.publish("idling", HOSTILE["idling"].graph)
    for _ in range(os.cpu_count()):
        refusal(server.predict("idling", {"n": 2**60, "x": 1}, timeout_ms=50), 504, "deadline_exceeded")
    assert server.outputs("idling", {"n": 3, "x": 1}) == {"y": 1}


def test_the_memory_of_a_large_run_goes_back_while_smaller_ones_overlap_and_once_all_is_idle(server):
    server.publish("filling", FILLING)
    before, done = resident_mb(server), threading.Event()

    def keep_calling():
        while not done.is_set():
            assert server.outputs("filling", [5_000_000]) == {"y": 0}

    assert server.outputs("filling", [100_000_000]) == {"y": 0}
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            wait_until(lambda: resident_mb(server) < before + 200, "the large run's memory to go back")
        finally:
            done.set()
    for caller in callers:
        caller.result()
    wait_until(lambda: resident_mb(server) < before + 15, "all memory to go back")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a mount namespace")
def test_all_models_together_stay_under_the_limit_of_a_container(start_server):
    # The server alone sees these files, where both versions of cgroups have a container's limit.
    limiting = """mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup && mkdir memory &&
        echo 536870912 | tee memory.max > memory/memory.limit_in_bytes) && exec "$@" """
    server = start_server(command=("unshare", "--map-root-user", "--mount", "sh", "-c", limiting, "sh", *ORTSERVE))
    server.publish("heavy", weighing(100))
    for name in "ab":
        server.publish(name, FILLING)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda name: server.outputs(name, [45_000_000]), "ab")) == [{"y": 0}] * 2
    assert "container" in refusal(server.predict("a", [70_000_000]), 413, "run_too_large")
    assert peak_mb(server) < 0.85 * 512


def test_maps_that_would_be_too_large_are_never_built(server):
    server.publish("maps", classifier(1000), batching="off")
    body = write_npz({"x": np.zeros((17_000, 1), np.float32)})
    refusal(
        server.http.post("/predict?model=maps", content=body, headers={"Content-Type": NPZ}), 413, "output_too_large"
    )
    assert server.metric("ortserve_batch_rows_count", model="maps") == 0


def test_the_first_pieces_of_a_split_request_tell_what_the_graph_does_not(server):
    hidden = """g (float[N,1] x) => (y) <int64[1] more = {1000}> {
        n = Shape <end = 1> (x)  wide = Concat <axis = 0> (n, more)  y = Expand (x, wide) }"""
    server.publish("wide", onnx_text(hidden))
    body = write_npz({"x": np.zeros((100_000, 1), np.float32)})
    refusal(
        server.http.post("/predict?model=wide", content=body, headers={"Content-Type": NPZ}), 413, "output_too_large"
    )
    assert 0 < server.metric("ortserve_batch_rows_sum", model="wide") <= 64 * os.cpu_count()
