"""Folders in the hub's layout, on disk and on a hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

from service.cli.model_files.hub import parse_address
from service.cli.model_files.startup import find_models
from service.core.errors import StartupError
from tests.catalog.uploading import unzipped
from tests.cli.support import BIAS, WEIGHTS, misused, printed, refused, save_with_weights

COMMIT = "c0" * 20
MODULES = json.dumps([{"path": ""}, {"path": "pool"}, {"path": "2_Normalize"}])
ASSETS = {"tokenizer_config.json": "{}", "config.json": '{"top": 1}', "modules.json": "[]"}


def create(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def found(files, arguments, file=None):
    create(Path(), dict.fromkeys(files, "") | ({"d/modules.json": MODULES} if "d/modules.json" in files else {}))
    return {
        name: (str(each.model), {path: str(asset) for path, asset in each.assets.items()})
        for name, each in find_models(arguments, file).items()
    }


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_assets_are_the_standard_files_and_those_of_the_listed_modules():
    files = ["onnx/model.onnx", "onnx/model_fp16.onnx", "onnx/tokenizer.json", "onnx/config.json", "config.json"]
    files += ["modules.json", "pool/config.json", "checkpoint/config.json", "model.safetensors", "._config.json"]
    assets = {name: f"d/{name}" for name in ("config.json", "modules.json", "pool/config.json")}
    assets["tokenizer.json"] = "d/onnx/tokenizer.json"
    assert found([f"d/{name}" for name in files], ["m=d"]) == {"m": ("d/onnx/model.onnx", assets)}
    assert found([], ["d"], "onnx/model_fp16.onnx") == {"d": ("d/onnx/model_fp16.onnx", assets)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["model.onnx", "tokenizer.json"], {"model": True}),
        (["onnx/model.onnx", "tokenizer.json"], {"onnx": True}),
        (
            ["model.onnx", "model_int8.onnx", "x.onnx", "tokenizer.json"],
            {"model": True, "model_int8": True, "x": False},
        ),
        (["a/onnx/model.onnx", "a/tokenizer.json", "b/model.onnx", "tokenizer.json"], {"a": True, "b": False}),
        (["a.onnx", "config.json", "b/onnx/x.onnx", "b/onnx/y.onnx"], {"a": False}),
    ],
)
def test_a_bare_folder_names_its_models_as_ever_and_gives_assets_only_to_their_own(files, expected):
    models = found([f"d/{name}" for name in files], ["d"])
    assert {name: bool(assets) for name, (_, assets) in models.items()} == expected


@pytest.mark.parametrize(
    ("arguments", "file", "cause"),
    [
        (["m=torch"], None, "optimum-cli export onnx --model torch"),
        (["torch"], None, "optimum-cli export onnx --model torch"),
        (["m=d"], None, "holds 2 models.*--file"),
        (["m=d"], "onnx/c.onnx", "has no file 'onnx/c.onnx'; it has 'onnx/a.onnx', 'onnx/b.onnx'"),
        (["m=torch"], "../d/onnx/a.onnx", "has no file"),
        (["d", "torch"], "onnx/a.onnx", "exactly one"),
        (["d/onnx/a.onnx"], "a.onnx", "not a folder"),
        (["hf://org/repo/onnx/model.onnx"], None, "names no repository"),
        (["hf://org/repo@../other"], None, "names no repository"),
        (["hf://"], None, "names no repository"),
    ],
)
def test_folders_that_give_no_model(arguments, file, cause):
    with pytest.raises(StartupError, match=cause):
        found(["torch/model.safetensors", "d/onnx/a.onnx", "d/onnx/b.onnx"], arguments, file)


def test_a_module_outside_the_folder_is_not_read(tmp_path):
    modules = json.dumps([{"path": "../private"}])
    create(tmp_path, {"d/model.onnx": "", "d/tokenizer.json": "", "d/modules.json": modules, "private/config.json": ""})
    with pytest.raises(StartupError, match="is not an asset's path"):
        find_models(["d"])


def test_an_address_may_have_a_revision():
    assert parse_address("hf://org/repo-1.5@refs/pr/7")[1:] == ("org/repo-1.5", "refs/pr/7")
    assert parse_address("hf://gpt2")[1:] == ("gpt2", None)


def test_a_pulled_folder_is_pushed_as_the_same_version(ortserve, tmp_path):
    save_with_weights(tmp_path / "d" / "onnx" / "model.onnx")
    create(tmp_path / "d", ASSETS | {"README.md": "unused"})
    assert "round:1 published" in printed(ortserve("push", "round", "d"))
    assert printed(ortserve("pull", "round")) == "round-1/model.onnx\n"
    pulled = {file.name: file.read_bytes() for file in Path("round-1").iterdir()}
    originals = {file.name: file.read_bytes() for file in Path("d/onnx").iterdir()}
    assert pulled == originals | {name: text.encode() for name, text in ASSETS.items()}
    assert "round:1 unchanged" in printed(ortserve("push", "round", "round-1"))
    assert "not a folder" in misused(ortserve("push", "round", "d/onnx/model.onnx", "--file", "x"))
    assert "does not exist" in misused(ortserve("push", "round", ""))


class Hub(ThreadingHTTPServer):
    """The hub's HTTP interface, with one repository."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.requests, self.is_down = [], False
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}
        self.variables |= dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(folder.parent / "cache"))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, path):
        if self.is_down:
            return 503, b""
        if path.startswith("/api/models/org/repo/tree/"):
            tree = [{"type": "file", "path": name, "size": len(each), "oid": "0"} for name, each in self.files.items()]
            return 200, json.dumps(tree).encode()
        if path in ("/api/models/org/repo", "/api/models/org/repo/revision/main", "/api/models/org/repo/revision/v1"):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, json.dumps({"id": "org/repo", "sha": COMMIT, "siblings": siblings}).encode()
        content = self.files.get(path.removeprefix(f"/org/repo/resolve/{COMMIT}/"))
        return (404, b"") if content is None else (200, content)


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := urlsplit(self.path).path)
        status, body = self.server.answer(path)
        self.send_response_only(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    save_with_weights(folder / "onnx" / "model.onnx", weights="model.onnx_data")
    create(folder, ASSETS | {"model.safetensors": "large", "onnx/model_fp16.onnx": "another"})
    with Hub(folder) as started:
        yield started
        started.shutdown()


def test_only_the_needed_files_are_downloaded_and_the_cache_outlasts_the_hub(hub, ortserve, start_server):
    result = ortserve("push", "hubbed", "hf://org/repo@v1", **hub.variables)
    assert ("hubbed:1 published" in printed(result), result.stderr) == (True, b"")
    downloaded = {path.partition(f"/resolve/{COMMIT}/")[2] for path in hub.requests if "/resolve/" in path}
    assert downloaded == {"onnx/model.onnx", "onnx/model.onnx_data", "onnx/bias.bin", *ASSETS}
    assert all(path.startswith(("/api/models/org/repo", "/org/repo/")) for path in hub.requests)
    assert "HF_TOKEN" in refused(ortserve("push", "hubbed", "hf://org/other", **hub.variables))

    hub.is_down = True
    assert "check the network" in refused(ortserve("push", "hubbed", "hf://org/repo", **hub.variables))
    server = start_server("hf://org/repo@v1", environment=hub.variables)
    assert "cached copy" in server.log
    assert server.outputs("repo", [[1, 1, 1, 1]]) == {"y": [(np.ones(4) @ WEIGHTS + BIAS).tolist()]}
    assert unzipped(server.http.get("/models/repo/file").content).keys() >= ASSETS.keys()
