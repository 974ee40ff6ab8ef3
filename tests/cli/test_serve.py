import socket
from pathlib import Path

import numpy as np
import pytest

from service.cli.model_files.startup import find_models
from service.core.assets import ModelFiles
from service.core.errors import StartupError
from tests.cli.support import BIAS, WEIGHTS, Command, printed, refused, save_with_weights
from tests.support.models import adding

NOT_THE_FILE = "live is not the file on the command line"


def create(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def failed_start(result):
    """The last line of a start that fails after the log has begun."""
    assert result.returncode == 1, result.stderr.decode()
    assert b"Traceback" not in result.stderr
    last = result.stderr.decode().splitlines()[-1]
    assert last.startswith("error: ")
    return last


@pytest.mark.parametrize(
    ("files", "arguments", "expected"),
    [
        (["My Model (1).onnx"], ["My Model (1).onnx"], {"My-Model-1": "My Model (1).onnx"}),
        (["lr=0.1.onnx"], ["lr=0.1.onnx"], {"lr-0.1": "lr=0.1.onnx"}),
        (["lr=0.1.onnx"], ["best=lr=0.1.onnx"], {"best": "lr=0.1.onnx"}),
        (["_v1.2.ONNX"], ["."], {"v1.2": "_v1.2.ONNX"}),
        (["a.onnx", "d/x"], ["a.onnx", "d/../a.onnx"], {"a": "a.onnx"}),
        (["d/model.onnx", "d/model_quantized.onnx"], ["bert=d"], {"bert": "d/model.onnx"}),
        (
            ["d/a.onnx", "d/a.onnx.data", "d/._a.onnx", "d/..data/a.onnx", "d/b/model.onnx", "d/notes/x.md"],
            ["d"],
            {"a": "d/a.onnx", "b": "d/b/model.onnx"},
        ),
    ],
)
def test_the_names_that_arguments_give(tmp_path, monkeypatch, files, arguments, expected):
    monkeypatch.chdir(tmp_path)
    create(*files)
    assert find_models(arguments) == {name: ModelFiles(Path(file)) for name, file in expected.items()}


@pytest.mark.parametrize(
    ("files", "arguments", "cause"),
    [
        (["a/m.onnx", "b/m.onnx"], ["a/m.onnx", "b/m.onnx"], "would both be named 'm'"),
        (["模型.onnx"], ["模型.onnx"], "name it as NAME="),
        (["m.onnx"], ["my model=m.onnx"], "is not a model name"),
        (["m.onnx"], ["m="], "has no path"),
        (["m.onnx"], [""], "has no path"),
        (["d/notes.md"], ["d"], "holds no .onnx file"),
        (["d/a.onnx", "d/b.onnx"], ["m=d"], "holds 2 models"),
        ([], ["runs/lr=0.1/m.onnx"], "there is no file runs/lr=0.1/m.onnx"),
        ([], ["m=~no-such-user/m.onnx"], "there is no file"),
        ([], ["x" * 300], "check the path"),
    ],
)
def test_arguments_that_name_no_model(tmp_path, monkeypatch, files, arguments, cause):
    monkeypatch.chdir(tmp_path)
    create(*files)
    with pytest.raises(StartupError, match=cause):
        find_models(arguments)


def test_files_named_files_and_folders_are_served_read_only(start_server, tmp_path):
    (tmp_path / "plus öne (1).onnxtxt").write_text(adding(1))
    (tmp_path / "m.onnx").write_text(adding(2))
    save_with_weights(tmp_path / "zoo" / "linear" / "model.onnx", weights="data/w.bin")
    server = start_server("plus öne (1).onnxtxt", "two=m.onnx", "zoo", "--read-only")

    assert server.outputs("plus-ne-1", [1]) == {"y": [2]}
    assert server.outputs("two", [1]) == {"y": [3]}
    assert server.outputs("linear", [[1, 1, 1, 1]]) == {"y": [(np.ones(4) @ WEIGHTS + BIAS).tolist()]}

    ortserve = Command(tmp_path, server.url)
    assert "read_only" in refused(ortserve("push", "two", "m.onnx"))
    assert "read_only" in refused(ortserve("rm", "two", "--all"))
    assert printed(ortserve("pull", "two", "-o", "-")) == adding(2)


def test_a_restart_undoes_no_upload_but_publishes_a_changed_file(start_server, tmp_path):
    (tmp_path / "m.onnx").write_text(adding(1))
    first = start_server("m.onnx")
    first.publish("m", adding(2))
    assert NOT_THE_FILE not in first.log
    assert first.stop() == 0

    second = start_server("m.onnx")
    assert second.outputs("m", [0]) == {"y": [2]}
    assert NOT_THE_FILE in second.log
    second.stop()

    (tmp_path / "m.onnx").write_text(adding(3))
    third = start_server("m.onnx")
    assert third.outputs("m", [0]) == {"y": [3]}
    assert third.http.get("/models/m").json()["versions"] == [1, 2, 3]


def test_flags_beat_variables_which_beat_the_file(start_server, tmp_path):
    (tmp_path / "m.onnx").write_text(adding(1))
    (tmp_path / "c.yaml").write_text("device: gpu\nmax_batch_rows: 5\nmax_queue_rows: 6\n")
    server = start_server("m.onnx", "--device", "cpu", config="c.yaml", device="auto", max_batch_rows=7)
    settings = server.http.get("/models/m").json()["settings"]
    assert (settings["device"], settings["max_batch_rows"], settings["max_queue_rows"]) == ("cpu", 7, 6)


def test_the_servers_process_holds_no_client_library(start_server):
    server = start_server(environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "onnxruntime" in imported
    assert imported.isdisjoint({"onnx", "httpx", "rich"})


def test_a_bad_model_stops_the_start(offline, tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    line = failed_start(offline("serve", "m.onnx", "--port", 0))
    assert "m.onnx cannot be served" in line
    assert "Git LFS pointer" in line


def test_device_gpu_never_serves_from_the_cpu(offline, tmp_path):
    (tmp_path / "m.onnx").write_text(adding(1))
    result = offline("serve", "m.onnx", "--port", 0, "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert "no CUDA device is visible" in failed_start(result)
    assert "did you mean 'webgpu'?" in failed_start(offline("serve", "m.onnx", "--port", 0, "--provider", "wegpu"))


def test_a_port_in_use(offline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in refused(offline("serve", "--port", port))


def test_a_store_that_is_a_file(offline, tmp_path):
    (tmp_path / "taken").touch()
    assert "taken" in failed_start(offline("serve", "--port", 0, "--store", "taken"))


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["absent.onnx"], {}, "there is no file absent.onnx"),
        (["--config", "absent.yaml"], {}, "absent.yaml cannot be read"),
        (["--config", "c.yaml"], {}, "in c.yaml, there is no setting 'max_batch_row'; did you mean 'max_batch_rows'?"),
        (["--device", "gpus"], {}, "did you mean 'gpu'?"),
        ([], {"ORTSERVE_THREADS": "many"}, "in ORTSERVE_THREADS"),
    ],
)
def test_wrong_configuration_is_wrong_usage(offline, tmp_path, flags, variables, cause):
    (tmp_path / "c.yaml").write_text("max_batch_row: 5\n")
    assert cause in refused(offline("serve", "--port", 0, *flags, **variables), status=2)
