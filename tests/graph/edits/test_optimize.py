"""`optimize`. Bare onnxruntime on the original model gives the expected answers."""

import itertools
import random
from collections import Counter

import numpy as np
import onnx
import pytest

from service.graph.edits.optimize.optimizing import optimize
from service.graph.walk import nested_nodes
from tests.graph.edits import rewriting
from tests.graph.edits.editing import edited
from tests.graph.edits.rewriting import answers, assert_close, interface, operators, random_feeds, settled, weighted
from tests.support.minilm import download, encoded_sentences


def optimized(model, *weights_folder):
    draft = settled(model, *weights_folder)
    optimize(draft)
    return draft.export()


def checked(model, *feeds):
    """The result, once it is known to be standard ONNX with the same answers."""
    result = optimized(model)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    assert {node.domain for node in nested_nodes(result.graph.node)} <= {
        node.domain for node in nested_nodes(model.graph.node)
    }
    for each in feeds or (random_feeds(model, 1), random_feeds(model, 5)):
        assert_close(answers(result, each), answers(model, each))
    return result


def left(model, *feeds):
    return " ".join(sorted(operators(checked(model, *feeds)).elements()))


def rows(body, outputs="float[N,4] y", opset=21, **weights):
    return weighted(f"g (float[N,4] x) => ({outputs}) {{ {body} }}", opset, **weights)


def branches(condition, first, second):
    return f"""If ({condition}) <then_branch = t () => (float[?,4] a) {{ {first} }},
        else_branch = e () => (float[?,4] b) {{ {second} }}>"""


OPSETS = [7, 9, 11, 13, 18, 21, 28]
NORM = {"scale": (4,), "shift": (4,), "mean": (4,), "var": (4,)}
NORMALIZE = "BatchNormalization <epsilon = 0.01> (h, scale, shift, mean, var)"


@pytest.mark.parametrize("opset", [7, 13, 28])
@pytest.mark.parametrize("shape", [(), (1,), (4,), (50_000, 1, 4)])
def test_a_constant_of_any_size_becomes_an_initializer(opset, shape):
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    model = rows("y = Add (x, k)", "float[?,N,4] y" if len(shape) == 3 else "float[N,4] y", opset)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=onnx.numpy_helper.from_array(array)))

    result = checked(model)

    assert operators(result) == {"Add": 1}
    (weight,) = result.graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), array, strict=True)


FOLDS = {
    "value_float": (rows("k = Constant <value_float = 2.5> () y = Mul (x, k)"), "Mul"),
    "value_floats": (rows("k = Constant <value_floats = [1.0, 2.0, 3.0, 4.0]> () y = Mul (x, k)"), "Mul"),
    "value_ints": (rows("k = Constant <value_ints = [-1, 2]> () y = Reshape (x, k)", "float[M,2] y"), "Reshape"),
    "value_int": (rows("k = Constant <value_int = 2> () y = Gather <axis = 1> (x, k)", "float[N] y"), "Gather"),
    "value_strings": (
        rows(
            'k = Constant <value_strings = ["a", "é"]> () i = ArgMin <axis = 1> (x) s = Sign (i) w = Gather (k, s) '
            'a = Constant <value_string = "é"> () y = Equal (w, a)',
            "bool[N,1] y",
        ),
        "ArgMin Equal Gather Sign",
    ),
    "a Constant that is an output": (
        rows("y = Relu (x) k = Constant <value = float[2] {1, 2}> ()", "float[N,4] y, float[2] k"),
        "Relu",
    ),
    "arithmetic": (rows("s = Add (a, b) t = Tanh (s) y = Mul (x, t)", a=(4,), b=(4,)), "Mul"),
    "arithmetic that gives an output": (
        rows("y = Relu (x) s = Add (a, b)", "float[N,4] y, float[4] s", a=(4,), b=(4,)),
        "Relu",
    ),
    "a transposed weight": (rows("t = Transpose (w) y = MatMul (x, t)", "float[N,9000] y", w=(9000, 4)), "MatMul"),
    "a fixed size": (rows("s = Shape <start = 1> (x) f = Cast <to = 1> (s) y = Div (x, f)"), "Div"),
    "a fixed size in opset 9": (
        rows("s = Shape (w) f = Cast <to = 1> (s) y = Div (x, f)", opset=9, w=(3,)),
        "Div",
    ),
    "a fixed condition": (rows("y = " + branches("c", "a = Relu (x)", "b = Neg (x)"), c=np.False_), "Neg"),
    "unused nodes": (rows("u = MatMul (x, w) y = Relu (x)", w=(4, 4)), "Relu"),
    "a branch that is a constant": (
        rows(
            f"k = {branches('c', 'a = Identity (w)', 'b = Neg (x)')} n = Neg (k) y = Add (x, n)", c=np.True_, w=(1, 4)
        ),
        "Add",
    ),
    "not a sequence": (
        rows(
            "s = SplitToSequence <axis = 1, keepdims = 0> (x, k) y = SequenceAt (s, i)", "float[N,?] y", k=[1, 3], i=0
        ),
        "SequenceAt SplitToSequence",
    ),
    "not the batch size": (
        rows("s = Shape <end = 1> (x) f = Cast <to = 1> (s) y = Div (x, f)"),
        "Cast Div Shape",
    ),
    "not what would swell the file": (
        rows("k = Expand (w, s) y = MatMul (x, k)", "float[N,9000] y", w=(4, 1), s=[4, 9000]),
        "Expand MatMul",
    ),
}


