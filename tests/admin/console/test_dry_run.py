"""Judging an edit: on which inputs, what it costs, and when it may look safe."""

import io

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from service.cli.editing.edit_file import read_edit_file
from tests.admin.console.test_edit import queue
from tests.support.models import bare_session, onnx_text

BAKED = "g (float[1,4] x) => (float[1,2,2] y) <int64[3] to = {1, 2, 2}> { y = Reshape (x, to) }"
BRANCHES = """g (bool flag, float[2] x) => (float[2] y) {
    [pick] y = If (flag) <then_branch = a () => (float[2] t) { [negate] t = Neg (x) },
                          else_branch = b () => (float[2] t) { [absolute] t = Abs (x) }>
}"""
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((20, 64), np.float32)


def dense_layer():
    model = onnx.parser.parse_model(onnx_text("g (float[N,64] x) => (float[N,64] y) { y = MatMul (x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(RANDOM.standard_normal((64, 64), np.float32), "w"))
    return model


def choose_samples(console, rows):
    np.savez(file := io.BytesIO(), x=rows)
    console.page.get_by_label("Judge it on").select_option("file")
    console.page.get_by_label("Samples", exact=True).set_input_files(
        {"name": "real.npz", "mimeType": "application/zip", "buffer": file.getvalue()}
    )


@pytest.mark.parametrize("key", [None, "the-admin-key"])
def test_a_quantization_is_judged_and_saved(request, console_of, key):
    server = request.getfixturevalue("start_server")(admin_key=key) if key else request.getfixturevalue("server")
    if key:
        server.http.headers["Authorization"] = f"Bearer {key}"
    server.publish("dense", (model := dense_layer()).SerializeToString(), keep_requests=10)
    console = console_of(server.url).open("models/dense/1/edit")
    if key:
        console.side.get_by_role("button", name="Enter the key").click()
        console.confirm("Use this key", Key=key)
    expect(console.box("y", "output")).to_be_visible()
    queue(console, "quantize")
    result = console.region("Dry run")
    if not key:
        server.outputs("dense", {"x": ROWS[:3].tolist()})
        console.page.get_by_label("Judge it on").select_option("recent")
        console.press("Dry run")
        expect(result).to_contain_text("Judged on 3 rows of recent requests")
    choose_samples(console, ROWS[:8])
    expect(result).to_be_empty()
    console.press("Dry run")
    expect(result).to_contain_text("Judged on 8 rows of real.npz")
    expect(result.locator(".good")).to_have_count(0)
    size, time = (
        result.get_by_role("row", name=name).get_by_role("cell").all_inner_texts() for name in ("Size", "Time")
    )
    error = result.get_by_role("definition").first.inner_text()

    console.press("Save")
    console.confirm("Save")
    expect(console.page.get_by_label("Version", exact=True)).to_have_value("2")
    expect(console.page.get_by_role("link", name="Try")).to_have_attribute("href", "#/models/dense/2/try")
    saved = onnx.load_from_string(server.http.get("/models/dense:2/file").content)
    before, after = (bare_session(each).run(None, {"x": ROWS[:8]})[0] for each in (model, saved))
    assert float(error) == pytest.approx(np.abs(after - before).max(), rel=0.01)
    assert size[1:3] == [f"{each.ByteSize() / 1024:.3g} KB" for each in (model, saved)]
    assert all(cell.endswith(" ms") for cell in time[1:3])


def test_a_batch_size_that_is_only_declared_free_leads_to_dynamic_batch(console, server):
    server.publish("baked", onnx_text(BAKED))
    console.open("models/baked/1/edit").box("x", "input").click()
    console.press("Set its shape")
    console.confirm("Queue", shapes='{"x": ["N", 4]}')
    choose_samples(console, ROWS[:1, :4])
    console.press("Dry run")
    result = console.region("Dry run")
    expect(result.locator(".badge")).to_have_text("fails at the new size")
    expect(result.get_by_role("row").nth(1)).to_have_text("Inputxfloat32 [1, 4]xfloat32 [N, 4]")
    console.press("Use dynamic_batch instead")
    expect(result.locator(".badge.good")).to_have_text("same answers")
    assert read_edit_file(console.saved_by("Export YAML"))["edits"] == [{"op": "dynamic_batch"}]


def test_a_read_only_server_allows_a_dry_run_of_a_rename_in_one_branch(start_server, console_of, tmp_path):
    (file := tmp_path / "branches.onnxtxt").write_text(onnx_text(BRANCHES))
    console = console_of(start_server(file, read_only=True).url).open("models/branches/1/edit")
    expect(console.box("pick")).to_be_visible()
    console.find("absolute")
    console.box("t", "output").click()
    console.press("Rename")
    console.confirm("Queue", New_name="u")
    expect(console.side.get_by_role("note")).to_contain_text("read-only")
    expect(console.side.get_by_role("button", name="Save")).to_be_disabled()
    console.press("Dry run")
    result = console.region("Dry run")
    expect(result).to_contain_text("made-up")
    expect(result.locator(".good")).to_have_count(0)
    expect(result).to_contain_text("absolute")
    expect(result).not_to_contain_text("negate")
    (edit,) = read_edit_file(console.saved_by("Export YAML"))["edits"]
    assert edit == {"op": "rename", "names": {"t": "u"}, "graph": "pick/else_branch"}
