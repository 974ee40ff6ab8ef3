"""Reads a node's constant operands, and puts new nodes beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from service.tensors import Tensor


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def set_operand(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def fixed_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of a weight or a Constant, unless a request or a function's caller can set them."""
    if value is None or value.is_graph_input():
        return None
    if (node := value.producer()) is None:
        return value.const_value
    if not is_standard(node, "Constant") or any(held.is_ref() for held in node.attributes.values()):
        return None
    if held := node.attributes.get("value_strings", node.attributes.get("value_string")):
        # onnx-ir would encode them as ASCII.
        words = np.array(held.value, object)
        encoded = [word.encode() if isinstance(word, str) else word for word in words.flat]
        return ir.StringTensor(encoded, shape=ir.Shape(words.shape), name=value.name)
    return ir.convenience.get_const_tensor(value)


def fixed_array(value: ir.Value | None) -> Tensor | None:
    tensor = fixed_tensor(value)
    return None if tensor is None else tensor.numpy()


def drop_if_unused(constant: ir.Value) -> None:
    if constant.uses() or constant.is_graph_output() or constant.graph is None:
        return
    if (node := constant.producer()) is not None:
        constant.graph.remove(node, safe=True)
    else:
        del constant.graph.initializers[constant.name or ""]


def add_weight(graph: ir.Graph, name: str, array: Tensor) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(weight)
    return weight


def new_node(name: str, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Node:
    """The node and its one output share the name."""
    return ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)


def insert_before(node: ir.Node, new: ir.Node) -> ir.Value:
    node.prepend(new)
    return new.outputs[0]


def pass_through(value: ir.Value, new: ir.Node, fresh: Callable[[str], str]) -> None:
    """Puts a node with no first input yet behind the value's producer. It takes over the name and the readers."""
    producer, result, name = value.producer(), new.outputs[0], value.name
    assert producer is not None
    result.type, result.shape, result.doc_string = value.type, value.shape, value.doc_string
    result.metadata_props.update(value.metadata_props)
    value.name, result.name = fresh(f"{name}_{producer.op_type}"), name
    producer.append(new)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    new.replace_input_with(0, value)
