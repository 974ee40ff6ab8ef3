"""These tests run in the clients' environment, and start servers from the project's. See `make test-clients`."""

import os

import pytest

from tests.clients.cases import SERVER_PYTHON, publish_all
from tests.support.server import Server

pytest.register_assert_rewrite("tests.clients.beside_triton.pair")

COMMAND = (SERVER_PYTHON, "-m", "service")


@pytest.fixture(scope="session", autouse=True)
def _no_proxy():
    """The clients heed a proxy's variables even for loopback."""
    os.environ["no_proxy"] = "127.0.0.1"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    shared = Server(tmp_path_factory.mktemp("shared"), command=COMMAND, grpc_port=0)
    try:
        publish_all(shared)
        yield shared
    finally:
        status = shared.stop()
    assert status == 0
    assert '"traceback"' not in shared.log, shared.log[shared.log.index('"traceback"') :][:4000]


@pytest.fixture(scope="session")
def guarded(server, tmp_path_factory):
    """A second server on the same store, with keys."""
    keys = {"admin_key": "to-change", "predict_key": "to-predict"}
    started = Server(tmp_path_factory.mktemp("guarded"), command=COMMAND, grpc_port=0, store=server.store, **keys)
    yield started
    started.stop()
