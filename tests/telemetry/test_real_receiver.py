"""Spans reach otel-tui, which is the OpenTelemetry Collector's own OTLP receiver with a screen for its exporter."""

import fcntl
import os
import pty
import re
import shutil
import socket
import struct
import subprocess
import termios
import threading
from contextlib import suppress

import pytest

from tests.deploy.programs import free_port
from tests.support.models import adding
from tests.support.server import ROOT, wait_until

PROGRAM = shutil.which("otel-tui") or shutil.which(ROOT / "build/otel-tui/bin/otel-tui")
_ESCAPES_AND_SPACES = re.compile(rb"\x1b(\[[0-9;?]*[A-Za-z]|\(B)|\s")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def receiver(tmp_path):
    """Its port for each protocol, and all that it has drawn."""
    if PROGRAM is None:
        pytest.skip("needs otel-tui: run `make build/otel-tui`")
    ports = {"http/protobuf": free_port(), "grpc": free_port()}
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 300, 0, 0))
    drawn = bytearray()

    def read():
        with suppress(OSError):
            while chunk := os.read(screen, 2**16):
                drawn.extend(chunk)

    flags = f"--host 127.0.0.1 --http {ports['http/protobuf']} --grpc {ports['grpc']} --disable-internal-metrics"
    # It draws on its controlling terminal, which setsid makes of its standard input.
    command = [shutil.which("setsid"), "--ctty", PROGRAM, *flags.split()]
    variables = {"TERM": "xterm", "HOME": str(tmp_path)}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=variables) as process:
        os.close(terminal)
        (reader := threading.Thread(target=read)).start()
        try:
            wait_until(lambda: all(map(listens, ports.values())), "otel-tui to listen")
            yield ports, drawn
        finally:
            process.kill()
    reader.join()
    os.close(screen)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_collectors_receiver_shows_a_requests_span(receiver, start_server, protocol):
    ports, drawn = receiver
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_SERVICE_NAME": "checkout"}
    server = start_server(otlp_endpoint=f"http://127.0.0.1:{ports[protocol]}", environment=variables)
    server.publish("prices", adding(1))
    assert server.outputs("prices", [1]) == {"y": [2]}
    wait_until(lambda: re.search(rb"checkout.*predictprices", _ESCAPES_AND_SPACES.sub(b"", drawn)), "the span")
    assert not server.events("traces dropped")
