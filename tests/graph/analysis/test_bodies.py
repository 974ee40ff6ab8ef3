"""Merging with If, Loop and Scan. Bare onnxruntime shows that each safe graph is safe, and each other one is not."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.graph.analysis.validating import validate
from tests.scheduling.merged import Merged
from tests.support.models import bare_session, parse

pytestmark = pytest.mark.anyio

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 five = {5}, int64 rare = {777},
    int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2}, int64[2] pairs = {-1, 2}, bool yes = {1},
    float none = {0}, float[2] bias = {0.5, -1}, float[2,2] w = {0.5, -0.25, 1, 0.75}"""
SIZES = "sizes = Shape (x) n = Gather (sizes, zero) l = Gather (sizes, one) first = Gather <axis = 1> (x, zero)"
STEP = "now = Gather <axis = 1> (x, i) mixed = MatMul (h, w) sum = Add (mixed, now) g = Softsign (sum)"
OVER_ROWS = "Softmax <axis = 0>"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def graph(nodes, more_inputs=""):
    return parse(f"g (float[N,L,2] x {more_inputs}) => (y) <{CONSTANTS}> {{ {SIZES} {nodes} }}")


def with_k(nodes):
    return graph(nodes, ", int64 k")


def branches(condition, then, otherwise):
    """The branches give `a` and `b`."""
    return f"If ({condition}) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}>"


def loop(limit, body, state="first", results="g", goes_on="d = Identity (c)"):
    """The body takes `h`, and gives `g` for it."""
    return f"Loop ({limit}, yes, {state}) <body = b (int64 i, bool c, h) => (bool d, {results}) {{ {goes_on} {body} }}>"


def scan(axis, state="first"):
    return f"""Scan ({state}, x) <num_scan_inputs = 1, scan_input_axes = [{axis}], scan_output_axes = [{axis}],
        body = b (h, now) => (g, each) {{ sum = Add (h, now) g = Softsign (sum) each = Neg (g) }}>"""


def appending(item, join):
    return f"""empty = SequenceEmpty () last, items = Loop (l, yes, first, empty)
        <body = b (int64 i, bool c, h, seq(float[]) before) => (bool d, g, seq(float[]) after) {{
            d = Identity (c) {STEP} item = {item} after = SequenceInsert (before, item) }}> {join}"""


def requests(*lengths, k=None, rows=1):
    random = np.random.default_rng(0)
    shared = {} if k is None else {"k": np.array(k)}
    return [{"x": random.uniform(-1, 1, (rows, size, 2)).astype(np.float32), **shared} for size in lengths]


LATE = f"next = Add (i, one) is = Equal (next, rare) g = {branches('is', f'a = {OVER_ROWS} (h)', 'b = Abs (h)')}"
TALLY = branches("is", "a = Add (h, one)", "b = Sub (h, one)")

SAFE = {
    "PyTorch's squeeze": graph(
        f"""top = ReduceMax (x, at2) size = Shape <start = 2> (top) single = Equal (size, at1)
        y = {branches("single", "a = Squeeze (top, at2)", "b = Identity (top)")}"""
    ),
    "branches that an input chooses": with_k(
        f"is = Equal (k, rare) y = {branches('is', 'a = Softmax (x)', 'b = Relu (x)')}"
    ),
    "nested branches that reuse names": with_k(
        f"""is = Equal (k, rare) small = Less (k, five) y = If (is) <then_branch = t () => (p) {{ p = Neg (x) }},
        else_branch = e () => (p) {{
            p = {branches("small", "v = Abs (x) a = Neg (v)", "v = Exp (x) b = Neg (v)")} }}>"""
    ),
    "a recurrence over the length": graph(f"y = {loop('l', STEP)}"),
    "a recurrence with a scan output": graph(
        f"last, all = {loop('l', f'{STEP} each = Neg (g)', results='g, each')} y = Transpose <perm = [1, 0, 2]> (all)"
    ),
    "a state that starts without rows": graph(f"y = {loop('l', STEP, 'bias')}"),
    "a trip count that an input gives": with_k(f"y = {loop('k', 'g = Softsign (h)')}"),
    "a while loop": graph(
        "y = " + loop('""', STEP, goes_on="next = Add (i, one) d = Less (next, l)"),
    ),
    "a window that moves with the iteration": graph(
        "y = "
        + loop(
            "l",
            """from = Unsqueeze (i, at0) to = Add (from, at1) window = Slice (x, from, to, at1)
            now = ReduceSum <keepdims = 0> (window, at1) g = Max (h, now)""",
        )
    ),
    "a branch that the iteration chooses": graph(
        "y = " + loop("five", f"is = Equal (i, two) g = {branches('is', 'a = Softmax (h)', 'b = Softsign (h)')}")
    ),
    "a loop in a loop": graph(
        f"""y = Loop (two, yes, first) <body = b (int64 j, bool going, outer) => (bool going, inner) {{
        start = Neg (outer) inner = {loop("l", STEP, "start")} }}>"""
    ),
    "a Scan over the length": graph(f"last, y = {scan(1)}"),
    "a list that is stacked": graph(
        appending("Neg (g)", "y = ConcatFromSequence <axis = 1, new_axis = 1> (items)"),
    ),
    "a list that is concatenated": graph(appending("Neg (g)", "y = ConcatFromSequence <axis = 1> (items)")),
}

