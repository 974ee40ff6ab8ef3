import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.batching_table.files import LIBRARIES_PATH
from tests.libraries.cases import REAL
from tests.support.server import ROOT


class Reference(NamedTuple):
    models: Path
    answers: Path


@pytest.fixture(scope="session")
def reference(request, tmp_path_factory):
    """Has the libraries answer for all the selected models in one process, since importing them is slow."""
    parameters = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    names = sorted({each["model"] for each in parameters if "model" in each})
    answers = tmp_path_factory.mktemp("answers")
    models = ROOT / "build/library-models" if REAL.keys() & names else tmp_path_factory.mktemp("models")
    command = [sys.executable, "-m", "tests.libraries.reference", models, answers, *names]
    variables = os.environ | {"PYTHONPATH": LIBRARIES_PATH, "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return Reference(models, answers)
