"""Computes the shape of each operator's result, as symbolic terms."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

import onnx

from service.graph.analysis.rows.axes import MOST_ROWS, OPEN_END, RULES
from service.graph.analysis.rows.counts import slices
from service.graph.analysis.rows.observed import NotProven, Step
from service.graph.analysis.rows.tokens import COUNT_TOKENS, counts_across_columns
from service.graph.analysis.sizes.known import Known, Shape, steered
from service.graph.analysis.sizes.terms import ONE, ROWS, ZERO, Term, product
from service.graph.walk import bodies, label, reads

# The input that names each operator's axes, which must be constant.
_AXES_INPUT = {"Slice": 3, "Pad": 3, "DFT": 2, **dict.fromkeys(("Squeeze", "Unsqueeze", "CumSum", "CumProd"), 1)}
# These are shaped as one of their inputs, whatever the others are.
_SHAPED_AS = {"GatherElements": 1, "ScatterElements": 0, "ScatterND": 0}
# Each axis of their output is an input's, a size of their weights, or a count of windows, so none is empty.
_NEVER_EMPTY = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "Concat"})


def shape_of_output(step: Step, known: Known, opsets: Mapping[str, int]) -> Shape:
    """Returns the output's symbolic shape. Raises NotProven if it cannot be followed, or its rank may change."""
    kind = step.operator
    if kind in _AXES_INPUT or kind.startswith("Reduce"):
        known.require_fixed(step, _AXES_INPUT.get(kind, 1))
    if kind in ("GatherND", "ScatterND") and not known.shape(step.node.input[1])[-1].is_constant:
        raise steered(step)
    if kind in _SHAPED_AS:
        shape = known.shape(step.node.input[_SHAPED_AS[kind]])
    elif kind in _RULES:
        shape = tuple(_RULES[kind](step, known))
    else:
        shape = _by_axes(step, known, opsets)
    if tuple(size.probed for size in shape) != step.output_shape:
        raise NotProven(f"the sizes of {label(step.node)} cannot be followed")
    return shape


def _by_axes(step: Step, known: Known, opsets: Mapping[str, int]) -> Shape:
    """Keeps the size of each axis whose positions the operator treats separately, and asks onnx for the others."""
    landing: dict[int, list[Term]] = {}
    if rule := RULES.get(step.operator):
        for index, name in enumerate(step.node.input):
            for axis, size in enumerate(known.shape(name) if name else ()):
                if (landed := rule(step, index, axis)) is not None:
                    landing.setdefault(landed, []).append(size)
    inferred = {} if landing.keys() >= set(range(step.output_rank)) else _inferred(step, known, opsets)
    return tuple(
        _broadcast(known, landing[axis], probed) if axis in landing else inferred.get(axis) or _new(step, known, axis)
        for axis, probed in enumerate(step.output_shape)
    )


def cannot_run(step: Step, known: Known) -> bool:
    """Whether the node's inputs have shapes that its operator refuses, at every size and for all values."""
    try:
        _infer(step, known, {})
    except onnx.shape_inference.InferenceError:
        # onnx cannot infer a node with a body by itself.
        return not any(bodies(step.node))
    except (onnx.defs.SchemaError, onnx.checker.ValidationError):
        pass
    return False


def _inferred(step: Step, known: Known, opsets: Mapping[str, int]) -> dict[int, Term]:
    # onnx has no schemas for onnxruntime's own operators, and is stricter about some others.
    with contextlib.suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return _infer(step, known, opsets)
    return {}


def _infer(step: Step, known: Known, opsets: Mapping[str, int]) -> dict[int, Term]:
    node, observations = step.node, known.observations
    named: dict[Term, str] = {}
    types, constants = {}, {}
    for name in filter(None, node.input):
        sizes = [
            int(size.factor) if size.is_constant else named.setdefault(size, f"size{len(named)}")
            for size in known.shape(name)
        ]
        element = onnx.helper.np_dtype_to_tensor_dtype(observations.dtypes[name])
        types[name] = onnx.helper.make_tensor_type_proto(element, sizes)
        if name not in step.row_values and not known.varies(name) and name in observations.contents[1]:
            constants[name] = onnx.numpy_helper.from_array(observations.contents[1][name])
    schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, step.opset), node.domain)
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants).get(node.output[step.output])
    by_name = {name: size for size, name in named.items()}
    return {
        axis: by_name.get(size.dim_param) or Term(size.dim_value)
        for axis, size in enumerate(found.tensor_type.shape.dim if found else ())
        if size.dim_param in by_name or size.HasField("dim_value")
    }


def _new(step: Step, known: Known, axis: int, sources: Iterable[Term] = (), least: int = 0) -> Term:
    """Makes a new symbol for a size that is computed from `sources`, which may not depend on the row count."""
    if step.operator in _NEVER_EMPTY and all(size.least > 0 for each in reads(step.node) for size in known.shape(each)):
        least = 1
    return known.symbols.of((step.node.output[step.output], "axis", axis), sources, step.output_shape[axis], least)


def _broadcast(known: Known, sizes: Iterable[Term], probed: int) -> Term:
    def of_two(left: Term, right: Term) -> Term:
        for one, other in ((left, right), (right, left)):
            is_within = other.least >= 1 and other.factor == len(other.symbols) == 1 and other.symbols[0].at_most == one
            if other in (ONE, one) or is_within or (one.is_constant and one != ONE and not other.degree):
                return one
        return known.symbols.of(("broadcast", probed), (left, right), probed, max(0, min(left.least, right.least)))

    return reduce(of_two, sizes, ONE)


