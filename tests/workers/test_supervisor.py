import asyncio
import hashlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from service.workers.context import WorkerContext
from service.workers.supervisor import _Supervisor, _Worker
from tests.cli.support import WEIGHTS, Command, printed, save_with_weights
from tests.graph.trace.running import SUMMING
from tests.runtime.providers import null_cuda
from tests.support.models import DOUBLING, adding
from tests.support.server import ORTSERVE, PATIENCE_SECONDS, Server, clean_environment, is_running, refusal, wait_until
from tests.transport.grpc.calls import Calls
from tests.transport.grpc.test_lifetime import waiting_call


def pids(server):
    """Of the latest worker in each place."""
    return list({event["worker"]: event["pid"] for event in server.events("worker ready")}.values())


def through(server, pid, method, path, **request):
    """A request that this worker must take, since the others are paused until it has."""
    others = [other for other in pids(server) if other != pid]
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        try:
            for other in others:
                os.kill(other, signal.SIGSTOP)
            client.get("/healthz")
        finally:
            for other in others:
                os.kill(other, signal.SIGCONT)
        return client.request(method, path, **request)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    (folder / "seeded.onnxtxt").write_text(adding(1))
    server = Server(folder, "seeded.onnxtxt", "--workers", 2)
    yield server
    workers = pids(server)
    assert server.stop() == 0
    assert not any(map(is_running, workers))
    assert '"traceback"' not in server.log


def test_a_model_of_the_command_line_is_published_once_and_served_by_each_worker(pair):
    assert len(pair.events("version published")) == 1
    for pid in pids(pair):
        reply = through(pair, pid, "POST", "/predict", json={"model": "seeded", "inputs": [1]})
        assert reply.json()["outputs"] == {"y": [2]}


def test_workers_are_out_of_reach_of_a_terminals_interrupt_but_in_its_session(pair):
    for pid in pids(pair):
        assert (os.getpgid(pid), os.getsid(pid)) == (pid, os.getsid(pair.process.pid))


def test_a_change_holds_in_every_worker_once_it_is_acknowledged(pair):
    first, second = pids(pair)
    for amount in (1, 2):
        assert through(pair, first, "POST", "/models/moved", content=adding(amount)).status_code == 201
    for version in (1, 2, 1):
        through(pair, first, "PUT", "/models/moved/aliases/live", json={"version": version}).raise_for_status()
        assert through(pair, second, "POST", "/predict?model=moved", json={"inputs": [0]}).json()["version"] == version


def test_metrics_add_up_and_outlive_a_killed_worker_which_is_replaced(pair):
    pair.publish("counted", adding(1))
    before = pids(pair)
    for pid, count in zip(before, (2, 3), strict=True):
        for _ in range(count):
            through(pair, pid, "POST", "/predict?model=counted", json={"inputs": [0]}).raise_for_status()
    for pid in before:
        assert (
            'ortserve_requests_total{model="counted",status="200",version="1"} 5.0'
            in through(pair, pid, "GET", "/metrics").text
        )
    os.kill(before[0], signal.SIGKILL)
    wait_until(lambda: before[0] not in pids(pair), "the worker to be replaced")
    through(pair, pids(pair)[0], "POST", "/predict?model=counted", json={"inputs": [0]}).raise_for_status()
    pair.http = httpx.Client(base_url=pair.url, trust_env=False, timeout=120)
    assert pair.metric("ortserve_requests_total", model="counted") == 6
    assert pair.metric("ortserve_batch_rows_count", model="counted") == 6
    assert (pair.metric("ortserve_worker_restarts_total", reason="killed"), pair.metric("ortserve_workers")) == (1, 2)
    pair.http.delete("/models/counted?all=true").raise_for_status()
    assert "counted" not in pair.http.get("/metrics").text


def test_every_worker_answers_as_before_once_its_weights_were_overwritten(pair, tmp_path):
    model = save_with_weights(tmp_path / "m.onnx")
    push = Command(tmp_path, pair.url)

    def replies():
        request = {"model": "damaged", "inputs": [1, 0, 0, 0]}
        return [through(pair, pid, "POST", "/predict", json=request) for pid in pids(pair)]

    printed(push("push", "damaged", model))
    right = [reply.json()["outputs"] for reply in replies()]
    with (pair.store / "blobs" / hashlib.sha256(WEIGHTS.tobytes()).hexdigest()).open("r+b") as blob:
        blob.write(b"oops")
    assert [reply.json().get("outputs") for reply in replies()] == right


def test_sequences_are_refused(pair):
    pair.publish("summing", SUMMING, state="sum=next")
    reply = pair.predict("summing", [[1, 2]], sequence={"id": "a", "start": True})
    assert "--workers 1" in refusal(reply, 409, "sequences_unavailable")


