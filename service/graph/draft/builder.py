"""The node builder for an onnx-ir graph. Every rewrite of a draft builds with this."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from service.core.tensors import Tensor
from service.graph.builder import NodeBuilder
from service.graph.draft.splicing import take_over

Operand: TypeAlias = ir.Value | Tensor | np.generic


class Builder(NodeBuilder[Operand | None, ir.Value]):
    """Adds nodes before the node `place`, or at the end of the graph `place`. An array operand becomes a weight."""

    def __init__(self, place: ir.Node | ir.Graph, fresh: Callable[[str], str], prefix: str) -> None:
        super().__init__(fresh, prefix)
        self.place = place
        # Each array is stored once. Holding it keeps its id from being used again.
        self._weights: dict[int, tuple[Operand, ir.Value]] = {}

    def node(
        self, name: str, op_type: str, inputs: Sequence[ir.Value | None], outputs: Sequence[str] = (), **attributes: Any
    ) -> ir.Node:
        """Adds a node of this name. Without `outputs`, it has one output, which shares the name."""
        values = [ir.Value(name=each) for each in outputs or [name]]
        node = ir.node(op_type, inputs, attributes, outputs=values, name=name)
        if isinstance(self.place, ir.Node):
            self.place.prepend(node)
        else:
            self.place.append(node)
        return node

    def after(self, value: ir.Value, op_type: str, *others: ir.Value, **attributes: Any) -> ir.Node:
        """Adds a node that reads the value, right behind its producer. It takes over the value's name and readers."""
        producer = value.producer()
        assert producer is not None
        result = self(op_type, None, *others, **attributes)
        node = result.producer()
        assert node is not None
        producer.append(node)
        take_over(value, result)
        value.name = self._fresh(f"{value.name}_{producer.op_type}")
        node.replace_input_with(0, value)
        return node

    def weight(self, role: str, array: Tensor) -> ir.Value:
        name, graph = self.name(role), self.place.graph if isinstance(self.place, ir.Node) else self.place
        assert graph is not None
        tensor: ir.TensorProtocol
        if array.dtype == object:
            texts = [text.encode() if isinstance(text, str) else text for text in array]
            tensor = ir.StringTensor(texts, shape=ir.Shape(array.shape), name=name)
        else:
            tensor = ir.tensor(array, name=name)
        weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
        graph.register_initializer(weight)
        return weight

    def _add(
        self, name: str, op_type: str, operands: Sequence[Operand | None], output: str, attributes: dict[str, Any]
    ) -> ir.Value:
        inputs = [self._value(operand, op_type) for operand in operands]
        return self.node(name, op_type, inputs, [output], **attributes).outputs[0]

    def _value(self, operand: Operand | None, op_type: str) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if id(operand) not in self._weights:
            self._weights[id(operand)] = operand, self.weight(f"{op_type}_weight", np.asarray(operand))
        return self._weights[id(operand)][1]
