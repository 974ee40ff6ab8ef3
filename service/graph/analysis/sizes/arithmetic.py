"""Shape arithmetic on terms: the elements of the small values that a graph computes from its sizes."""

import math
from collections.abc import Sequence

import numpy as np

from service.core.tensors import Tensor
from service.graph.analysis.rows import counts
from service.graph.analysis.rows.observed import Step
from service.graph.analysis.sizes.known import Known, terms
from service.graph.analysis.sizes.terms import ONE, ROWS, ZERO, Symbols, Term, product
from service.graph.walk import reads

_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# Multiplying all operands by the row count multiplies the result by it.
_HOMOGENEOUS = frozenset({"Add", "Sub", "Sum", "Max", "Min", "Mod", "Abs"})
_ELEMENTWISE = _COMPARISONS | _HOMOGENEOUS | {"Mul", "Div", "Where", "Cast", "Floor", "Ceil", "Not", "And", "Or"}
# Each element of the result is an element of the first input.
_COPIES = counts.MOVES.keys() - {"Concat"} | {"Expand", "Tile", "Transpose"}
# A size fits into these.
_WIDE_TYPES = (np.dtype(np.int64), np.dtype(np.int32))


def elements_of_output(step: Step, known: Known) -> Tensor | None:
    """Returns the output's elements as terms, or None if they cannot be followed."""
    kind, name, used = step.operator, step.node.output[step.output], reads(step.node)
    if kind == "Size":
        return terms([product(known.shape(used[0]))], ())
    if kind == "Shape":
        return terms(list(known.shape(used[0])[step.attribute("start", 0) : step.attribute("end")]), (-1,))
    probed = known.observations.contents[1].get(name)
    given = [each for each in map(known.contents, used) if each is not None]
    if probed is None or len(given) < len(used) or not known.has_fixed_shape(name):
        return None
    if kind in counts.MOVES:
        data = given if kind == "Concat" else given[:1]
        if any(map(known.varies, used[len(data) :])):
            return None
        return np.array(counts.MOVES[kind](step, *data), object).reshape(probed.shape)
    if kind == "ReduceProd" and probed.size == 1 and probed.dtype in _WIDE_TYPES:
        return terms([product(given[0].flat)], probed.shape)
    if kind not in _ELEMENTWISE:
        return None
    dtypes = [known.observations.dtypes[each] for each in (*used, name)]
    # Only a comparison may narrow: a cast to a flag changes the number.
    is_whole = all(dtype in _WIDE_TYPES or (dtype.kind == "b" and kind != "Cast") for dtype in dtypes)
    operation = (kind, probed.dtype, step.attribute("fmod"))
    found = []
    for result, *operands in np.broadcast(probed, *given):
        number = np.asarray(result).item()
        if all(operand.is_constant for operand in operands):
            found.append(Term(number))
        elif is_whole:
            found.append(_whole(known.symbols, operation, operands, number))
        else:
            found.append(known.symbols.of(operation, operands, number, -math.inf))
    return terms(found, probed.shape)


def lower_bound_of_output(step: Step, known: Known) -> float:
    """Returns a lower bound on an output whose elements cannot be followed one by one."""
    kind, bounds = step.operator, [known.lower_bound(name) for name in reads(step.node)]
    if known.observations.dtypes.get(step.node.output[step.output]) not in _WIDE_TYPES:
        return -math.inf
    if kind in _COPIES or kind == "Cast" or (kind == "Range" and bounds[2] > 0):
        return bounds[0]
    return min(bounds) if kind == "Concat" else _lower_bound(kind, bounds)


def _whole(symbols: Symbols, operation: tuple[str, object, object], operands: list[Term], probed: float) -> Term:
    kind = operation[0]
    if (exact := _simplified(kind, operands, probed)) is not None:
        return exact
    if kind == "Sub" and operands[1].is_constant:
        least = operands[0].least - operands[1].factor
    else:
        least = _lower_bound(kind, [operand.least for operand in operands])
    scaled = operands[1:] if kind == "Where" else operands if kind in _HOMOGENEOUS | _COMPARISONS else []
    if {operand.degree for operand in scaled} != {1}:
        return symbols.of(operation, operands, probed, least)
    reduced = [*operands[: len(operands) - len(scaled)], *(operand.per_row for operand in scaled)]
    result = symbols.of(operation, reduced, probed, least)
    return result if kind in _COMPARISONS else result * ROWS


def _simplified(kind: str, operands: list[Term], probed: float) -> Term | None:
    first, last = operands[0], operands[-1]
    if kind == "Cast" or (kind == "Abs" and first.least >= 0):
        return first
    if kind == "Where":
        return (operands[1] if first.factor else last) if first.is_constant else None
    if len(operands) != 2:
        return None
    if kind in ("And", "Or"):
        deciding = ONE if kind == "Or" else ZERO
        return deciding if deciding in operands else None
    if kind == "Mul":
        return first * last
    if kind == "Div":
        return first.over(last)
    if kind in ("Add", "Sub"):
        added = last if kind == "Add" else last * Term(-1)
        if first.symbols == added.symbols:
            return Term(first.factor + added.factor) * Term(1, first.symbols)
        return first if added == ZERO else added if first == ZERO else None
    if first == last:
        return first if kind in ("Max", "Min") else Term(probed) if kind in _COMPARISONS else None
    for constant, other in ((first, last), (last, first)):
        if constant.is_constant and kind in ("Max", "Min") and constant.factor <= other.least:
            return other if kind == "Max" else constant
        if constant.is_constant and kind in _COMPARISONS and constant.factor < other.least:
            return ONE if probed else ZERO
    return None


def _lower_bound(kind: str, bounds: Sequence[float]) -> float:
    if kind in ("Add", "Sum"):
        return sum(bounds)
    if kind in ("Max", "Min", "Where"):
        return max(bounds) if kind == "Max" else min(bounds[kind == "Where" :])
    if kind == "Abs" or (kind in ("Mul", "Div", "Mod") and min(bounds) >= 0):
        return math.prod(bounds) if kind == "Mul" else 0
    return -math.inf
