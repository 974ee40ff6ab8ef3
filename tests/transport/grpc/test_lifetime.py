"""The gRPC port, from start-up to the end of a drain."""

import os
import queue
import signal
import ssl
import subprocess
import sys
import time

import grpc
import pytest

from service.core.config import Config
from service.core.errors import StartupError
from service.transport.grpc import frames
from service.transport.grpc.frames import DATA
from service.workers.startup import first_context
from tests.support.models import adding
from tests.support.server import ORTSERVE, PATIENCE_SECONDS, clean_environment, wait_until
from tests.transport.grpc.calls import Calls, refused, request_for, values_of
from tests.transport.grpc.wire import Wire, prefixed
from tests.workers.test_watchdog import SLOW_NODE


def port_of(server):
    return int(server.grpc_address.rpartition(":")[2])


def waiting_call(server, calls):
    """It stays queued until a second row comes."""
    server.publish("pairs", adding(1), max_batch_rows=2, max_wait_ms=60_000)
    call = calls.method("ModelInfer").future(request_for("pairs"))
    wait_until(lambda: server.metric("ortserve_queue_rows") == 1, "the request to be queued")
    return call


def test_hpack_is_needed_only_for_grpc_and_grpcio_never():
    code = (
        "import sys, service.app; assert 'hpack' not in sys.modules;"
        "import service.transport.grpc.server; assert 'grpc' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "hpack", None)
    with pytest.raises(StartupError, match=r"needs hpack.*\[grpc\]"):
        first_context(Config(port=0, grpc_port=0), has_startup_models=False)


@pytest.mark.parametrize("workers", [1, 2])
def test_two_servers_cannot_share_the_port_but_a_successor_can_take_it(start_server, tmp_path, workers):
    first = start_server(grpc_port=0, workers=workers, wait_ready=workers == 1)
    flags = ["--port", "0", "--grpc-port", str(port_of(first)), "--workers", "2"]
    second = subprocess.run(
        [*ORTSERVE, "serve", *flags],
        env=clean_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert (second.returncode, "--grpc-port" in second.stderr) == (1, True), second.stderr
    wait_until(lambda: first.events("ready"), "the first server")
    # The server closes this connection, and so leaves the port in TIME_WAIT.
    with Calls(first) as calls:
        assert calls.call("ServerLive").live
        assert first.stop() == 0
    with Calls(start_server(grpc_port=port_of(first), workers=workers)) as calls:
        assert calls.call("ServerReady").ready


def test_workers_share_the_port_and_their_successors_take_it_over(start_server):
    server = start_server(grpc_port=0, workers=2)
    server.publish("m", adding(1))
    first, second = (event["pid"] for event in server.events("worker ready"))

    def answers():
        with Calls(server) as calls:
            return calls.infer(request_for("m"))

    assert [answers() for _ in range(24)] == [[2]] * 24
    with Calls(server) as calls:
        assert calls.call("ModelStatistics", name="m").model_stats[0].inference_count == 24
    for count, pid in enumerate((first, second), 3):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda count=count: len(server.events("worker ready")) == count, "its successor")
    assert [answers() for _ in range(8)] == [[2]] * 8
    assert server.stop() == 0


def test_a_successor_takes_the_port_over_and_new_callers_wait_for_it(start_server):
    server = start_server(grpc_port=0, stuck_after_s=2)
    server.publish("slow", SLOW_NODE, timeout_ms=200)
    assert server.predict("slow", [2000]).status_code == 504
    stuck = wait_until(lambda: server.events("a worker is replaced"), "the worker to be stuck")[0]["pid"]
    wait_until(lambda: server.worker_pid != stuck, "its successor")
    os.kill(server.worker_pid, signal.SIGSEGV)
    wait_until(lambda: len(server.events("a worker is replaced")) == 2, "the crash")
    with Calls(server) as calls:
        assert calls.call("ServerLive").live


def test_health_turns_red_while_calls_are_still_served(start_server):
    server = start_server(grpc_port=0, drain_delay_s=600)
    server.publish("m", adding(1))
    with Calls(server) as calls:
        watch = calls.health("Watch")
        assert next(watch) == "SERVING"
        server.process.send_signal(signal.SIGTERM)
        assert next(watch) == "NOT_SERVING"
        assert not calls.call("ServerReady").ready
        assert calls.infer(request_for("m")) == [2]
        assert server.stop(signal.SIGINT) == 0


def test_a_drain_answers_what_was_accepted_and_ends_idle_streams(start_server, tmp_path):
    gated = (sys.executable, "-m", "tests.support.gated")
    server = start_server(command=gated, grpc_port=0, drain_timeout_s=600)
    server.publish("m", adding(1))
    server.publish("m", adding(2))
    server.stop()
    server = start_server(command=gated, grpc_port=0, drain_timeout_s=600)
    (tmp_path / "load.shut").touch()
    requests = queue.Queue()
    with Calls(server) as calls:
        # Version 1 is loaded on first use, which the gate holds up.
        accepted = calls.method("ModelInfer").future(request_for("m", model_version="1"))
        idle, watch = calls.stream(iter(requests.get, None)), calls.health("Watch")
        requests.put(request_for("m"))
        assert (values_of(next(idle).infer_response), next(watch)) == ([3], "SERVING")
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in refused("UNAVAILABLE", "not_ready", next, idle)
        assert list(watch) == ["NOT_SERVING"]
        (tmp_path / "load.shut").unlink()
        assert values_of(accepted.result()) == [2]
        assert server.process.wait(PATIENCE_SECONDS) == 0
        requests.put(None)


def test_a_call_that_outlasts_the_drain_is_unavailable(start_server):
    server = start_server(grpc_port=0, drain_timeout_s=0.1)
    with Calls(server) as calls:
        call = waiting_call(server, calls)
        assert server.stop() == 0
        assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert '"traceback"' not in server.log


def test_a_second_interrupt_cuts_the_drain_short(start_server):
    server = start_server(grpc_port=0, drain_timeout_s=600)
    with Calls(server) as calls:
        call = waiting_call(server, calls)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.events("draining"), "the server to drain")
        assert server.stop(signal.SIGINT) == 0
        assert call.code() == grpc.StatusCode.UNAVAILABLE


