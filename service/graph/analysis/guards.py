"""Adds nodes that keep a request from crashing onnxruntime, or from running on past its deadline.

A guard changes no answer that onnxruntime gives without it, except on the empty tensors that it refuses.
"""

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from service.graph import traits, walk
from service.graph.builder import ProtoBuilder
from service.graph.files import Model
from service.graph.skeleton import Skeleton, types_in
from service.graph.walk import attribute, operator
from service.runtime.faults import REFUSAL_MARK

_PREFIX = "ortserve.guard."
# Narrower integers are divided as 32-bit ones, which cannot overflow.
_TRAPPING_TYPES: dict[int, type] = {TensorProto.INT32: np.int32, TensorProto.INT64: np.int64}
# These give only values of their first input.
_PICKS = frozenset({"Identity", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape"})
# onnxruntime may compute these while it loads, whatever their inputs hold.
_FOLDABLE = frozenset({"Shape", "Size", "If"})


class _Known(NamedTuple):
    types: ChainMap[str, onnx.TypeProto.Tensor]
    # The values of integer constants. A size is recorded as [0], since it only matters that it is not negative.
    integers: ChainMap[str, np.ndarray | None]


def guarded(model: Model, skeleton: Skeleton) -> Model | None:
    """Returns a copy of the model with guards, or None if it needs none. Modifies the skeleton's graph."""
    build = ProtoBuilder(skeleton.graph, _PREFIX)
    _visit(build, skeleton.typed, _Known(ChainMap(), ChainMap()), traits.request_inputs(model))
    if next(build.numbers) == 0:
        return None
    walk.sort_nodes(skeleton.graph)
    copy = Model()
    copy.CopyFrom(model)
    for field in ("node", "value_info"):
        copy.graph.ClearField(field)
        getattr(copy.graph, field).extend(getattr(skeleton.graph, field))
    return copy


def _visit(build: ProtoBuilder, typed: onnx.GraphProto, outer: _Known, request_inputs: set[str]) -> None:
    graph = build.graph
    integers: dict[str, np.ndarray | None] = {value.name: None for value in graph.input}
    integers |= {each.name: _integers(each) for each in graph.initializer if each.name not in request_inputs}
    known = _Known(outer.types.new_child(types_in(typed)), outer.integers.new_child(integers))
    for node, twin in zip(list(graph.node), typed.node, strict=True):
        for body, typed_body in zip(walk.bodies(node), walk.bodies(twin), strict=True):
            may_be_empty = operator(node) in ("Loop", "Scan") and not _keeps_a_node(body)
            _visit(build.on(body), typed_body, known, request_inputs)
            if may_be_empty:
                # A run can be cancelled only before a node, so add one that the optimizer cannot remove.
                build.on(body)("RandomUniform", shape=[1], seed=0.0)
        _guard(build, node, known)
        if operator(node) in ("Constant", "Shape", "Size", *_PICKS):
            integers[node.output[0]] = _integers_given(node, known)


def _guard(build: ProtoBuilder, node: onnx.NodeProto, known: _Known) -> None:
    match operator(node):
        case "Div":
            _wrap_quotient(build, node, known)
        case "STFT":
            if any(node.input[2:3]):
                _require_elements(build, node, 2, [0], known)
            if any(node.input[3:]) and not _is_positive_constant(node.input[3], known):
                length = node.input[3]
                one = _one_unless_zero(build, length, f"{walk.label(node)} needs a frame_length above 0")
                node.input[3] = build("Mul", length, one)
        case "LSTM" | "com.microsoft.DynamicQuantizeLSTM":
            _require_elements(build, node, 0, [1], known)
        case "GRU":
            _require_elements(build, node, 0, [0, 1], known)
        case "InstanceNormalization" if _type_of(node.input, known) == TensorProto.FLOAT16:
            _require_elements(build, node, 0, range(2, _rank_of(node.input[:1], known)), known)
        case "ConvTranspose" if _rank_of(node.input[:2], known) == 5:
            _require_elements(build, node, 0, [2, 3], known)


def _wrap_quotient(build: ProtoBuilder, node: onnx.NodeProto, known: _Known) -> None:
    """Dividing the lowest integer by -1 crashes the process. Divide it by 1, which equals the wrapped result."""
    element = _type_of([*node.input, *node.output], known)
    if (dtype := _TRAPPING_TYPES.get(element)) is None:
        return
    dividend, divisor = node.input
    trap = ((dividend, np.iinfo(dtype).min), (divisor, -1))
    if any((held := known.integers.get(name)) is not None and value not in held for name, value in trap):
        return
    matches = (build("Equal", name, build.constant(value, dtype)) for name, value in trap)
    traps = build("Cast", build("And", *matches), to=element)
    # Old opsets have no Where.
    node.input[1] = build("Add", divisor, build("Add", traps, traps))


def _require_elements(
    build: ProtoBuilder, node: onnx.NodeProto, position: int, axes: Sequence[int], known: _Known
) -> None:
    name = node.input[position]
    declared = known.types.get(name, onnx.TypeProto.Tensor())
    fixed = {axis for axis, size in enumerate(declared.shape.dim) if size.dim_value > 0}
    if not (free := [axis for axis in axes if axis not in fixed]):
        return
    shape = build("Shape", name)
    size = build("ReduceProd", build("Gather", shape, build.constant(free, np.int64)))
    one = _one_unless_zero(build, size, f"{walk.label(node)} cannot take an empty tensor")
    node.input[position] = build("Reshape", name, build("Mul", shape, one))
    # Shape inference would stop at the Reshape, and later nodes would lose their optimizations.
    if declared.HasField("shape"):
        sizes = [size.dim_value or None for size in declared.shape.dim]
        annotation = onnx.helper.make_tensor_value_info(node.input[position], declared.elem_type, sizes)
        build.graph.value_info.append(annotation)


def _one_unless_zero(build: ProtoBuilder, integer: str, refusal: str) -> str:
    """Adds `integer / integer`. On zero, onnxruntime's error quotes the node's name, which holds the refusal."""
    one = build("Div", integer, integer)
    build.graph.node[-1].name += f"{REFUSAL_MARK}{refusal}{REFUSAL_MARK}"
    return one


def _keeps_a_node(body: onnx.GraphProto) -> bool:
    """Whether a node gives one of the body's outputs from the values of its inputs, so that no optimizer empties it."""
    inputs = {value.name for value in body.input}
    varying = set(inputs)
    for node in body.node:
        if operator(node) not in _FOLDABLE and not varying.isdisjoint(walk.reads(node)):
            varying.update(node.output)
    return any(value.name in varying and value.name not in inputs for value in body.output)


def _type_of(names: Sequence[str], known: _Known) -> int:
    return next((known.types[name].elem_type for name in names if name in known.types), 0)


def _rank_of(names: Sequence[str], known: _Known) -> int:
    return max((len(known.types[name].shape.dim) for name in names if name in known.types), default=0)


def _is_positive_constant(name: str, known: _Known) -> bool:
    return (held := known.integers.get(name)) is not None and bool((held > 0).all())


def _integers(tensor: TensorProto) -> np.ndarray | None:
    is_readable = tensor.data_type in _TRAPPING_TYPES and not tensor.external_data
    return onnx.numpy_helper.to_array(tensor) if is_readable else None


def _integers_given(node: onnx.NodeProto, known: _Known) -> np.ndarray | None:
    if operator(node) in _PICKS:
        return known.integers.get(node.input[0])
    if operator(node) != "Constant":
        return np.zeros(1, np.int64)
    if (tensor := attribute(node, "value")) is not None:
        return _integers(tensor)
    plain = attribute(node, "value_int", attribute(node, "value_ints"))
    return None if plain is None else np.array(plain, np.int64)
