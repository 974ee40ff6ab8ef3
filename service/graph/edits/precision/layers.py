"""Finds the nodes whose weights can be quantized."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from service.core.tensors import Tensor
from service.graph.draft.splicing import fixed_array, fixed_tensor, is_standard, operand
from service.graph.draft.structure import nodes

# A narrower table is no embedding, and with a scale for each row it would hardly shrink.
_NARROWEST_TABLE = 8


class Layer(NamedTuple):
    node: ir.Node
    weight: ir.Value
    # The weight's axis of output channels, or a table's of rows.
    axis: int

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def is_dense(self) -> bool:
        return self.node.op_type in ("MatMul", "Gemm") and not self.node.attributes.get_int("transA")

    @property
    def source(self) -> ir.Value:
        """The value that the weight is applied to."""
        value = self.node.inputs[int(self.is_table)]
        assert value is not None
        return value

    @property
    def matrix(self) -> Tensor:
        """A dense layer's weight, as [inputs, outputs]."""
        weight = np.asarray(fixed_array(self.weight))
        return weight if self.axis else weight.T

    @property
    def rounded_result(self) -> ir.Value | None:
        """Returns the value that must be quantized too for a Conv to run in integers, unless it is a graph output."""
        if self.node.op_type != "Conv":
            return None
        result = self.node.outputs[0]
        readers = result.consumers()
        if len(readers) == 1 and is_standard(readers[0], "Relu") and readers[0].graph is self.node.graph:
            result = readers[0].outputs[0]
        return None if result.is_graph_output() else result


def find_layers(graph: ir.Graph) -> list[Layer]:
    """Finds the quantizable layers, in bodies too. A weight with other readers is skipped, or it would be doubled."""
    layers = [layer for node in nodes(graph) if (layer := _layer(node)) is not None]
    readers = Counter(layer.weight for layer in layers)
    return [layer for layer in layers if readers[layer.weight] == len(layer.weight.uses())]


def layers_with_computed_weights(graph: ir.Graph) -> list[ir.Node]:
    """Returns the layers whose weight comes through an Identity, Reshape or Transpose, as exporters often write."""
    found = []
    for node in nodes(graph):
        weight = operand(node, 1) if is_standard(node, "MatMul", "Gemm", "Conv") else None
        source = None if weight is None or weight.dtype != ir.DataType.FLOAT else weight.producer()
        if source is None or not is_standard(source, "Identity", "Reshape", "Transpose"):
            continue
        if all(fixed_tensor(value) is not None for value in source.inputs):
            found.append(node)
    return found


def _layer(node: ir.Node) -> Layer | None:
    if not is_standard(node, "MatMul", "Gemm", "Conv", "Gather"):
        return None
    weight = operand(node, 0 if node.op_type == "Gather" else 1)
    tensor = fixed_tensor(weight)
    if weight is None or weight.is_graph_output() or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    shape = tensor.shape.numpy()
    if not tensor.size or (len(shape) != 2 and node.op_type != "Conv"):
        return None
    if node.op_type == "Gather" and (node.attributes.get_int("axis") or shape[1] < _NARROWEST_TABLE):
        return None
    if not np.isfinite(tensor.numpy()).all():
        return None
    is_by_column = node.op_type in ("MatMul", "Gemm") and not node.attributes.get_int("transB")
    return Layer(node, weight, int(is_by_column))