def certified(start_server, folder, kind, *arguments, **settings):
    request = f"req -x509 -newkey {kind} -nodes -days 1 -subj /CN=server -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", "key", "-out", "cert"], cwd=folder, check=True, capture_output=True
    )
    (folder / "both.pem").write_bytes((folder / "cert").read_bytes() + (folder / "key").read_bytes())
    return start_server(*arguments, grpc_port=0, tls_cert_file=folder / "both.pem", **settings)


def test_tls_comes_from_the_same_settings(start_server, tmp_path):
    server = certified(start_server, tmp_path, "rsa:2048")
    with Calls(server) as calls, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        calls.call("ServerLive")
    with Calls(server, grpc.ssl_channel_credentials((tmp_path / "cert").read_bytes())) as calls:
        assert calls.call("ServerLive").live
        refused("NOT_FOUND", "model_not_found", calls.infer, request_for("absent", [0] * 500_000))
        assert server.stop() == 0
    assert all(line.startswith("{") for line in server.log.splitlines())
    assert '"traceback"' not in server.log


def test_an_ed25519_certificate_works_and_a_handshake_is_timed(start_server, tmp_path):
    server = certified(start_server, tmp_path, "ed25519", client_timeout_s=1.5)
    trust = ssl.create_default_context(cafile=tmp_path / "cert")
    trust.set_alpn_protocols(["h2"])
    with Wire(server, b"") as silent, Wire(server, tls=trust) as wire:
        wire.begin("ServerLive", bytes(5), is_last=True)
        assert (wire.socket.selected_alpn_protocol(), wire.next(DATA)) == ("h2", b"\0\0\0\0\2\x08\1")
        assert not list(silent.frames())


def test_tls_refuses_weak_ciphers_and_a_drain_delivers_a_large_reply_to_a_late_reader(start_server, tmp_path):
    (model := tmp_path / "m.onnxtxt").write_text(adding(1))
    server = certified(start_server, tmp_path, "rsa:2048", model)
    trust, weak = (ssl.create_default_context(cafile=tmp_path / "cert") for _ in range(2))
    weak.maximum_version = ssl.TLSVersion.TLSv1_2
    weak.set_ciphers("ECDHE-RSA-AES128-SHA256")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        Wire(server, tls=weak)
    with Wire(server, tls=trust) as wire:
        number = wire.begin(data=prefixed(request_for("m", [0] * 60_000)), is_last=True)
        received = len(wire.next(DATA))
        server.process.send_signal(signal.SIGTERM)
        for kind, flags, _, payload in wire.frames():
            received += len(payload) * (kind == DATA)
            if kind == frames.PING:
                wire.send(frames.PING, frames.ACK, 0, payload)
                for each in (0, number):
                    wire.send(frames.WINDOW_UPDATE, 0, each, (10**6).to_bytes(4))
            elif kind == frames.HEADERS and flags & frames.END_STREAM:
                break
            elif kind == DATA:
                # Clients go on writing as they read.
                time.sleep(0.005)
                wire.send(frames.WINDOW_UPDATE, 0, 0, len(payload).to_bytes(4))
        assert received > 240_000
    assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_caller_in_the_backlog_is_answered_when_several_workers_end_together(start_server):
    server = start_server(grpc_port=0, workers=2)
    workers = [event["pid"] for event in server.events("worker ready")]
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    with Wire(server) as wire:
        wire.begin("ServerLive", bytes(5), is_last=True)
        server.process.send_signal(signal.SIGTERM)
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        assert wire.outcome() == (0, "")
    assert server.process.wait(PATIENCE_SECONDS) == 0
