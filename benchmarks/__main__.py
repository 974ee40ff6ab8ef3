"""Measures ortserve beside mosec, Triton's Python backend, MLServer and FastAPI, and prints Markdown tables."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime

from benchmarks import chart, contest, neighbours, overload, protocols, report, rollout, scale, starts, text
from benchmarks.figures import Figures
from benchmarks.run import MODELS, Run
from benchmarks.servers import PEERS, PEERS_PYTHON, ROOT
from benchmarks.tuning import Winners

_PARTS = ("peers", "text", "neighbours", "connections", "models", "start", "protocols", "rollout", "overload")
_SERVERS = ("ortserve", *PEERS)
_OUTPUT = ROOT / "build/bench"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, help="all by default, or only peers beside --models or --servers")
    add("--models", nargs="+", choices=MODELS)
    add("--servers", nargs="+", choices=_SERVERS)
    add("--connections", nargs="+", type=int, choices=(1, 64), default=[1, 64])
    add("--rounds", type=int, default=3)
    add("--seconds", type=int, help="the length of each load; by default 3, 4 for MiniLM, and 10 for rollout")
    add("--device", choices=("cpu", "gpu"), default="cpu")
    add("--reuse-tuning", action="store_true", help="take each peer's last winner, where there is one")
    add("--results", type=Path, help="where the raw figures go; by default build/bench/results-DEVICE.json")
    add("--report", nargs="+", type=Path, metavar="RESULTS", help="measure nothing, and report these files")
    add("--chart", type=Path, help="by default docs/performance.svg after a whole run on the CPU, else in build/bench")
    return parser


def _check_peers_environment() -> None:
    if not PEERS_PYTHON.exists():
        raise SystemExit("the peers are not installed; run make bench")
    asked = [PEERS_PYTHON, "-c", "import onnxruntime; print(onnxruntime.__version__)"]
    if (theirs := subprocess.check_output(asked, text=True).strip()) != onnxruntime.__version__:
        raise SystemExit(f"the peers have onnxruntime {theirs} and ortserve {onnxruntime.__version__}; run make lock")


def _overload(run: Run) -> None:
    for row in overload.measure(run.case("minilm").workload, run.folder):
        run.record("overload", cells=["minilm", *row])


def _measure(arguments: argparse.Namespace) -> Figures:
    parts = arguments.parts or (["peers"] if arguments.models or arguments.servers else _PARTS)
    models, servers = arguments.models or list(MODELS), arguments.servers or list(_SERVERS)
    if {"peers", "text", "start"} & set(parts) and servers != ["ortserve"]:
        _check_peers_environment()
    winners = Winners(_OUTPUT / f"tuning-{arguments.device}.json", arguments.reuse_tuning)
    results = arguments.results or _OUTPUT / f"results-{arguments.device}.json"
    measures = {
        "peers": lambda run: contest.measure(run, winners, arguments.connections),
        "text": lambda run: text.measure(run, winners),
        "neighbours": neighbours.measure,
        "connections": scale.measure_connections,
        "models": scale.measure_models,
        "start": starts.measure,
        "protocols": protocols.measure,
        "rollout": rollout.measure,
        "overload": _overload,
    }
    with tempfile.TemporaryDirectory() as folder:
        run = Run(models, servers, arguments.rounds, arguments.seconds, arguments.device, Path(folder), results)
        for part in parts:
            measures[part](run)
    return Figures(run.records)


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    # The servers are in process groups of their own, and are stopped only if this one unwinds.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit("stopped"))
    _OUTPUT.mkdir(parents=True, exist_ok=True)
    if arguments.report:
        figures = Figures([record for file in arguments.report for record in json.loads(file.read_text())])
    else:
        figures = _measure(arguments)
    report.print_tables(figures)
    if figures.where(part="load"):
        narrowing = ("parts", "models", "servers", "connections", "rounds", "seconds", "device", "report")
        is_whole = all(getattr(arguments, name) == parser.get_default(name) for name in narrowing)
        file = arguments.chart or (ROOT / "docs" if is_whole else _OUTPUT) / "performance.svg"
        file.write_text(chart.svg(figures))
        print(f"The chart is in {file}", file=sys.stderr)


main()
