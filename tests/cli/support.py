"""Runs the real command, and checks how it ends."""

import os
import pty
import subprocess

import numpy as np
import onnx

from tests.support import forking
from tests.support.models import parse
from tests.support.server import ORTSERVE, PATIENCE_SECONDS, clean_environment

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)
BIAS = np.array([1, 2, 3], dtype=np.float32)


class Command:
    """ORTSERVE_URL is always set, so that no test can reach whatever listens on the default port."""

    def __init__(self, folder, url):
        self._folder = folder
        self._url = url

    def __call__(self, *arguments, stdin=b"", stderr=subprocess.PIPE, command=ORTSERVE, **variables):
        return forking.run(
            [*command, *map(str, arguments)],
            env=clean_environment(**{"ORTSERVE_URL": self._url} | {k: str(v) for k, v in variables.items()}),
            cwd=self._folder,
            stdin=stdin,
            stderr=stderr,
            timeout=PATIENCE_SECONDS,
        )

    def on_terminal(self, *arguments, stream="stderr"):
        """What a terminal on that stream is sent."""
        screen, terminal = pty.openpty()
        environment = clean_environment(ORTSERVE_URL=self._url, TERM="xterm", COLUMNS="120")
        command = [*ORTSERVE, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: terminal}
        with subprocess.Popen(command, env=environment, cwd=self._folder, **streams) as run:
            os.close(terminal)
            drawn = b""
            try:
                while chunk := os.read(screen, 2**16):
                    drawn += chunk
            # Linux reports the other side's end as an error.
            except OSError:
                pass
            os.close(screen)
        assert run.returncode == 0, drawn
        return drawn.decode()


def printed(result):
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def refused(result, status=1):
    """The one line of a refusal."""
    assert (result.returncode, result.stdout) == (status, b""), result.stderr.decode()
    (line,) = result.stderr.decode().splitlines()
    assert line.startswith("error: ")
    return line


def misused(result):
    assert (result.returncode, result.stdout) == (2, b""), result.stderr.decode()
    assert b"Traceback" not in result.stderr
    return result.stderr.decode()


def save_with_weights(path, weights="weights.bin", bias="bias.bin"):
    """y = x @ WEIGHTS + BIAS, with each of the two in a file of its own."""
    model = parse("g (float[N, 4] x) => (float[N, 3] y) { p = MatMul (x, w)  y = Add (p, b) }")
    for name, array, location in (("w", WEIGHTS, weights), ("b", BIAS, bias)):
        tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / location).write_bytes(array.tobytes())
    path.write_bytes(model.SerializeToString())
    return path
