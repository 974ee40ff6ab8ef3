"""The masks of current exports, beside near misses that short probes cannot tell from them."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.graph.analysis.lengths.attending import (
    KEY_IS_ON,
    attention,
    fused,
    gathered_flat,
    gathered_nd,
    model,
    refusal,
    runs_of,
)
from tests.graph.analysis.masked import tokens
from tests.graph.analysis.validating import validate
from tests.scheduling.merged import Merged

pytestmark = pytest.mark.anyio

MASKED = attention(KEY_IS_ON, "key_on", result="mixed")
# RoBERTa counts the tokens that are not its padding token.
COUNTED = """is_pad = Equal (a, one_)  is_token = Not (is_pad)  token = Cast <to = 7> (is_token)
    count = CumSum (token, one_)  place = Mul (count, token)  p = Gather (places, place)  h = Add (e, p)"""
POOLED = "kept = Mul (h, m)  y = ReduceSum <keepdims = 0> (kept, one)"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def per_token(after):
    """Multiplies the result of attention by a weight in int8, with a scale for each token, and gives `h`."""
    graph = model(f"""{MASKED}  size = Abs (mixed)  peak = ReduceMax (size, two)  most = Max (peak, tiny)
        factor = Div (steps, most)  scaled = Mul (mixed, factor)  q = QuantizeLinear (scaled, unit, middle)
        sums = MatMulInteger (q, weight, middle)  floats = Cast <to = 1> (sums)  by_column = Mul (floats, column)
        h = Mul (by_column, most)  {after}""", "float[N,4] y")  # fmt: skip
    weights = {
        "tiny": np.float32(1e-35),
        "steps": np.float32(127),
        "middle": np.uint8(128),
        "weight": np.random.default_rng(0).integers(-63, 64, (4, 4), np.int8),
        "column": np.full(4, 1e-4, np.float32),
    }
    graph.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return graph


PADDABLE = {
    "GatherND": model(attention(gathered_nd(), "key_on")),
    "Gather from flattened rows": model(attention(gathered_flat(), "key_on", low="minus_inf")),
    "a test that every query passes": model(
        attention(f"{gathered_nd()}  every = GreaterOrEqual (query, zero_)  allowed = And (every, key_on)")
    ),
    "counted positions": model(f"{COUNTED} {attention(KEY_IS_ON, 'key_on', source='h')}"),
    "a sum after the guard against NaN": model(f"{MASKED}  h = Identity (mixed)  {POOLED}", "float[N,4] y"),
    "Attention with flags": fused(gathered_nd(), "key_on"),
    "Attention with floats": fused(f"{KEY_IS_ON}  bias = Where (key_on, nought, low)", "bias"),
    "a scale for each token": per_token(POOLED),
}

# Each has a mask and a length at which padding changes its answer.
NEAR_MISSES = {
    "GatherND by positions that stop at 100": (
        model(attention(f"capped = Min (key, long_)  {gathered_nd('capped')}", "key_on")),
        "1" * 105,
        110,
    ),
    "Gather by positions that start over at 100": (
        model(attention(f"wrapped = Mod (key, long_)  {gathered_flat('wrapped')}", "key_on")),
        "1" * 105,
        110,
    ),
    "a test that late keys pass": (
        model(attention(f"{gathered_nd()}  late = Greater (key, long_)  allowed = Or (late, key_on)")),
        "1" * 105,
        110,
    ),
    "a test that late queries fail": (
        model(attention(f"{gathered_nd()}  early = Less (query, long_)  allowed = And (early, key_on)")),
        "1" * 105,
        110,
    ),
    "Attention whose late queries see every key": (
        fused(f"{gathered_nd()}  late = Greater (query, long_)  allowed = Or (late, key_on)", "allowed"),
        "1" * 105,
        110,
    ),
    "Attention with a shallow mask": (
        fused(f"{KEY_IS_ON}  shallow = Neg (unit)  bias = Where (key_on, nought, shallow)", "bias"),
        "111",
        9,
    ),
    "weights that late keys get back": (
        model(f"""{MASKED}  late = Greater (key, long_)  lifted = Where (late, unit, clean)  y = MatMul (lifted, e)"""),
        "1" * 105,
        110,
    ),
    "rounded weights, whose sum sinks below the mask": (
        model(
            f"""{KEY_IS_ON}  deep = Constant <value_float = -200.0> ()  bias = Where (key_on, nought, low)
            map = Softmax (bias)  counts = Cast <to = 9> (map)  ones = Cast <to = 1> (counts)
            size = Abs (e)  below = Neg (size)  sum = MatMul (ones, below)  query_on = Unsqueeze (on, two)
            kept = Where (query_on, sum, deep)  y = ReduceMax <keepdims = 0> (kept, one)""",
            "float[N,4] y",
        ),
        "1" * 400,
        410,
    ),
    "a quantized sum over late positions": (
        per_token("""late = Greater (query, long_)  weighed = Where (late, unit, m)  kept = Mul (h, weighed)
            y = ReduceSum <keepdims = 0> (kept, one)"""),
        "1" * 105,
        110,
    ),
    "a sum over both axes that counts a padded query's padded keys": (
        model(
            f"""{KEY_IS_ON}  query_on = Unsqueeze (on, two)  either = Or (key_on, query_on)  same = Equal (key, query)
            neither = Not (either)  own = And (neither, same)  late = Greater (key, long_)  counted = And (own, late)
            ones = Cast <to = 1> (counted)  extra = ReduceSum <keepdims = 0> (ones, inner)
            more = Unsqueeze (extra, one)
            kept = Mul (e, m)  total = ReduceSum <keepdims = 0> (kept, one)  y = Add (total, more)""",
            "float[N,4] y",
        ),
        "1" * 105,
        110,
    ),
}


@pytest.mark.parametrize("name", PADDABLE)
async def test_masks_with_holes_and_left_padding_share_a_run_and_an_empty_one_does_not(tmp_path, name):
    masks = ("1" * 30, "1101" * 8, "0" * 28 + "111", "1" * 20 + "0" * 10, "0" * 31)
    assert await runs_of(tmp_path, PADDABLE[name], *masks) == 2


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_padded(tmp_path, name):
    refusal(tmp_path, *NEAR_MISSES[name])


async def test_padding_that_counts_past_the_table_of_positions_fails_no_request(tmp_path):
    requests = [tokens("1" * length) for length in (500, 511, 520, 521)]
    for request in requests:
        request["a"][request["a"] == 1] = 2
    # The third has room for its own tokens only, so every padded run fails. The fourth fails alone too.
    requests[2]["a"][0, :9] = 1
    merged = Merged(tmp_path, PADDABLE["counted positions"])
    assert merged.analysis.padding is not None
    await merged.runs_for(requests)


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ("y = ReduceMean <keepdims = 0> (e, one)", "export the model with a mask as an input"),
        (
            f"a1 = Abs (e)  root = Sqrt (a1)  h = Div (e, root)  {POOLED}",
            "the Div node that gives 'h' may give a NaN or an infinity, so add an epsilon",
        ),
        (
            """flags = Cast <to = 9> (m)  shallow = Constant <value_float = -50.0> ()  h = Where (flags, e, shallow)
            y = ReduceMax <keepdims = 0> (h, one)""",
            "set the masked ones to the lowest float",
        ),
        (
            """kept = Mul (e, m)  total = ReduceSum <keepdims = 0> (kept, one)  most = Max (length, long_)
            n = Cast <to = 1> (most)  y = Div (total, n)""",
            "use the sum of the mask in place of the length",
        ),
    ],
)
def test_a_refusal_names_its_remedy(tmp_path, body, remedy):
    assert remedy in validate(tmp_path, model(body, "float[N,4] y"))[0].padding_reason
