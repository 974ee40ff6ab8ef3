"""ONNX's Attention operator, which holds the scores, the mask, the softmax and the product in one node."""

import math

from service.core.tensors import limits_of
from service.graph.analysis.lengths import refusals
from service.graph.analysis.lengths.bounds import ANY, Bounds
from service.graph.analysis.lengths.cases import Case
from service.graph.analysis.lengths.masking import Masking
from service.graph.analysis.rows.observed import Step

# Any other may change which keys count. `softcap` lifts masked scores if it comes after the mask.
_KNOWN_ATTRIBUTES = ("is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision")
_NEUTRAL = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}
_MASK = 3


def follow_attention(step: Step, masking: Masking) -> None:
    """Bounds the output of a self-attention along the length. Raises NotProven if a real query may weigh padding."""
    names, intervals = step.node.input, masking.intervals
    if not _is_plain_self_attention(step, masking):
        raise refusals.unknown_attention(step)
    if unbounded := [name for name in names[:_MASK] if not intervals.of(name).is_finite]:
        raise refusals.not_finite(step, intervals, unbounded[0])
    query, key, value = map(intervals.of, names[:_MASK])
    width = step.shape(0)[-1] / (step.attribute("q_num_heads") if step.rank(0) == 3 else 1)
    products = query.size * key.size * width
    most = products * abs(step.attribute("scale") or width**-0.5)
    largest = limits_of(intervals.probe[names[0]].dtype)[1]

    def score(case: Case) -> Bounds:
        added = _added(step, masking, case, largest)
        # onnxruntime may write the lowest finite number where the standard says minus infinity.
        high = min(added.high, added.high - largest) if step.attribute("is_causal") and case.order > 0 else added.high
        is_open = high == added.high and added.low - most >= -largest
        return Bounds(added.low - most if is_open else -math.inf, high + most if high + most < largest else math.inf)

    scores = {case: score(case) for case in masking.cases(2)}
    if max(products, most) >= largest or not masking.sinks_padding(scores):
        raise refusals.not_sunk(step)
    mixed = Bounds(value.low, value.high, value.scale)
    intervals.record(step, mixed if masking.has_finite_maximum(scores) else ANY)


def _is_plain_self_attention(step: Step, masking: Masking) -> bool:
    names = step.node.input
    others = (each.name for each in step.node.attribute if each.name not in _KNOWN_ATTRIBUTES)
    if step.output or any(names[_MASK + 1 :]) or any(step.attribute(name) != _NEUTRAL.get(name) for name in others):
        return False
    if any(masking.axes.get(names[index]) != (step.rank(index) - 2,) for index in range(_MASK)):
        return False
    return not step.has(_MASK) or _mask_slots(step, masking) in ([1], [0, 1])


def _mask_slots(step: Step, masking: Masking) -> list[int]:
    """The mask's length axes, as 0 for the queries and 1 for the keys."""
    return [axis + 2 - step.rank(_MASK) for axis in masking.axes.get(step.node.input[_MASK], ())]


def _added(step: Step, masking: Masking, case: Case, largest: float) -> Bounds:
    """What the mask adds to the scores."""
    if not step.has(_MASK):
        return Bounds(0, 0)
    name = step.node.input[_MASK]
    given = masking.of(name, case.select(_mask_slots(step, masking)))
    if masking.intervals.probe[name].dtype.kind != "b":
        return given
    return Bounds(0 if given.low else -math.inf, 0 if given.high else -largest)
