"""What a 1x3x224x224 binary request costs, beside the same upload to an ASGI application that only reads it."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from benchmarks import wrk
from tests.support.models import bare_session, onnx_text
from tests.support.protocol import JSON_LENGTH, binary_input, outputs_of
from tests.support.server import Server, wait_until

_MODEL = onnx_text("g (float[N, 3, 224, 224] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool (x) }")
_ROUNDS, _SECONDS = 5, 3


async def do_nothing(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


def _answers(url: str) -> bool:
    with contextlib.suppress(httpx.ConnectError):
        return httpx.post(url, trust_env=False).is_success
    return False


def main() -> None:
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    fields = {"inputs": [binary_input("x", "FP32", image.shape, image.nbytes)]}
    text = json.dumps(fields | {"parameters": {"binary_data_output": True}}).encode()
    body, headers, session = text + image.tobytes(), {JSON_LENGTH: str(len(text))}, bare_session(_MODEL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --lifespan off --no-access-log --no-proxy-headers --log-level warning"
    with contextlib.ExitStack() as stack:
        idle = subprocess.Popen([sys.executable, "-m", "uvicorn", "benchmarks.binary:do_nothing", *flags.split()])
        stack.enter_context(idle)
        stack.callback(idle.kill)
        server = Server(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(server.stop)
        server.publish("pool", _MODEL)
        urls = {"do-nothing ASGI": f"http://127.0.0.1:{port}/", "ortserve": f"{server.url}/v2/models/pool/infer"}
        wait_until(lambda: _answers(urls["do-nothing ASGI"]), "uvicorn to listen")
        answer = outputs_of(server.http.post(urls["ortserve"], content=body, headers=headers))["y"]["raw"]
        np.testing.assert_allclose(np.frombuffer(answer, np.float32), image.mean((2, 3)).ravel(), rtol=1e-4)
        times: dict[str, list[float]] = {name: [] for name in (*urls, "the model alone")}
        for _ in range(_ROUNDS):
            for name, url in urls.items():
                times[name].append(wrk.load(url, [body], headers, 1, _SECONDS).p50_ms)
            times["the model alone"].append(timeit.timeit(lambda: session.run(None, {"x": image}), number=1000))
    print("| | Median ms | Range |\n|---|---|---|")
    for name, values in times.items():
        print(f"| {name} | {median(values):.3f} | {min(values):.3f}-{max(values):.3f} |")
    upload, served, model = map(median, times.values())
    print(f"\nBeyond the model's own time, ortserve takes {(served - model) / upload:.2f} times the bare upload.")


if __name__ == "__main__":
    main()
