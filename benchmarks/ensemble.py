"""The ensemble of docs/examples/sentiment on ortserve and on Triton, with the same requests to /v2.

This Triton has no ONNX backend, so its classifier is a Python model that calls onnxruntime. It gets the best of several
configurations for each number of callers. ortserve serves the example as it is, and also Triton's very repository.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import tokenizers

from benchmarks.figures import Figures
from benchmarks.servers import PEERS_PYTHON, ROOT, Server, free_port
from docs.examples.sentiment.build import build
from tests.support import sentiment

_CALLERS = (1, 32)
_TEXTS = sentiment.texts(256)
_BODIES = [sentiment.request_body(text) for text in _TEXTS]


class Tuning(NamedTuple):
    """Of each step. Without a delay, there is no dynamic batching."""

    instances: int
    delay_microseconds: int | None

    def __str__(self) -> str:
        delay = self.delay_microseconds
        batching = "" if delay is None else f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}"
        return f"instance_group {{ count: {self.instances} kind: KIND_CPU }} {batching}"


_TUNINGS = (Tuning(1, None), Tuning(2, None), Tuning(1, 0), Tuning(2, 0), Tuning(1, 500), Tuning(1, 2000))


def _all_python(folder: Path, tuning: Tuning) -> Path:
    build(folder)
    shutil.copy(ROOT / "benchmarks/peers/triton_classifier.py", folder / "classifier/1/model.py")
    for step in ("tokenizer", "classifier", "labeller"):
        config = folder / step / "config.pbtxt"
        config.write_text(
            config.read_text().replace("onnxruntime", "python").replace("dynamic_batching {}", str(tuning))
        )
    return folder


def _triton(repository: Path) -> Server:
    port, folder = free_port(), Path(tempfile.mkdtemp(dir=repository.parent))
    # The same tokenizers as ortserve's steps have.
    (folder / "tokenizers").symlink_to(Path(tokenizers.__file__).parent)
    command = [PEERS_PYTHON, "-m", "benchmarks.peers.tritonserver", repository, folder, str(port)]
    return _checked(Server("triton", port, command, {"PYTHONPATH": str(folder)}, sentiment.PATH), repository)


def _ortserve(repository: Path) -> Server:
    port, store = free_port(), tempfile.mkdtemp(dir=repository.parent)
    command = [sys.executable, "-m", "service", "serve", "--triton-repository", repository, "--device", "cpu"]
    command += ["--port", str(port), "--store", store]
    return _checked(Server("ortserve", port, command, {}, sentiment.PATH), repository)


def _checked(server: Server, repository: Path) -> Server:
    """Checks the answers to concurrent callers, and stops the server if one is wrong."""
    with contextlib.ExitStack() as on_failure, ThreadPoolExecutor(max(_CALLERS)) as callers:
        on_failure.enter_context(server)
        server.first_answer(_BODIES[0])
        answers = callers.map(lambda body: sentiment.answer_in(server.call(server.path, body)[1]), _BODIES)
        if list(answers) != sentiment.expected_answers(repository, _TEXTS):
            raise SystemExit(f"{server.name} gave a wrong answer")
        on_failure.pop_all()
    return server


def _tune(folder: Path) -> dict[int, Path]:
    """Triton's best repository for each number of callers."""
    rates: dict[int, dict[Path, float]] = {callers: {} for callers in _CALLERS}
    for index, tuning in enumerate(_TUNINGS):
        repository = _all_python(folder / str(index), tuning)
        with _triton(repository) as server:
            for callers, found in rates.items():
                found[repository] = server.drained_load(_BODIES, callers, 1).rate
        print(f"Triton with {tuning}:", {callers: round(found[repository]) for callers, found in rates.items()})
    return {callers: max(found, key=found.__getitem__) for callers, found in rates.items()}


def _measure(example: Path, tuned: Path, callers: int, rounds: int, seconds: int) -> Figures:
    ways = {
        "ortserve": (_ortserve, example),
        "ortserve, all Python": (_ortserve, tuned),
        "Triton, all Python": (_triton, tuned),
    }
    with contextlib.ExitStack() as stack:
        servers = [(way, stack.enter_context(start(repository))) for way, (start, repository) in ways.items()]
        records = [
            {"way": way, **asdict(server.drained_load(_BODIES, callers, seconds)), "mib": server.resident_mib()}
            for round_number in range(rounds)
            for way, server in servers[:: -1 if round_number % 2 else 1]
        ]
        for _, server in servers:
            _checked(server, example)
    return Figures(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        example, best = build(Path(folder, "example")), _tune(Path(folder))
        print("\n| Callers | Server | Requests a second | p50 ms | p99 ms | MiB |\n|---|---|---|---|---|---|")
        for callers, tuned in best.items():
            for way, found in _measure(example, tuned, callers, options.rounds, options.seconds).by("way").items():
                latencies = f"{found.median('p50_ms'):.2f} | {found.median('p99_ms'):.2f}"
                print(f"| {callers} | {way} | {found.spread('rate')} | {latencies} | {found.median('mib'):.0f} |")


if __name__ == "__main__":
    main()
