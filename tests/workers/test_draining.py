import signal
import socket

import pytest

from tests.support.models import adding
from tests.support.server import is_running, refusal, wait_until

BODY = b'{"inputs": [1]}'
HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(BODY)


def test_sigterm_turns_readiness_red_and_finishes_what_was_accepted(start_server):
    server = start_server()
    server.publish("m", adding(1))
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(HEAD)
        assert caller.recv(100).startswith(b"HTTP/1.1 100")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.events("draining"), "the server to drain")
        assert "shutting down" in refusal(server.http.get("/readyz"), 503, "not_ready")
        assert server.http.get("/healthz").status_code == 200
        caller.sendall(BODY)
        assert caller.makefile("rb").read().endswith(b'"outputs":{"y":[2.0]}}')
    assert server.process.wait(120) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_new_requests_are_served_during_the_delay_on_connections_that_then_close(start_server, workers):
    server = start_server(drain_delay_s=600, workers=workers)
    server.publish("m", adding(1))
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: len(server.events("draining")) == workers, "the server to drain")
    refusal(server.http.get("/readyz"), 503, "not_ready")
    reply = server.predict("m", [1])
    assert (reply.json()["outputs"], reply.headers["connection"]) == ({"y": [2]}, "close")
    assert server.stop(signal.SIGINT) == 0


def test_a_read_only_server_with_models_of_its_own_leaves_no_store(start_server, tmp_path):
    (tmp_path / "m.onnxtxt").write_text(adding(1))
    (temporary := tmp_path / "temporary").mkdir()
    killed = start_server("m.onnxtxt", "--read-only", environment={"TMPDIR": str(temporary)})
    worker = killed.worker_pid
    killed.stop(signal.SIGKILL)
    # It outlives its supervisor for a moment, and its store is in use until then.
    wait_until(lambda: not is_running(worker), "the worker to end")
    server = start_server("m.onnxtxt", "--read-only", environment={"TMPDIR": str(temporary)})
    assert server.outputs("m", [1]) == {"y": [2]}
    assert server.stop() == 0
    assert (server.store.exists(), list(temporary.iterdir())) == (False, [])


def test_a_request_that_outlasts_the_drain_gets_a_503(start_server):
    server = start_server(drain_timeout_s=0.1)
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(HEAD.replace(b"/predict", b"/models/m"))
        assert caller.recv(100).startswith(b"HTTP/1.1 100")
        assert server.stop() == 0
        reply = caller.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 503")
    assert b'"code":"not_ready"' in reply
    assert '"traceback"' not in server.log
