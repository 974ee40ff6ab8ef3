import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.cli.support import Command


@pytest.fixture
def ortserve(server, tmp_path):
    """The command, pointed at the shared server, in the test's folder."""
    return Command(tmp_path, server.url)


@pytest.fixture
def dead_url():
    """A port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def offline(dead_url, tmp_path):
    return Command(tmp_path, dead_url)


@pytest.fixture
def answering():
    """The URL of a server that gives one fixed reply, for replies that ortserve never gives."""
    started = []

    def start(status, body, headers=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        started.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=started[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{started[-1].server_port}"

    yield start
    for each in started:
        each.shutdown()
        each.server_close()
