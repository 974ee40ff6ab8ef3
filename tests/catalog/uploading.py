"""Files as users bring them, and ways to send them."""

import hashlib
import io
import pickle
import socket
import zipfile

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.models import parse

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d7a" * 16 + b"\nsize 90405214\n"
# What torch.save writes first in its legacy format.
LEGACY_CHECKPOINT = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2) + pickle.dumps(1001, protocol=2)


def sha256(content):
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def checkpoint():
    return zipped({"archive/data.pkl": pickle.dumps({"weight": 1}), "archive/data/0": bytes(16)})


def floats(*values):
    return np.array(values, np.float32).tobytes()


def external(name, location, dims=(1,), **extent):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **extent}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def adding_external(location, **extent):
    """y = x + k, with k in a file."""
    model = parse("g (float[N] x) => (float[N] y) { y = Add (x, k) }")
    model.graph.initializer.append(external("k", location, **extent))
    return model


def padded(text, size):
    """The model as a binary file of over `size` bytes."""
    model = onnx.parser.parse_model(text)
    model.doc_string = "x" * size
    return model.SerializeToString()


def upload_parts(server, name, model, data=None, samples=None, assets=None, **query):
    content = model if isinstance(model, str | bytes) else model.SerializeToString()
    parts = [("model", ("model.onnx", content)), *(("data", item) for item in (data or {}).items())]
    parts += [("samples", ("samples.npz", samples))] if samples is not None else []
    parts += [("assets", item) for item in (assets or {}).items()]
    return server.http.post(f"/models/{name}", files=parts, params=query)


def begin_upload(server, name, body, length):
    """A connection on which `body` has been sent, as the start of `length` bytes."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"POST /models/{name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    connection.sendall(body)
    return connection


def added(server, ref):
    """The version that answers, and how much it adds."""
    reply = server.predict(ref, {"x": [0]})
    assert reply.status_code == 200, reply.text
    return reply.json()["version"], reply.json()["outputs"]["y"][0]


def put_alias(server, name, alias, target, **headers):
    body = {"weights": target} if isinstance(target, dict) else {"version": target}
    return server.http.put(f"/models/{name}/aliases/{alias}", json=body, headers=headers)


def stored(server, folder):
    return {file.name for file in (server.store / folder).iterdir()}
