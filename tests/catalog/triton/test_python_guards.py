"""Python code runs only from the server's own repository, whatever a request or the store says."""

import json
import shutil

from service.store import layout
from tests.support.pipelines import PYTHON, chain, code, python_model
from tests.support.server import refusal, wait_until
from tests.support.triton import BATCHED, index, infer, layer, load, write

PORT = {"data_type": "TYPE_FP32", "dims": [4]}
CONFIG = {"backend": "python", "input": [{"name": "x", **PORT}], "output": [{"name": "y", **PORT}]}
MARKER = "code that must not run was imported"
# What a model prints reaches the server's log. An error that merely quotes the code has it in capitals.
FORBIDDEN = f"print({MARKER.upper()!r}.lower(), flush=True)\n" + code("x")


def newest_record(store, name):
    (folder,) = (store / "models").glob(f"{name}-*")
    return json.loads(max(folder.iterdir(), key=lambda file: int(file.stem)).read_text())


def plant(store, record, name, repository, **fields):
    folder = store / layout.model_folder(name, repository, is_apart=True)
    folder.mkdir(exist_ok=True)
    (folder / "9.json").write_text(json.dumps(record | {"name": name, "revision": 9} | fields))


def test_no_request_brings_code_or_an_ensemble(start_server, tmp_path):
    server = start_server(triton_repository=write(tmp_path / "repository", python_model("own", "x")))
    server.publish("uploaded", layer(1))
    files = {"1/model.py": FORBIDDEN}
    ensemble = chain("sent", "own")["sent/config.pbtxt"]
    for reply in (
        load(server, "sent", files, CONFIG),
        load(server, "sent", files | {"config.pbtxt": PYTHON}),
        load(server, "sent", files | {"config.pbtxt": ensemble}),
        load(server, "uploaded", config=CONFIG),
    ):
        assert "--triton-repository" in refusal(reply, 422, "unsupported_backend")
    refusal(load(server, "own", files, CONFIG), 409, "model_read_only")
    refusal(load(server, "own", config=CONFIG | {"default_model_filename": "other.py"}), 409, "model_read_only")
    assert load(server, "sent", files).status_code == server.upload("sent", FORBIDDEN).status_code == 422
    assert MARKER not in server.log


def test_a_forged_record_runs_nothing_that_the_folder_does_not_name(start_server, tmp_path):
    root = write(tmp_path / "repository", python_model("own", "x", initialize="print('own code ran')"))
    server = start_server(triton_repository=root)
    wait_until(lambda: "own code ran" in server.log, "a model's output to reach the log")
    record = newest_record(server.store, "own")
    version = record["versions"]["1"]
    files = {
        "onnx/config.pbtxt": BATCHED,
        "onnx/1/model.py": FORBIDDEN,
        "old/config.pbtxt": PYTHON,
        "old/1/model.py": FORBIDDEN,
        "old/2/model.py": code("x"),
        **python_model("renamed", "x"),
        "renamed/1/other.py": FORBIDDEN,
        "../outside/config.pbtxt": PYTHON,
        "../outside/1/model.py": FORBIDDEN,
    }
    write(root, files | {"onnx/1/model.onnx": layer(1)})
    renamed = version | {"face": {"config": version["face"]["config"] | {"default_model_filename": "other.py"}}}
    plant(server.store, record, "onnx", str(root))
    plant(server.store, record, "old", str(root))
    plant(server.store, record, "renamed", str(root), versions={"1": renamed})
    plant(server.store, record | {"repository": str(tmp_path)}, "outside", str(root))
    plant(server.store, record | {"repository": None}, "stored", None)
    for name in ("onnx", "old", "renamed", "outside", "stored"):
        refusal(infer(server, name), 503, "model_unavailable")
        assert index(server, name)[0]["state"] == "UNAVAILABLE"
    refusal(infer(start_server(), "stored"), 503, "model_unavailable")
    assert MARKER not in server.log


def test_a_server_without_the_folder_does_not_serve_the_model(start_server, tmp_path):
    root = write(tmp_path / "repository", python_model("own", "x"))
    first = start_server(triton_repository=root)
    shutil.rmtree(root / "own")
    refusal(infer(start_server(triton_repository=root), "own"), 404, "model_not_found")
    assert first.http.get("/models/own").status_code == infer(first, "own").status_code == 200
