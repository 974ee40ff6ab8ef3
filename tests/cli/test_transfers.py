"""push and pull."""

import hashlib
import io
import json
import os
import sys
import zipfile

import numpy as np
import pytest

from tests.cli.support import BIAS, WEIGHTS, Command, misused, printed, refused, save_with_weights
from tests.support.models import adding, bare_session, parse
from tests.support.server import ORTSERVE

ROW = np.array([[1, 2, 3, 4]], dtype=np.float32)
PLAIN = parse("g (float[N] x) => (float[N] y) { y = Neg (x) }").SerializeToString()
DOWNLOAD = {"X-Model-Version": 1, "X-Files-Bytes": 100}
# A child's peak starts from its parent's, so a small process stands between pytest and the command.
PEAK_MEMORY = (
    sys.executable,
    "-c",
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)",
    *ORTSERVE,
)


@pytest.fixture(scope="module")
def plain(server):
    return server.publish("cli-plain", PLAIN)["name"]


@pytest.fixture(scope="module")
def external(server, tmp_path_factory):
    """Its two weights files differ only by folder, and have names that multipart must escape."""
    folder = tmp_path_factory.mktemp("external")
    model = save_with_weights(folder / "source" / "net.onnx", 'a/poids "é"; 1.bin', 'b/poids "é"; 1.bin')
    printed(Command(folder, server.url)("push", "cli-external", model))
    return model


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_push_publishes_with_settings_and_says_what_is_live(ortserve, server, tmp_path):
    (tmp_path / "one.onnxtxt").write_text(adding(1))
    (tmp_path / "two.onnx").write_bytes(PLAIN)

    first = ortserve("push", "cli-push", "one.onnxtxt", "--set", "max_batch_rows=7", "--set", "device=cpu")
    assert (printed(first), first.stderr) == ("cli-push:1 published, on cpu; live -> 1\n", b"")
    assert "cli-push:1 unchanged" in printed(ortserve("push", "cli-push", "one.onnxtxt"))

    second = json.loads(printed(ortserve("push", "cli-push", "two.onnx", "--no-activate", "--json")))
    assert (second["version"], second["sha256"]) == (2, hashlib.sha256(PLAIN).hexdigest())
    assert second["settings"]["max_batch_rows"] == 7
    assert server.outputs("cli-push", [1]) == {"y": [2]}


def test_push_sends_samples(ortserve, tmp_path):
    (tmp_path / "m.onnx").write_bytes(PLAIN)
    np.savez(tmp_path / "samples.npz", wrong=ROW)
    assert "invalid_samples" in refused(ortserve("push", "cli-samples", "m.onnx", "--samples", "samples.npz"))


def test_push_finds_external_weights(server, external):
    assert server.outputs("cli-external", ROW.tolist()) == {"y": (ROW @ WEIGHTS + BIAS).tolist()}


def test_push_names_weights_that_are_not_beside_the_model(offline, tmp_path):
    save_with_weights(tmp_path / "m.onnx")
    (tmp_path / "bias.bin").unlink()
    assert "'bias.bin' of m.onnx are missing" in refused(offline("push", "m", "m.onnx"))


def test_push_leaves_it_to_the_server_to_explain_a_bad_model(ortserve, tmp_path):
    model = save_with_weights(tmp_path / "inner" / "m.onnx", weights="../private.bin")
    assert "weights_outside_upload" in refused(ortserve("push", "cli-bad", model))
    model.write_bytes(model.read_bytes()[:-30])
    assert "truncated_model" in refused(ortserve("push", "cli-bad", model))


def test_a_refusal_that_comes_before_the_body_is_read_is_shown(ortserve, tmp_path):
    (tmp_path / "m.onnx").write_bytes(bytes(2**25))
    assert "did you mean 'device'?" in refused(ortserve("push", "cli-bad", "m.onnx", "--set", "devise=cpu"))


def test_push_usage(offline, tmp_path):
    (tmp_path / "m.onnx").write_bytes(PLAIN)
    os.mkfifo(tmp_path / "pipe")
    assert "does not exist" in misused(offline("push", "m", "absent.onnx"))
    assert "is a pipe" in misused(offline("push", "m", "pipe"))
    assert "KEY=VALUE" in misused(offline("push", "m", "m.onnx", "--set", "device"))


