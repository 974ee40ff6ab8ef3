import pytest

from service.graph.indices import index_limits
from service.graph.positions import length_limit
from service.graph.traits import computes_in_float16, has_steady_cost
from tests.support.models import parse

TABLES = "<float[3] a = {1, 2, 3}, float[5] b = {1, 2, 3, 4, 5}, int64 one = {1}, int64 five = {5}>"


@pytest.mark.parametrize(
    ("body", "steady"),
    [
        ("y = Neg (x)", True),
        ("s = Shape (x) y = ConstantOfShape (s)", True),
        ("y = ConstantOfShape (x)", False),
        ("m = Abs (x) y = Tile (x, m)", False),
        ("y = NonZero (x)", False),
        ("y = SequenceMap (x) <body = b (a) => (c) { c = Neg (a) }>", False),
    ],
)
def test_cost_is_steady_unless_values_can_raise_it(body, steady):
    assert has_steady_cost(parse(f"g (int64[N] x) => (y) {{ {body} }}")) is steady


@pytest.mark.parametrize(("to", "expected"), [(10, True), (11, False)])
def test_a_cast_is_enough_to_compute_in_float16(to, expected):
    assert computes_in_float16(parse(f"g (float[N] x) => (y) {{ y = Cast <to = {to}> (x) }}")) is expected


@pytest.mark.parametrize(
    ("body", "limits", "unguarded"),
    [
        ("y = Gather (b, i)", {"i": 5}, 0),
        ("p = Gather (a, i) q = Gather (b, i) y = Add (p, q)", {"i": 3}, 0),
        ("c = Cast <to = 6> (i) j = Flatten (c) t = Neg (b) y = Gather (t, j)", {"i": 5}, 0),
        ("j = Add (i, one) y = Gather (b, j)", {}, 1),
        ("y = Gather (i, i)", {}, 1),
        ("j = ArgMax (i) y = Gather (b, j)", {}, 0),
        ("y = Gather (i, one)", {}, 0),
        ("c = Greater (i, one) j = Where (c, one, one) y = Gather (b, j)", {}, 0),
        ("c = Greater (i, one) j = Where (c, one, i) y = Gather (b, j)", {}, 1),
        ("c = Greater (i, one) j = Where (c, one, five) y = Gather (b, j)", {}, 1),
    ],
)
def test_inputs_that_reach_indices_get_the_smallest_limit(body, limits, unguarded):
    found, nodes = index_limits(parse(f"g (int64[N] i) => (y) {TABLES} {{ {body} }}"))
    assert (found, len(nodes)) == (limits, unguarded)


@pytest.mark.parametrize(
    ("body", "limit", "unguarded"),
    [
        ("r = Range (zero, n, one) p = Flatten (r) y = Gather (b, p)", 5, 0),
        ("r = Range (zero, n, one) p = Add (r, one) y = Gather (b, p)", None, 1),
        ("e = Add (n, n) p = Range (n, e, one) y = Gather (b, p)", None, 1),
        ("p = Range (zero, n, one) y = Gather (i, p)", None, 0),
        ("p = Range (zero, one, one) y = Gather (b, p)", None, 0),
    ],
)
def test_a_table_that_is_looked_up_by_position_limits_the_length(body, limit, unguarded):
    found, nodes = length_limit(
        parse(f"g (int64[N] i) => (y) {TABLES} {{ n = Size (i) zero = Sub (one, one) {body} }}")
    )
    assert (found, len(nodes)) == (limit, unguarded)
