"""Offers a server with default settings many times what it can answer, and prints a Markdown table.

Capacity is the better of two closed loops that the queue can hold, measured before the overload and again after it.
The overload is measured once the queue has filled. The server and the generator each get half of the CPUs, so that
the generator's work is not taken for the server's. If the server's CPU differs between the loads, other work on the
machine has spoiled the figures.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import uvloop

from benchmarks.callers import MOST_CONNECTIONS, Crowd, Tally
from benchmarks.dialects import request_body
from benchmarks.servers import Server, start_ortserve
from benchmarks.workloads import WORKLOADS, Workload

_CONNECTIONS, _MULTIPLE, _SECONDS = (64, 256), 10, 20
# The default of max_queue_wait_s: the queue holds this many seconds of work.
_QUEUE_SECONDS = 10
COLUMNS = (
    *("Model", "Load", "Capacity/s, before and after", "Offered/s", "200/s", "Share of capacity", "503/s"),
    *("Other statuses and faults", "p99 of 200, s", "p99 of 503, s", "Server, MiB"),
    *("Server's CPU before, during and after", "Generator's CPU"),
)


def _crowd(server: Server, body: bytes) -> Crowd:
    # The last load's requests have to leave the queue first.
    time.sleep(1)
    server.first_answer(body)
    return Crowd(server.port, body, server.process.pid)


def _capacity(server: Server, body: bytes, seconds: float) -> Tally:
    tallies = (uvloop.run(_crowd(server, body).closed_loop(count, 3, seconds / 2)) for count in _CONNECTIONS)
    return max(tallies, key=lambda tally: tally.rate(200))


def _row(load: str, tally: Tally, baselines: list[Tally], resident_mib: float) -> list[str]:
    capacities = [baseline.rate(200) for baseline in baselines]
    others = {status: len(found) for status, found in tally.latencies.items() if status not in (200, 503)}
    return [
        load,
        ", ".join(f"{capacity:,.0f}" for capacity in capacities),
        f"{tally.sent / tally.seconds:,.0f} ({tally.sent / tally.seconds / mean(capacities):.1f}x)",
        f"{tally.rate(200):,.0f}",
        f"{tally.rate(200) / mean(capacities):.0%}",
        f"{tally.rate(503):,.0f}",
        ", ".join(f"{count} {what}" for what, count in (others | tally.faults).items()) or "none",
        *(f"{np.quantile(found, 0.99):.2f}" if (found := tally.latencies[status]) else "" for status in (200, 503)),
        f"{resident_mib:.0f}",
        ", ".join(f"{each.server_busy:.0%}" for each in (baselines[0], tally, baselines[1])),
        f"{tally.busy:.0%}",
    ]


def measure(
    workload: Workload, folder: Path, multiple: float = _MULTIPLE, seconds: float = _SECONDS
) -> list[list[str]]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    body = request_body("ortserve", workload.row)
    cpus = sorted(os.sched_getaffinity(0))
    half = max(1, len(cpus) // 2)
    # The server inherits this.
    os.sched_setaffinity(0, cpus[:half])
    try:
        with start_ortserve({"model": workload.file}, folder / "store", keyed=False) as server:
            os.sched_setaffinity(0, cpus[half:] or cpus)
            before, warm_up = _capacity(server, body, seconds), _QUEUE_SECONDS + 5
            scheduled = uvloop.run(_crowd(server, body).open_loop(multiple * before.rate(200), warm_up, seconds))
            connections = min(MOST_CONNECTIONS, round(2 * _QUEUE_SECONDS * before.rate(200)))
            retrying = uvloop.run(_crowd(server, body).closed_loop(connections, warm_up, seconds))
            resident_mib, capacities = server.resident_mib(), [before, _capacity(server, body, seconds)]
    finally:
        os.sched_setaffinity(0, cpus)
    return [
        _row("on a schedule", scheduled, capacities, resident_mib),
        _row(f"{connections:,} callers that retry at once", retrying, capacities, resident_mib),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["minilm"])
    parser.add_argument("--multiple", type=float, default=_MULTIPLE, help="the offered rate, in capacities")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the length of each measured load")
    arguments = parser.parse_args()
    if not hasattr(os, "sched_setaffinity"):
        raise SystemExit("the benchmark needs Linux, to give the server CPUs of its own")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in arguments.models:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            workload = WORKLOADS[name](Path(folder) / "model.onnx")
            for row in measure(workload, Path(folder), arguments.multiple, arguments.seconds):
                print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
