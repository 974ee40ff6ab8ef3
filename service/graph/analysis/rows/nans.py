"""Where a NaN could reach a kernel that passes it on or skips it, depending on how many rows it is given."""

from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from service.core.tensors import kind_of
from service.graph.analysis.bodies.flat import Flat
from service.graph.analysis.rows.observed import NotProven, Observations, Step
from service.graph.signs import Sign, may_leave_its_domain, sign_of
from service.graph.walk import label, reads

_COPIES = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose"})
# onnxruntime moves no Transpose past these.
_LAYERS = frozenset({"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM"})
_REMEDY = "if it has a divisor or an operand that only reaches zero, add an epsilon to that"


class _Known(NamedTuple):
    sign: Sign = Sign.ANY
    number: float | None = None
    # The float inputs that it follows from, and a node before it that can make a NaN of finite numbers.
    inputs: frozenset[str] = frozenset()
    maker: str | None = None
    # Whether it follows a Transpose, which onnxruntime may move behind a reduction, and so change that one's axes.
    is_transposed: bool = False


def inputs_to_keep_finite(
    flat: Flat, inputs: Iterable[str], row_values: Container[str], observations: Observations
) -> set[str]:
    """Returns the inputs whose NaN would reach such a kernel. Raises NotProven if the graph can make one itself."""
    floats = {name for name, dtype in observations.dtypes.items() if kind_of(dtype) == "f"}
    known = {name: _Known(inputs=frozenset({name} & floats)) for name in inputs}
    found: set[str] = set()
    known |= dict.fromkeys(flat.counters, _Known())
    carried, loops = flat.carried, {label(loop.node) for loop in flat.loops.values()}
    for node in flat.nodes:
        if (name := node.output[0]) in carried:
            # Any iteration may follow, so a state has no known sign and may have overflowed.
            known[name] = _Known(maker=label(carried[name].node) if name in floats else None)
            continue
        if (loop := flat.loop_of(node)) is not None:
            known |= {state.final: known[state.before] for state in loop.states if state.final}
            known |= {each.final: known.get(each.each, _Known()) for each in loop.stacked}
            continue
        if node.op_type in ("Shape", "Size") or not any(name in known for name in reads(node)):
            continue
        step = Step(node, 0, observations, (), set())
        given = [known.get(name) or _of_constant(observations, name) for name in node.input]
        if node.input[0] in floats and node.input[0] in row_values and _depends_on_rows(step, given[0]):
            if given[0].maker:
                raise NotProven(
                    f"{given[0].maker} can make a NaN, which {label(node)} treats differently when merged",
                    None if given[0].maker in loops else _REMEDY,
                )
            found |= given[0].inputs
        maker = next((each.maker for each in given if each.maker), None)
        maker = maker or (label(node) if may_leave_its_domain(node, given) else None)
        sources = frozenset[str]().union(*(each.inputs for each in given))
        is_transposed = node.op_type == "Transpose" or any(each.is_transposed for each in given)
        result = _Known(is_transposed=is_transposed and node.op_type not in _LAYERS)
        for name in node.output:
            is_float = name in floats
            known[name] = result._replace(sign=_sign(step, given), inputs=sources, maker=maker) if is_float else result
    return found


def _depends_on_rows(step: Step, data: _Known) -> bool:
    """Whether the node's kernel depends on the row count, as it does for any reduction but one of the last axes."""
    if step.operator not in ("ReduceMax", "ReduceMin"):
        return step.operator == "Hardmax"
    axes = {axis % step.rank(0) for axis in step.integers("axes", 1) or ()}
    return bool(axes) and (data.is_transposed or min(axes) + len(axes) < step.rank(0))


def _sign(step: Step, given: list[_Known]) -> Sign:
    if step.operator in ("Max", "Clip"):
        return max(each.sign for each in given[:2]) if not step.has(2) else Sign.ANY
    return given[0].sign if step.operator in _COPIES else sign_of(step.node, given)


def _of_constant(observations: Observations, name: str) -> _Known:
    value = observations.contents[1].get(name)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or not value.size:
        return _Known()
    sign = Sign.POSITIVE if value.min() > 0 else Sign.NOT_NEGATIVE if value.min() == 0 else Sign.ANY
    return _Known(sign, value.item() if value.size == 1 else None)
