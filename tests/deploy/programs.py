"""Other people's programs, run on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support.server import PATIENCE_SECONDS, ROOT, wait_until

DEPLOY = ROOT / "deploy"


def require(*programs):
    if missing := [program for program in programs if shutil.which(program) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(log, *command, ready=lambda: True, **options):
    def is_ready():
        assert process.poll() is None, log.read_text()[-4000:]
        return ready()

    with log.open("wb") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        wait_until(is_ready, f"{command[0]} to be ready")
        yield process
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()


def answers(http, path):
    try:
        return http.get(path).is_success
    except httpx.TransportError:
        return False


@contextmanager
def prometheus_with(config):
    """Gives a client of its API. Its data and its log go beside the config file."""
    address = f"127.0.0.1:{free_port()}"
    flags = (f"--config.file={config}", f"--storage.tsdb.path={config.parent}/data", f"--web.listen-address={address}")
    with (
        httpx.Client(base_url=f"http://{address}", timeout=PATIENCE_SECONDS, trust_env=False) as http,
        running(config.with_name("prometheus.log"), "prometheus", *flags, ready=lambda: answers(http, "/-/ready")),
    ):
        yield http
