"""HTTP/2 frame by frame, for what a real client would not send."""

import socket

import hpack

from service.transport.grpc import frames, headers
from service.transport.grpc.frames import frame
from tests.support.server import PATIENCE_SECONDS

GREETING = frames.PREFACE + frame(frames.SETTINGS, 0, 0)


def prefixed(request):
    body = request.SerializeToString()
    return b"\0" + len(body).to_bytes(4) + body


class Wire:
    def __init__(self, server, greeting=GREETING, tls=None):
        host, _, port = server.grpc_address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), PATIENCE_SECONDS)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._file, self._decoder, self._number = self.socket.makefile("rb"), hpack.Decoder(), -1
        self.socket.sendall(greeting)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *fields):
        self.socket.sendall(frame(*fields))

    def begin(self, method="ModelInfer", data=b"", is_last=False, metadata=()):
        self._number += 2
        path = f"/inference.GRPCInferenceService/{method}".encode()
        fields = [(b":method", b"POST"), (b":path", path), (b"content-type", b"application/grpc"), *metadata]
        self.send(frames.HEADERS, frames.END_HEADERS, self._number, headers.encode(fields))
        for start in range(0, len(data), 2**14):
            self.send(frames.DATA, 0, self._number, data[start : start + 2**14])
        if is_last:
            self.send(frames.DATA, frames.END_STREAM, self._number)
        return self._number

    def frames(self):
        """Until the server closes the connection."""
        while head := self._file.read(frames.HEAD.size):
            word, flags, number = frames.HEAD.unpack(head)
            yield word & 0xFF, flags, number, self._file.read(word >> 8)

    def next(self, kind):
        return next(payload for found, _, _, payload in self.frames() if found == kind)

    def outcome(self):
        """The status and the error's code of the next call to end."""
        while b"grpc-status" not in (fields := dict(self._decoder.decode(self.next(frames.HEADERS), raw=True))):
            pass
        return int(fields[b"grpc-status"]), fields.get(b"error-code", b"").decode()