def _reshape(step: Step, known: Known) -> list[Term]:
    given = known.shape(step.node.input[0])
    sizes, copies_zeros = known.operand(step, 1), not step.attribute("allowzero", 0)
    for axis, size in enumerate(sizes):
        if size == ZERO and copies_zeros:
            sizes[axis] = given[axis]
        elif not size.is_constant and size.least < copies_zeros and (size,) != given[axis : axis + 1]:
            # At some size it may be 0, which copies the input's, or -1.
            sizes[axis] = _new(step, known, axis, [size, *given[axis : axis + 1]])
    if Term(-1) in sizes:
        axis = sizes.index(Term(-1))
        total, others = product(given), product(sizes[:axis] + sizes[axis + 1 :])
        if (rest := total.over(others)) is None and total.degree != others.degree:
            raise NotProven(f"at other sizes, {label(step.node)} may cut across rows")
        sizes[axis] = rest or _new(step, known, axis, least=int(total.least > 0))
    return sizes


def _flatten(step: Step, known: Known) -> list[Term]:
    given, axis = known.shape(step.node.input[0]), step.attribute("axis", 1)
    return [product(given[:axis]), product(given[axis:])]


def _squeeze(step: Step, known: Known) -> list[Term]:
    given = known.shape(step.node.input[0])
    if not (axes := step.integers("axes", 1)):
        if any(size.least < 2 and not size.is_constant for size in given):
            raise steered(step)
        return [size for size in given if size != ONE]
    return [size for axis, size in enumerate(given) if axis not in axes and axis - len(given) not in axes]


def _unsqueeze(step: Step, known: Known) -> list[Term]:
    sizes = list(known.shape(step.node.input[0]))
    for axis in sorted(axis % step.output_rank for axis in step.integers("axes", 1) or ()):
        sizes.insert(axis, ONE)
    return sizes


def _expand(step: Step, known: Known) -> list[Term]:
    both = [
        [*[ONE] * (step.output_rank - len(sizes)), *sizes]
        for sizes in (known.shape(step.node.input[0]), known.operand(step, 1))
    ]
    return [_broadcast(known, pair, probed) for probed, *pair in zip(step.output_shape, *both, strict=True)]


def _tile(step: Step, known: Known) -> list[Term]:
    return [size * times for size, times in zip(known.shape(step.node.input[0]), known.operand(step, 1), strict=True)]


def _range(step: Step, known: Known) -> list[Term]:
    start, end, stride = (known.operand(step, index)[0] for index in range(3))
    if (start, stride) == (ZERO, ONE) and end.least >= 0 and step.observations.dtypes[step.node.input[1]].kind == "i":
        return [end]
    return [_new(step, known, 0, (start, end, stride))]


def _slice(step: Step, known: Known) -> list[Term]:
    sizes = list(known.shape(step.node.input[0]))
    for position, (axis, window) in enumerate(slices(step).items()):
        start, end, stride = (
            known.operand(step, index)[position] if step.has(index) else Term(probed)
            for index, probed in ((1, window.start), (2, window.stop), (4, window.step))
        )
        size, probed, is_from_start = sizes[axis], step.output_shape[axis], (start, stride) == (ZERO, ONE)
        beyond = min(OPEN_END, size.factor * MOST_ROWS) if size.symbols == ROWS.symbols else OPEN_END
        is_from_start |= stride == ONE and start.is_constant and start.factor <= -beyond
        if is_from_start and (end == size or end.least >= beyond):
            continue
        if all(each.is_constant for each in (size, start, end, stride)):
            sizes[axis] = Term(probed)
        elif is_from_start and end.is_constant and 0 <= end.factor <= size.least and not size.degree:
            sizes[axis] = end
        elif is_from_start and end.least >= 0:
            sizes[axis] = known.symbols.of("first", (size, end), probed, min(size.least, end.least), at_most=end)
        else:
            sizes[axis] = known.symbols.of("slice", (size, start, end, stride), probed, 0)
    return sizes


def _pad(step: Step, known: Known) -> list[Term]:
    sizes = list(known.shape(step.node.input[0]))
    pads = known.operand(step, 1) if step.has(1) else list(map(Term, step.attribute("pads")))
    axes = step.integers("axes", 3) or range(len(sizes))
    for position, axis in enumerate(axes):
        parts, probed = [sizes[axis], *pads[position :: len(axes)]], step.output_shape[axis]
        if all(part.is_constant for part in parts):
            sizes[axis] = Term(probed)
        elif parts[1:] != [ZERO, ZERO]:
            sizes[axis] = known.symbols.of("pad", parts, probed, max(0, sum(part.least for part in parts)))
    return sizes


def _resize(step: Step, known: Known) -> list[Term]:
    sizes = list(known.shape(step.node.input[0]))
    axes = step.attribute("axes") or range(len(sizes))
    index = 3 if step.has(3) else 1 if step.opset < 11 else 2
    amounts = known.operand(step, index) if step.has(index) else list(map(Term, step.attribute("scales")))
    is_exact = index == 3 and step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    for axis, amount in zip(axes, amounts, strict=True):
        if is_exact and (amount == sizes[axis] or not (amount.degree or sizes[axis].degree)):
            sizes[axis] = amount
        elif index == 3 or amount != ONE:
            sizes[axis] = _new(step, known, axis, (sizes[axis], amount), int(min(amount.least, sizes[axis].least) >= 1))
    return sizes


def _count_tokens(step: Step, known: Known) -> list[Term]:
    texts = known.shape(step.node.input[0])
    if not texts or (counts_across_columns(step) and product(texts[1:]) != ONE):
        raise steered(step)
    return [texts[0], Term(step.output_shape[1])]


_RULES: dict[str, Callable[[Step, Known], list[Term]]] = {
    COUNT_TOKENS: _count_tokens,
    "ConstantOfShape": lambda step, known: known.operand(step, 0),
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
