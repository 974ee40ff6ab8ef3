"""A rewrite is verified, or else refused."""

import onnx.parser
import pytest

from service.core.errors import Invalid
from service.graph.edits import steps
from tests.graph.edits.editing import draft_after, why_refused

HEADER = '<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>'
WEIGHT = f"float[64, 64] w = {{{', '.join(str(n % 7) for n in range(64 * 64))}}}"
STUMP = """ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
    nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
    target_ids = [0, 0], target_weights = [1.0, 2.0]>"""
# It answers only a length of 832, which no made-up input has.
PICKY = onnx.parser.parse_model(f"""{HEADER} g (float[N, L] x) => (float[N, 1] y) <int64[2] s = {{13, 64}}, {WEIGHT}> {{
    r = Reshape (x, s) i = Identity (r) m = MatMul (i, w) y = {STUMP} (m) }}""")
REWRITES = [
    {"op": "optimize"},
    {"op": "convert_opset", "opset": 21},
    {"op": "tensorize_trees"},
    {"op": "to_float16"},
    {"op": "quantize"},
]


def model_of(nodes, inputs="float[N, 2] x"):
    return onnx.parser.parse_model(f"{HEADER} g ({inputs}) => (float[N, 2] y) {{ {nodes} }}")


@pytest.mark.parametrize("edit", REWRITES, ids=lambda edit: edit["op"])
def test_a_rewrite_of_a_model_that_answers_nothing_is_refused_unless_allowed(edit):
    message = why_refused(PICKY, edit)
    assert all(words in message for words in ("cannot be verified", "samples", "allow_unverified"))
    assert "not verified" in " ".join(draft_after(PICKY, [edit | {"allow_unverified": True}]).warnings)


def test_a_tolerance_is_never_taken_on_trust():
    assert "`tolerance`" in why_refused(PICKY, {"op": "quantize", "tolerance": 1, "allow_unverified": True})


def test_a_rewrite_that_changes_nothing_needs_no_verifying():
    assert "not verified" not in " ".join(draft_after(PICKY, [{"op": "convert_opset", "opset": 18}]).warnings)


def test_answers_that_are_all_nan_verify_nothing():
    model = model_of("a = Abs (x) n = Neg (a) i = Identity (n) y = Sqrt (i)")
    assert "NaN or empty" in why_refused(model, {"op": "optimize"})


@pytest.mark.parametrize(
    "drawing",
    [
        "n = RandomNormalLike (i)",
        "p = Sigmoid (i) n = Bernoulli (p)",
        "half = Constant <value = float {0.5}> () on = Constant <value = bool {1}> () n = Dropout (i, half, on)",
    ],
)
def test_a_random_model_is_verified_on_the_same_numbers(drawing, monkeypatch):
    model = model_of(f"i = Identity (x) {drawing} [join] y = Add (x, n)")
    draft = draft_after(model, [{"op": "optimize"}, {"op": "convert_opset", "opset": 21}])
    assert not draft.warnings
    assert all(attribute.name != "seed" for node in draft.export().graph.node for attribute in node.attribute)

    monkeypatch.setattr(steps, "_rewrite", lambda draft, _: setattr(draft.names.node("join"), "op_type", "Sub"))
    with pytest.raises(Invalid, match="moves the output 'y'"):
        draft_after(model, [{"op": "optimize"}])


def test_a_batch_that_is_only_declared_free_and_cannot_be_freed_is_refused():
    model = model_of("s = Constant <value = int64[2] {1, 2}> () r = Reshape (x, s) y = RandomNormalLike (r)")
    assert "random" in why_refused(model, {"op": "dynamic_batch"})


def test_a_batch_is_not_made_dynamic_through_a_branch_that_was_never_run():
    model = model_of(
        """n = Shape <start = 1> (x) size = Constant <value = int64[1] {1000}> () long = Equal (n, size)
        y = If (long) <else_branch = e () => (float[1, L] a) { a = Neg (x) }, then_branch = t () => (float[1, L] b) {
            s = Constant <value = int64[2] {1, 1000}> () b = Reshape (x, s) }>""",
        "float[1, L] x",
    )
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert "could not be run" in why_refused(model, {"op": "dynamic_batch"})
    assert "not verified" in " ".join(draft_after(model, [{"op": "dynamic_batch", "allow_unverified": True}]).warnings)
