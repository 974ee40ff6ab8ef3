"""Reads and replaces a node's operands."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from service.core.errors import listing
from service.core.tensors import Tensor


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def set_operand(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def weights_as_inputs(graph: ir.Graph) -> str | None:
    """Says which weights are not fixed because a request may set them, and how to fix them. None if there are none."""
    if not (names := [value.name for value in graph.inputs if value.is_initializer() and value.uses()]):
        return None
    return (
        f"the weights {listing(names)} are also inputs, which a request may set; to fix them, first apply `extract` "
        "with the model's outputs and only its other inputs"
    )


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


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, type and readers of `old`."""
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def inline(model: ir.Model, functions: set[ir.OperatorIdentifier]) -> None:
    if not functions:
        return
    for key in sorted(functions):
        imports = model.functions[key].opset_imports
        # ONNX lets the versions differ only where the function's operators are the same in both.
        imports.update({domain: model.opset_imports.setdefault(domain, each) for domain, each in imports.items()})
    InlinePass(criteria=lambda function: function.identifier() in functions)(model)
    for key in functions:
        model.functions.pop(key, None)