# Each with the cause that its reason gives. Merging changes their answers at a `k` of 777.
UNSAFE = {
    "a branch on the values": (
        with_k(
            f"""total = ReduceSum <keepdims = 0> (first) is = Greater (total, none)
            y = {branches("is", "a = Neg (x)", "b = Abs (x)")}"""
        ),
        "depends on the values in the rows of 'x'",
    ),
    "a branch on the row count": (
        with_k(f"is = Equal (n, five) y = {branches('is', 'a = Neg (x)', 'b = Abs (x)')}"),
        "branch of the If node that gives 'y' depends on the number of rows",
    ),
    "a branch on the row count and an input": (
        with_k(
            f"""many = Equal (n, five) asked = Equal (k, rare) is = And (many, asked)
            y = {branches("is", "a = Neg (x)", "b = Abs (x)")}"""
        ),
        "number of rows",
    ),
    "a rare branch that mixes rows": (
        with_k(f"is = Equal (k, rare) y = {branches('is', f'a = {OVER_ROWS} (x)', 'b = Relu (x)')}"),
        "along the rows",
    ),
    "a rare branch that moves the rows for a later node": (
        with_k(
            f"""is = Equal (k, rare) p = {branches("is", "a = Transpose (first)", "b = Relu (first)")} q = Softmax (p)
            y = {branches("is", "a = Transpose (q)", "b = Relu (q)")}"""
        ),
        "along the rows",
    ),
    "a trip count of the row count": (with_k(f"y = {loop('n', 'g = Softsign (h)')}"), "trip count"),
    "an end that the values decide": (
        with_k("y = " + loop("two", "g = Neg (h)", goes_on="top = ReduceSum <keepdims = 0> (h) d = Less (top, none)")),
        "trip count",
    ),
    "an end that the row count decides": (
        with_k("y = " + loop("five", "g = Softsign (h)", goes_on="next = Add (i, one) d = Less (next, n)")),
        "number of rows",
    ),
    "a late iteration that mixes rows": (with_k(f"y = {loop('k', LATE)}"), "along the rows"),
    "an axis that changes with the iteration": (
        with_k("y = " + loop("two", "axis = Sub (one, i) g = CumSum (h, axis)")),
        "steer",
    ),
    "an axis that a state holds": (
        with_k(
            """y, last = Loop (two, yes, first, one) <body = b (int64 i, bool c, h, int64 axis) => (bool d, g, next) {
            d = Identity (c) g = CumSum (h, axis) next = Sub (axis, one) }>"""
        ),
        "steer",
    ),
    "a state that takes up the row count": (
        with_k(
            """y, last = Loop (two, yes, first, one) <body = b (int64 i, bool c, h, int64 m) => (bool d, g, next) {
            d = Identity (c) f = Cast <to = 1> (m) g = Mul (h, f) next = Identity (n) }>"""
        ),
        "number of rows",
    ),
    "a state whose rows change their axis": (
        with_k("y = " + loop("two", "p = Softmax (h) g = Transpose (p)")),
        "along the rows",
    ),
    "a state whose rows are interleaved anew": (
        with_k(
            f"""flat = Constant <value_ints = [-1]> () start = Reshape (first, flat)
            last = {loop("five", "p = Reshape (h, pairs) q = Transpose (p) g = Reshape (q, flat)", "start")}
            y = Reshape (last, pairs)"""
        ),
        "state of the Loop",
    ),
    "a state that reaches a mean only in the second iteration": (
        with_k("y = " + loop("two", "mean = ReduceMean (h, at0) g = Add (mean, first)", "bias")),
        "does not grow",
    ),
    "an axis that a loop over constants adds up with both of its branches": (
        with_k(
            f"""axis = {loop("two", f"is = Equal (i, zero) g = {TALLY}", "zero")}
            hit = Equal (k, rare) f = Cast <to = 1> (hit) p = Mul (x, f) y = CumSum (p, axis)"""
        ),
        "steer",
    ),
    "a Scan over the rows": (with_k(f"last, y = {scan(0, 'start')} start = Gather (x, zero)"), "rows"),
    "a list that is concatenated along the rows": (
        with_k(
            appending(
                "Neg (g)",
                """all = ConcatFromSequence <axis = 0> (items) y = Reshape (all, sizes)""",
            )
        ),
        "along the rows",
    ),
    "a list from which an item is taken": (
        with_k(appending("Neg (g)", f"p = SequenceAt (items, zero) q = {OVER_ROWS} (p) y = Add (last, q)")),
        "sequence",
    ),
}


