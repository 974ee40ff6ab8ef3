"""Causal and windowed attention, in which a query may see no real key, and which may have no mask."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.graph.analysis.lengths.attending import (
    KEY_IS_ON,
    attention,
    fused,
    gathered_nd,
    model,
    padding_changes,
    refusal,
    runs_of,
)
from tests.graph.analysis.masked import tokens
from tests.graph.analysis.validating import validate
from tests.support.models import parse

pytestmark = pytest.mark.anyio

EARLIER = "earlier = LessOrEqual (key, query)"
SQUARE = """l = Unsqueeze (length, zero)  ll = Concat <axis = 0> (l, l)
    full = ConstantOfShape <value = bool[1] {1}> (ll)"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def packed(positions="at"):
    """transformers keeps packed texts apart: a new one starts wherever the positions do not rise by 1."""
    return f"""l = Unsqueeze (length, zero)  l1 = Add (l, one)  first = Slice ({positions}, zero, one)
        before = Sub (first, one)  longer = Concat <axis = 0> (before, {positions})
        previous = Slice (longer, zero, l)  own = Slice (longer, one, l1)  rise = Sub (own, previous)
        goes_on = Equal (rise, one)  starts = Not (goes_on)  start = Cast <to = 7> (starts)
        text = CumSum (start, zero_)
        of_key = Gather (text, key)  of_query = Gather (text, query)  same = Equal (of_key, of_query)"""


def shifted(start, end):
    """Adds a slice of the tokens with a first one before them, ahead of causal attention."""
    body = f"""l = Unsqueeze (length, zero)  l1 = Add (l, one)  first = Slice (e, zero, one, one)
        longer = Concat <axis = 1> (first, e)  {start}  {end}
        cut = Slice (longer, start, stop, one)  h = Add (e, cut)"""
    return model(f"{body} {attention(EARLIER, 'earlier', source='h')}")


WITH_A_MASK = {
    "comparison": model(attention(f"{EARLIER} {gathered_nd()}  allowed = And (earlier, key_on)")),
    "Attention": fused(KEY_IS_ON, "key_on", ", is_causal = 1"),
}
WITHOUT_A_MASK = {
    "comparison": model(attention(EARLIER, "earlier", low="minus_inf")),
    "comparison with the next position": model(attention("next = Add (query, one_)  allowed = Less (key, next)")),
    "lower triangle": model(attention(f"{SQUARE}  allowed = Trilu <upper = 0> (full)")),
    "upper triangle": model(attention(f"{SQUARE}  later = Trilu (full, one_)  allowed = Not (later)")),
    "packed texts": model(attention(f"{EARLIER} {packed()}  allowed = And (earlier, same)")),
    "shift": shifted("start = Identity (zero)", "stop = Identity (end)"),
    "Attention": fused(attributes=", is_causal = 1"),
    "rotary positions": model(
        """ids = Expand (at, shape)  angles = Slice (places, zero, two, one)  cos = Cos (angles)  sin = Sin (angles)
        h = RotaryEmbedding <num_heads = 1> (e, cos, sin, ids)
        y = Attention <q_num_heads = 1, kv_num_heads = 1, is_causal = 1> (h, h, e)""",
        opset=23,
    ),
    "running sum": model("y = CumSum (e, one_)"),
}
NEAR_MISSES = {
    "keys far ahead": model(
        attention(f"{EARLIER}  gap = Sub (key, query)  far = Greater (gap, long_)  allowed = Or (earlier, far)")
    ),
    "a triangle of keys far ahead": model(
        attention(f"{SQUARE} {EARLIER}  far = Trilu (full, long_)  allowed = Or (earlier, far)")
    ),
    "a query that drifts ahead": model(
        attention("drift = Div (query, long_)  reach = Add (query, drift)  allowed = LessOrEqual (key, reach)")
    ),
    "a comparison that overflows": model(
        attention("""step = Constant <value_int = 88269046595092069> ()  k = Mul (key, step)  q = Mul (query, step)
            allowed = LessOrEqual (k, q)""")
    ),
    "positions that start over": model(
        attention(f"""{EARLIER}  wrapped = Mod (at, long_)  {packed("wrapped")}  other = Not (same)
            allowed = Or (earlier, other)""")
    ),
    "late queries that do not see themselves": model(
        attention(f"{EARLIER}  early = Less (query, long_)  allowed = And (earlier, early)")
    ),
    "a shift that ends in a long text": shifted(
        "start = Div (l, long_)  capped = Min (start, one)", "stop = Add (l, capped)"
    ),
}


