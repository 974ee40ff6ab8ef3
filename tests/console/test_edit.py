import re
from typing import get_args

import pytest
from playwright.sync_api import expect

from service.cli.edit_file import read_edit_file
from service.edits import Edit
from tests.support.models import onnx_text

SCALED = onnx_text("g (float[N,2] x) => (float[N,2] y) <float[2] w = {1, 2}> { [scale] y = Mul (x, w) }")


@pytest.fixture
def editor(console, server):
    server.upload("scaled", SCALED)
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
    editor.press("Drop edit 1")
    expect(editor.box("soft")).to_have_count(0)
    expect(editor.region("Dry run")).to_be_empty()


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
