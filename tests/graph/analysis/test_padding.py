"""Which models may be padded."""

import numpy as np
import onnx
import pytest

from tests.graph.analysis.masked import ATTENTION, MASKED_SUM, SCORES, encoder, masked
from tests.graph.analysis.validating import validate
from tests.support.models import parse

TOKENS = "float[N,L,4] y"
POOL = "kept = Mul (h, m)  y = ReduceSum <keepdims = 0> (kept, one)"
NO_MASK = "no input acts as a mask"
LENGTH = "the length reaches"
ALONG = "works along the length"


def recurrent(direction, directions):
    return masked(
        f"""
        steps = Transpose <perm = [1, 0, 2]> (e)  kept_ = Constant <value_ints = [{directions}]> ()
        w = Slice (W, zero, kept_)  r = Slice (R, zero, kept_)
        states = LSTM <hidden_size = 3, direction = "{direction}"> (steps, w, r)
        both = ReduceSum <keepdims = 0> (states, one)  h = Transpose <perm = [1, 0, 2]> (both)  {POOL}""",
        "float[N,3] y",
    )


def attending(body, *inputs, **weights):
    """`body` makes `changed` from the scores, before the mask is added."""
    model = masked(
        f"{SCORES} {body}  biased = Add (changed, bias)  map = Softmax (biased)  y = MatMul (map, e)", TOKENS
    )
    model.graph.input.extend(inputs)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def with_token_bias(last):
    """Only the last token has a bias."""
    body = """found = Gather (biases, a)  floats = Cast <to = 1> (found)  row = Unsqueeze (floats, one)
        changed = Add (scores, row)"""
    return attending(body, biases=np.append(np.zeros(99, last.dtype), last))


PADDABLE = {
    "masked sum": masked(f"{MASKED_SUM} y = Identity (total)"),
    "float mask": masked(f"{MASKED_SUM} y = Identity (total)", mask="float"),
    "masked maximum": masked(
        "on = Cast <to = 9> (m)  h = Where (on, e, low)  y = ReduceMax <keepdims = 0> (h, one)", mask="bool"
    ),
    "first token": masked(f"{ATTENTION} y = Gather <axis = 1> (mixed, zero_)"),
    "positions": masked(f"at = Range (zero_, length, one_)  p = Gather (places, at)  h = Add (e, p)  {POOL}"),
    "forward LSTM": recurrent("forward", 1),
}

