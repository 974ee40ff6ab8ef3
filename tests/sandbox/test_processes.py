"""Children come from one fork server, which may end at any time."""

import os
import signal

import pytest

from tests.support.footprint import children
from tests.support.models import adding
from tests.support.server import is_running, wait_until

pytestmark = pytest.mark.fresh_interpreter


def test_uploads_share_a_fork_server_and_a_killed_one_is_replaced(server):
    server.publish("first", adding(1))
    (first,) = children(server.worker_pid)
    server.publish("second", adding(2))
    assert children(server.worker_pid) == [first]

    os.kill(first, signal.SIGKILL)
    wait_until(lambda: not children(server.worker_pid), "it to be reaped")
    server.publish("third", adding(3))
    assert server.outputs("third", [1]) == {"y": [4]}


def test_the_fork_server_ends_with_a_server_that_is_killed(start_server):
    server = start_server()
    server.publish("m", adding(1))
    (forker,) = children(server.worker_pid)
    server.stop(signal.SIGKILL)
    wait_until(lambda: not is_running(forker), "the fork server to end")
