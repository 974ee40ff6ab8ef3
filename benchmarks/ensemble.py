"""The ensemble of docs/examples/sentiment on ortserve and on Triton, with the same requests to /v2.

This Triton has no ONNX backend, so its classifier is a Python model that calls onnxruntime. It gets the best of several
configurations for each number of callers. ortserve serves the example as it is, and also Triton's very repository.

The example's own classifier computes next to nothing, so it shows the servers' costs. MiniLM shows a real model's.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tokenizers

from benchmarks.figures import Figures
from benchmarks.minilm_classifier import put_into
from benchmarks.servers import PEERS_PYTHON, ROOT, Server, free_port
from docs.examples.sentiment.build import build
from tests.support import sentiment

_CHECKING_CALLERS = 32
_CORES = len(os.sched_getaffinity(0))
_TEXTS = sentiment.texts(64)
_BODIES = [sentiment.request_body(text) for text in _TEXTS]


class Tuning(NamedTuple):
    """Without a delay, there is no dynamic batching. The threads are those of each instance of the classifier."""

    instances: int
    delay_microseconds: int | None
    threads: int = 1

    def fields(self) -> str:
        delay = self.delay_microseconds
        return (
            f"instance_group {{ count: {self.instances} kind: KIND_CPU }}\n"
            f'parameters {{ key: "threads" value {{ string_value: "{self.threads}" }} }}\n'
        ) + ("" if delay is None else f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}")


_TUNINGS = {
    "words": (Tuning(1, None), Tuning(_CORES, None), Tuning(1, 0), Tuning(_CORES, 0), Tuning(1, 500), Tuning(1, 2000)),
    "minilm": [Tuning(count, delay, _CORES // count) for count in (1, _CORES) for delay in (None, 0, 2000)],
}


class Contest:
    def __init__(self, folder: Path, classifier: str) -> None:
        self._folder, self._classifier, self._example = folder, classifier, build(folder / "example")
        if classifier == "minilm":
            put_into(self._example)
        self._expected = sentiment.expected_answers(self._example, _TEXTS)

    def tune(self, crowds: list[int]) -> dict[int, Path]:
        """Triton's best repository for each number of callers."""
        rates: dict[int, dict[Path, float]] = {callers: {} for callers in crowds}
        for tuning in _TUNINGS[self._classifier]:
            repository = self._all_python(tuning)
            with self._triton(repository) as server:
                self._check(server)
                for callers, found in rates.items():
                    found[repository] = server.drained_load(_BODIES, callers, 1).rate
            print(tuning, {callers: round(found[repository]) for callers, found in rates.items()}, file=sys.stderr)
        return {callers: max(found, key=found.__getitem__) for callers, found in rates.items()}

    def measure(self, tuned: Path, callers: int, rounds: int, seconds: int) -> Figures:
        ways = {
            "ortserve": partial(self._ortserve, self._example),
            f"ortserve, {_CORES} workers": partial(self._ortserve, self._example, _CORES),
            "ortserve, all Python": partial(self._ortserve, tuned),
            "Triton, all Python": partial(self._triton, tuned),
        }
        with contextlib.ExitStack() as stack:
            servers = [(way, stack.enter_context(start())) for way, start in ways.items()]
            for _, server in servers:
                self._check(server)
            for _, server in servers:
                server.drained_load(_BODIES, callers, 1)
            records = [
                {"way": way, **asdict(server.drained_load(_BODIES, callers, seconds)), "mib": server.resident_mib()}
                for round_number in range(rounds)
                for way, server in servers[:: -1 if round_number % 2 else 1]
            ]
            for _, server in servers:
                self._check(server)
        return Figures(records)

    def _all_python(self, tuning: Tuning) -> Path:
        folder = Path(shutil.copytree(self._example, tempfile.mkdtemp(dir=self._folder), dirs_exist_ok=True))
        shutil.copy(ROOT / "benchmarks/peers/triton_classifier.py", folder / "classifier/1/model.py")
        for step in ("tokenizer", "classifier", "labeller"):
            config = folder / step / "config.pbtxt"
            text = config.read_text().replace("onnxruntime", "python")
            config.write_text(text.replace("dynamic_batching {}", tuning.fields()))
        return folder

    def _triton(self, repository: Path) -> Server:
        port, folder = free_port(), Path(tempfile.mkdtemp(dir=self._folder))
        # The same tokenizers as ortserve's steps have.
        (folder / "tokenizers").symlink_to(Path(tokenizers.__file__).parent)
        command = [PEERS_PYTHON, "-m", "benchmarks.peers.tritonserver", repository, folder, str(port)]
        return Server("triton", port, command, {"PYTHONPATH": str(folder)}, sentiment.PATH)

    def _ortserve(self, repository: Path, workers: int = 1) -> Server:
        port, store = free_port(), tempfile.mkdtemp(dir=self._folder)
        command = [sys.executable, "-m", "service", "serve", "--triton-repository", repository, "--device", "cpu"]
        command += ["--port", str(port), "--store", store, "--workers", str(workers)]
        return Server("ortserve", port, command, {}, sentiment.PATH)

    def _check(self, server: Server) -> None:
        server.first_answer(_BODIES[0])
        with ThreadPoolExecutor(_CHECKING_CALLERS) as callers:
            replies = list(callers.map(lambda body: server.call(server.path, body), _BODIES))
        for (status, reply), expected in zip(replies, self._expected, strict=True):
            if status != 200 or sentiment.answer_in(reply) != expected:
                raise SystemExit(f"{server.name} answered {reply[:300]!r}, and not {expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classifiers", nargs="+", choices=_TUNINGS, default=list(_TUNINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 32])
    options, rows = parser.parse_args(), []
    for classifier in options.classifiers:
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(Path(folder), classifier)
            for callers, tuned in contest.tune(options.callers).items():
                for way, found in contest.measure(tuned, callers, options.rounds, options.seconds).by("way").items():
                    medians = f"{found.median('p50_ms'):.1f} | {found.median('p99_ms'):.1f} | {found.median('mib'):.0f}"
                    rows.append(f"| {classifier} | {callers} | {way} | {found.spread('rate')} | {medians} |")
    print("| Classifier | Callers | Server | Requests a second | p50 ms | p99 ms | MiB |", "|---" * 7 + "|", sep="\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
