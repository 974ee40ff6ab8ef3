"""Writes the nodes that take a tree operator's place."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from service.graph.edit.splicing import add_weight, insert_before, new_node
from service.tensors import Tensor

Operand: TypeAlias = ir.Value | Tensor | np.generic
# Writes a test of nodes that are the same for all rows, given as an array, or each row's own, given as a value.
NodeTest: TypeAlias = Callable[[ir.Value | Tensor], ir.Value]


class Writer:
    """Puts them before the operator. An array given as an operand becomes a weight, once however often it is used."""

    def __init__(self, place: ir.Node, opset: int, fresh: Callable[[str], str]) -> None:
        assert place.graph is not None
        self._place, self._graph, self._opset = place, place.graph, opset
        # A node's name may be made up, and so depend on the graph's history.
        self._prefix = next((value.name for value in place.outputs if value.name), "trees")
        self._fresh = fresh
        # Holding the array keeps its id from being used again.
        self._weights: dict[int, tuple[Operand, ir.Value]] = {}

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        inputs = [self._value(operand, op_type) for operand in operands]
        return insert_before(self._place, new_node(self._name(op_type), op_type, inputs, **attributes))

    def cast(self, value: ir.Value, dtype: np.dtype[Any] | type[np.generic]) -> ir.Value:
        return self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def reshape_rows(self, value: ir.Value, *shape: int) -> ir.Value:
        # With -1 for the rows, an empty batch would be ambiguous.
        return self("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, matrix: ir.Value, positions: Tensor | list[int] | int) -> ir.Value:
        return self("Gather", matrix, np.asarray(positions, np.int64), axis=1)

    def look_up(self, table: Tensor, positions: ir.Value | Tensor) -> ir.Value | Tensor:
        return self("Gather", table, positions) if isinstance(positions, ir.Value) else table[positions]

    def pick(self, matrix: ir.Value, column_by_node: Tensor, nodes: ir.Value | Tensor) -> ir.Value:
        """From each row, the columns that the nodes read."""
        positions = self.look_up(column_by_node, nodes)
        return self("GatherElements" if isinstance(nodes, ir.Value) else "Gather", matrix, positions, axis=1)

    def reduce(self, op_type: str, value: ir.Value, axis: int, keepdims: bool) -> ir.Value:
        if self._opset >= (13 if op_type == "ReduceSum" else 18):
            return self(op_type, value, np.array([axis], np.int64), keepdims=int(keepdims))
        return self(op_type, value, axes=[axis], keepdims=int(keepdims))

    def split_columns(self, matrix: ir.Value, count: int) -> list[ir.Value]:
        name = self._name("Split")
        parts = [ir.Value(name=self._fresh(f"{name}_part_{index}")) for index in range(count)]
        attributes = {"axis": 1} | ({"num_outputs": count} if self._opset >= 18 else {})
        self._place.prepend(ir.node("Split", [matrix], attributes, outputs=parts, name=name))
        return parts

    def _name(self, what: str) -> str:
        return self._fresh(f"{self._prefix}/{what}")

    def _value(self, operand: Operand, op_type: str) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if id(operand) not in self._weights:
            self._weights[id(operand)] = operand, self._weight(self._name(f"{op_type}_weight"), np.asarray(operand))
        return self._weights[id(operand)][1]

    def _weight(self, name: str, array: Tensor) -> ir.Value:
        if array.dtype != object:
            return add_weight(self._graph, name, array)
        texts = [text.encode() if isinstance(text, str) else text for text in array]
        tensor = ir.StringTensor(texts, shape=ir.Shape(array.shape), name=name)
        weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        self._graph.register_initializer(weight)
        return weight