@pytest.mark.parametrize("case", FOLDS)
def test_constants_are_folded(case):
    model, expected = FOLDS[case]
    assert left(model) == expected


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(
    "body",
    [
        "h = Identity (x) y = Relu (h)",
        "h = Relu (x) y = Identity (h)",
        "h = Dropout (x) y = Relu (h)",
        "h = Relu (x) y = Dropout (h)",
        "h = Relu (x) y, mask = Dropout (h)",
        "a = Identity (x) b = Relu (a) c = Dropout (b) d = Identity (c) y = Identity (d)",
    ],
)
def test_identity_and_dropout_are_dropped(body, opset):
    assert left(rows(body, opset=opset)) == "Relu"


NO_OPS = {
    "a ratio": (rows("h = Relu (x) y = Dropout <ratio = 0.3> (h)", opset=10), "Relu"),
    "training switched off": (rows("h = Relu (x) y = Dropout (h, r, t)", r=np.float32(0.3), t=np.False_), "Relu"),
    "training switched off by a Constant": (
        rows("t = Constant <value = bool {0}> () h = Relu (x) y = Dropout (h, r, t)", r=np.float32(0.3)),
        "Relu",
    ),
    "adding zero": (rows("h = Add (k, x) y = Relu (h)", k=np.float32(0)), "Relu"),
    "an input that is passed through needs a node": (rows("h = Dropout (x) y = Identity (h)"), "Identity"),
    "two outputs need two names": (
        rows("y = Relu (x) z = Identity (y)", "float[N,4] y, float[N,4] z"),
        "Identity Relu",
    ),
    "an output that is read": (
        rows("h = Relu (x) y = Identity (h) z = Neg (h)", "float[N,4] y, float[N,4] z"),
        "Neg Relu",
    ),
    "not zero minus x": (rows("h = Sub (k, x) y = Relu (h)", k=np.float32(0)), "Relu Sub"),
    "not an epsilon": (rows("z = Sub (x, x) h = Add (z, k) y = Log (h)", k=np.float32(1e-12)), "Add Log Sub"),
    "not zeros that broadcast": (rows("y = Add (x, k)", "float[2,N,4] y", k=np.zeros((2, 1, 1), np.float32)), "Add"),
}


@pytest.mark.parametrize("case", NO_OPS)
def test_only_what_does_nothing_is_dropped(case):
    model, expected = NO_OPS[case]
    assert left(model) == expected


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_a_mask_that_is_read_is_still_given(opset):
    checked(rows("y, mask = Dropout (x)", f"float[N,4] y, {'bool' if opset > 9 else 'float'}[N,4] mask", opset))


