"""The operators that may work along a length axis, and what each needs so that the padding has no part in it."""

from collections.abc import Callable

from service.graph.analysis.lengths import refusals
from service.graph.analysis.lengths.bounds import ZERO
from service.graph.analysis.lengths.masking import Masking
from service.graph.analysis.rows.counts import slices
from service.graph.analysis.rows.observed import Step
from service.schemas.analysis import LONGEST_PADDED

# Takes the step, the position of an input and one of its length axes. It may raise NotProven with a closer reason.
Condition = Callable[[Step, int, int, Masking], bool]


def _ends_one_axis(step: Step, masking: Masking) -> bool:
    return len(masking.axes[step.node.output[step.output]]) >= len(masking.axes[step.node.input[0]]) - 1


def _require_no_nan(step: Step, name: str, masking: Masking) -> None:
    if masking.intervals.of(name).may_be_nan:
        raise refusals.not_finite(step, masking.intervals, name)


def _is_zero(step: Step, index: int, axis: int, masking: Masking) -> bool:
    if index == 0 and masking.is_zero(step.node.input[0], axis, beside_real_only=_ends_one_axis(step, masking)):
        return True
    _require_no_nan(step, step.node.input[index], masking)
    return False


def _is_sunk(step: Step, index: int, axis: int, masking: Masking) -> bool:
    if index == 0 and _ends_one_axis(step, masking) and masking.is_sunk(step.node.input[0], axis):
        return True
    _require_no_nan(step, step.node.input[index], masking)
    raise refusals.not_sunk(step)


def _softmax(step: Step, index: int, axis: int, masking: Masking) -> bool:
    # Before opset 13 it flattened everything from its axis on.
    is_one_axis = step.opset >= 13 or step.axis(1) == step.rank(0) - 1
    return is_one_axis and _is_sunk(step, index, axis, masking)


def _product(step: Step, index: int, axis: int, masking: Masking) -> bool:
    names, axes = step.node.input, (step.rank(0) - 1, max(0, step.rank(1) - 2))
    others = [names[1 - side] for side in (0, 1) if masking.is_zero(names[side], axes[side], beside_real_only=True)]
    if others and not any(masking.intervals.of(name).is_finite for name in others):
        raise refusals.not_finite(step, masking.intervals, others[0])
    return bool(others)


def _is_fixed_triangle(step: Step, index: int, axis: int, masking: Masking) -> bool:
    return index == 0 and (not step.has(1) or step.operand(1).size == 1)


def note_triangle(step: Step, masking: Masking) -> None:
    """Bounds the cases of a Trilu whose rows and columns are both positions."""
    given, name = step.node.input[0], step.node.output[0]
    if masking.axes[given] != (step.rank(0) - 2, step.rank(0) - 1):
        return
    offset, side = step.operand(1).item() if step.has(1) else 0, 1 if step.attribute("upper", 1) else -1
    found = {}
    for case in masking.cases(2):
        kept = [side * (case.order * distance - offset) >= 0 for distance in (1, LONGEST_PADDED)]
        found[case] = masking.of(given, case) if all(kept) else masking.intervals.of(name) if any(kept) else ZERO
    masking.note_cases(name, found)


def _gathers_first(step: Step, index: int, axis: int, masking: Masking) -> bool:
    # Any later position is the padding of a request that is too short to have it.
    return index == 0 and not step.operand(1).any()


def _slices_first(step: Step, index: int, axis: int, masking: Masking) -> bool:
    return index == 0 and slices(step)[axis] == slice(0, 1, 1)


def _sums_forward(step: Step, index: int, axis: int, masking: Masking) -> bool:
    return not step.attribute("reverse", 0)


def _recurs_forward(step: Step, index: int, axis: int, masking: Masking) -> bool:
    # Only the first output is safe, since the final state has also processed the padding.
    is_time = index == 0 and axis == step.attribute("layout", 0)
    return is_time and step.output == 0 and not step.has(4) and step.attribute("direction", b"forward") == b"forward"


# Operators that keep the length axis.
KEEPING: dict[str, Condition] = {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "CumSum": _sums_forward,
    "Trilu": _is_fixed_triangle,
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurs_forward),
}
# Operators that remove the length axis.
ENDING: dict[str, Condition] = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _is_zero),
    **dict.fromkeys(("ReduceMax", "ReduceLogSumExp", "ArgMax"), _is_sunk),
    "MatMul": _product,
    "Gather": _gathers_first,
    "Slice": _slices_first,
}
