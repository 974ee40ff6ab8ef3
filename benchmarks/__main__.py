"""Measures ortserve beside a plain FastAPI route and bare onnxruntime, and prints Markdown tables."""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import bare
from benchmarks.servers import CONTENDERS, Load, running
from benchmarks.workloads import WORKLOADS, Workload

_CONNECTIONS = (1, 64)


@dataclass
class Results:
    loads: dict[tuple[str, int], list[Load]] = field(default_factory=lambda: defaultdict(list))
    idle_mib: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    bare_rates: list[float] = field(default_factory=list)

    def rate(self, contender: str, connections: int) -> float:
        return median(load.rate for load in self.loads[contender, connections])


def measure(workload: Workload, folder: Path, rounds: int, seconds: int) -> Results:
    results, expected = Results(), bare.expected_outputs(workload)
    body = json.dumps({"inputs": {name: value.tolist() for name, value in workload.row.items()}})
    for _ in range(rounds):
        for contender in CONTENDERS:
            with running(contender, workload.file, body, folder) as server:
                answer = server.predict()
                for name, value in expected.items():
                    np.testing.assert_allclose(answer[name], value, rtol=1e-4, atol=1e-4)
                results.idle_mib[contender].append(server.resident_mib())
                server.load(1, seconds=1)
                for connections in _CONNECTIONS:
                    results.loads[contender, connections].append(server.load(connections, seconds))
        results.bare_rates.append(bare.best_rate(workload))
    return results


def print_tables(measured: dict[str, Results]) -> None:
    print("| Model | Connections | Server | Requests/s | Range | p50 ms | p99 ms | ortserve's multiple |")
    print("|---|---|---|---|---|---|---|---|")
    for name, results in measured.items():
        for connections in _CONNECTIONS:
            for contender in CONTENDERS:
                loads, rate = results.loads[contender, connections], results.rate(contender, connections)
                rates = [load.rate for load in loads]
                multiple = "" if contender == "ortserve" else f"{results.rate('ortserve', connections) / rate:.2f}"
                print(
                    f"| {name} | {connections} | {contender} | {rate:,.0f} | {min(rates):,.0f}-{max(rates):,.0f} "
                    f"| {median(load.p50_ms for load in loads):.2f} | {median(load.p99_ms for load in loads):.2f} "
                    f"| {multiple} |"
                )
    print("\n| Model | Bare onnxruntime, rows/s | ortserve's share at 64 connections | ortserve idle, MiB |")
    print("|---|---|---|---|")
    for name, results in measured.items():
        best = median(results.bare_rates)
        share = results.rate("ortserve", 64) / best
        print(f"| {name} | {best:,.0f} | {share:.1%} | {max(results.idle_mib['ortserve']):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=6, help="the length of each load")
    arguments = parser.parse_args()
    if shutil.which("wrk") is None:
        raise SystemExit("the benchmark needs wrk; install it (apt-get install wrk)")
    measured = {}
    for name in arguments.models:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            workload = WORKLOADS[name](Path(folder) / "model.onnx")
            measured[name] = measure(workload, Path(folder), arguments.rounds, arguments.seconds)
    print_tables(measured)


main()
