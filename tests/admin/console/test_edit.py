import re
from typing import get_args

import pytest
from playwright.sync_api import expect

from service.cli.editing.edit_file import read_edit_file
from service.schemas.edits import Edit
from tests.support.models import onnx_text

SCALED = onnx_text("g (float[N,2] x) => (float[N,2] y) <float[2] w = {1, 2}> { [scale] y = Mul (x, w) }")


@pytest.fixture(scope="module")
def scaled(server):
    server.publish("scaled", SCALED)


@pytest.fixture
def editor(console, scaled):
    expect(console.open("models/scaled/1/edit").box("scale")).to_be_visible()
    return console


def queue(console, op, **fields):
    console.page.get_by_label("Edit to add").select_option(op)
    console.press("Add")
    for name, text in fields.items():
        console.dialog.get_by_label(name, exact=True).fill(text)
    console.confirm("Queue")


def test_there_is_a_form_for_every_edit_and_it_has_the_required_fields(editor):
    forms = editor.page.evaluate(
        """async () => Object.entries((await import("/console/edit_forms.js")).EDITS)
            .map(([op, [, fields]]) => [op, Object.keys(fields)])"""
    )
    kinds = {get_args(kind.model_fields["op"].annotation)[0]: kind.model_fields for kind in get_args(Edit)}
    assert dict(forms).keys() == kinds.keys()
    for op, names in forms:
        assert {name for name, field in kinds[op].items() if field.is_required()} <= {"op", *names} <= kinds[op].keys()


def test_a_dry_run_draws_what_a_fragment_adds_and_a_weight_changes(editor):
    editor.find("w")
    editor.press("Replace the weight")
    editor.confirm("Queue", value="[3, 4]")
    queue(editor, "apply_fragment", fragment="[soft] p = Softmax (y)")
    editor.press("Dry run")
    expect(editor.box("soft")).to_have_class(re.compile("added"))
    expect(editor.box("scale")).to_have_class(re.compile("changed"))
    expect(editor.box("y", "output")).to_have_class(re.compile("removed"))
    editor.press("Fit the graph")
    editor.press("Zoom out")
    editor.page.evaluate("new Promise(requestAnimationFrame)")
    width = editor.box("scale").bounding_box()["width"]
    editor.press("Drop edit 1")
    expect(editor.box("soft")).to_have_count(0)
    expect(editor.region("Dry run")).to_be_empty()
    # The drawing was laid out again, and the user's view of it stayed.
    assert editor.box("scale").bounding_box()["width"] == pytest.approx(width, abs=1)
    editor.press("Undo")
    expect(editor.page.get_by_role("list", name="Queued edits")).to_contain_text("Softmax")


def test_a_refusal_is_the_servers_own_and_the_queue_outlives_it_and_a_reload(editor, server):
    queue(editor, "optimize")
    queue(editor, "remove_node", node="scael")
    editor.press("Dry run")
    edits = [{"op": "optimize"}, {"op": "remove_node", "node": "scael"}]
    expect(editor.side.get_by_role("alert")).to_have_text(server.edit("scaled:1", *edits).json()["error"])
    editor.page.reload()
    assert read_edit_file(editor.saved_by("Export YAML")) == {"edits": edits}
    editor.expect_refusals(422)


def test_the_export_keeps_numbers_and_text_as_they_were_typed(editor):
    fragment, name = "a = Neg (y)\n\n  # b: c\nb = Abs (a)\n", "no: #1 é\x85\u2028'\""
    queue(editor, "set_initializer", name=name, value="[1.0, 9007199254740993, 1e-7]")
    queue(editor, "apply_fragment", fragment=fragment)
    queue(editor, "set_outputs", outputs="\n007\nnull\n\n")
    editor.press("Move up edit 2")
    weight, outputs, attached = read_edit_file(editor.saved_by("Export YAML"))["edits"]
    assert (weight["name"], repr(weight["value"])) == (name, "[1.0, 9007199254740993, 1e-07]")
    assert (attached["fragment"], outputs["outputs"]) == (fragment, ["007", "null"])


def test_what_is_offered_follows_the_edits_that_are_queued(editor):
    editor.box("y", "output").click()
    editor.press("Rename")
    editor.confirm("Queue", New_name="out")
    for name in ("x", "w"):
        editor.find(name)
        expect(editor.region("Selection").locator("code")).to_have_text(name)
        editor.press("Add to the outputs")
        editor.confirm("Queue")
    assert read_edit_file(editor.saved_by("Export YAML"))["edits"][-1]["outputs"] == ["out", "x", "w"]
    editor.follow("Versions")
    editor.follow("3 queued edits")


def test_a_form_wants_its_required_fields_and_real_numbers(editor):
    queue(editor, "remove_node")
    expect(editor.dialog.locator("input:invalid")).to_be_focused()
    editor.confirm("Cancel")
    queue(editor, "to_float16", tolerance="0,5")
    expect(editor.dialog.get_by_role("alert")).to_contain_text("not a number")
    editor.confirm("Queue", tolerance=".5")
    assert read_edit_file(editor.saved_by("Export YAML"))["edits"] == [{"op": "to_float16", "tolerance": 0.5}]


def test_a_queue_that_the_browser_cannot_keep_says_so(editor):
    editor.page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full') } }")
    queue(editor, "optimize")
    expect(editor.page.locator("#notices")).to_contain_text("too large for the browser")
    editor.follow("Versions")
    editor.follow("1 queued edit")


def test_edits_work_without_the_graph(console, scaled):
    console.page.route("**/graph", lambda route: route.fulfill(status=413, json={"error": "too large", "code": "c"}))
    queue(console.open("models/scaled/1/edit"), "optimize")
    console.press("Dry run")
    expect(console.region("Dry run")).to_contain_text("same answers")
    console.press("Drop edit 0")
    console.expect_refusals(413)
