"""Keeps the types and shapes written on values true.

A stale shape passes onnx's checker and makes onnxruntime fold Shape to the old size. But an exporter knows more
than onnx can infer, and onnxruntime's fusions use that. So only what lies behind a change is inferred again.
"""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from service.graph import walk
from service.graph.edit import bridge
from service.graph.edit.structure import bodies, graphs, own_values, reads

# Inference reads shapes, axes and scales, which are this small. Of larger weights it gets only the shape.
_LARGEST_OPERAND = 256
_INVENTED_NAME = "unk__"


class Snapshot:
    """What each value was computed from when its annotation was last known to hold."""

    def __init__(self, graph: ir.Graph) -> None:
        self._nodes: dict[ir.Node, object] = {}
        self._sources: dict[ir.Value, object] = {}
        for each in graphs(graph):
            self._nodes.update((node, _node_state(node)) for node in each)
            self._sources.update((value, _source_state(value)) for value in _sources(each))

    def stale_values(self, graph: ir.Graph) -> set[ir.Value]:
        """Of a graph that is in order. Its inputs and weights are never stale."""
        stale: set[ir.Value] = set()
        changed = {value for value in _sources(graph) if self._has_changed(value)}
        for node in graph:
            inner = [each for body in bodies(node) for each in graphs(body)]
            is_changed = (
                self._nodes.get(node) != _node_state(node)
                or any(value in changed or value in stale for value in reads(node))
                or any(self._nodes.get(each) != _node_state(each) for body in inner for each in body)
                or any(self._has_changed(value) for body in inner for value in _sources(body))
            )
            if is_changed:
                stale.update(node.outputs)
                stale.update(value for body in inner for value in own_values(body) if not value.is_initializer())
        return stale

    def _has_changed(self, source: ir.Value) -> bool:
        return self._sources.get(source) != _source_state(source)


def refresh(model: ir.Model, stale: set[ir.Value], declared: set[ir.Value]) -> None:
    """Where inference finds less than was `declared` on an input or output of a fragment, the declaration stands."""
    edges = {value: (value.type, value.shape) for value in stale if value.is_graph_output() or value.is_graph_input()}
    for value in stale:
        # A body's scalars, such as a Loop's counter, stay scalars.
        if not (value.is_graph_input() and value.shape is not None and value.shape.rank() == 0):
            value.shape = None
        value.type = None
    infer(model)
    for value, (kind, shape) in edges.items():
        value.type = value.type or kind
        if shape is not None and value.graph is model.graph:
            # ONNX wants a rank on each output. Sizes may be stale, but their names do no harm.
            names = ir.Shape([None if isinstance(size, int) else size for size in shape])
            _fill(value, shape if value in declared else names)


def infer(model: ir.Model) -> None:
    """Adds what onnx can infer to what is written. Whether the graph is valid is left to onnxruntime."""
    with _without_weights(model):
        skeleton = bridge.to_proto(model)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        _read_back(model.graph, onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph, _names(model))


def _read_back(graph: ir.Graph, inferred: onnx.GraphProto, known_names: set[str | None]) -> None:
    types = {info.name: info.type for info in (*inferred.input, *inferred.output, *inferred.value_info)}
    for value in own_values(graph):
        if value.name in types and not value.is_initializer():
            found = bridge.read_type(types[value.name])
            value.type = value.type or found.type
            if found.shape is not None:
                _fill(value, ir.Shape([None if _is_invented(size, known_names) else size for size in found.shape]))
    for node, proto in zip(graph, inferred.node, strict=True):
        for body, inferred_body in zip(bodies(node), walk.bodies(proto), strict=True):
            _read_back(body, inferred_body, known_names)


def _is_invented(size: int | ir.SymbolicDim, known_names: set[str | None]) -> bool:
    """onnx numbers the sizes that it cannot name, and those numbers would depend on a graph's history."""
    return not isinstance(size, int) and str(size.value).startswith(_INVENTED_NAME) and size.value not in known_names


def _names(model: ir.Model) -> set[str | None]:
    return {size.value for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}


def _fill(value: ir.Value, shape: ir.Shape) -> None:
    if value.shape is None:
        value.shape = shape.copy()
    elif value.shape.rank() == shape.rank() and value.shape.has_unknown_dim():
        value.shape = value.shape.copy()
        for axis, size in enumerate(shape):
            if value.shape.is_unknown_dim(axis):
                value.shape[axis] = size


@contextlib.contextmanager
def _without_weights(model: ir.Model) -> Iterator[None]:
    weights = {value: value.const_value for graph in graphs(model.graph) for value in graph.initializers.values()}
    for value, tensor in weights.items():
        assert tensor is not None
        # A caller may override a weight that is also an input, so nothing follows from its contents.
        if tensor.size > _LARGEST_OPERAND or value.is_graph_input():
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor("#", None, None, tensor.dtype, shape=shape, name=value.name or "")
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype)
    try:
        yield
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor


def _sources(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values()]


def _source_state(value: ir.Value) -> object:
    return bridge.type_name(value), bridge.dimensions(value), value.const_value


def _node_state(node: ir.Node) -> object:
    outputs = [tuple(body.outputs) for body in bodies(node)]
    return node.op_identifier(), node.inputs, node.outputs, dict(node.attributes), outputs