@pytest.mark.parametrize("name", SAFE)
async def test_bodies_that_keep_rows_apart_merge_at_all_lengths(tmp_path, name):
    merged = Merged(tmp_path, SAFE[name])
    assert merged.analysis.mergeable, merged.analysis.reason
    assert merged.analysis.equal_sizes is not None, merged.analysis.reason
    assert merged.analysis.padding is None
    for k in (0, 3, 777) if len(merged.analysis.signature.inputs) > 1 else (None,):
        runs = await merged.runs_for(requests(*[1, 4, 11] * 4, k=k))
        # A model that rounds differently when merged has a limit on its trip count.
        assert runs < 12 or k > merged.analysis.largest["k"][0]


@pytest.mark.parametrize("name", UNSAFE)
def test_bodies_that_mix_rows_are_refused(tmp_path, name):
    model, cause = UNSAFE[name]
    session, (feeds,) = bare_session(model), requests(3, k=777, rows=5)
    alone = [session.run(None, feeds | {"x": row[None]})[0] for row in feeds["x"]]
    assert not np.allclose(session.run(None, feeds)[0], np.concatenate(alone), atol=1e-3)

    analysis, _ = validate(tmp_path, model)
    assert not analysis.mergeable
    assert cause in analysis.reason


async def runs_once_proven(merged, batch):
    await merged.runs_for(batch)
    await merged.proofs_done()
    return await merged.runs_for(batch)


async def test_a_branch_that_the_length_chooses_is_proven_for_each_length(tmp_path):
    inner = branches("five_long", f"a = {OVER_ROWS} (x)", "b = Softmax (x)")
    model = graph(
        f"""short = Less (l, seven) five_long = Equal (l, five) seven = Add (five, two)
        y = If (short) <then_branch = t () => (p) {{ p = {inner} }}, else_branch = e () => (q) {{ q = Relu (x) }}>"""
    )
    merged = Merged(tmp_path, model)
    assert [await runs_once_proven(merged, requests(*[size] * 4)) < 4 for size in (9, 3, 5)] == [True, True, False]


async def test_a_branch_at_another_length_has_its_own_check_for_nan(tmp_path):
    # ReduceMax treats a NaN differently when merged, and only the branch for long rows has one.
    then, otherwise = "a = ReduceMax <keepdims = 0> (x, at1)", "b = Relu (first)"
    merged = Merged(
        tmp_path, graph(f"ten = Add (five, five) is = Greater (l, ten) y = {branches('is', then, otherwise)}")
    )
    assert [await runs_once_proven(merged, requests(*[size] * 4)) < 4 for size in (3, 12)] == [True, False]


@pytest.mark.parametrize(
    ("other", "merges"),
    [
        # Its weights fit only rows of length 1, whatever their values and their number.
        ("flat = Flatten (x) b = MatMul (flat, w)", True),
        # At length 3 it fails on one, two and three rows, but mixes five.
        (
            """three = Add (one, two) is = Equal (l, three) m = Where (is, five, n) rows = Unsqueeze (m, at0)
            shape = Concat <axis = 0> (rows, at2) p = Reshape (first, shape) b = Abs (p)""",
            False,
        ),
    ],
)
async def test_a_branch_that_cannot_run_at_a_length_does_not_keep_the_other_from_merging(tmp_path, other, merges):
    merged = Merged(tmp_path, with_k(f"chosen = Equal (k, rare) y = {branches('chosen', 'a = Neg (first)', other)}"))
    assert merged.analysis.mergeable, merged.analysis.reason
    assert (await runs_once_proven(merged, requests(3, 3, 3, 3, k=777)) < 4) is merges


def test_branches_may_not_give_a_state_its_rows_on_different_axes(tmp_path):
    """Either branch alone is safe in all iterations. After the first, the second takes a Softmax over the rows."""
    first = branches("is", "p = Softmax (h) a = Add (p, column)", f"p = {OVER_ROWS} (h) b = Add (p, line)")
    nodes = f"""column = ReduceSum (first, at1) line = Transpose (column) start = ReduceSum (w)
        last = {loop("two", f"is = Equal (i, zero) g = {first}", "start")}
        rows = Constant <value_ints = [-1]> () y = Reshape (last, rows)"""
    assert "state of the Loop" in validate(tmp_path, graph(nodes))[0].reason