def test_pull_gives_the_uploaded_bytes(ortserve, plain, tmp_path):
    assert printed(ortserve("pull", plain)) == "cli-plain-1.onnx\n"
    printed(ortserve("pull", f"{plain}:1", "-o", "new/folder/m.onnx"))
    printed(ortserve("pull", f"{plain}:live", "-o", "new"))
    assert files_in(tmp_path) == dict.fromkeys(["cli-plain-1.onnx", "new/folder/m.onnx", "new/cli-plain-1.onnx"], PLAIN)
    assert ortserve("pull", plain, "-o", "-").stdout == PLAIN


def test_pull_replaces_other_content_only_when_forced(ortserve, plain, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"mine")
    assert "--force" in refused(ortserve("pull", plain, "-o", "m.onnx"))
    assert files_in(tmp_path) == {"m.onnx": b"mine"}
    printed(ortserve("pull", plain, "-o", "m.onnx", "--force"))
    printed(ortserve("pull", plain, "-o", "m.onnx"))
    assert files_in(tmp_path) == {"m.onnx": PLAIN}


def test_pull_needs_a_place_for_a_file(ortserve, plain, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is not a file" in refused(ortserve("pull", plain, "-o", "pipe", "--force"))
    assert "cannot be written" in refused(ortserve("pull", plain, "-o", "pipe/m.onnx"))


@pytest.mark.parametrize(
    ("flags", "model"),
    [([], "cli-external-1/model.onnx"), (["-o", "out"], "out/model.onnx"), (["-o", "out/n.onnx"], "out/n.onnx")],
)
def test_pulled_external_weights_load_in_onnxruntime(ortserve, external, tmp_path, flags, model):
    assert printed(ortserve("pull", "cli-external", *flags)) == f"{model}\n"
    assert (tmp_path / model).read_bytes() == external.read_bytes()
    np.testing.assert_array_equal(bare_session(tmp_path / model).run(None, {"x": ROW})[0], ROW @ WEIGHTS + BIAS)


def test_pull_keeps_the_zip_when_asked(ortserve, external, tmp_path):
    printed(ortserve("pull", "cli-external", "-o", "all.zip"))
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert sorted(map(archive.read, archive.namelist())) == sorted(files_in(external.parent).values())


def test_one_clashing_weights_file_stops_the_whole_pull(ortserve, external, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / 'b/poids "é"; 1.bin').write_bytes(b"mine")
    assert "other content" in refused(ortserve("pull", "cli-external", "-o", "m.onnx"))
    assert list(files_in(tmp_path).values()) == [b"mine"]


def test_a_download_that_breaks_leaves_nothing(offline, answering, tmp_path):
    url = answering(200, b"half", DOWNLOAD | {"Content-Length": 100})
    assert "broke" in refused(offline("pull", "m", "--url", url))
    assert list(tmp_path.iterdir()) == []


def test_a_zip_is_not_unpacked_outside_its_folder(offline, answering, tmp_path):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("model.onnx", PLAIN)
        archive.writestr("../weights.bin", b"")
    url = answering(200, content.getvalue(), DOWNLOAD | {"Content-Type": "application/zip"})
    assert "outside its folder" in refused(offline("pull", "m", "--url", url))
    assert list(tmp_path.iterdir()) == []


def test_a_terminal_sees_progress_bars(ortserve, external):
    size = sum(map(len, files_in(external.parent).values()))
    pushing = ortserve.on_terminal("push", "cli-external", external)
    assert "━" in pushing
    assert "the server is checking cli-external" in pushing
    pulling = ortserve.on_terminal("pull", "cli-external")
    assert "━" in pulling
    assert f"{size}/{size} bytes" in pulling


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
@pytest.mark.parametrize("mebibytes", [160, pytest.param(2200, marks=pytest.mark.large)])
def test_transfers_never_hold_a_file_in_memory(ortserve, server, tmp_path, mebibytes):
    name, model = f"cli-big-{mebibytes}", save_with_weights(tmp_path / "m.onnx")
    os.truncate(tmp_path / "weights.bin", mebibytes * 2**20)
    for arguments in (("push", name, model), ("pull", name, "-o", "out")):
        peak_kib = int(printed(ortserve(*arguments, command=PEAK_MEMORY)).split()[-1])
        assert peak_kib < 128 * 2**10
    assert (tmp_path / "out/weights.bin").stat().st_size == mebibytes * 2**20
    (tmp_path / "out/weights.bin").unlink()
    server.http.delete(f"/models/{name}?all=true").raise_for_status()
