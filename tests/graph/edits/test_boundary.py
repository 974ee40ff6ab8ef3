import numpy as np
import onnx
import pytest

from service.graph.draft.view import view
from tests.graph.edits.editing import answers, draft_after, edited, why_refused
from tests.support.models import parse
from tests.support.networks import BODIES

A, B = np.float32([[1, 2]]), np.float32([[10, 40]])
PAIR = parse("""g (float[1,2] a, float[1,2] b) => (float[1,2] y) <float k = {3}> {
    scaled = Mul (a, k) gap = Sub (b, scaled) y = Neg (gap) }""")


def shapes_after(model, shapes):
    graph = view(draft_after(model, [{"op": "set_input_shapes", "shapes": shapes}]))
    return {value["name"]: value["shape"] for value in graph["values"] if not value["initializer"]}


@pytest.mark.parametrize("shapes", [[["N", 2], ["N", 2]], {"b": ["N", 2], "a": ["N", 2]}])
def test_shapes_by_position_or_name_reach_the_outputs(shapes):
    assert shapes_after(PAIR, shapes) == {name: ["N", 2] for name in ("a", "b", "scaled", "gap", "y")}
    result = edited(PAIR, {"op": "set_input_shapes", "shapes": shapes})
    assert answers(result, a=A.repeat(3, 0), b=B.repeat(3, 0)) == {"y": [[-7, -34]] * 3}


def test_fewer_shapes_leave_the_other_inputs_alone():
    found = shapes_after(PAIR, [[None, 2]])
    assert (found["a"], found["b"], found["y"]) == ([None, 2], [1, 2], [None, 2])


@pytest.mark.parametrize("shape", [[], [5], ["N", None, 3], [1, 2, 3, 4, 5]])
def test_an_input_without_a_shape_takes_any_rank(shape):
    model = parse("g (float[] x) => (float[] y) { y = Neg (x) }")
    assert shapes_after(model, [shape]) == {"x": shape, "y": shape}


@pytest.mark.parametrize(
    ("shapes", "words"),
    [([[1], [1], [1]], "3 shapes"), ({"c": [1]}, "no input 'c'"), ({"a": [-2]}, "dimension"), ([1, 2], "dimension")],
)
def test_wrong_shapes(shapes, words):
    assert words in why_refused(PAIR, {"op": "set_input_shapes", "shapes": shapes})


def test_two_values_may_swap_names():
    assert answers(edited(PAIR, {"op": "rename", "names": {"a": "b", "b": "a"}}), b=A, a=B) == {"y": [[-7, -34]]}


def test_a_rename_reaches_what_bodies_capture():
    result = edited(parse(BODIES), {"op": "rename", "names": {"x": "pixels", "k": "offset", "y": "out"}})
    assert answers(result, pixels=np.float32([1, 2]), flag=np.array(False))["out"] == [-8, -16]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"x": "h"}, "exists already"),
        ({"h": "inner"}, "exists already"),
        ({"x": "q", "h": "q"}, "'q'"),
        ({"X": "q"}, "'x'"),
    ],
)
def test_wrong_renames(names, words):
    assert words in why_refused(parse(BODIES), {"op": "rename", "names": names})


def test_a_rename_can_choose_one_of_the_bodies_that_share_a_name():
    model = parse("""g (bool flag, float[2] x) => (float[2] y) {
        [pick] y = If (flag) <then_branch = a () => (float[2] t) { t = Neg (x) },
                              else_branch = b () => (float[2] t) { t = Abs (x) }>
    }""")

    def names_after(**fields):
        result = edited(model, {"op": "rename", "names": {"t": "u"}, **fields})
        return {body.name: body.g.output[0].name for body in result.graph.node[0].attribute}

    assert names_after(graph="pick/else_branch") == {"then_branch": "t", "else_branch": "u"}
    assert names_after() == {"then_branch": "u", "else_branch": "u"}
    assert "set `graph`" in draft_after(model, [{"op": "rename", "names": {"t": "u"}}]).warnings[0]
    one, again = ({"op": "rename", "names": {"t": new}, "graph": "pick/else_branch"} for new in "uv")
    assert "'pick/then_branch'" in why_refused(model, one, again)


def test_set_outputs_drops_what_is_not_needed():
    result = edited(PAIR, {"op": "set_outputs", "outputs": ["scaled"]})
    assert [node.op_type for node in result.graph.node] == ["Mul"]
    assert answers(result, a=A) == {"scaled": [[3, 6]]}


def test_set_outputs_keeps_what_a_body_needs():
    result = edited(parse(BODIES), {"op": "set_outputs", "outputs": ["z"]})
    assert [node.op_type for node in result.graph.node] == ["Add", "Loop"]
    assert answers(result, x=np.float32([1, 2])) == {"z": [7, 14]}
    assert "inside the body 'choose/then_branch'" in why_refused(
        parse(BODIES), {"op": "set_outputs", "outputs": ["inner"]}
    )


def test_extract():
    result = edited(PAIR, {"op": "extract", "inputs": ["scaled", "b"], "outputs": ["gap"]})
    assert answers(result, scaled=A, b=B) == {"gap": [[9, 38]]}
    assert not result.graph.initializer
    assert "also need the inputs 'b'" in why_refused(PAIR, {"op": "extract", "inputs": ["scaled"], "outputs": ["y"]})


def test_metadata_and_functions_are_kept():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1], producer_name: "maker", doc_string: "about",
         model_version: 7, metadata_props: ["labels" : "cat,dog"]>
        g (float[N] x) => (float[N] y) { y = local.Scale <by = 3.0> (x) }
        <domain: "local", opset_import: ["" : 21]>
        Scale <by> (v) => (w) { k = Constant <value_float: float = @by> () w = Mul (v, k) }""")
    model.graph.node[0].doc_string, model.graph.input[0].doc_string = "the node", "the input"
    result = edited(model, {"op": "rename", "names": {"x": "z"}})
    assert answers(result, z=np.float32([2])) == {"y": [6]}
    for field in ("producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(result, field) == getattr(model, field)
    assert [function.name for function in result.functions] == ["Scale"]
    assert (result.graph.node[0].doc_string, result.graph.input[0].doc_string) == ("the node", "the input")


def test_maps_survive_and_can_be_cut_off():
    model = parse("""g (float[N,2] x) => (seq(map(int64, float)) y) {
        scores = Softmax (x) y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (scores) }""")
    x = np.float32([[1, 1]])
    assert answers(edited(model, {"op": "rename", "names": {"y": "p"}}), x=x) == {"p": [{4: 0.5, 7: 0.5}]}
    assert answers(edited(model, {"op": "remove_node", "node": "ZipMap_y", "bypass": True}), x=x) == {"y": [[0.5, 0.5]]}


def test_a_graph_that_cannot_be_read_is_refused():
    model = parse(
        'g (float[N,1] x) => (seq(map(string, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_strings = ["a"]> (x) }'
    )
    model.graph.node[0].attribute[0].strings[0] = "café".encode("latin-1")
    assert "utf-8" in why_refused(model)
