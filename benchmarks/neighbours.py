"""The MLP's p99 in an ortserve that another client keeps busy with heavy work."""

import time
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import bare
from benchmarks.run import Run
from benchmarks.servers import Example, Server
from benchmarks.workloads import image_pool

_CONNECTIONS = {"dense": 64, "minilm": 64, "images": 4}
_HEAD_START_SECONDS = 0.6


def measure(run: Run) -> None:
    workloads = {name: run.case(name).workload for name in ("mlp", "dense", "minilm")}
    workloads["images"] = image_pool(run.folder / "images.onnx")
    examples = {name: Example(each.row, bare.expected_outputs(each), name) for name, each in workloads.items()}
    with run.ortserve({name: workload.file for name, workload in workloads.items()}) as server:
        for example in examples.values():
            server.check([example])
        bodies = {name: [server.body(example)] for name, example in examples.items()}
        server.drained_load(bodies["mlp"], 1, 1)
        for _ in range(run.rounds):
            for heavy in _CONNECTIONS:
                _beside(run, server, heavy, bodies)


def _beside(run: Run, server: Server, heavy: str, bodies: dict[str, list[bytes]]) -> None:
    seconds = run.seconds_for("mlp")
    with ThreadPoolExecutor(1) as background:
        heavy_load = background.submit(server.load, bodies[heavy], _CONNECTIONS[heavy], seconds + 1)
        time.sleep(_HEAD_START_SECONDS)
        seconds_before, runs_before = _runs_so_far(server, heavy)
        light = server.load(bodies["mlp"], 1, seconds)
        seconds_after, runs_after = _runs_so_far(server, heavy)
    server.wait_until_idle()
    if heavy == "images":
        heavy_ms = server.drained_load(bodies[heavy], 1, 1).p50_ms
    else:
        heavy_ms = 1000 * (seconds_after - seconds_before) / (runs_after - runs_before)
    figures = {"p50_ms": light.p50_ms, "p99_ms": light.p99_ms, "heavy_rate": heavy_load.result().rate}
    run.record("neighbour", heavy=heavy, heavy_ms=heavy_ms, **figures)


def _runs_so_far(server: Server, model: str) -> tuple[float, float]:
    families = text_string_to_metric_families(server.call("/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples if sample.labels.get("model") == model]
    seconds, runs = (
        sum(sample.value for sample in samples if sample.name == f"ortserve_run_duration_seconds_{total}")
        for total in ("sum", "count")
    )
    return seconds, runs
