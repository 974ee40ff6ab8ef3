"""Measures how long `ortserve run` takes to trace MiniLM, from its start to its exit."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from huggingface_hub import hf_hub_download

_ROUNDS = 3
_FLAGS = {
    "nothing": [],
    "`--steps --assert-sane-floats`": ["--steps", "--assert-sane-floats"],
    "`--save-steps`": ["--save-steps", "steps.npz"],
    "`--profile`": ["--profile"],
}


def _seconds(model: str, tokens: int, flags: list[str]) -> float:
    command = [sys.executable, "-m", "service", "run", model, "--set", f"sequence_length={tokens}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    print("| With | 32 tokens, s | 128 tokens, s |\n|---|---|---|")
    for label, flags in _FLAGS.items():
        times = (median(_seconds(model, tokens, flags) for _ in range(_ROUNDS)) for tokens in (32, 128))
        print(f"| {label} | {' | '.join(f'{seconds:.1f}' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    main()
