import json
import re
import subprocess

import numpy as np
from playwright.sync_api import expect

from tests.support.models import bare_session
from tests.support.server import ORTSERVE, ROOT, clean_environment

IRIS = ROOT / "docs/examples/iris.onnxtxt"
FLOWER = [[5.9, 3.0, 5.1, 1.8]]


def test_from_an_empty_server_through_an_edit_to_a_rollback(start_server, console_of, tmp_path):
    server = start_server()
    console = console_of(server.url).open()
    page = console.page
    scores = np.log(bare_session(IRIS.read_text()).run(["probabilities"], {"X": np.float32(FLOWER)})[0])

    def live():
        return server.http.get("/models/iris").json()["aliases"]["live"]

    expect(page.get_by_text("Upload your first model")).to_be_visible()
    console.drop("iris.onnxtxt", IRIS.read_text())
    console.confirm("Upload")
    first = page.get_by_role("listitem", name="Version 1")
    expect(first).to_contain_text("Uploaded")
    described = server.http.get("/models/iris").json()
    expect(first).to_contain_text(described["batching"]["reason"])
    expect(first).to_contain_text((described["fallback_reason"] or described["devices"][0]).partition(";")[0])

    console.follow("Graph")
    console.box("Gemm_scores").click()
    expect(console.side).to_contain_text(re.compile(r"transB\s*1.*bias float32 \[3\] weight\[9\.85533, "))
    expect(console.box("X", "value").locator("text")).to_have_text("N\N{MULTIPLICATION SIGN}4")

    console.follow("Edit")
    console.box("Softmax_probabilities").click()
    console.press("Remove")
    console.confirm("Queue")
    console.box("probabilities", "output").click()
    console.press("Rename")
    console.confirm("Queue", New_name="logits")
    console.press("Dry run")
    expect(console.region("Dry run")).to_contain_text("answers differ")
    expect(console.box("Softmax_probabilities")).to_have_class(re.compile("removed"))
    expect(console.box("Gemm_scores")).to_have_class("box node changed")
    expect(console.box("logits", "output")).to_have_class(re.compile("added"))
    assert server.http.get("/models/iris").json()["versions"] == [1]
    exported = console.saved_by("Export YAML")
    console.press("Save")
    console.confirm("Save")
    expect(page.get_by_label("Version", exact=True)).to_have_value("2")
    console.follow("Versions")
    expect(page.get_by_role("listitem", name="Version 2")).to_contain_text("From iris:1 by remove_node, rename")
    assert live() == {"version": 1}
    command = [*ORTSERVE, "edit", IRIS, exported, "-o", tmp_path / "edited.onnx"]
    subprocess.run(command, env=clean_environment(), check=True)
    assert (tmp_path / "edited.onnx").read_bytes() == server.http.get("/models/iris:2/file").content

    console.follow("Version 2")
    console.follow("Try")
    inputs = page.get_by_label("Inputs")
    assert np.shape(json.loads(inputs.input_value())["X"]) == (1, 4)
    inputs.fill(json.dumps({"X": FLOWER}))
    console.press("Predict")
    logits = np.float32(json.loads(page.get_by_label("Outputs").text_content())["logits"])
    np.testing.assert_allclose(logits - logits.max(), scores - scores.max(), atol=1e-4)

    console.follow("Versions")
    console.press("Canary: version 2")
    expect(console.dialog.get_by_role("alert")).to_contain_text("would not answer the same requests")
    expect(console.dialog.get_by_role("button", name="Set the weight")).to_be_disabled()
    console.expect_refusals(409)
    console.confirm("Cancel")

    console.press("Promote: version 2")
    expect(console.dialog).to_contain_text("version 2 drops the output 'probabilities'")
    console.confirm("Cancel")
    assert live() == {"version": 1}
    console.press("Promote: version 2")
    console.confirm("Promote")
    expect(page.get_by_text("version 2 drops the output 'probabilities'").last).to_be_visible()
    expect(console.dialog).to_have_count(0)
    assert server.predict("iris", FLOWER).json()["version"] == 2

    console.press("Roll back: version 1")
    console.confirm("Roll back")
    console.press("Delete: version 2")
    assert server.predict("iris", FLOWER).json()["version"] == 1
    console.confirm("Delete")
    expect(page.get_by_role("listitem", name="Version 2")).to_have_count(0)

    console.press("Delete this model")
    console.confirm("Delete", name="iri")
    expect(console.dialog).to_contain_text("Type iris to delete it")
    console.confirm("Delete", name="iris")
    expect(page.get_by_text("Upload your first model")).to_be_visible()
    assert server.http.get("/models").json() == {"models": []}