def test_the_limit_against_nan_covers_a_rare_branch(tmp_path):
    then = "a = ReduceMax <keepdims = 0> (x, at1)"
    analysis, _ = validate(tmp_path, with_k(f"is = Equal (k, rare) y = {branches('is', then, 'b = Relu (first)')}"))
    assert analysis.largest["x"] == [2**24]


def test_a_state_may_become_nan_in_a_later_iteration(tmp_path):
    body = "top = ReduceMax (h, at1) p = Add (h, top) g = Log (p)"
    analysis, _ = validate(tmp_path, graph(f"start = Abs (x) y = {loop('two', body, 'start')}"))
    assert "can make a NaN" in analysis.reason


def test_rounding_is_probed_in_a_rare_branch(tmp_path, monkeypatch):
    """Whether a kernel rounds differently depends on the CPU, so the finding is made up."""

    def of_merging(rounding):
        return {"x": [8.0]} if any(node.op_type == "MatMul" for node in rounding._proof.model.graph.node) else {}

    monkeypatch.setattr("service.graph.analysis.rounding.Rounding.of_merging", of_merging)
    then = loop("k", "g = MatMul (h, w)")
    analysis, _ = validate(
        tmp_path, with_k(f"is = Less (k, rare) y = {branches('is', f'a = {then}', 'b = Abs (first)')}")
    )
    assert analysis.largest["x"] == [8]
    assert analysis.largest["k"][0] < 100


def chaotic(count):
    """Magnifies the last bit in each iteration. Its matrix is computed, so many CPUs multiply one row differently."""
    step = "nil = Sub (i, i) added = Cast <to = 1> (nil) v = Add (large, added) p = MatMul (h, v) g = Tanh (p)"
    model = parse(f"""g (int64[N] ids, int64 k) => (y) <bool yes = {{1}}, int64 one = {{1}}, int64 most = {{300}}> {{
        first = Gather (table, ids) steps = Range (one, k, one)
        count = {count} y = {loop("count", step)} }}""")
    random = np.random.default_rng(0)
    for name, value in (("table", random.normal(0, 1, (4, 300))), ("large", random.normal(0, 0.1, (300, 300)))):
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    return model


@pytest.mark.parametrize(
    ("count", "probed", "sent"),
    [("Max (k, one)", 3, 300), ("Identity (k)", 0, 300), ("Sub (most, k)", 297, 0), ("Size (steps)", 3, 300)],
)
async def test_rounding_does_not_grow_over_more_iterations_than_were_probed(tmp_path, count, probed, sent):
    merged = Merged(tmp_path, chaotic(count), {"ids": np.arange(3), "k": np.array(probed)})
    await merged.runs_for([{"ids": np.array([each]), "k": np.array(sent)} for each in range(4)])


@pytest.mark.parametrize(("count", "is_mergeable"), [("Max (k, one)", True), ("Sub (most, k)", False)])
def test_a_limit_bounds_only_a_trip_count_that_rises_with_its_input(tmp_path, monkeypatch, count, is_mergeable):
    monkeypatch.setattr("service.graph.analysis.rounding.Rounding.of_merging", lambda _: {"ids": [8.0]})
    model = chaotic(count)
    analysis, _ = validate(tmp_path, model, {"ids": np.arange(3), "k": np.array(3 if is_mergeable else 297)})
    assert analysis.mergeable == is_mergeable, analysis.reason
    assert analysis.largest["k"] == [3] if is_mergeable else "the trip count itself" in analysis.reason


def test_combinations_of_branches_have_a_limit(tmp_path):
    def chain(count):
        steps = (
            f"k{at} = Constant <value_int = {at}> () is{at} = Equal (k, k{at}) "
            f"v{at + 1} = {branches(f'is{at}', f'a = Neg (v{at})', f'b = Softsign (v{at})')}"
            for at in range(count)
        )
        return with_k(f"v0 = Abs (first) {' '.join(steps)} y = Abs (v{count})")

    assert validate(tmp_path, chain(2))[0].mergeable
    assert "over 16 combinations" in validate(tmp_path, chain(5))[0].reason


async def test_an_if_with_one_branch_for_all_lengths_may_be_padded(tmp_path):
    model = parse(f"""g (float[N,L] x, bool[N,L] mask) => (y) <{CONSTANTS}, float low = {{-1e9}}> {{
        kept = Where (mask, x, low) top = ReduceMax (kept, at1) size = Shape <start = 1> (top)
        single = Equal (size, at1) y = {branches("single", "a = Squeeze (top, at1)", "b = Identity (top)")} }}""")
    merged = Merged(tmp_path, model)
    assert merged.analysis.padding is not None, merged.analysis.padding_reason
    batch = [{"x": np.full((1, size), -1, np.float32), "mask": np.ones((1, size), bool)} for size in range(40, 44)]
    assert await merged.runs_for(batch) < 4
