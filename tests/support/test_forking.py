"""A forked command behaves as a fresh one does."""

import signal
import subprocess

import pytest

from tests.support import forking
from tests.support.footprint import children
from tests.support.models import adding
from tests.support.server import ORTSERVE, clean_environment


@pytest.mark.parametrize("arguments", [["--version"], ["no-such-command"], ["serve", "absent.onnx", "--port", "0"]])
def test_a_command_prints_and_ends_as_in_a_fresh_interpreter(arguments, tmp_path):
    options = {"env": clean_environment(), "cwd": tmp_path}
    forked = forking.run([*ORTSERVE, *arguments], **options)
    fresh = subprocess.run([*ORTSERVE, *arguments], capture_output=True, **options)
    assert (forked.returncode, forked.stdout, forked.stderr) == (fresh.returncode, fresh.stdout, fresh.stderr)


def test_a_server_and_its_sandbox_are_forked(start_server):
    server = start_server()
    server.publish("m", adding(1))
    assert isinstance(server.process, forking.Forked)
    assert children(server.worker_pid) == []
    assert server.stop(signal.SIGKILL) == -signal.SIGKILL


def starts_afresh(**variables):
    process = forking.start([*ORTSERVE, "--version"], env=clean_environment(**variables))
    assert process.wait() == 0
    return isinstance(process, subprocess.Popen)


def test_a_variable_that_is_read_at_the_start_gives_a_fresh_interpreter():
    assert not starts_afresh(COLUMNS="7")
    assert starts_afresh(PYTHONHASHSEED="7")


@pytest.mark.fresh_interpreter
def test_the_marker_gives_a_fresh_interpreter():
    assert starts_afresh()
