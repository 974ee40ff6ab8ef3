"""Measures the tuned CUDA path beside plain session.run, the server beside the bare card, trees, and the peers."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime

from benchmarks import wrk
from benchmarks.workloads import WORKLOADS, Workload
from service.runtime import cuda
from service.runtime.agreement import GPU_TOLERANCE, first_disagreement
from service.runtime.bound import BoundSession
from service.runtime.bound_proof import prove
from service.runtime.launchers import GraphLauncher, NodeLauncher
from service.runtime.onnxruntime_sessions import OrtRuntime
from service.runtime.session import SessionError, Tuning
from service.runtime.staging import CpuStaging
from service.tensors import Feeds
from tests.support.ensembles import tensorized
from tests.support.protocol import JSON_LENGTH, binary_input, outputs_of
from tests.support.server import Server

_PATHS = ("plain", "bound", "graphs")
_DATATYPES = {"float32": "FP32", "int64": "INT64"}
_ONE_ROW_TARGET, _SERVED_TARGET = 1.5, 0.9
# Two, so that one's copies overlap the other's compute.
_SESSIONS = 2
_CONNECTIONS = 8


@dataclass(frozen=True)
class Bench:
    on_gpu: bool
    rounds: int
    seconds: int
    batch_rows: int

    def rates(self, runs: dict[str, list[Callable[[], object]]]) -> dict[str, float]:
        """Calls a second, with a thread for each function of a list. The contenders take turns."""
        measured: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(self.rounds):
            for name, functions in runs.items():
                with ThreadPoolExecutor(len(functions)) as threads:
                    measured[name].append(sum(threads.map(self._rate, functions)))
        return {name: median(values) for name, values in measured.items()}

    def _rate(self, run: Callable[[], object]) -> float:
        for _ in range(3):
            run()
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < self.seconds:
            run()
            calls += 1
        return calls / elapsed

    def tuned(self, workload: Workload, with_graphs: bool) -> BoundSession:
        tuning = Tuning(with_graphs, workload.row, list(_expected(workload.file, workload.row)), GPU_TOLERANCE, None, 1)
        if self.on_gpu:
            return OrtRuntime().open_tuned(workload.file, 0, None, False, tuning)
        plain, launcher = OrtRuntime().open_cpu(workload.file, 1), GraphLauncher if with_graphs else NodeLauncher
        session = BoundSession(plain, launcher(plain.native, CpuStaging()), None, GPU_TOLERANCE)
        prove(session, tuning)
        return session


def _bare(file: Path, on_gpu: bool) -> Any:
    """At ortserve's default precision, and otherwise as onnxruntime comes."""
    providers = [(cuda.PROVIDER, {"use_tf32": "0"})] if on_gpu else []
    session = onnxruntime.InferenceSession(file, providers=[*providers, "CPUExecutionProvider"])
    if on_gpu and cuda.PROVIDER not in session.get_providers():
        raise SystemExit("onnxruntime could not start its CUDA provider; check with `ortserve doctor`")
    return session


def _expected(file: Path, feeds: Feeds) -> dict[str, Any]:
    session = _bare(file, on_gpu=False)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def _require_right(expected: dict[str, Any], found: list[Any], who: str) -> None:
    if output := first_disagreement(list(expected), list(expected.values()), found, GPU_TOLERANCE):
        raise SystemExit(f"{who} gives a wrong {output}")


def _batch(workload: Workload, rows: int) -> Feeds:
    return {name: np.repeat(value, rows, axis=0) for name, value in workload.row.items()}


def one_row(bench: Bench, workloads: dict[str, Workload]) -> None:
    print(f"\n| One row | Path | Runs/s | Multiple of session.run (target for minilm: {_ONE_ROW_TARGET}) |")
    print("|---|---|---|---|")
    for name, workload in workloads.items():
        expected = _expected(workload.file, workload.row)
        runs = {"session.run": _bare(workload.file, bench.on_gpu).run}
        for path in _PATHS[1:]:
            try:
                runs[path] = bench.tuned(workload, path == "graphs").run
            except SessionError as error:
                print(f"| {name} | {path} | | not possible: {error} |")
        calls = {path: partial(run, list(expected), workload.row) for path, run in runs.items()}
        for path, call in calls.items():
            _require_right(expected, call(), f"{name} through {path}")
        rates = bench.rates({path: [call] for path, call in calls.items()})
        for path, rate in rates.items():
            print(f"| {name} | {path} | {rate:,.0f} | {rate / rates['session.run']:.2f} |")


def _bare_rate(bench: Bench, workload: Workload) -> float:
    """Rows a second in full batches, from one session or as many as the server has, whichever is faster."""
    feeds = _batch(workload, bench.batch_rows)
    runs = [partial(_bare(workload.file, bench.on_gpu).run, None, feeds) for _ in range(_SESSIONS)]
    return bench.batch_rows * max(bench.rates({"one": runs[:1], "all": runs}).values())


