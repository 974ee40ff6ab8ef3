import pytest

from tests.graph.trace.running import SUMMING, WITH_MAPS, compare, lstm, refusal_of
from tests.support.models import onnx_text
from tests.support.networks import BODIES, old_digits_network

CHAIN = """g (float[N, 2] x) => (float[N, 2] y, float[N, 2] other) <float[2] k = {1, 2}, float m = {5}> {
    [first] a = Abs (x)  [scale] b = Mul (a, k)  [last] y = Neg (b)
    [side] s = Add (a, m)  [flatten] other = Sub (s, s) }"""


def chain(**changes):
    text = CHAIN
    for old, new in changes.values():
        text = text.replace(old, new)
    return onnx_text(text)


def test_the_first_node_that_diverges_is_named():
    reply = compare(chain(), chain(k=("{1, 2}", "{1, 3}")), inputs=[[1, -10]])
    assert not reply["ok"]
    assert reply["outputs"] == {
        "y": {"max_abs_diff": 10, "mismatches": 1, "elements": 2, "reason": None},
        "other": {"max_abs_diff": 0, "mismatches": 0, "elements": 2, "reason": None},
    }
    first = reply["first_divergence"]
    assert [first[key] for key in ("node", "op_type", "output", "position", "a", "b")] == [
        "scale",
        "Mul",
        "b",
        [0, 1],
        20,
        30,
    ]


def test_a_difference_that_reaches_no_output_is_not_blamed():
    swapped = ("(float[N, 2] y, float[N, 2] other)", "(float[N, 2] other, float[N, 2] y)")
    harmless = {"m": ("{5}", "{6}"), "order": swapped}
    assert compare(chain(), chain(**harmless))["first_divergence"] is None
    reply = compare(chain(order=swapped), chain(k=("{1, 2}", "{1, 3}"), **harmless))
    assert reply["first_divergence"]["node"] == "scale"


def test_tolerances_can_be_set():
    close = chain(k=("{1, 2}", "{1, 2.01}"))
    assert [compare(chain(), close, **given)["ok"] for given in ({}, {"rtol": 0.01}, {"atol": 1})] == [
        False,
        True,
        True,
    ]


def test_renamed_ports_pair_by_position_and_renamed_values_by_their_node():
    renamed = {"x": ("x)", "pixels)"), "y": (" y", " result"), "b": (" b =", " c ="), "use": ("(b)", "(c)")}
    reply = compare(chain(), chain(**renamed))
    assert reply["ok"]
    assert ["'pixels'" in reply["warnings"][0], "'result'" in reply["warnings"][1]] == [True, True]
    assert compare(chain(), chain(k=("{1, 2}", "{1, 3}"), **renamed))["first_divergence"]["node"] == "scale"


def test_a_lost_output_is_a_difference_and_a_new_one_is_not():
    fewer = chain(other=(", float[N, 2] other", ""))
    lost, gained = compare(chain(), fewer), compare(fewer, chain())
    assert (lost["ok"], lost["outputs"]["other"]["reason"]) == (False, "`b` has no such output")
    assert (gained["ok"], gained["warnings"]) == (True, ["only `b` has the outputs 'other'"])


def test_another_shape_is_a_difference():
    a, b = (
        onnx_text(f"g (float[2, 3] x) => (float[?, ?] y) {{ [n] y = {op} (x) }}") for op in ("Identity", "Transpose")
    )
    first = compare(a, b)["first_divergence"]
    assert (first["node"], first["reason"], first["position"]) == ("n", "the shapes are [2, 3] and [3, 2]", None)


def test_generated_inputs_fit_both_sides_and_given_ones_that_do_not_are_refused():
    fixed = chain(rows=("N, 2", "5, 2"))
    assert compare(chain(), fixed)["outputs"]["y"]["elements"] == 10
    assert "do not fit `b`" in refusal_of("invalid_shape", compare, chain(), fixed, inputs=[[1, 2]])


@pytest.mark.parametrize("model", [old_digits_network(), lstm(), onnx_text(BODIES)], ids=["digits", "lstm", "bodies"])
def test_onnxruntime_agrees_with_the_reference_evaluator(model):
    reply = compare(model, model, "reference")
    assert (reply["ok"], reply["b"]["device"]) == (True, "reference")
    assert all(each["elements"] for each in reply["outputs"].values())


def test_what_the_reference_evaluator_lacks_is_said():
    assert "reference evaluator" in refusal_of("invalid_model", compare, WITH_MAPS, WITH_MAPS, "reference")


def test_each_side_carries_its_own_state_and_the_turn_is_named():
    leaky = SUMMING.replace("Add (x, sum)", "Sum (x, sum, sum)")
    reply = compare(SUMMING, leaky, state={"sum": "next"}, turns=[[1, 1]] * 3)
    assert (reply["first_divergence"]["turn"], reply["first_divergence"]["node"]) == (1, "add")
    assert reply["outputs"]["y"] == {"max_abs_diff": 4, "mismatches": 4, "elements": 6, "reason": None}


def test_a_gpu_agrees_with_the_cpu(gpu):
    reply = compare(old_digits_network(), old_digits_network(), gpu.label)
    assert (reply["ok"], reply["b"]["device"], reply["rtol"]) == (True, gpu.label, 1e-3)


def test_values_that_only_share_a_number_are_not_paired():
    a = onnx_text("g (float[2] x) => (float[2] y) { v1 = Tanh (x) [last] y = Neg (v1) }")
    b = onnx_text("g (float[2] x) => (float[2] y) { v1 = Identity (x) v2 = Tanh (v1) y = Abs (v2) }")
    assert compare(a, b, inputs=[1, 2])["first_divergence"]["node"] == "last"


def test_integers_are_not_the_same_as_floats():
    a, b = (
        onnx_text(f"g (float[1] x) => ({t}[1] y) {{ y = Cast <to = {n}> (x) }}")
        for t, n in (("float", 1), ("int64", 7))
    )
    assert compare(a, b, inputs=[1])["outputs"]["y"]["reason"] == "the dtypes are float32 and int64"


def test_an_input_that_only_b_has_can_be_given():
    a = onnx_text("g (float[1] x) => (float[1] y) { y = Identity (x) }")
    b = onnx_text("g (float[1] x, float[1] k) => (float[1] y) { y = Add (x, k) }")
    assert [compare(a, b, inputs={"x": [1], "k": [k]})["ok"] for k in (0, 1)] == [True, False]


def test_sizes_that_only_one_side_takes_are_said_to_be_untried():
    baked = "g (float[{},4] x) => (float[1,2,2] y) <int64[3] to = {{1, 2, 2}}> {{ y = Reshape (x, to) }}"
    fixed, free = (onnx_text(baked.format(rows)) for rows in (1, "N"))
    assert compare(free, fixed)["warnings"] == ["only `a` takes other sizes of 'x', so those were not compared"]
    assert compare(fixed, free)["warnings"] == ["only `b` takes other sizes of 'x', so those were not compared"]
