"""MiniLM before and after `quantize`, in bare onnxruntime on one thread: size, CPU time, and the embeddings' cosine."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.sentences import tokenized
from service.runtime.onnxruntime_sessions import OrtSession, open_as_served

Feeds = dict[str, Any]

_SAMPLES = 32
_BATCH = 8
# Each is a method, and whether the edit gets samples.
_FORMS = [("per_token", True), ("per_token", False), ("weights", False), ("dynamic", False)]


def _padded(sentences: list[Feeds]) -> Feeds:
    length = max(feeds["input_ids"].size for feeds in sentences)
    return {
        name: np.stack([np.pad(feeds[name][0], (0, length - feeds[name].size)) for feeds in sentences])
        for name in sentences[0]
    }


def quantized(model: Path, method: str, samples: Path | None, target: Path) -> Path:
    edits = target.with_suffix(".json")
    edits.write_text(json.dumps([{"op": "quantize", "method": method}]))
    command: list[str | Path] = [Path(sys.executable).with_name("ortserve"), "edit", model, edits, "-o", target]
    subprocess.run(command + (["--samples", samples] if samples else []), check=True, stdout=subprocess.DEVNULL)
    return target


def _run_in_turn(sessions: list[OrtSession], requests: list[Feeds], rounds: int) -> tuple[list[float], list[list[Any]]]:
    """Returns each session's median CPU time for all the requests, and its answer to each sentence."""
    seconds = np.zeros((len(sessions), rounds))
    answers: list[list[Any]] = []
    for round_ in range(rounds):
        answers = [[] for _ in sessions]
        # Short turns spread a change in the machine's speed over all the sessions.
        for start in range(0, len(requests), _BATCH):
            for index, session in enumerate(sessions):
                for feeds in requests[start : start + _BATCH]:
                    started = time.thread_time()
                    (states,) = session.run(["last_hidden_state"], feeds)
                    seconds[index, round_] += time.thread_time() - started
                    answers[index] += [
                        row[mask == 1] for row, mask in zip(states, feeds["attention_mask"], strict=True)
                    ]
    return [statistics.median(each) for each in seconds], answers


def _directions(answers: list[Any]) -> Any:
    embeddings = np.stack([states.mean(0) for states in answers])
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    original, sentences = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), tokenized()
    unseen = sorted(sentences[_SAMPLES:], key=lambda feeds: feeds["input_ids"].size)
    batches = [_padded(unseen[start : start + _BATCH]) for start in range(0, len(unseen), _BATCH)]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(samples := Path(folder, "samples.npz"), **_padded(sentences[:_SAMPLES]))
        files = {"float32": original}
        for method, has_samples in _FORMS:
            label = f"`{method}`, with samples" if has_samples else f"`{method}`"
            files[label] = quantized(
                original, method, samples if has_samples else None, Path(folder, f"{len(files)}.onnx")
            )
        sizes = [file.stat().st_size / 2**20 for file in files.values()]
        sessions = [open_as_served(file, file.parent, 1) for file in files.values()]
    single, alone = _run_in_turn(sessions, unseen, rounds)
    batched, together = _run_in_turn(sessions, batches, rounds)
    print(f"{len(unseen)} sentences; float32 takes {1000 * single[0] / len(unseen):.2f} ms for one\n")
    print(f"| Form | MB | Speed, alone | Speed, {_BATCH} rows | Least cosine | Mean cosine | Batched against alone |")
    print("|---" * 7 + "|")
    for index, label in enumerate(files):
        cosines = (_directions(alone[index]) * _directions(alone[0])).sum(1)
        gap = max(np.abs(left - right).max() for left, right in zip(alone[index], together[index], strict=True))
        speeds = f"{single[0] / single[index]:.2f} | {batched[0] / batched[index]:.2f}"
        print(f"| {label} | {sizes[index]:.0f} | {speeds} | {cosines.min():.4f} | {cosines.mean():.4f} | {gap:.2g} |")


if __name__ == "__main__":
    main()
