"""onnxruntime with no server around it."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.workloads import Workload
from service.runtime.cpus import usable_cpus

_BATCH_ROWS = (1, 4, 8, 16, 32, 64, 256)
_SECONDS_EACH = 0.7


def _session(workload: Workload, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(workload.file, options, ["CPUExecutionProvider"])


def expected_outputs(workload: Workload) -> dict[str, Any]:
    session = _session(workload, 1)
    names = [argument.name for argument in session.get_outputs()]
    return dict(zip(names, session.run(names, workload.row), strict=True))


def best_rate(workload: Workload) -> float:
    """Rows a second at the best batch size, with all cores in one run or one run on each core."""
    cpus, rates = usable_cpus(), []
    for threads, runners in ((cpus, 1), (1, cpus)):
        session = _session(workload, threads)
        for rows in _BATCH_ROWS:
            feeds = {name: np.repeat(value, rows, axis=0) for name, value in workload.row.items()}
            with ThreadPoolExecutor(runners) as pool:
                rates.append(rows * sum(pool.map(_runs_a_second, [session] * runners, [feeds] * runners)))
    return max(rates)


def _runs_a_second(session: Any, feeds: dict[str, Any]) -> float:
    session.run(None, feeds)
    runs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < _SECONDS_EACH:
        session.run(None, feeds)
        runs += 1
    return runs / elapsed