UNPADDABLE = {
    "unused mask": (masked("y = Relu (e)", TOKENS, mask_name="attention_mask"), NO_MASK),
    "unmasked mean": (masked(f"{ATTENTION} y = ReduceMean <keepdims = 0> (mixed, one)"), NO_MASK),
    "last token": (masked(f"{ATTENTION} y = Gather <axis = 1> (mixed, last_)"), NO_MASK),
    "convolution": (
        masked(f"""t = Transpose <perm = [0, 2, 1]> (e)  c = Conv <pads = [1, 1]> (t, kernel)
            h = Transpose <perm = [0, 2, 1]> (c)  {POOL}"""),
        NO_MASK,
    ),
    "bidirectional LSTM": (recurrent("bidirectional", 2), NO_MASK),
    "division by the length": (masked(f"{MASKED_SUM} n = Cast <to = 1> (length)  y = Div (total, n)"), NO_MASK),
    "reversed positions": (
        masked(f"""top = Sub (length, one_)  at = Range (top, last_, last_)  p = Gather (places, at)
            h = Mul (e, p)  {POOL}"""),
        NO_MASK,
    ),
    # The rest give the right answer for every probe.
    "Where on a long length": (
        masked(f"{MASKED_SUM} is_long = Greater (length, long_)  y = Where (is_long, nought, total)"),
        LENGTH,
    ),
    "If on a long length": (
        masked(f"""{MASKED_SUM} is_long = Greater (length, long_)
            scale = If (is_long) <then_branch = t () => (float p) {{ p = Identity (low) }},
                else_branch = u () => (float q) {{ q = Identity (unit) }}>
            y = Mul (total, scale)"""),
        "the body of the If",
    ),
    "scale that starts at a long length": (
        masked(f"{MASKED_SUM} most = Max (length, long_)  n = Cast <to = 1> (most)  y = Div (total, n)"),
        LENGTH,
    ),
    "Size": (
        masked(f"""{MASKED_SUM} first = Gather (places, zero_)  end = Unsqueeze (length, zero)
            part = Slice (places, zero, end)  size = Size (part)  hundreds = Div (size, long_)
            rare = Div (hundreds, long_)  n = Cast <to = 1> (rare)  y = Add (total, n)"""),
        LENGTH,
    ),
    "positions reversed in a long input": (
        masked(f"""at = Range (zero_, length, one_)  back = Sub (length, at)  far = Div (back, long_)
            p = Gather (places, far)  h = Add (e, p)  {POOL}"""),
        LENGTH,
    ),
    "unmasked sum that a rare token opens": (
        masked(f"""{MASKED_SUM} rare = Greater (a, long_)  r = Cast <to = 1> (rare)  gate = ReduceSum (r, one)
            all = ReduceSum <keepdims = 0> (e, one)  leak = Mul (all, gate)  y = Add (total, leak)"""),
        ALONG,
    ),
    "a position that short requests lack": (masked(f"{ATTENTION} y = Gather <axis = 1> (mixed, third_)"), ALONG),
    "scores that an integer input can outweigh": (
        masked(
            f"""{SCORES} n = Cast <to = 1> (a)  column = Unsqueeze (n, one)  lowered = Sub (scores, column)
            biased = Add (lowered, bias)  map = Softmax (biased)  y = MatMul (map, e)""",
            TOKENS,
        ),
        ALONG,
    ),
    **{
        f"table that bans a token with {last!r}": (with_token_bias(last), ALONG)
        for last in (np.float32(-1e9), np.float16(-np.inf), np.float32(-9990), np.int32(-10000))
    },
}


@pytest.mark.parametrize("name", PADDABLE)
def test_a_mask_is_found_by_what_it_does(tmp_path, name):
    analysis, _ = validate(tmp_path, PADDABLE[name])
    assert analysis.padding is not None, (analysis.reason, analysis.padding_reason)
    assert (analysis.padding.mask, analysis.padding.off, analysis.padding.outputs) == ("b", 0, {})


def test_a_mask_may_mark_the_padding_with_ones(tmp_path):
    analysis, _ = validate(
        tmp_path, masked("on = Sub (unit, m)  h = Mul (e, on)  y = ReduceSum <keepdims = 0> (h, one)")
    )
    assert (analysis.padding.mask, analysis.padding.on, analysis.padding.off) == ("b", 0, 1)


def test_a_table_of_small_biases_is_no_second_mask(tmp_path):
    analysis, _ = validate(tmp_path, with_token_bias(np.float32(-3)))
    assert analysis.padding is not None, analysis.padding_reason


def test_a_float_that_scales_the_scores_is_limited_to_what_the_mask_outweighs(tmp_path):
    model = attending("changed = Mul (scores, heat)", onnx.helper.make_tensor_value_info("heat", 1, [1]))
    table = next(onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name == "table")
    most = validate(tmp_path, model)[0].padding.largest["heat"]
    assert 1 <= most < 10000 / np.ptp(table @ table.T)


def test_each_length_axis_of_the_outputs_is_found(tmp_path):
    analysis, _ = validate(tmp_path, encoder())
    assert analysis.padding.outputs == {"mixed": (1,), "map": (1, 2)}


@pytest.mark.parametrize("name", UNPADDABLE)
def test_a_model_that_padding_could_change_is_still_merged_but_never_padded(tmp_path, name):
    model, reason = UNPADDABLE[name]
    analysis, _ = validate(tmp_path, model)
    assert (analysis.mergeable, analysis.padding) == (True, None), analysis.reason
    assert reason in analysis.padding_reason


def test_a_model_without_a_free_length_is_not_probed_for_padding(tmp_path):
    analysis, _ = validate(tmp_path, parse("g (float[N,4] x) => (float[N,4] y) { y = Relu (x) }"))
    assert (analysis.mergeable, analysis.padding_reason) == (True, None)
