"""The models' files, which are made once and kept."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_FILES = _ROOT / "build/batching-models"
# The PYTHONPATH of a process that needs torch, transformers or sentence-transformers.
LIBRARIES_PATH = os.pathsep.join(str(_ROOT / "build" / name) for name in ("libraries", "torch"))


def model_file(name: str) -> Path:
    file, partial = _FILES / f"{name}.onnx", _FILES / f"{name}.partial.onnx"
    if not file.exists():
        _FILES.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "benchmarks.batching_table.export", name, str(partial)]
        variables = os.environ | {"PYTHONPATH": LIBRARIES_PATH, "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, cwd=_ROOT, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} could not be exported:\n{done.stderr[-3000:]}")
        partial.rename(file)
    return file