def _served_rate(bench: Bench, server: Server, name: str, workload: Workload) -> float:
    feeds = _batch(workload, bench.batch_rows)
    inputs = [binary_input(key, _DATATYPES[each.dtype.name], each.shape, each.nbytes) for key, each in feeds.items()]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body, headers = text + b"".join(each.tobytes() for each in feeds.values()), {JSON_LENGTH: str(len(text))}
    url, expected = f"{server.url}/v2/models/{name}/infer", _expected(workload.file, feeds)
    # Often enough for each session to bind this shape, so that the last answer comes the way the load's will.
    for _ in range(4 * _SESSIONS):
        answer = outputs_of(server.http.post(url, content=body, headers=headers))
        found = [np.frombuffer(answer[key]["raw"], each.dtype).reshape(each.shape) for key, each in expected.items()]
        _require_right(expected, found, f"the server's {name}")
    loads = (wrk.load(url, [body], headers, _CONNECTIONS, bench.seconds) for _ in range(bench.rounds))
    return bench.batch_rows * median(load.rate for load in loads)


def served(bench: Bench, workloads: dict[str, Workload], folder: Path) -> None:
    print(f"\n| Binary requests of {bench.batch_rows} rows | Path | Rows/s | Share (target: {_SERVED_TARGET:.0%}) |")
    print("|---|---|---|---|")
    devices = {"device": "gpu", "gpus": ",".join("0" * _SESSIONS)} if bench.on_gpu else {"device": "cpu"}
    for name, workload in workloads.items():
        bare_rate = _bare_rate(bench, workload)
        print(f"| {name} | bare session.run | {bare_rate:,.0f} | |")
        # The setting means nothing to a CPU pool.
        for path in _PATHS if bench.on_gpu else _PATHS[:1]:
            server = Server(folder / f"{name}-{path}")
            try:
                settings = devices | {"gpu_path": path, "max_batch_rows": bench.batch_rows}
                warnings = server.publish(name, workload.file.read_bytes(), **settings)["warnings"]
                rate = _served_rate(bench, server, name, workload)
                notes = [warning for warning in warnings if "gpu_path" in warning]
                notes += [event["reason"] for event in server.events("bound buffers are no longer used")]
            finally:
                server.stop()
            print(f"| {name} | {'; '.join([path, *notes])} | {rate:,.0f} | {rate / bare_rate:.0%} |")


def trees(bench: Bench, folder: Path) -> None:
    print("\n| Forest | Rows in a run | Rows/s | Multiple of native |\n|---|---|---|---|")
    forest = WORKLOADS["forest"](folder / "forest.onnx")
    sessions = {"native, on the CPU": _bare(forest.file, on_gpu=False)}
    for strategy in ("gemm", "traversal"):
        onnx.save(tensorized(onnx.load(forest.file), strategy)[0], file := folder / f"{strategy}.onnx")
        sessions[f"tensorized, {strategy}"] = _bare(file, bench.on_gpu)
    ((name, row),) = forest.row.items()
    for rows in (1, bench.batch_rows, 64 * bench.batch_rows):
        # Rows that differ, since equal ones would all take the same branches.
        feeds = {name: np.random.default_rng(0).normal(size=(rows, row.shape[1])).astype(row.dtype)}
        expected = _expected(forest.file, feeds)
        for form, session in sessions.items():
            _require_right(expected, session.run(None, feeds), form)
        rates = bench.rates({form: [partial(session.run, None, feeds)] for form, session in sessions.items()})
        for form, rate in rates.items():
            print(f"| {form} | {rows} | {rows * rate:,.0f} | {rate / rates['native, on the CPU']:.2f} |")


def main() -> None:
    parts = ("one-row", "served", "trees", "peers")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu only exercises this program")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=("mlp", "dense", "minilm"), default=["dense", "minilm"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3, help="the length of each measurement")
    parser.add_argument("--rows", type=int, default=64, help="the rows of a full batch")
    arguments = parser.parse_args()
    bench = Bench(arguments.device == "gpu", arguments.rounds, arguments.seconds, arguments.rows)
    if not bench.on_gpu:
        print("On the CPU: no graph is captured, and these figures say nothing of a GPU.")
    elif (hardware := cuda.discover()).cuda_problem is not None:
        raise SystemExit(f"the GPU benchmark needs a card, but {hardware.cuda_problem}")
    else:
        print(f"{hardware.gpus[0].name}, {hardware.cpus} CPUs, onnxruntime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workloads = {name: WORKLOADS[name](folder / f"{name}.onnx") for name in arguments.models}
        if "one-row" in arguments.parts:
            one_row(bench, workloads)
        if "served" in arguments.parts:
            served(bench, workloads, folder)
        if "trees" in arguments.parts:
            trees(bench, folder)
    if "peers" in arguments.parts:
        print(flush=True)
        lengths = ["--rounds", str(bench.rounds), "--seconds", str(bench.seconds), "--models", *arguments.models]
        sys.exit(subprocess.call([sys.executable, "-m", "benchmarks", "--device", arguments.device, *lengths]))


if __name__ == "__main__":
    main()