@pytest.mark.parametrize("name", WITH_A_MASK)
async def test_a_causal_model_pads_all_requests_but_the_left_padded(tmp_path, name):
    masks = ("1" * 30, "1011" * 8, "1" + "0" * 30, "0" * 5 + "1" * 26, "0" * 30)
    assert await runs_of(tmp_path, WITH_A_MASK[name], *masks) == 3


def test_a_causal_mask_is_found_though_the_samples_are_padded_on_the_left(tmp_path):
    analysis, _ = validate(tmp_path, WITH_A_MASK["comparison"], tokens(*["0000001"] * 3))
    assert analysis.padding is not None, analysis.padding_reason
    assert (analysis.padding.mask, analysis.padding.must_be_on) == ("b", "first")


def test_padding_would_change_a_left_padded_request(tmp_path):
    assert padding_changes(validate(tmp_path, WITH_A_MASK["comparison"])[1], tokens("00111"), 6)


@pytest.mark.parametrize("name", WITHOUT_A_MASK)
async def test_a_causal_model_needs_no_mask(tmp_path, name):
    assert await runs_of(tmp_path, WITHOUT_A_MASK[name], "1" * 105, "0" * 108, "01" * 55) == 1


async def test_a_window_pads_only_requests_whose_mask_is_all_on(tmp_path):
    graph = model(
        attention(f"""{KEY_IS_ON}  gap = Sub (key, query)  distance = Abs (gap)  near = LessOrEqual (distance, third_)
            allowed = And (near, key_on)""")
    )
    hole = "1" * 12 + "0" * 7 + "1" * 12
    assert padding_changes(validate(tmp_path, graph)[1], tokens(hole), 32)
    assert await runs_of(tmp_path, graph, "1" * 30, hole, "1" * 32) == 2


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_padded(tmp_path, name):
    refusal(tmp_path, NEAR_MISSES[name], "1" * 99 if name.startswith("a shift") else "1" * 105, 110)


def test_a_size_that_an_input_sets_is_not_taken_for_a_constant(tmp_path):
    ahead = "extra = Range (long_, k, one_)  ahead = Size (extra)  reach = Add (query, ahead)"
    graph = model(attention(f"{ahead}  allowed = LessOrEqual (key, reach)"))
    graph.graph.input.append(helper.make_tensor_value_info("k", TensorProto.INT64, []))
    analysis, file = validate(tmp_path, graph)
    assert padding_changes(file, tokens("1" * 30) | {"k": np.array(103)}, 32)
    assert (analysis.mergeable, analysis.padding) == (True, None), analysis.reason
    assert "a constant for that input" in analysis.padding_reason


def test_the_length_may_not_cut_another_axis_where_no_probe_shows_it(tmp_path):
    graph = model("""l = Unsqueeze (length, zero)  cut = Slice (e, zero, l, two)  sum = ReduceSum (cut, two)
        so_far = CumSum (sum, one_)  is_rare = Less (a, zero_)  rare = Unsqueeze (is_rare, two)
        y = Where (rare, so_far, e)""")
    analysis, file = validate(tmp_path, graph)
    assert padding_changes(file, tokens("111") | {"a": np.full((1, 3), -1)}, 4)
    assert (analysis.mergeable, analysis.padding) == (True, None), analysis.reason


@pytest.mark.parametrize(
    "nodes",
    [
        "present = Concat <axis = -2> (past, x)  y = Attention (x, present, present)",
        "all = Concat <axis = 2> (past)  present = Concat <axis = 2> (all, x)  y = Attention (x, present, present)",
        'y, present, values = Attention (x, x, x, "", past, past)',
    ],
)
def test_a_cache_is_named_as_the_cause(tmp_path, nodes):
    graph = parse(f"g (float[N,2,L,4] x, float[N,2,P,4] past) => (y, present) {{ {nodes} }}", opset=23)
    analysis, _ = validate(tmp_path, graph)
    assert (analysis.mergeable, analysis.padding) == (True, None), analysis.reason
    assert "'past' is a cache" in analysis.padding_reason
    assert "`use_cache=False`" in analysis.padding_reason
