"""Starts ortserve or a peer on loopback, checks its answers, and loads it."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks import dialects, processes, wrk
from benchmarks.batching_table.files import LIBRARIES_PATH
from benchmarks.peers import plan

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / "build/peers/bin/python"
PEERS = ("mosec", "triton", "mlserver", "fastapi")

KEY = "a-key-for-the-benchmark"
_INFER = dialects.PATHS["triton"]
_START_SECONDS = 600
_POLL_SECONDS = 0.003
_CHECKING_CALLERS = 16


class Tuning(NamedTuple):
    batch: int = 1
    workers: int = 1
    threads: int = 1
    pooled: bool = False


class Example(NamedTuple):
    row: dict[str, Any]
    outputs: dict[str, Any]
    model: str = "model"


class Server:
    """Started on creation. `first_answer` waits for it."""

    def __init__(
        self, name: str, port: int, command: Sequence[Any], variables: Mapping[str, str], path: str = ""
    ) -> None:
        self.name, self.port, self.path = name, port, path or dialects.PATHS[name]
        self.url = f"http://127.0.0.1:{port}{self.path}"
        self.headers = {"Content-Type": "application/json"}
        if key := variables.get("ORTSERVE_PREDICT_KEY"):
            self.headers["Authorization"] = f"Bearer {key}"
        # Default settings and cached bytecode, whatever the caller's shell has.
        unwanted = ("ORTSERVE_", "MOSEC_", "MLSERVER_", "UVICORN_", "PYTHONDONTWRITEBYTECODE")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        environment |= {"ORT_DISABLE_TELEMETRY": "1", **variables}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.started = time.perf_counter()
        # Not a session of its own: Linux would then share the cores between it and wrk by halves.
        self.process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._log.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()
        for region in Path("/dev/shm").glob(f"benchmark_{self.port}_*"):
            region.unlink()

    def call(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None, method: str = ""
    ) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, _START_SECONDS)) as connection:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, body, {**self.headers, **(headers or {})})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def first_answer(self, body: bytes) -> bytes:
        status, reply = 0, b""
        while self.process.poll() is None and time.perf_counter() < self.started + _START_SECONDS:
            with contextlib.suppress(ConnectionError):
                status, reply = self.call(self.path, body)
                if status == 200:
                    return reply
                # A peer may listen before it has its model.
                if status not in (400, 404, 503) or time.perf_counter() > self.started + self._patience():
                    break
            time.sleep(_POLL_SECONDS)
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        raise SystemExit(f"{self.name} gave no answer (last reply: {status} {reply[:300]!r})\n{log}")

    def _patience(self) -> float:
        # ortserve admits its models at start, which for a hundred takes a while.
        return _START_SECONDS if self.name == "ortserve" else 60

    def body(self, example: Example) -> bytes:
        return dialects.request_body(self.name, example.row, example.model)

    def check(self, examples: Sequence[Example]) -> None:
        """Asks for several at once, so that a server that merges them has to hand each caller its own."""
        bodies = [self.body(example) for example in examples]
        self.first_answer(bodies[0])
        with ThreadPoolExecutor(_CHECKING_CALLERS) as callers:
            replies = list(callers.map(lambda body: self.call(self.path, body), bodies))
        for example, (status, reply) in zip(examples, replies, strict=True):
            if status != 200:
                raise SystemExit(f"{self.name} answered {status}: {reply[:300]!r}")
            outputs = dialects.outputs_of(reply)
            for name, expected in example.outputs.items():
                require_close(outputs[name], expected, f"{self.name} gave a wrong {name}")
        self.wait_until_idle()

    def check_binary(self, examples: Sequence[Example]) -> None:
        """For a model with one output, through /v2."""
        with ThreadPoolExecutor(_CHECKING_CALLERS) as callers:
            replies = list(callers.map(lambda each: self.call(_INFER, *dialects.binary_request(each.row)), examples))
        for example, (_, reply) in zip(examples, replies, strict=True):
            (expected,) = example.outputs.values()
            require_close(np.frombuffer(reply[-expected.nbytes :], expected.dtype), expected, "a wrong binary answer")

    def binary_load(self, row: dict[str, Any], connections: int, seconds: int) -> wrk.Load:
        body, headers = dialects.binary_request(row)
        load = wrk.load(f"http://127.0.0.1:{self.port}{_INFER}", [body], self.headers | headers, connections, seconds)
        self.wait_until_idle()
        return load

    def load(self, bodies: Sequence[bytes], connections: int, seconds: int) -> wrk.Load:
        return wrk.load(self.url, bodies, self.headers, connections, seconds)

    def drained_load(self, bodies: Sequence[bytes], connections: int, seconds: int) -> wrk.Load:
        load = self.load(bodies, connections, seconds)
        self.wait_until_idle()
        return load

    def wait_until_idle(self) -> None:
        processes.wait_until_idle(self.process.pid)

    def resident_mib(self) -> float:
        return processes.resident_mib(self.process.pid)


def require_close(found: Any, expected: Any, message: str) -> None:
    # Relative to the output's size, since a softmax over 1,000 classes is small throughout.
    np.testing.assert_allclose(np.ravel(found), expected.ravel(), 1e-4, 1e-4 * np.abs(expected).max(), err_msg=message)


_given_ports: set[int] = set()


def free_port() -> int:
    """Never the same twice, since a server that is still starting has not yet taken its own."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def start_ortserve(
    models: Mapping[str, Path], store: Path, device: str = "cpu", keyed: bool = True, flags: Sequence[str] = ()
) -> Server:
    port = free_port()
    command = [sys.executable, "-m", "service", "serve", *(f"{name}={file}" for name, file in models.items())]
    command += ["--port", str(port), "--store", str(store), *flags]
    # The default would take a card where there is one, and the peers would not.
    command += ["--device", device]
    return Server("ortserve", port, command, {"ORTSERVE_PREDICT_KEY": KEY} if keyed else {})


def start_peer(name: str, file: Path, example: Example, tuning: Tuning, folder: Path, device: str) -> Server:
    inputs, outputs = (
        {tensor: (dialects.DATATYPES[array.dtype.name], array.ndim) for tensor, array in arrays.items()}
        for arrays in (example.row, example.outputs)
    )
    own_folder = tempfile.mkdtemp(dir=folder)
    asked = plan.Plan(str(file), device, free_port(), free_port(), own_folder, inputs, outputs, **tuning._asdict())
    variables = {plan.VARIABLE: json.dumps(asked._asdict())}
    if device == "gpu":
        # The same CUDA libraries as ortserve's, where pip installed those.
        libraries = [*Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"), os.getenv("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(str(library) for library in libraries if library)
    python = PEERS_PYTHON
    if "text" in inputs:
        # tokenizers' own threads would compete with those of the model.
        variables |= {"PYTHONPATH": LIBRARIES_PATH, "TOKENIZERS_PARALLELISM": "false"}
        # sentence-transformers needs packages that only the development environment has.
        python = Path(sys.executable) if name == "fastapi" else python
    return Server(name, asked.port, [python, "-m", f"benchmarks.peers.on_{name}"], variables)
