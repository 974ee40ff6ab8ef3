import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.support.models import adding, onnx_text
from tests.support.pipelines import PORTS, chain, python_model
from tests.support.triton import write


def choose(console, *files):
    with console.page.expect_file_chooser() as chooser:
        console.press("Upload a model")
    chooser.value.set_files(files)


def test_an_upload_takes_weights_and_samples_and_shows_its_progress(console, server, tmp_path):
    weights = np.random.default_rng(0).random((64, 64), np.float32)
    model = onnx.parser.parse_model(onnx_text("g (float[N,64] x) => (float[N,64] y) { y = MatMul (x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "my net.ONNX", "protobuf", save_as_external_data=True, location="w.bin")
    np.savez(tmp_path / "real.npz", x=np.ones((2, 64), np.float32))
    choose(console.open(), *(tmp_path / name for name in ("w.bin", "my net.ONNX", "real.npz")))
    console.confirm("Upload")
    expect(console.dialog.get_by_role("progressbar")).to_be_visible()
    expect(console.page.get_by_role("heading", name="my-net")).to_be_visible()
    np.testing.assert_allclose(server.outputs("my-net", [[1] * 64])["y"][0], weights.sum(0), rtol=1e-5)


def test_a_refused_upload_shows_the_servers_own_message(console, server):
    console.open().drop("notes.onnx", "this is not a model")
    console.confirm("Upload")
    message = console.dialog.get_by_role("alert").text_content()
    assert message == server.upload("notes", "this is not a model").json()["error"].partition(" (with curl")[0]
    console.expect_refusals(422)


@pytest.fixture(scope="module")
def three_versions(server):
    for version in (1, 2, 3):
        server.publish("raced", adding(version), activate=False)


@pytest.fixture
def raced(console, server, three_versions):
    server.http.put("/models/raced/aliases/live", json={"version": 1}).raise_for_status()
    return console.open("models/raced")


def test_a_canary_can_grow_past_half(raced, server):
    for percent in ("60", "80"):
        raced.press("Canary: version 2")
        expect(raced.dialog).to_contain_text("Version 1 answers the rest")
        raced.confirm("Set the weight", Percent=percent)
        expect(raced.page.get_by_role("listitem", name="Version 2")).to_contain_text(f"live {percent}%")
    weights = server.http.get("/models/raced").json()["aliases"]["live"]["weights"]
    assert weights == pytest.approx({"1": weights["2"] / 4, "2": weights["2"]})


def test_a_change_whose_dialog_was_closed_still_shows_its_outcome(raced, server):
    def promote_and_close(version):
        raced.press(f"Promote: version {version}")
        raced.confirm("Promote")
        raced.confirm("Close")

    with raced.holding("**/aliases/live"):
        promote_and_close(2)
    expect(raced.page.get_by_role("button", name="Roll back: version 1")).to_be_visible()
    with raced.holding("**/aliases/live"):
        promote_and_close(3)
        server.http.put("/models/raced/aliases/live", json={"version": 1}).raise_for_status()
    expect(raced.page.locator("#notices")).to_contain_text("Failed: Promote to version 3")
    raced.expect_refusals(412)


def test_an_alias_in_use_says_what_it_would_move_and_dots_are_no_name(raced):
    raced.press("Alias: version 2")
    raced.confirm("Set the alias", Alias="..")
    expect(raced.dialog.locator("input:invalid")).to_be_visible()
    raced.dialog.get_by_label("Alias").fill("live")
    expect(raced.dialog).to_contain_text("will go to version 2, instead of version 1")


def test_a_lost_server_can_be_tried_again(raced):
    expect(raced.open("live").region("raced")).to_be_visible()
    with raced.cut_off():
        raced.follow("raced")
        expect(raced.page.get_by_role("button", name="Try again")).to_be_visible()
    raced.press("Try again")
    expect(raced.page.get_by_role("listitem", name="Version 3")).to_be_visible()


def test_a_proxys_refusal_is_not_taken_for_the_servers(console):
    console.page.route("**/models", lambda route: route.fulfill(status=502, json={"message": "no upstream"}))
    expect(console.open().page.get_by_role("alert")).to_contain_text("A proxy answered 502")
    console.expect_refusals(502)


def test_a_promotion_is_refused_if_the_model_changed_since_it_was_shown(console, server, raced):
    raced.press("Promote: version 2")
    server.http.put("/models/raced/aliases/live", json={"version": 3}).raise_for_status()
    console.confirm("Promote")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Close this to see")
    assert server.outputs("raced", [0]) == {"y": [3]}
    console.confirm("Cancel")
    expect(console.page.get_by_role("button", name="Roll back: version 2")).to_be_visible()
    console.expect_refusals(412)


def test_an_alias_is_set_and_deleted(console, server):
    server.publish("named", adding(1))
    console.open("models/named").press("Alias: version 1")
    console.confirm("Set the alias", Alias="staging")
    console.press("Delete: alias staging")
    assert server.outputs("named:staging", [0]) == {"y": [1]}
    console.confirm("Delete")
    expect(console.dialog).to_have_count(0)
    assert server.predict("named:staging", [0]).status_code == 404


def test_an_ensemble_shows_its_steps_and_can_be_tried(console_of, start_server, tmp_path):
    files = python_model("shift", "x * 0 + 1234.5") | chain("pipeline", "shift", ports=PORTS)
    console = console_of(start_server(triton_repository=write(tmp_path / "repository", files)).url)
    expect(console.open().page.get_by_role("row", name="pipeline")).to_contain_text("ensembleSteps: shift")
    console.follow("pipeline")
    expect(console.page.get_by_label("Views of the model").get_by_role("link")).to_have_text(["Versions", "Try"])
    expect(console.page.get_by_text("From the Triton repository (ensemble)")).to_be_visible()
    console.page.get_by_role("listitem").get_by_role("link", name="shift").click()
    expect(console.page.get_by_text("From the Triton repository (python)")).to_be_visible()
    expect(console.page.get_by_role("button", name="Delete this model")).to_be_disabled()
    expect(console.page.get_by_role("note")).to_contain_text("Triton repository")
    console.open("models/pipeline/1")
    console.press("Predict")
    expect(console.page.get_by_role("region", name="Result")).to_contain_text("1234.5")
