"""The MLP's rate through /v2 and gRPC, beside /predict's and that of a gRPC server that only returns a fixed reply."""

import asyncio
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import uvloop

from benchmarks import dialects, wrk
from benchmarks.run import Run
from benchmarks.servers import KEY, Example, Server, free_port, start_ortserve
from service.codecs.oip.schema import INFERENCE_SERVICE, message

_HEADERS = {"Authorization": f"Bearer {KEY}"}
_METHOD = f"/{INFERENCE_SERVICE}/ModelInfer"
_CONNECTIONS, _MOST_ROUNDS, _SECONDS, _GRPC_CALLS = 64, 3, 2, 24_000
_PATIENCE_SECONDS = 60


def measure(run: Run) -> None:
    if "mlp" not in run.models:
        return
    if shutil.which("h2load") is None:
        raise SystemExit("the benchmark needs h2load; install it (apt-get install nghttp2-client)")
    case, grpc_port, fixed_port = run.case("mlp"), free_port(), free_port()
    models, example, flags = {"model": case.workload.file}, case.examples[0], ["--grpc-port", str(grpc_port)]
    with start_ortserve(models, run.folder / "protocols", run.device, flags=flags) as server:
        url = f"http://127.0.0.1:{server.port}{dialects.PATHS['triton']}"
        server.check(case.examples)
        server.check_binary(case.examples)
        for ask in (partial(_ask_json, server), partial(_ask_grpc, grpc_port)):
            _check(ask, case.examples)
        request = _grpc_request(example)
        reply = _call_grpc(grpc_port, request)
        fixed = [sys.executable, "-m", "benchmarks.protocols", str(fixed_port), reply.hex()]
        with Server("ortserve", fixed_port, fixed, {}):
            _call_grpc(fixed_port, request)
            (frame := run.folder / "protocols.frame").write_bytes(_framed(request))
            loads = {
                "/v2, JSON": lambda: wrk.load(url, [_json_request(example)], _HEADERS, _CONNECTIONS, _SECONDS).rate,
                "/v2, binary tensors": lambda: server.binary_load(example.row, _CONNECTIONS, _SECONDS).rate,
                "unary gRPC": partial(_load_grpc, grpc_port, frame, reply),
                "unary gRPC, a server with a fixed reply": partial(_load_grpc, fixed_port, frame, reply),
            }
            for _ in range(min(run.rounds, _MOST_ROUNDS)):
                usual = server.drained_load([server.body(example)], _CONNECTIONS, _SECONDS).rate
                for work, load in loads.items():
                    run.record("protocol", work=work, rate=load(), usual=usual)


def _check(ask, examples: Sequence[Example]) -> None:
    """Asks for all at once, so that they share batches."""
    with ThreadPoolExecutor(len(examples)) as callers:
        for example, answer in zip(examples, callers.map(ask, examples), strict=True):
            np.testing.assert_allclose(answer, example.outputs["y"].ravel(), 1e-4, 1e-6)


def _json_request(example: Example) -> bytes:
    return dialects.request_body("triton", example.row)


def _ask_json(server: Server, example: Example) -> Sequence[float]:
    return dialects.outputs_of(server.call(dialects.PATHS["triton"], _json_request(example))[1])["y"]


def _grpc_request(example: Example) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": example.row["x"].shape}
    fields = {"inputs": [tensor], "raw_input_contents": [example.row["x"].tobytes()]}
    return message("ModelInferRequest")(model_name="model", **fields).SerializeToString()


def _call_grpc(port: int, request: bytes) -> bytes:
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [(name.lower(), value) for name, value in _HEADERS.items()]
        return channel.unary_unary(_METHOD)(request, _PATIENCE_SECONDS, metadata, wait_for_ready=True)


def _ask_grpc(port: int, example: Example) -> Sequence[float]:
    response = message("ModelInferResponse").FromString(_call_grpc(port, _grpc_request(example)))
    return np.frombuffer(response.raw_output_contents[0], np.float32)


def _framed(content: bytes) -> bytes:
    return struct.pack(">BI", 0, len(content)) + content


def _load_grpc(port: int, frame: Path, reply: bytes) -> float:
    headers = _HEADERS | {"content-type": "application/grpc", "te": "trailers"}
    options = [f"-n{_GRPC_CALLS}", f"-c{_CONNECTIONS}", f"-d{frame}", *(f"-H{k}: {v}" for k, v in headers.items())]
    command = ["h2load", *options, f"http://127.0.0.1:{port}{_METHOD}"]
    report = subprocess.check_output(command, text=True, timeout=_PATIENCE_SECONDS)
    # h2load does not read gRPC's status, but a call that fails has no response.
    if f"({_GRPC_CALLS * len(_framed(reply))}) data" not in report:
        raise SystemExit(f"some gRPC calls to port {port} failed:\n{report}")
    return float(re.findall(r"([\d.]+) req/s", report)[0])


async def _serve_fixed_reply(port: str, reply: bytes) -> None:
    async def answer(request: bytes, context: object) -> bytes:
        return reply

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(answer)}
    handler = grpc.method_handlers_generic_handler(INFERENCE_SERVICE, methods)
    server = grpc.aio.server(handlers=[handler], options=[("grpc.enable_channelz", 0)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve_fixed_reply(sys.argv[1], bytes.fromhex(sys.argv[2])))
