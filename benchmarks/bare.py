"""onnxruntime with no server around it."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from benchmarks.workloads import Workload
from service.runtime.cpus import usable_cpus

_BATCH_ROWS = (1, 4, 8, 16, 32, 64, 256)
_TRIAL_SECONDS = 0.3
_MEASURED_SECONDS = 1.5


class Way(NamedTuple):
    rows: int
    threads: int
    runners: int


def _session(workload: Workload, threads: int, device: str = "cpu") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if device == "cpu":
        return onnxruntime.InferenceSession(workload.file, options, ["CPUExecutionProvider"])
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(workload.file, options, [("CUDAExecutionProvider", {"use_tf32": 0})])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise SystemExit("onnxruntime could not use CUDA")
    return session


def answers(workload: Workload, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    session = _session(workload, 1)
    names = [argument.name for argument in session.get_outputs()]
    return [dict(zip(names, session.run(names, row), strict=True)) for row in rows]


def expected_outputs(workload: Workload) -> dict[str, Any]:
    return answers(workload, [workload.row])[0]


def best_way(workload: Workload, device: str = "cpu") -> Way:
    """The best batch size, with all cores in one run or one run on each core."""
    cpus, rates = usable_cpus(), {}
    for threads, runners in ((cpus, 1), (1, cpus)):
        session = _session(workload, threads, device)
        for rows in _BATCH_ROWS:
            way = Way(rows, threads, runners)
            rates[way] = _rows_a_second(session, workload, way, _TRIAL_SECONDS)
            # A run this long has nothing left to gain from more rows.
            if rows * runners / rates[way] > _TRIAL_SECONDS:
                break
    return max(rates, key=rates.__getitem__)


def rate(workload: Workload, way: Way, device: str = "cpu") -> float:
    return _rows_a_second(_session(workload, way.threads, device), workload, way, _MEASURED_SECONDS)


def best_rate(workload: Workload, device: str = "cpu") -> float:
    return rate(workload, best_way(workload, device), device)


def _rows_a_second(session: Any, workload: Workload, way: Way, seconds: float) -> float:
    feeds = {name: np.repeat(value, way.rows, axis=0) for name, value in workload.row.items()}
    with ThreadPoolExecutor(way.runners) as pool:
        return way.rows * sum(pool.map(lambda _: _runs_a_second(session, feeds, seconds), range(way.runners)))


def _runs_a_second(session: Any, feeds: dict[str, Any], seconds: float) -> float:
    session.run(None, feeds)
    runs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        session.run(None, feeds)
        runs += 1
    return runs / elapsed
