"""perf_analyzer reads the metadata, the configuration and the statistics, and fails if any is not as it expects."""

import csv
import subprocess

import pytest

from tests.support.server import PATIENCE_SECONDS, ROOT

FOLDER = ROOT / "build/perf-analyzer"
GLIBC = FOLDER / "x86_64-conda-linux-gnu/sysroot/lib64"
COMMAND = [
    *(GLIBC / "ld-linux-x86-64.so.2", "--library-path", f"{GLIBC}:{FOLDER / 'lib'}"),
    FOLDER / "wheel/perf_analyzer/bin/perf_analyzer",
]
REQUESTS = 200


@pytest.mark.parametrize(
    ("protocol", "model", "flags"),
    [
        ("http", "scorer", []),
        ("grpc", "scorer", []),
        ("grpc", "scorer", ["--async", "--streaming"]),
        ("http", "mirror-BYTES", ["-b", "2"]),
        ("grpc", "mirror-FP16", ["-b", "2"]),
    ],
)
def test_a_run_completes(server, tmp_path, protocol, model, flags):
    address = server.grpc_address if protocol == "grpc" else f"127.0.0.1:{server.port}"
    before = server.metric("ortserve_requests_total", model=model, status=200)
    # A count, and not a run until the rate is stable, which on a busy machine it may never be.
    load = ["--concurrency-range", "4", "--request-count", str(REQUESTS), *flags]
    run = subprocess.run(
        [*COMMAND, "-m", model, "-i", protocol, "-u", address, "-f", tmp_path / "report.csv", *load],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert "Server Queue" in report
    assert server.metric("ortserve_requests_total", model=model, status=200) - before >= REQUESTS
