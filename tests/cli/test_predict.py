import json

import numpy as np
import pytest
from PIL import Image

from tests.cli.support import misused, printed, refused
from tests.support.models import onnx_text
from tests.support.streaming import TOTAL_STATE, total

ANSWER = {"y": [-1, 2], "z": [1, 2]}


@pytest.fixture(scope="module")
def model(server):
    graph = "g (float[N] x) => (float[N] y, float[N] z) { y = Neg (x)  z = Abs (x) }"
    return server.publish("cli-predict", onnx_text(graph), device="cpu")["name"]


def outputs(result):
    return json.loads(printed(result))["outputs"]


def test_the_servers_reply_is_all_that_is_printed(ortserve, server, model):
    result = ortserve("predict", model, "[0.1, NaN]")
    assert printed(result) == server.predict(model, [0.1, "NaN"]).text + "\n"
    assert result.stderr == b""


@pytest.mark.parametrize(
    "text",
    [
        '{"x": [1, -2]}',
        '{"shape": [2], "data": [1, -2]}',
        '{"inputs": [1, -2]}',
        '{"model": "another", "inputs": {"x": [1, -2]}}',
        pytest.param(f"[1, {' ' * 5000} -2]", id="longer than a path"),
    ],
)
def test_inline_json(ortserve, model, text):
    assert outputs(ortserve("predict", model, text)) == ANSWER


def test_turns_of_a_sequence(ortserve, tmp_path):
    (tmp_path / "total.onnxtxt").write_text(total())
    printed(ortserve("push", "cli-turns", "total.onnxtxt", "--set", f"state={TOTAL_STATE}"))
    assert f"state={TOTAL_STATE}" in printed(ortserve("show", "cli-turns"))
    printed(ortserve("predict", "cli-turns", '{"inputs": [1], "sequence": {"id": "a", "start": true}}'))
    last = ortserve("predict", "cli-turns", "[2]", "--sequence", "a", "--turn", "1", "--end", "-o", "last.npz")
    assert (json.loads(printed(last))["turn"], np.load(tmp_path / "last.npz")["y"].tolist()) == (1, [3])
    assert "no sequence 'a'" in refused(ortserve("predict", "cli-turns", "[2]", "--sequence", "a"))
    assert "--sequence" in misused(ortserve("predict", "cli-turns", "[2]", "--start"))


def test_files_and_standard_input(ortserve, model, tmp_path):
    (tmp_path / "in.json").write_text('{"x": [1, -2]}')
    np.save(tmp_path / "in.npy", np.array([1, -2], dtype=np.float32))
    np.savez(tmp_path / "in.npz", x=np.array([1, -2], dtype=np.float32))
    for name in ("in.json", "in.npy", "in.npz"):
        assert outputs(ortserve("predict", model, name)) == ANSWER
    assert outputs(ortserve("predict", model, "-", stdin=b"[1, -2]")) == ANSWER


def test_an_input_may_be_named_inputs(ortserve, server):
    graph = "g (float[N] inputs, float[N] mask) => (float[N] y) { y = Mul (inputs, mask) }"
    server.publish("cli-named", onnx_text(graph))
    assert outputs(ortserve("predict", "cli-named", '{"inputs": [2], "mask": [3]}')) == {"y": [6]}


def test_flags_beat_the_fields_of_a_request(ortserve, model):
    request = '{"inputs": [1, -2], "outputs": ["y"]}'
    assert outputs(ortserve("predict", model, request)) == {"y": ANSWER["y"]}
    assert outputs(ortserve("predict", model, request, "--outputs", "z", "--timeout-ms", 60000)) == {"z": ANSWER["z"]}
    assert "'timeout_ms' is not valid" in refused(ortserve("predict", model, request, "--timeout-ms", 0))


def test_outputs_are_saved_as_npz(ortserve, model, tmp_path):
    (tmp_path / "out.npz").write_bytes(b"an earlier answer")
    envelope = json.loads(printed(ortserve("predict", model, "[1, -2]", "-o", "out.npz")))
    assert envelope == {"model": model, "version": 1, "device": "cpu"}
    with np.load(tmp_path / "out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == ANSWER


def test_a_refusal_is_the_servers_and_writes_no_file(ortserve, model, tmp_path):
    assert "invalid_shape" in refused(ortserve("predict", model, "[[[1]]]", "-o", "out.npz"))
    assert "did you mean 'outputs'?" in refused(ortserve("predict", model, '{"inputs": {"x": [1]}, "output": ["y"]}'))
    assert list(tmp_path.iterdir()) == []


def test_input_that_cannot_be_read(offline, tmp_path):
    (tmp_path / "in.txt").write_text("1,2\n")
    assert "there is no file 'absent.npy'" in misused(offline("predict", "m", "absent.npy"))
    assert "not valid JSON" in misused(offline("predict", "m", "{x: [1]}"))
    assert "in.txt is not npy or npz" in refused(offline("predict", "m", "in.txt"))
    assert "Is a directory" in refused(offline("predict", "m", "."))


@pytest.mark.parametrize("name", ["cat.gif", "cat.bmp", "cat.tiff"])
def test_an_image_of_another_format_is_told_which_ones_work(offline, tmp_path, name):
    Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert "JPEG, PNG or WebP image; convert it" in refused(offline("predict", "m", name))
