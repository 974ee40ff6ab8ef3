"""Uploads and saves: what is said before traffic moves, and that each makes one version."""

import json
import re

import numpy as np
from playwright.sync_api import expect

from service.core.assets import STANDARD_NAMES
from tests.admin.console.test_edit import queue
from tests.graph.edits.rewriting import weighted
from tests.graph.edits.test_default_tolerance import MARGIN, NEAR_TWINS
from tests.support import text
from tests.support.models import adding, onnx_text

RENAMED = onnx_text("g (float[N] features) => (float[N] y) { y = Neg (features) }")


def state(server, name):
    described = server.http.get(f"/models/{name}").json()
    return described["versions"], described["aliases"]["live"]["version"]


def test_an_upload_says_what_it_breaks_moves_and_deletes_before_it_does(console, server):
    server.publish("careful", adding(1), keep_versions=1)
    uploads = []
    console.page.on("request", lambda request: "/models/careful?" in request.url and uploads.append(request))
    expect(console.open("models/careful").page.get_by_role("heading", name="careful")).to_be_visible()

    console.drop("other.onnxtxt", RENAMED)
    expect(console.dialog.get_by_label("Model name")).to_have_value("other")
    console.confirm("Add it to careful instead")
    console.dialog.get_by_role("checkbox").check()
    expect(console.dialog).to_contain_text("deletes version 1 for good")
    console.confirm("Upload")
    expect(console.dialog).to_contain_text("version 2 drops the input 'x'")
    assert state(server, "careful") == ([1, 2], 1)
    console.confirm("Keep it without traffic")
    expect(console.notices).to_contain_text("Requests still go to version 1")

    console.drop("careful.onnxtxt", RENAMED)
    console.dialog.get_by_role("checkbox").check()
    expect(console.dialog).to_contain_text("deletes versions 1, 2 for good")
    console.confirm("Upload")
    expect(console.dialog).to_contain_text("would only move the traffic")
    assert state(server, "careful") == ([1, 2], 1)
    console.confirm("Make it live anyway")
    expect(console.notices).to_contain_text("It is live now, instead of version 1")
    assert (state(server, "careful"), len(uploads)) == (([2], 2), 2)

    console.drop("careful.onnxtxt", RENAMED.replace("Neg", "Abs"))
    console.dialog.get_by_role("checkbox").check()
    console.confirm("Upload")
    expect(console.notices).to_contain_text("version 3 is ready. It is live now")
    assert (state(server, "careful"), server.outputs("careful", [-2])) == (([3], 3), {"y": [2]})


def test_a_save_makes_one_version_despite_double_clicks_and_lost_replies(console, server):
    server.publish("once", adding(1))
    console.open("models/once/1/edit").box("y", "output").click()
    console.press("Rename")
    console.confirm("Queue", New_name="z")
    console.page.get_by_role("button", name="Save", exact=True).dblclick()
    console.dialog.get_by_role("checkbox").check()
    with console.losing_replies("**/edit"):
        console.dialog.get_by_role("button", name="Save").dblclick()
        expect(console.dialog.get_by_role("alert")).to_contain_text("may or may not be done")
    console.page.reload()
    console.press("Save")
    console.dialog.get_by_role("checkbox").check()
    console.confirm("Save")
    expect(console.dialog).to_contain_text("version 2 drops the output 'y'")
    assert state(server, "once") == ([1, 2], 1)
    with console.losing_replies("**/aliases/live", times=1):
        console.confirm("Make it live anyway")
        expect(console.notices).to_contain_text("It is live now")
    assert state(server, "once") == ([1, 2], 2)

    console.follow("Versions")
    console.press("Roll back: version 1")
    with console.losing_replies("**/aliases/live"):
        console.confirm("Roll back")
        expect(console.dialog.get_by_role("alert")).to_contain_text("may or may not be done")
    console.confirm("Close")
    expect(console.page.get_by_role("button", name="Promote: version 2")).to_be_visible()


def test_an_error_past_the_default_tolerance_is_shown_before_the_version_gets_traffic(console, server):
    server.publish("rough", weighted(MARGIN, w=NEAR_TWINS["to_float16"]).SerializeToString())
    queue(console.open("models/rough/1/edit"), "to_float16")
    console.press("Save")
    console.dialog.get_by_role("checkbox").check()
    console.confirm("Save")
    expect(console.dialog.get_by_role("alert")).to_contain_text("past the default tolerance")
    assert state(server, "rough") == ([1, 2], 1)
    console.expect_refusals(422)


