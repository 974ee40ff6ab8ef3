import json

import numpy as np
import pytest

from tests.cli.support import BIAS, WEIGHTS, misused, printed, refused, save_with_weights
from tests.graph.edits.editing import answers
from tests.graph.edits.rewriting import random_feeds, weighted
from tests.support.models import adding

RENAME = "- op: rename\n  names: {x: pixels}\n"
ROW = np.ones((1, 4), np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(adding(1))
    (tmp_path / "edits.yaml").write_text(RENAME)


def names(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*"))


@pytest.mark.fresh_interpreter
def test_a_file_needs_no_server_and_gives_the_servers_bytes(offline, ortserve, server, tmp_path):
    lines = printed(offline("edit", "m.onnxtxt", "edits.yaml")).splitlines()
    assert lines[0] == "m-edited.onnx written"
    assert "inputs    added pixels" in lines
    assert lines[-3].startswith("compared  y: largest difference 0;")
    assert [line.split()[0] for line in lines[-2:]] == ["size", "speed"]
    assert answers(tmp_path / "m-edited.onnx", pixels=np.float32([1])) == {"y": [2]}

    server.publish("remote", adding(1))
    result = ortserve("edit", "remote", "edits.yaml", "--activate", "-o", "out.onnx")
    assert printed(result).startswith("remote:2 published; live -> 2\n")
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "m-edited.onnx").read_bytes()
    assert "edits     rename" in printed(ortserve("show", "remote"))


def test_a_dry_run_or_a_refusal_writes_nothing(offline, tmp_path):
    (tmp_path / "wrong.yaml").write_text(f"{RENAME}- op: remove_node\n  node: Add_y\n")
    before = names(tmp_path)
    result = json.loads(printed(offline("edit", "m.onnxtxt", "edits.yaml", "--dry-run", "--json")))
    assert (result["file"], result["comparison"]["ok"], result["batching"]["mergeable"]) == (None, True, True)
    assert "edit 1 (remove_node)" in refused(offline("edit", "m.onnxtxt", "wrong.yaml", "-o", "new/out.onnx"))
    assert names(tmp_path) == before


def test_options_in_the_file_and_a_fragment_beside_it_reach_the_server(ortserve, server, tmp_path):
    server.publish("optioned", adding(1))
    (tmp_path / "edits").mkdir()
    (tmp_path / "edits/neg.txt").write_text("z = Neg (y)")
    request = {"edits": [{"op": "apply_fragment", "fragment": {"file": "neg.txt"}}], "save_as": "optioned-too"}
    (tmp_path / "edits/all.JSON").write_text(json.dumps(request, indent="\t"), encoding="utf-8-sig")
    assert printed(ortserve("edit", "optioned:1", "edits/all.JSON", "--dry-run")).startswith("a dry run")
    assert printed(ortserve("edit", "optioned:1", "edits/all.JSON")).startswith("optioned-too:1 published")
    assert server.outputs("optioned-too", [1]) == {"z": [-2]}


def test_external_weights_are_shared_beside_the_original_and_copied_elsewhere(offline, tmp_path):
    save_with_weights(tmp_path / "big/model.onnx", weights="data/weights.bin")
    weights = (tmp_path / "big/data/weights.bin").stat().st_ino
    printed(offline("edit", "big/model.onnx", "edits.yaml"))
    printed(offline("edit", "big/model.onnx", "edits.yaml", "-o", "far/out.onnx"))
    assert (tmp_path / "big/data/weights.bin").stat().st_ino == weights
    assert names(tmp_path / "far") == ["bias.bin", "data", "data/weights.bin", "out.onnx"]
    for file in ("big/model-edited.onnx", "far/out.onnx"):
        assert answers(tmp_path / file, pixels=ROW) == {"y": (ROW @ WEIGHTS + BIAS).tolist()}

    (tmp_path / "far/bias.bin").write_text("another model's")
    assert "--force" in refused(offline("edit", "big/model.onnx", "edits.yaml", "-o", "far/second.onnx"))
    assert not (tmp_path / "far/second.onnx").exists()


def test_a_fragment_with_external_weights_and_samples(offline, tmp_path):
    save_with_weights(tmp_path / "head/model.onnx")
    (tmp_path / "wide.onnxtxt").write_text(adding(1).replace("[N]", "[N,4]"))
    (tmp_path / "edits.yaml").write_text("- {op: apply_fragment, fragment: {file: head/model.onnx}}\n- op: to_float16")
    np.savez(tmp_path / "rows.npz", x=ROW)
    result = offline("edit", "wide.onnxtxt", "edits.yaml", "--samples", "rows.npz", "-o", "out.onnx")
    assert (result.returncode, b"on the samples, to_float16" in result.stderr) == (0, True)
    assert answers(tmp_path / "out.onnx", x=ROW) == {"y": ((ROW + 1) @ WEIGHTS + BIAS).tolist()}


def test_samples_go_with_the_edit_of_a_file_or_a_version(offline, ortserve, server, tmp_path):
    model = weighted("g (float[N,64] x) => (float[N,8] y) { y = MatMul (x, w) }", w=(64, 8))
    (tmp_path / "dense.onnx").write_bytes(model.SerializeToString())
    server.publish("sampled", model.SerializeToString())
    (tmp_path / "edits.yaml").write_text("- {op: quantize, method: per_token}")
    np.savez(tmp_path / "rows.npz", **(rows := random_feeds(model, 20)))

    local = offline("edit", "dense.onnx", "edits.yaml", "--samples", "rows.npz", "-o", "local.onnx")
    remote = ortserve("edit", "sampled", "edits.yaml", "--samples", "rows.npz", "-o", "remote.onnx")

    assert (tmp_path / "local.onnx").read_bytes() == (tmp_path / "remote.onnx").read_bytes()
    before, after = (np.array(answers(tmp_path / file, **rows)["y"]) for file in ("dense.onnx", "local.onnx"))
    cosines = (before * after).sum(1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)
    for result in (local, remote):
        assert f"y: least {cosines.min():.5f}, mean {cosines.mean():.5f}" in result.stdout.decode()
        assert f"y: {(before.argmax(1) != after.argmax(1)).sum()} of 20 changed" in result.stdout.decode()


def test_only_a_named_output_is_replaced_unasked(offline, tmp_path):
    for name in ("m.onnx", "m-edited.onnx", "out.onnx"):
        (tmp_path / name).write_text(adding(2))
    assert "--force" in refused(offline("edit", "m.onnx", "edits.yaml"))
    assert "--force" in refused(offline("edit", "m.onnx", "edits.yaml", "-o", "./m.onnx"))
    printed(offline("edit", "m.onnx", "edits.yaml", "-o", "out.onnx"))
    assert (tmp_path / "m.onnx").read_text() == (tmp_path / "m-edited.onnx").read_text() == adding(2)
    assert answers(tmp_path / "out.onnx", pixels=np.float32([1])) == {"y": [3]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.onnx", "edits.yaml"], "no file 'missing.onnx'"),
        (["m.onnxtxt", "missing.yaml"], "does not exist"),
        (["m.onnxtxt", "edits.yaml", "--activate"], "is a file"),
        (["m.onnxtxt", "edits.yaml", "-o", "out.onnxtxt"], "binary"),
    ],
)
def test_wrong_usage(offline, arguments, words):
    assert words in misused(offline("edit", *arguments))


def test_a_file_cannot_use_a_ref(offline, tmp_path):
    (tmp_path / "edits.yaml").write_text("- {op: apply_fragment, fragment: {ref: other}}")
    assert "needs a server" in refused(offline("edit", "m.onnxtxt", "edits.yaml"))