def test_workers_divide_the_cores_and_the_cards_and_a_sticky_error_replaces_one_without_a_failed_request(start_server):
    server = start_server("--workers", 2, environment=null_cuda.environment(cards=2))
    assert [event["cpus"] for event in server.events("worker started")] == [1, 1]
    server.publish("m", DOUBLING)
    before = pids(server)
    devices = [through(server, pid, "POST", "/predict", json={"inputs": [[1]]}).json()["device"] for pid in before]
    assert devices == ["cuda:0", "cuda:1"]

    def keep_asking():
        while pids(server) == before:
            assert server.outputs("m", [[1]]) == {"y": [[2]]}

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(4)]
        assert server.outputs("m", [[null_cuda.STICKY]]) == {"y": [[2 * null_cuda.STICKY]]}
        for asker in askers:
            asker.result(120)
    assert server.metric("ortserve_worker_restarts_total", reason="sticky_error") == 1


@pytest.mark.fresh_interpreter
def test_a_frozen_worker_is_replaced_and_workers_end_with_their_supervisor(start_server):
    server = start_server("--workers", 2, stuck_after_s=2)
    frozen = pids(server)[1]
    os.kill(frozen, signal.SIGSTOP)
    wait_until(lambda: frozen not in pids(server), "the worker to be replaced")
    assert server.metric("ortserve_worker_restarts_total", reason="stuck") >= 1
    server.process.kill()
    wait_until(lambda: not any(map(is_running, pids(server))), "the workers to end")


@pytest.mark.fresh_interpreter
def test_a_failed_start_ends_the_whole_server(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"\x01nothing")
    result = Command(tmp_path, "")("serve", "bad.onnx", "--port", 0, "--workers", 3)
    assert (result.returncode, result.stderr.count(b"cannot be served")) == (1, 1)


def test_a_worker_that_crashes_before_it_could_take_a_request_ends_the_server(tmp_path):
    # As onnxruntime does on a processor that is too old for it.
    (tmp_path / "onnxruntime.py").write_text("import signal; signal.raise_signal(signal.SIGILL)")
    command = [*ORTSERVE, "serve", "--port", "0"]
    result = subprocess.run(command, env=clean_environment(), cwd=tmp_path, timeout=PATIENCE_SECONDS, check=False)
    assert result.returncode == 128 + signal.SIGILL


@pytest.mark.skipif(sys.platform != "linux", reason="needs a namespace of process ids")
def test_as_the_first_process_of_a_container_it_reaps_orphans_and_stops_on_a_signal(tmp_path):
    def children(pid):
        return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    container = ("unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc")
    with_orphan = ("sh", "-c", '(sleep 600 &); exec "$@"', "sh")
    server = Server(tmp_path, command=(*container, *with_orphan, *ORTSERVE))
    try:
        (supervisor,) = children(server.process.pid)
        for child in (killed := children(supervisor)):
            os.kill(child, signal.SIGKILL)
        wait_until(lambda: set(children(supervisor)).isdisjoint(killed), "the worker and the orphan to be reaped")
        wait_until(lambda: len(server.events("worker ready")) == 2, "the next worker")
        os.kill(supervisor, signal.SIGTERM)
        assert (len(killed), server.process.wait(PATIENCE_SECONDS)) == (2, 0)
    finally:
        server.stop(signal.SIGKILL)


def test_the_port_stays_open_when_only_a_worker_is_told_to_stop(start_server):
    server = start_server()
    os.kill(first := server.worker_pid, signal.SIGTERM)
    wait_until(lambda: server.worker_pid != first, "a new worker")
    assert httpx.get(f"{server.url}/healthz", timeout=10, trust_env=False).status_code == 200


def test_a_worker_that_alone_is_told_to_stop_is_replaced_before_its_last_answer(start_server):
    server = start_server(grpc_port=0, drain_timeout_s=600)
    with Calls(server) as calls:
        call = waiting_call(server, calls)
        os.kill(first := server.worker_pid, signal.SIGTERM)
        wait_until(lambda: server.worker_pid != first, "a new worker")
        assert (call.done(), is_running(first)) == (False, True)


def test_a_worker_that_freezes_before_it_is_ready_does_not_hold_up_a_stop(start_server):
    server = start_server(stuck_after_s=0.5, wait_ready=False)
    (worker,) = wait_until(
        Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text, "the worker"
    ).split()
    os.kill(int(worker), signal.SIGSTOP)
    assert server.stop() == 0


def test_the_last_worker_to_leave_the_ports_is_told_so_while_the_others_still_run():
    async def answers():
        supervisor = _Supervisor(None, WorkerContext(-1), [])
        workers = [_Worker(0, has_accepted=True) for _ in range(3)]
        supervisor._workers = {*workers, _Worker(0)}
        supervisor._stopping.set()
        return [await supervisor._note_leaving_ports(worker) for worker in workers]

    assert asyncio.run(answers()) == [False, False, True]