def test_what_draws_random_numbers_stays():
    body = "n = RandomUniformLike (w) b = Bernoulli (var) s = Sum (x, n, b) y = Dropout (s, r, t)"
    model = rows(body, w=(4,), var=(4,), r=np.float32(0.5), t=np.True_)
    assert operators(optimized(model)) == operators(model)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("batch", ["N", "?", "1"])
@pytest.mark.parametrize("conv", ["Conv (x, w)", "Conv (x, w, b)"])
def test_batch_normalization_is_folded_into_conv(conv, batch, opset):
    graph = f"g (float[{batch},2,5,5] x) => (float[{batch},4,3,3] y) {{ h = {conv} y = {NORMALIZE} }}"
    result = checked(weighted(graph, opset, w=(4, 2, 3, 3), b=(4,), **NORM))
    assert operators(result) == {"Conv": 1}
    assert len(result.graph.initializer) == 2


def image(body, outputs="float[N,4,?,?] y", **weights):
    return weighted(f"g (float[N,4,5,5] x) => ({outputs}) {{ {body} }}", **{"w": (4, 4, 3, 3)} | NORM | weights)


TWO_IMAGES = "float[N,4,?,?] y, float[N,4,?,?] z"
NORMALIZATIONS = {
    "groups": (image(f"h = Conv <group = 4, strides = [2, 1]> (x, w) y = {NORMALIZE}", w=(4, 1, 3, 3)), "Conv"),
    "one axis": (
        weighted(f"g (float[N,2,9] x) => (float[N,4,7] y) {{ h = Conv (x, w) y = {NORMALIZE} }}", w=(4, 2, 3), **NORM),
        "Conv",
    ),
    "transposed": (image(f"h = ConvTranspose <group = 2> (x, w) y = {NORMALIZE}", w=(4, 2, 3, 3)), "ConvTranspose"),
    "Gemm": (rows(f"h = Gemm <alpha = 2.0, beta = 0.5> (x, w, b) y = {NORMALIZE}", w=(4, 4), b=(1, 4), **NORM), "Gemm"),
    "Gemm, transposed": (rows(f"h = Gemm <transB = 1> (x, w) y = {NORMALIZE}", w=(4, 4), **NORM), "Gemm"),
    "MatMul and Add": (rows(f"m = MatMul (x, w) h = Add (m, b) y = {NORMALIZE}", w=(4, 4), b=(4,), **NORM), "Gemm"),
    "a bias in an Add": (image(f"c = Conv (x, w) h = Add (b, c) y = {NORMALIZE}", b=(4, 1, 1)), "Conv"),
    "a Dropout between": (image(f"c = Conv (x, w) h = Dropout (c) y = {NORMALIZE}"), "Conv"),
    "weights behind Identity": (image(f"v = Identity (w) h = Conv (x, v) y = {NORMALIZE}"), "Conv"),
    "the shift as the bias too": (image(f"h = Conv (x, w, shift) y = {NORMALIZE}"), "Conv"),
    "twice": (image(f"c = Conv (x, w) h = BatchNormalization (c, scale, shift, mean, var) y = {NORMALIZE}"), "Conv"),
    "a shared bias": (
        image(f"h = Conv (x, w, b) y = {NORMALIZE} z = Conv (x, v, b)", TWO_IMAGES, v=(4, 4, 1, 1), b=(4,)),
        "Conv Conv",
    ),
    "a shared weight": (image(f"h = Conv (x, w) y = {NORMALIZE} z = Conv (y, w)", TWO_IMAGES), "Conv Conv"),
    "not a result that others read": (
        image(f"h = Conv (x, w) y = {NORMALIZE} z = Relu (h)", TWO_IMAGES),
        "BatchNormalization Conv Relu",
    ),
    "not a result that is an output": (
        image(f"h = Conv (x, w) y = {NORMALIZE}", "float[N,4,3,3] y, float[N,4,3,3] h"),
        "BatchNormalization Conv",
    ),
    "not across an activation": (
        image(f"c = Conv (x, w) h = Relu (c) y = {NORMALIZE}"),
        "BatchNormalization Conv Relu",
    ),
    "not in training": (
        image("h = Conv (x, w) y, m, v = BatchNormalization <training_mode = 1> (h, scale, shift, mean, var)"),
        "BatchNormalization Conv",
    ),
    "not an Add along the width": (image("c = Conv (x, w) y = Add (c, b)", w=(4, 4, 2, 2), b=(4,)), "Add Conv"),
}


