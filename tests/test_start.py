"""A start does only what a prediction needs before it answers one."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from tests.support.models import adding
from tests.support.server import PATIENCE_SECONDS, ROOT, wait_until

pytestmark = pytest.mark.fresh_interpreter

LATE = (sys.executable, "-m", "tests.support.late")
LIBRARIES = {"google.protobuf", "grpc", "httpx", "obstore", "onnx", "prometheus_client", "pynvml", "rich", "yaml"}
# Each stands for the module that defines it, wherever that is.
DEFINITIONS = ("class AliasBody", "class Editor", "def push", "class Draft", "class CompareRequest")


def module_with(definition):
    files = (ROOT / "service").rglob("*.py")
    (file,) = (each for each in files if re.search(rf"(?m)^{definition}\b", each.read_text()))
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


@pytest.fixture
def start_without_fastapi(start_server, tmp_path):
    def start():
        (tmp_path / "fastapi.shut").touch()
        server = start_server(command=LATE, wait_ready=False)
        wait_until((tmp_path / "imported").exists, "the import of FastAPI to begin")
        return server

    yield start
    (tmp_path / "fastapi.shut").unlink(missing_ok=True)


def test_predictions_are_answered_before_the_rest_is_imported(start_server, start_without_fastapi, tmp_path):
    # Padded to a size at which its nodes would be counted with protobuf, if its analysis did not hold the count.
    model = onnx.parser.parse_model(adding(1))
    model.doc_string = " " * 100_000
    start_server().publish("early", model)
    server = start_without_fastapi()
    imported = set((tmp_path / "imported").read_text().split())
    assert imported & {"onnxruntime", *LIBRARIES, *map(module_with, DEFINITIONS)} == {"onnxruntime"}

    with ThreadPoolExecutor() as threads:
        readiness = threads.submit(server.http.get, "/readyz")
        try:
            assert server.outputs("early", {"x": [1]}) == {"y": [2]}
            assert not readiness.done()
            assert not server.events("ready")
        finally:
            (tmp_path / "fastapi.shut").unlink()
        assert readiness.result().json() == {"status": "ready"}


def test_a_failure_of_the_late_part_ends_the_server_though_no_request_needs_it(start_without_fastapi, tmp_path):
    server = start_without_fastapi()
    (tmp_path / "fastapi.shut").rename(tmp_path / "fastapi.broken")
    assert server.process.wait(PATIENCE_SECONDS) == 1
    assert "FastAPI is broken" in server.log
    assert not server.events("ready")