def test_what_others_do_meanwhile_is_said_before_it_is_overruled(console, server):
    console.open().drop("raced.onnxtxt", adding(3))
    expect(console.dialog).to_contain_text("A new model")
    server.publish("raced", adding(1))
    server.http.post("/v2/repository/models/raced/unload").raise_for_status()
    console.confirm("Upload")
    expect(console.dialog).to_contain_text(re.compile(r"This model exists.*is unloaded.*Nothing was sent"))
    assert state(server, "raced") == ([1], 1)

    console.dialog.get_by_role("checkbox").check()
    with console.holding("**/models/raced?*"):
        with console.page.expect_request("**/models/raced?*"):
            console.confirm("Upload")
        server.publish("raced", adding(2))
    expect(console.dialog).to_contain_text("live has been moved from version 1 to version 2")
    assert state(server, "raced") == ([1, 2, 3], 2)


def test_slow_work_is_awaited_and_only_a_server_that_hangs_is_given_up(console, server):
    page = console.page
    page.clock.install()
    expect(console.open().page.get_by_role("heading", name="Models")).to_be_visible()
    console.drop("slow.onnxtxt", adding(1))
    page.route("**/models/slow?*", lambda route: None)
    with page.expect_request("**/models/slow?*"):
        console.confirm("Upload")
    for _ in range(3):
        with page.expect_request_finished(lambda request: request.url.endswith("/healthz")):
            page.clock.fast_forward("05:00")
        page.evaluate("fetch('/readyz')")
    expect(console.dialog.get_by_role("button", name="Upload")).to_be_disabled()
    page.route("**/healthz", lambda route: None)
    with page.expect_request("**/healthz"):
        page.clock.fast_forward("05:00")
    page.clock.fast_forward("05:00")
    expect(console.dialog.get_by_role("alert")).to_contain_text("The server has stopped answering")


def test_a_failures_notice_stays_and_back_closes_a_dialog(console, server):
    expect(console.open().page.get_by_role("heading", name="Models")).to_be_visible()
    with console.cut_off():
        console.drop("first.onnxtxt", adding(1))
        expect(console.notices).to_contain_text("Failed: Upload first.onnxtxt")
    console.drop("second.onnxtxt", adding(1))
    console.confirm("Upload")
    expect(console.notices).to_contain_text(re.compile(r"Failed: Upload first\.onnxtxt.*second version 1 is ready"))
    console.press("Delete this model")
    expect(console.dialog).to_be_visible()
    console.page.go_back()
    expect(console.dialog).to_have_count(0)


def test_a_folder_is_uploaded_with_its_tokenizer_and_nothing_else(console, server, tmp_path):
    assets = text.sentence_files("Normalize")
    others = {"onnx/model.onnx": text.model(), "onnx/a.onnx": b"", "model.safetensors": b"", "vocab.txt": b""}
    for path, content in (assets | others).items():
        (file := tmp_path / "my encoder" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    expect(console.open().page.get_by_role("heading", name="Models")).to_be_visible()
    console.drop_folder(tmp_path / "my encoder")
    expect(console.dialog).to_contain_text("3 other files will not be sent")
    console.confirm("Upload")
    expect(console.page.get_by_role("heading", name="my-encoder")).to_be_visible()
    assert server.http.get("/models/my-encoder").json()["assets"].keys() == assets.keys()
    reply = server.http.post("/predict", json={"model": "my-encoder", "text": ["hello world"]}).json()
    np.testing.assert_allclose(*reply["outputs"].values(), text.unit_means(["hello world"]), atol=1e-5)

    console.drop("model.onnx", "")
    with console.page.expect_file_chooser() as chooser:
        console.confirm("Choose its folder")
    chooser.value.set_files(tmp_path / "my encoder")
    console.confirm("Upload")
    expect(console.notices).to_contain_text("my-encoder already has these files, as version 1")


def test_the_page_sends_each_asset_that_the_server_reads(console):
    names = [name.replace("*", "bert") for name in STANDARD_NAMES]
    parts = console.open().page.evaluate(
        """async (names) => {
            const { partsOf } = await import("/console/model_files.js");
            const files = names.map((path) => ({ path, file: new File([], path) }));
            return Object.fromEntries(partsOf(files[0], files, "folder").map(({ name, part }) => [name, part]));
        }""",
        ["m.onnx", "m.onnx_data", "other.onnx", "other.onnx_data", "vocab.json", "pytorch_model.bin", *names],
    )
    assert parts == {"m.onnx": "model", "m.onnx_data": "data"} | dict.fromkeys(names, "assets")