@pytest.mark.parametrize("case", NORMALIZATIONS)
def test_other_forms_of_normalization(case):
    model, expected = NORMALIZATIONS[case]
    assert left(model) == expected


@pytest.mark.parametrize("opset", [7, 11, 13, 28])
@pytest.mark.parametrize("shape", ["N,4", "?,4", "1,4", "-1,4", "N,D"])
@pytest.mark.parametrize("add", ["Add (m, b)", "Add (b, m)"])
@pytest.mark.parametrize("bias", [(3,), (1, 3)])
def test_matmul_and_add_become_gemm(bias, add, shape, opset):
    graph = f"g (float[{shape}] x) => (float[?,3] y) {{ m = MatMul (x, w) y = {add} }}"
    model = weighted(graph, opset, w=(4, 3), b=bias)
    assert left(model, random_feeds(model, 4)) == "Gemm"


DENSE = {"w": (4, 4), "b": (4,)}
PRODUCTS = {
    "a scalar bias": (rows("m = MatMul (x, w) y = Add (m, b)", w=(4, 4), b=()), "Gemm"),
    "an Identity between": (rows("m = MatMul (x, w) i = Identity (m) y = Add (i, b)", **DENSE), "Gemm"),
    "two layers with the same weights": (
        rows("m = MatMul (x, w) a = Add (m, b) r = Relu (a) n = MatMul (r, w) y = Add (n, b)", **DENSE),
        "Gemm Gemm Relu",
    ),
    "behind a pool and its Reshape, which stay": (
        image(
            "p = GlobalAveragePool (x) f = Reshape (p, s) m = MatMul (f, w) y = Add (m, b)",
            "float[N,4] y",
            s=[-1, 4],
            **DENSE,
        ),
        "Gemm GlobalAveragePool Reshape",
    ),
    "behind a view by the batch size": (
        image(
            "s = Shape (x) n = Gather (s, i) u = Unsqueeze (n, z) c = Concat <axis = 0> (u, r) f = Reshape (x, c) "
            "m = MatMul (f, w) y = Add (m, b)",
            "float[N,4] y",
            i=0,
            z=[0],
            r=[-1],
            w=(100, 4),
            b=(4,),
        ),
        "Concat Gather Gemm Reshape Shape Unsqueeze",
    ),
    "behind a Scaler": (
        rows("s = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x) m = MatMul (s, w) y = Add (m, b)", **DENSE),
        "Gemm Scaler",
    ),
    "a product that only a dead branch reads too": (
        rows("m = MatMul (x, w) y = " + branches("c", "a = Add (m, k)", "b = Neg (m)"), c=np.True_, w=(4, 4), k=(4,)),
        "Gemm",
    ),
    "not three axes": (
        weighted("g (float[N,S,4] x) => (float[N,S,4] y) { m = MatMul (x, w) y = Add (m, b) }", **DENSE),
        "Add MatMul",
    ),
    "not a vector": (rows("m = MatMul (x, w) y = Add (m, b)", "float[N] y", w=(4,), b=(1,)), "Add MatMul"),
    "not a bias that widens": (rows("m = MatMul (x, w) y = Add (m, b)", w=(4, 1), b=(4,)), "Add MatMul"),
    "not a bias of three axes": (
        rows("m = MatMul (x, w) y = Add (m, b)", "float[1,N,4] y", w=(4, 4), b=(1, 1, 4)),
        "Add MatMul",
    ),
    "not a bias with rows": (
        rows("m = MatMul (x, w) y = Add (m, b)", "float[5,4] y", w=(4, 4), b=(5, 4)),
        "Add MatMul",
    ),
    "not a product that is an output": (
        rows("m = MatMul (x, w) y = Add (m, b)", "float[N,4] y, float[N,4] m", **DENSE),
        "Add MatMul",
    ),
    "not a product added to itself": (rows("m = MatMul (x, w) y = Add (m, m)", w=(4, 4)), "Add MatMul"),
    "not integers": (
        weighted(
            "g (int64[N,2] x) => (int64[N,2] y) { m = MatMul (x, w) y = Add (m, b) }", w=[[1, 2], [3, 4]], b=[5, 6]
        ),
        "Add MatMul",
    ),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_other_forms_of_dense_layers(case):
    model, expected = PRODUCTS[case]
    assert left(model) == expected


def test_a_weight_that_a_request_can_set_is_not_folded():
    model = weighted("g (float[N,4] x, float[4] k) => (float[N,4] y) { n = Neg (k) y = Add (x, n) }", k=(4,))
    feeds = random_feeds(model)
    checked(model, feeds, feeds | {"k": np.arange(4, dtype=np.float32)})
    optimize(draft := settled(model))
    assert "'k'" in draft.warnings[0]
    assert "`extract`" in draft.warnings[0]
    fixed = edited(model, {"op": "extract", "inputs": ["x"], "outputs": ["y"]}, {"op": "optimize"})
    assert operators(fixed) == {"Add": 1}


def test_weights_that_an_old_file_had_to_list_as_inputs_are_folded():
    inputs = "float[N,2,5,5] x, float[4,2,3,3] w, " + ", ".join(f"float[4] {name}" for name in NORM)
    graph = f"g ({inputs}) => (float[N,4,3,3] y) {{ h = Conv (x, w) y = {NORMALIZE} }}"
    model = weighted(graph, 8, w=(4, 2, 3, 3), **NORM)
    model.ir_version = 3
    result = optimized(model)
    assert operators(result) == {"Conv": 1}
    assert_close(answers(result, random_feeds(model)), answers(model, random_feeds(model)))


@pytest.mark.parametrize("size", ["-1", "N"])
def test_free_sizes_that_are_written_alike_may_differ(size):
    graph = f"g (float[{size}] x, float[{size}] z) => (float[?] y) {{ s = Shape (z) e = Expand (x, s) y = Neg (e) }}"
    result = optimized(weighted(graph))
    assert answers(result, {"x": np.ones(1, np.float32), "z": np.ones(3, np.float32)})[0].tolist() == [-1, -1, -1]


@pytest.mark.parametrize("is_external", [False, True])
def test_bodies_are_optimized_and_functions_and_metadata_kept(is_external, tmp_path):
    model = rewriting.with_everything()
    result = optimized(rewriting.with_weights_outside(model, tmp_path) if is_external else model, tmp_path)

    for place in rewriting.BODIES:
        found = [node.op_type for node in rewriting.body_of(result, *place).node if node.output[0] != "on"]
        assert found == ["Gemm", "Softmax", "Add"], place
    assert rewriting.descriptions(result) == rewriting.descriptions(model)
    assert any(tensor.external_data for tensor in result.graph.initializer) == is_external
    for feeds in rewriting.for_both_branches():
        assert_close(answers(result, feeds, tmp_path), answers(model, feeds))


def test_external_weights_are_folded(tmp_path):
    model = image(f"v = Neg (w) h = Conv (x, v) y = {NORMALIZE}")
    result = optimized(rewriting.with_weights_outside(model, tmp_path), tmp_path)
    assert operators(result) == {"Conv": 1}
    assert_close(answers(result, random_feeds(model)), answers(model, random_feeds(model)))


def test_a_body_folds_with_the_weights_around_it_and_leaves_them_as_they_are():
    inner = "k = Constant <value_float = 2.0> () d = Mul (b0, k) h = Gemm (x, w, d) a = " + NORMALIZE
    body = "s = ReduceSum <keepdims = 0> (x) c = Greater (s, zero) y = " + branches("c", inner, "b = Gemm (x, w, b0)")
    model = rows(body, zero=np.float32(0), w=(4, 4), b0=(4,), **NORM)
    x = random_feeds(model)["x"]
    assert left(model, {"x": x}, {"x": -x}) == "Gemm Gemm Greater If ReduceSum"


def random_model(seed):
    """No-ops, constants and layers in any order, in bodies too. Every value is a matrix of four columns."""
    choose, numbers = random.Random(seed).choice, itertools.count()

    def block(visible, depth):
        lines, own = [], []
        for _ in range(choose(range(1, 7))):
            a, b, v = choose([*visible, *own, *own[-1:] * 5]), choose([*visible, *own]), f"v{next(numbers)}"
            forms = [
                f"{v} = {choose(['Identity', 'Dropout', 'Tanh', 'Relu', 'Neg'])} ({a})",
                f"{v} = Identity ({a})",
                f"{v} = Add ({a}, {b})",
                f"{v} = Mul ({a}, one)",
                f"{v} = Constant <value = float[1,4] {{1, -2, 0.5, {choose(range(3))}}}> ()",
                f"{v}m = MatMul ({a}, {choose('wu')}) {v} = Add ({choose(['shift', b])}, {v}m)",
                f"{v} = BatchNormalization ({a}, scale, shift, mean, var)",
                *(["If", "Loop"] if depth < 2 else []),
            ]
            line = choose(forms)
            if line == "If":
                (first, p), (second, q) = (block([*visible, *own], depth + 1) for _ in "te")
                line = f"""{v} = If ({choose(["yes", "no", "c", "c"])}) <
                    then_branch = t () => (float[?,4] {p[-1]}) {{ {first} }},
                    else_branch = e () => (float[?,4] {q[-1]}) {{ {second} }}>"""
            elif line == "Loop":
                inner, made = block([*visible, *own, f"{v}s"], depth + 1)
                line = f"""{v} = Loop (two, yes, {a}) <body = l (int64 {v}n, bool {v}c, float[?,4] {v}s)
                    => (bool {v}d, float[?,4] {made[-1]}) {{ {v}d = Identity ({v}c) {inner} }}>"""
            lines.append(line)
            own.append(v)
        return "\n".join(lines), own

    text, made = block(["x"], 0)
    outputs = ", ".join(f"float[?,4] {name}" for name in dict.fromkeys([made[-1], choose(made)]))
    constants = {"one": np.float32(1), "two": 2, "yes": np.True_, "no": np.False_, "w": (4, 4), "u": (4, 4)}
    graph = f"g (float[N,4] x, bool c) => ({outputs}) {{ {text} }}"
    return weighted(graph, choose([11, 13, 21]), **constants, **NORM)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_keep_their_answers(seed):
    model = random_model(seed)
    result = checked(model, *(random_feeds(model) | {"c": np.array(c)} for c in (True, False)))
    assert not operators(result).keys() & {"Dropout", "Constant"}
    assert optimized(result) == result


def test_equal_graphs_save_to_equal_bytes():
    first, second = "p = MatMul (x, w) a = Add (p, b)", "k = Constant <value_float = 2.0> () m = Mul (x, k)"
    one = rows(f"{first} {second} y = Sub (a, m)", **DENSE)
    other = rows(f"{second} {first} s = Sub (a, m) y = Identity (s)", **DENSE)
    other.graph.initializer.reverse()
    assert optimized(one).SerializeToString() == optimized(other).SerializeToString()


def test_the_bytes_do_not_depend_on_the_hash_seed():
    first, second = rewriting.digests_by_hash_seed(
        "from service.graph.edits.optimize.optimizing import optimize\n"
        "optimize(draft := settled(with_everything()))\nmodels = [draft.export()]"
    )
    assert first == second


def test_minilm_loses_its_constants_and_keeps_its_answers():
    model = onnx.load(download("onnx/model.onnx"))
    result = checked(model, encoded_sentences()[-1])
    assert operators(model)["Constant"] > 0
    assert operators(result) <= operators(model) - Counter(Constant=len(model.graph.node))
