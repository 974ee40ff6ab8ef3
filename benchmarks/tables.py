"""`ortserve predict` on Parquet files of a million rows and of ten million, beside bare onnxruntime."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import service  # noqa: F401
from benchmarks import processes
from benchmarks.servers import ROOT, Example, Server, start_ortserve
from benchmarks.workloads import WORKLOADS

_MILLION = 1_000_000
_COLUMNS = [f"feature {index}" for index in range(32)]


def write_rows(file: Path, features: np.ndarray, times: int) -> None:
    table = pa.table(dict(zip(_COLUMNS, features.T, strict=True)))
    with pq.ParquetWriter(file, table.schema) as writer:
        for _ in range(times):
            writer.write_table(table)


def score(server: Server, source: Path, output: Path) -> tuple[float, float, float]:
    """Returns the seconds from the command's start to its end, and its and the server's most resident MiB."""
    command = [sys.executable, "-m", "service", "predict", "model", source, "-o", output]
    servers, peaks = processes.tree(server.process.pid), [0.0, 0.0]
    started = time.perf_counter()
    with subprocess.Popen(
        [*command, "--url", f"http://127.0.0.1:{server.port}"], cwd=ROOT, stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            peaks = [max(peak, _resident_mib(pids)) for peak, pids in zip(peaks, ([run.pid], servers), strict=True)]
            time.sleep(0.02)
    if run.returncode:
        raise SystemExit("ortserve predict failed")
    return time.perf_counter() - started, *peaks


def _resident_mib(pids: list[int]) -> float:
    """Cheap enough to be polled beside the measurement, which `processes.resident_mib` is not."""
    pages = 0
    for pid in pids:
        # A sandbox may have ended.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def main() -> None:
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of a million rows")
    parser.add_argument("--millions", type=int, default=10, help="of rows in the large file; 0 skips it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        forest, source, output = (
            WORKLOADS["forest"](folder / "forest.onnx"),
            folder / "in.parquet",
            folder / "out.parquet",
        )
        features = np.random.default_rng(0).normal(0, 2, (_MILLION, len(_COLUMNS))).astype(np.float32)
        write_rows(source, features, 1)
        session = onnxruntime.InferenceSession(forest.file, providers=["CPUExecutionProvider"])
        with start_ortserve({"model": forest.file}, folder / "store", keyed=False) as server:
            server.first_answer(server.body(Example(forest.row, {})))
            httpx.patch(
                f"http://127.0.0.1:{server.port}/models/model", json={"columns": _COLUMNS}, trust_env=False, timeout=60
            ).raise_for_status()
            bare, served = [], []
            for _ in range(options.rounds):
                server.wait_until_idle()
                started = time.perf_counter()
                labels, probabilities = session.run(None, {"X": features})
                bare.append(time.perf_counter() - started)
                served.append(score(server, source, output))
            scored = pq.read_table(output)
            np.testing.assert_allclose(np.column_stack(scored.columns[1:]), probabilities, atol=1e-4)
            np.testing.assert_array_equal(scored["label"], labels)
            lines = {1: [median(each) for each in zip(*served, strict=True)]}
            if options.millions:
                write_rows(source, features, options.millions)
                lines[options.millions] = list(score(server, source, output))
    print(
        "| Rows | Bare onnxruntime, s | `ortserve predict`, s | Multiple | Command, MiB | Server, MiB |\n"
        + "|---" * 6
        + "|"
    )
    for millions, (seconds, command, of_server) in lines.items():
        alone = millions * median(bare)
        times = f"{alone:.2f} | {seconds:.2f} | {seconds / alone:.2f}"
        print(f"| {millions * _MILLION:,} | {times} | {command:.0f} | {of_server:.0f} |")


if __name__ == "__main__":
    main()
