import contextlib
import hashlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import accumulate

import httpx
import pytest

from service.runtime.session import Cancellation
from service.workers.incidents import Incidents, Proof
from service.workers.watchdog import _sight
from tests.runtime.providers import null_cuda
from tests.support.models import DOUBLING, ENDLESS, adding, onnx_text, parse
from tests.support.server import refusal, wait_until

# One node, which takes hours for a size of 2000 and no time for a small one.
SLOW_NODE = onnx_text("""g (int64[1] size) => (float y) <int64[2] ones = {1, 1}> {
    shape = Concat <axis = 0> (ones, size, size)  image = ConstantOfShape (shape)
    pooled = MaxPool <kernel_shape = [1001, 1001], pads = [500, 500, 500, 500]> (image)
    y = ReduceMax <keepdims = 0> (pooled) }""")


@pytest.mark.fresh_interpreter
def test_a_stuck_worker_is_replaced_and_its_version_goes_on_answering(start_server, tmp_path):
    (seed := tmp_path / "fine.onnxtxt").write_text(adding(1))
    server = start_server(seed, stuck_after_s=2)
    seed.rename(tmp_path / "moved.onnxtxt")
    server.publish("slow", SLOW_NODE, timeout_ms=200)
    refusal(server.predict("slow", [2000]), 504, "deadline_exceeded")
    while len(server.events("worker ready")) < 2:
        assert server.outputs("fine", [1]) == {"y": [2]}
    assert server.outputs("slow", [2], timeout_ms=60_000) == {"y": 0}
    assert server.metric("ortserve_worker_restarts_total", reason="stuck") == 1


def test_a_run_is_not_overdue_before_its_models_own_timeout_however_soon_its_caller_gives_up():
    run = ("digest", cancellation := Cancellation(patience_seconds=1))
    cancellation.request()
    sightings = list(accumulate(range(8), lambda earlier, _: _sight(run, earlier, 0), initial=_sight(run, None, 0)))
    assert [each.ticks_overdue for each in sightings] == [0, 0, 0, 0, 0, 0, 1, 2, 3]


def test_the_default_server_outlives_crashes_and_kills_and_new_callers_wait_meanwhile(start_server, incidents):
    server = start_server(environment=null_cuda.environment(), probe_timeout_s=0.5)
    server.publish("crashing", DOUBLING)
    server.publish("busy", ENDLESS, device="cpu")
    with keep_busy(server):
        for _ in range(3):
            with pytest.raises(httpx.TransportError):
                server.predict("crashing", [[null_cuda.CRASH]])
    assert server.outputs("crashing", [[1]]) == {"y": [[2]]}
    assert "Segmentation fault" in server.events("a worker crashed earlier")[0]["stacks"]
    assert (len(list(incidents.folder.glob("*.json"))), incidents.standing()) == (3, ({}, set()))

    wait_until(lambda: server.worker_pid not in replaced(server), "the last worker to be ready")
    with keep_busy(server):
        os.kill(server.worker_pid, signal.SIGKILL)
    wait_until(lambda: len(replaced(server)) == 4, "the supervisor to notice")
    assert server.outputs("crashing", [[1]]) == {"y": [[2]]}
    # A kill from outside counts against no model.
    assert len(list(incidents.folder.glob("*.json"))) == 3
    restarts = (server.metric("ortserve_worker_restarts_total", reason=reason) for reason in ("crashed", "killed"))
    assert list(restarts) == [3, 1]


def test_a_disabled_version_says_why_and_leaves_the_server_ready(start_server, incidents, tmp_path):
    server = start_server()
    server.publish("m", model := parse("g (float[N] x) => (float[N] y) { y = Neg (x) }"))
    for _ in range(10):
        incidents.record("a crash", [hashlib.sha256(model.SerializeToString()).hexdigest()], started=math.inf)
    wait_until(lambda: server.events("version unloaded"), "the version to be disabled")
    assert "ended its worker 10 times" in refusal(server.predict("m", [2]), 503, "model_unavailable")
    assert any("a crash" in warning for warning in server.http.get("/models/m").json()["warnings"])
    assert (server.http.get("/readyz").status_code, server.metric("ortserve_disabled_versions")) == (200, 1)
    server.stop()
    (tmp_path / "again.onnx").write_bytes(model.SerializeToString())
    server = start_server("again.onnx")
    assert [event["model"] for event in server.events("a model of the command line is left out")] == ["again"]


@pytest.mark.parametrize(
    ("proofs", "suspects", "strikes"),
    [([], "a", 3), ([Proof.LOADED], "a", 10), (list(Proof), "a", None), ([], "ab", None)],
)
def test_only_a_file_that_alone_keeps_ending_workers_and_shows_no_sign_of_working_is_disabled(
    incidents, proofs, suspects, strikes
):
    for count in range(1, 13):
        for proof in proofs:
            incidents.acquit("a", proof)
        # The clock of a file system is coarse.
        for file in incidents.folder.iterdir():
            os.utime(file, (file.stat().st_mtime - 1,) * 2)
        incidents.record("a crash", suspects, started=time.time())
        assert list(incidents.standing().disabled) == (["a"] if strikes and count >= strikes else [])


def test_workers_that_one_burst_of_requests_ends_count_as_one(incidents, tmp_path):
    crashing = "import os, sys; from service.workers.incidents import Incidents\n"
    crashing += "notes = [Incidents(sys.argv[1]) for _ in range(12)]\n"
    crashing += "for each in notes: each.note_growing(['a' * 64])\nos._exit(1)"
    subprocess.run([sys.executable, "-c", crashing, tmp_path / "store"], check=False)
    with contextlib.closing(Incidents(str(tmp_path / "store"))) as successor:
        assert (len(list(incidents.folder.glob("*.json"))), successor.standing()) == (12, ({}, {"a" * 64}))


def replaced(server):
    return [event["pid"] for event in server.events("a worker is replaced")]


@pytest.fixture
def incidents(tmp_path):
    """Those of the test's servers."""
    with contextlib.closing(Incidents(str(tmp_path / "store"))) as opened:
        yield opened


@contextlib.contextmanager
def keep_busy(server):
    """While the model `busy` is in the middle of a run."""
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        body = b'{"model": "busy", "inputs": [1]}'
        before = server.metric("ortserve_queue_duration_seconds_count", model="busy")
        caller.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: server.metric("ortserve_queue_duration_seconds_count", model="busy") > before, "the run")
        yield
