"""A graph as JSON, under the names that edits accept."""

import math
import re
from collections import Counter
from typing import Any

import onnx_ir as ir

from service.graph.draft import bridge
from service.graph.draft.draft import Draft
from service.graph.draft.structure import bodies, nodes, own_values

# Longer lists and larger tensors are weights, which the file holds.
_MOST_ITEMS = 1024
_MOST_WEIGHT_ITEMS = 16
# PyTorch lists the modules around a node, from the outermost in, and then the node's own name.
_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
_INNERMOST_MODULE = re.compile(r"'([^']+)', '[^']*'\]$")
_Kind = ir.AttributeType


def view(draft: Draft) -> dict[str, Any]:
    draft.settle()
    found = nodes(draft.graph)
    consumers: dict[ir.Value, dict[str | None, None]] = {}
    _note_consumers(draft.graph, consumers)
    return {
        **_graph(draft.graph, consumers),
        "op_counts": dict(sorted(Counter(node.op_type for node in found).items())),
        "opsets": {domain or "ai.onnx": version for domain, version in sorted(draft.model.opset_imports.items())},
        "functions": [f"{function.domain}.{function.name}" for function in draft.model.functions.values()],
        "metadata": draft.model.metadata_props,
    }


def _note_consumers(graph: ir.Graph, consumers: dict[ir.Value, dict[str | None, None]]) -> None:
    """Lists each value's readers in graph order. A value's own list of uses depends on the order of edits."""
    for node in graph:
        for value in node.inputs:
            if value is not None:
                consumers.setdefault(value, {})[node.name] = None
        for body in bodies(node):
            _note_consumers(body, consumers)


def _graph(graph: ir.Graph, consumers: dict[ir.Value, dict[str | None, None]]) -> dict[str, Any]:
    return {
        "inputs": [value.name for value in graph.inputs],
        "outputs": [value.name for value in graph.outputs],
        "nodes": [
            {
                "name": node.name,
                "op_type": node.op_type,
                "domain": node.domain,
                **_module(node),
                "inputs": ["" if value is None else value.name for value in node.inputs],
                "outputs": [value.name for value in node.outputs],
                "attributes": {
                    name: _graph(held.value, consumers) if held.type == _Kind.GRAPH else _attribute(held)
                    for name, held in node.attributes.items()
                },
            }
            for node in graph
        ],
        "values": [_value(value) | {"consumers": list(consumers.get(value, ()))} for value in own_values(graph)],
    }


def _module(node: ir.Node) -> dict[str, str]:
    found = _INNERMOST_MODULE.search(node.metadata_props.get(_TORCH_SCOPES, ""))
    return {"module": found[1]} if found else {}


def _value(value: ir.Value) -> dict[str, Any]:
    producer = value.producer()
    entry = {
        "name": value.name,
        "dtype": bridge.type_name(value),
        "shape": bridge.dimensions(value),
        "producer": None if producer is None else producer.name,
        "initializer": value.is_initializer(),
    }
    tensor = value.const_value
    if value.is_initializer() and tensor is not None and tensor.size <= _MOST_WEIGHT_ITEMS:
        entry["data"] = _items(tensor)
    return entry


def _attribute(attribute: ir.Attr) -> Any:
    held = attribute.value
    if attribute.type == _Kind.TENSOR:
        data = {"data": _items(held)} if held.size <= _MOST_ITEMS else {}
        return {"dtype": bridge.dtype_name(held.dtype), "shape": held.shape.numpy(), **data}
    if attribute.type in (_Kind.FLOATS, _Kind.INTS, _Kind.STRINGS):
        shown = [_item(item) for item in held[:_MOST_ITEMS]]
        return shown if len(held) <= _MOST_ITEMS else {"length": len(held), "first": shown[:_MOST_WEIGHT_ITEMS]}
    if attribute.type == _Kind.TYPE_PROTO:
        return bridge.type_name(ir.Value(type=held.type))
    return _item(held) if attribute.type in (_Kind.FLOAT, _Kind.INT, _Kind.STRING) else None


def _items(tensor: ir.TensorProtocol) -> list[Any]:
    items = tensor.string_data() if isinstance(tensor, ir.StringTensor) else tensor.numpy().ravel().tolist()
    return [_item(item) for item in items]


def _item(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, float) and not math.isfinite(item):
        return "NaN" if math.isnan(item) else "Infinity" if item > 0 else "-Infinity"
    return str(item) if isinstance(item, complex) else item
