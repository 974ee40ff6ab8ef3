"""HTTP on a bare socket, for what a client library would not send."""

import contextlib
import io
import json
import os
import signal
import socket
from http.client import HTTPResponse
from pathlib import Path

from tests.support.server import PATIENCE_SECONDS, wait_until


def head(target, *headers, method="POST"):
    return "\r\n".join((f"{method} {target} HTTP/1.1", "Host: localhost", *headers, "", "")).encode()


def post(target, body, *headers):
    return head(target, f"Content-Length: {len(body)}", *headers) + body


class _Reader(io.RawIOBase):
    """Unbuffered, so that reading one reply takes nothing of the next."""

    def __init__(self, source):
        self._source = source

    def read(self, size):
        content = bytearray()
        while len(content) < size and (more := self._source.recv(min(size - len(content), 2**20))):
            content += more
        return bytes(content)


class Wire:
    def __init__(self, server, receive_buffer=None):
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.connect(("127.0.0.1", server.port))
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def makefile(self, mode):
        return _Reader(self.socket)

    def response(self):
        """With its body still to be read."""
        response = HTTPResponse(self)
        response.begin()
        return response

    def reply(self):
        response = self.response()
        return response.status, {**response.headers, "date": bool(response.headers["date"])}, response.read()

    def answer(self):
        return json.loads(self.reply()[2])["outputs"]["y"]

    def refusal(self):
        status, _, body = self.reply()
        return status, json.loads(body).get("code")


def request(body, *headers, target="/predict?model=shortcut", chunked=False, version="1.1"):
    """A chunked body always takes the ASGI path."""
    body = body if isinstance(body, str) else json.dumps({"inputs": body})
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    content = f"{len(body):x}\r\n{body}\r\n0\r\n\r\n" if chunked else body
    return "\r\n".join((f"POST {target} HTTP/{version}", "Host: localhost", framing, *headers, "", content)).encode()


def at_once(server, requests):
    """A stopped server finds them all waiting when it goes on."""
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in requests]
        for wire in wires:
            wire.send(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            wire.reply()
        os.kill(server.worker_pid, signal.SIGSTOP)
        try:
            # The signal takes a moment, in which the first request could be read alone.
            status = Path(f"/proc/{server.worker_pid}/stat")
            wait_until(lambda: status.read_text().rpartition(")")[2].split()[0] == "T", "the server to stop")
            for wire, each in zip(wires, requests, strict=True):
                wire.send(each)
        finally:
            os.kill(server.worker_pid, signal.SIGCONT)
        return [wire.reply() for wire in wires]
