"""Remedies for a model of a Triton repository."""

import ast
import re

import pytest

from service.core.config import Config
from service.core.errors import Invalid, quote
from service.core.remedies import for_repository, reworded
from service.models.python.failures import start_failure
from tests.support.server import ROOT

# The code that loads, describes and runs a model, wherever the model came from.
SHARED = ("core", "codecs", "graph/analysis", "inference", "models", "runtime", "scheduling", "store")
FILES = ("graph/files.py", "graph/lfs.py", "graph/weights.py", "catalog/kept_samples.py", "schemas/jobs/validate.py")
REFUSED = re.compile(r"PATCH|(?<!the )\bupload\b|the edit `|set `batching`|set_input_shapes|multipart `data`")
# A repository's model gets neither: it exists, and has no files that decide its task.
ONLY_FOR_UPLOADS = ("the server has no model yet", "PATCH it to overrule them")


def texts(path):
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str) and " " in node.value]


def test_no_remedy_in_the_source_is_left_with_a_step_that_is_refused():
    paths = [path for folder in SHARED for path in (ROOT / "service" / folder).rglob("*.py")]
    paths = {*paths, *(ROOT / "service" / file for file in FILES)} - {ROOT / "service/core/remedies.py"}
    found = [text for path in paths for text in texts(path) if REFUSED.search(text)]
    assert len(found) > 20
    for text in found:
        changed = reworded(f"cause; {text}")
        assert reworded(changed) == changed
        for remedy in re.split("; |, or ", changed):
            is_redirected = remedy.endswith(("another name)", "load the model again)"))
            assert is_redirected or not REFUSED.search(remedy) or any(each in text for each in ONLY_FOR_UPLOADS), text


@pytest.mark.parametrize(
    ("remedy", "expected"),
    [
        ("upload it again, or free memory", "load the model again, or free memory"),
        ("PATCH `task` to auto", "start the server with ORTSERVE_TASK=auto"),
        ("export the model to ONNX and upload that", "export the model to ONNX and put that in the version's folder"),
        (
            "unpack it, then upload the .onnx file as `model` and its weights as `data`",
            "unpack it, then put the .onnx file and its weights in the version's folder",
        ),
        ("send fewer rows", "send fewer rows"),
    ],
)
def test_only_the_remedy_is_reworded(remedy, expected):
    assert reworded(f"upload it again is the cause; {remedy}") == f"upload it again is the cause; {expected}"


def test_a_python_models_own_words_are_kept():
    assert for_repository(Invalid("run_failed", "too small; upload a JPEG")).message == "too small; upload a JPEG"
    fields = {"error": "OSError: no vocabulary; upload one", "missing": None, "traceback": []}
    assert fields["error"] in for_repository(start_failure(fields, Config()).within(code="model_unavailable")).message


@pytest.mark.parametrize("text", ["upload time", "a; upload b", "it's `samples`", "'\"; upload \\", "; upload x" * 20])
def test_quoted_text_is_kept(text):
    for message in ("the model's input {} is unknown; ", "no such input; did you mean {}?, or "):
        start = message.format(quote(text))
        assert reworded(f"{start}upload it again") == f"{start}load the model again"
