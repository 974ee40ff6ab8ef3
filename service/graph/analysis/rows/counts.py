"""Follows the row count through shape arithmetic.

Each element of a value has a degree: 0 if the row count has no part in it, 1 if it is a whole multiple of
the row count, and NaN for anything else. Only the first two may decide a shape.
"""

from collections.abc import Callable

import numpy as np
import onnx

from service.core.tensors import Tensor
from service.graph.analysis.rows.observed import NotProven, Step
from service.graph.walk import label

Degrees = dict[str, Tensor]

_WIDE_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def leak(step: Step) -> NotProven:
    return NotProven(f"the number of rows reaches the values of {label(step.node)}")


def degrees_of_shape(step: Step, row_axis: int) -> Tensor:
    if step.operator == "Size":
        return np.array(1.0)
    degrees = np.zeros(step.rank(0))
    degrees[row_axis] = 1
    return degrees[step.attribute("start", 0) : step.attribute("end")]


def degrees_of_output(step: Step, known: Degrees) -> Tensor:
    rule, value_inputs = _RULES.get(step.operator, (None, None))
    names = list(step.node.input)
    if rule is None or any(name in known for name in names[value_inputs or len(names) :]):
        raise leak(step)
    given = [known.get(name, np.zeros(step.shape(i))) for i, name in enumerate(names[:value_inputs])]
    try:
        degrees = np.asarray(rule(step, *given), dtype=float).reshape(step.output_shape)
    except NotProven:
        # The row count meets a value that a request or an iteration can change.
        raise leak(step) from None
    return _confirmed(step, degrees)


def _confirmed(step: Step, degrees: Tensor) -> Tensor:
    """Keeps each degree that the probes confirm, and replaces the others with NaN."""
    name = step.node.output[step.output]
    by_rows = {rows: contents.get(name) for rows, contents in step.observations.contents.items()}
    if any(found is None or found.shape != degrees.shape for found in by_rows.values()):
        raise leak(step)
    single = np.asarray(by_rows[1], dtype=float)
    holds = (degrees == 0) | ((degrees > 0) & (single > 0) & (single == np.floor(single)))
    for rows, found in by_rows.items():
        holds &= np.asarray(found, dtype=float) == single * rows**degrees
    return np.where(holds, degrees, np.nan)


def _same(step: Step, degrees: Tensor) -> Tensor:
    return degrees


def _cast(step: Step, degrees: Tensor) -> Tensor:
    return degrees if step.attribute("to") in _WIDE_TYPES else np.where(degrees == 0, 0, np.nan)


def _concat(step: Step, *parts: Tensor) -> Tensor:
    return np.concatenate(parts, axis=step.axis(0))


def _gather(step: Step, degrees: Tensor) -> Tensor:
    return np.asarray(np.take(degrees, step.operand(1), axis=step.axis(0)))


def _slice(step: Step, degrees: Tensor) -> Tensor:
    window = [slice(None)] * degrees.ndim
    for axis, bounds in slices(step).items():
        window[axis] = bounds
    return degrees[tuple(window)]


def sliced_axes(step: Step) -> list[int]:
    """The axes that a Slice node names, in the order of its operands."""
    count = step.shape(1)[0] if step.has(1) else len(step.attribute("starts"))
    return [axis % step.rank(0) for axis in step.integers("axes", 3) or range(count)]


def slices(step: Step) -> dict[int, slice]:
    """A Slice node's window on each axis that it names."""
    starts, ends = step.integers("starts", 1) or [], step.integers("ends", 2) or []
    strides = step.integers("steps", 4) or [1] * len(starts)
    return {axis: slice(*window) for axis, *window in zip(sliced_axes(step), starts, ends, strides, strict=True)}


def _split(step: Step, degrees: Tensor) -> Tensor:
    axis = step.axis(0)
    sizes = [step.observations.shape(name)[axis] for name in step.node.output]
    return np.split(degrees, np.cumsum(sizes)[:-1], axis=axis)[step.output]


def _multiply(step: Step, left: Tensor, right: Tensor) -> Tensor:
    return np.asarray(left + right)


def _divide(step: Step, left: Tensor, right: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        is_exact = step.operand(0) % step.operand(1) == 0
    return np.where(is_exact | ((left == 0) & (right == 0)), left - right, np.nan)


def _product(step: Step, degrees: Tensor) -> Tensor:
    return np.full(step.output_shape, degrees.sum() if np.prod(step.output_shape) == 1 else np.nan)


def _of_equal_degrees(step: Step, *parts: Tensor) -> Tensor:
    """Sums and extremes keep a degree that all their operands share."""
    stacked = np.stack(np.broadcast_arrays(*parts))
    return np.where((stacked == stacked[0]).all(axis=0), stacked[0], np.nan)


def _compare(step: Step, left: Tensor, right: Tensor) -> Tensor:
    # A count is at least 1, so comparing it with 0 or -1, as exporters do, says nothing about it.
    settled = (
        (left == right)
        | ((left > 0) & (right == 0) & (step.operand(1) <= 0))
        | ((right > 0) & (left == 0) & (step.operand(0) <= 0))
    )
    return np.where(settled, 0, np.nan)


def _where(step: Step, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return np.where(condition == 0, np.where(step.operand(0), chosen, other), np.nan)


# These only move elements about, so they work on arrays of any objects. Concat alone takes several.
MOVES: dict[str, Callable[..., Tensor]] = {
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same),
}
# Each rule, and how many of the operator's first inputs hold values; None is all of them.
_RULES: dict[str, tuple[Callable[..., Tensor], int | None]] = {
    **{kind: (move, None if kind == "Concat" else 1) for kind, move in MOVES.items()},
    **dict.fromkeys(("Abs", "Floor", "Ceil"), (_same, 1)),
    **dict.fromkeys(("Add", "Sub", "Sum", "Max", "Min", "Mod"), (_of_equal_degrees, None)),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), (_compare, None)),
    "Cast": (_cast, 1),
    "Mul": (_multiply, None),
    "Div": (_divide, None),
    "ReduceProd": (_product, 1),
    "Where": (_where, None),
}
