"""The real Triton and ortserve, on one copy of `repository`. See `make test-triton`."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.clients.beside_triton.differences import REPOSITORY
from tests.clients.beside_triton.pair import Pair
from tests.clients.conftest import COMMAND
from tests.support.server import ROOT, Server, wait_until


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = shutil.copytree(REPOSITORY, tmp_path_factory.mktemp("both") / "repository")
    shutil.copytree(folder / "scale/1", folder / "scale/2")
    # Triton wants a version folder even of an ensemble, and git keeps no empty one.
    for model in folder.iterdir():
        (model / "1").mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def triton(repository, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, grpc_port = one.getsockname()[1], other.getsockname()[1]
    folder = tmp_path_factory.mktemp("triton")
    command = [ROOT / "build/peers/bin/python", "-m", "benchmarks.peers.tritonserver", repository, folder, str(port)]
    command += ["--allow-grpc=true", f"--grpc-port={grpc_port}", "--exit-on-error=false"]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0)

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v2/health/live", trust_env=False)

    try:
        wait_until(listens, "Triton to load its models")
        yield SimpleNamespace(port=port, grpc_address=f"127.0.0.1:{grpc_port}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for region in Path("/dev/shm").glob(f"benchmark_{port}_*"):
            region.unlink()


@pytest.fixture(scope="session")
def ortserve(repository, tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("ortserve"), "--triton-repository", repository, command=COMMAND, grpc_port=0
    )
    yield server
    assert server.stop() == 0


@pytest.fixture(params=["http", "grpc"])
def both(request, triton, ortserve):
    return Pair(request.param, triton, ortserve)
