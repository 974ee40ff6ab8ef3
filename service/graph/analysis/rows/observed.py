"""Records the shapes and contents that probes observed, and presents a node together with them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from service.core.tensors import Tensor, Value
from service.graph.files import Model
from service.graph.walk import attribute, label, needed_nodes, operator, reads

# Axes, pads and shapes are this small; of anything larger, only the shape matters.
LARGEST_OPERAND = 64
_OPERAND_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL)


# The shape and the type of each weight that is too large to look at.
Weights = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


class NotProven(Exception):
    """A proof failed. The message says why requests may not be merged or padded."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        """`remedy` says how the model's owner can get it merged."""
        super().__init__(cause)
        self.remedy = remedy


@dataclass(frozen=True)
class Exposed:
    """A model in which every value that the checks need is an output."""

    serialized: bytes
    # Values that follow from the inputs, and the fixed values that their nodes read.
    varying: list[str]
    fixed: list[str]
    weights: Weights


def expose(model: Model, inputs: Iterable[str]) -> Exposed:
    graph = model.graph
    varying = dict.fromkeys(inputs)
    fixed: dict[str, None] = {}
    for node in needed_nodes(graph):
        if any(name in varying for name in reads(node)):
            fixed.update(dict.fromkeys(name for name in node.input if name and name not in varying))
            varying.update(dict.fromkeys(name for name in node.output if name))
    weights = {
        tensor.name: (tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        for tensor in graph.initializer
        if tensor.data_type not in _OPERAND_TYPES or math.prod(tensor.dims) > LARGEST_OPERAND
    }
    wanted = [name for name in fixed if name not in weights]
    # Appending to a serialized message appends to its repeated fields, with no copy of the weights.
    addition = Model()
    outputs = {value.name for value in graph.output}
    addition.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*varying, *wanted) if name not in outputs)
    return Exposed(model.SerializeToString() + addition.SerializeToString(), list(varying), wanted, weights)


@dataclass
class Observations:
    """The shape of each value at several row counts, and the contents of those that could steer an operator."""

    shapes: dict[int, dict[str, tuple[int, ...] | None]] = field(default_factory=dict)
    contents: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)

    def add(self, rows: int, values: dict[str, Value], weights: Weights) -> None:
        self.shapes[rows] = {name: shape for name, (shape, _) in weights.items()}
        self.shapes[rows] |= {name: _shape(value) for name, value in values.items()}
        self.dtypes |= {name: dtype for name, (_, dtype) in weights.items()}
        self.dtypes |= {name: value.dtype for name, value in values.items() if isinstance(value, np.ndarray)}
        self.contents[rows] = {
            name: value
            for name, value in values.items()
            if isinstance(value, np.ndarray) and (value.size <= LARGEST_OPERAND or value.dtype.kind == "i")
        }

    def shape(self, name: str, rows: int = 1) -> tuple[int, ...]:
        shape = self.shapes[rows].get(name)
        if shape is None:
            raise NotProven(f"the value {name[-80:]!r} is not a tensor, so its rows cannot be followed")
        return shape


def _shape(value: Value) -> tuple[int, ...] | None:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    # ZipMap's one map for each row.
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return (len(value),)
    return None


@dataclass
class Step:
    """A node as it ran on a single row. Inputs are named by their position."""

    node: onnx.NodeProto
    opset: int
    observations: Observations
    # The names of the values that carry rows, and of those that a request can set without rows.
    row_values: Iterable[str]
    set_by_request: set[str]
    output: int = 0

    @property
    def operator(self) -> str:
        return operator(self.node)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, index: int) -> bool:
        return index < len(self.node.input) and bool(self.node.input[index])

    def carries_rows(self, index: int) -> bool:
        return self.has(index) and self.node.input[index] in self.row_values

    def shape(self, index: int) -> tuple[int, ...]:
        return self.observations.shape(self.node.input[index])

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.observations.shape(self.node.output[self.output])

    @property
    def output_rank(self) -> int:
        return len(self.output_shape)

    def axis(self, default: int, name: str = "axis") -> int:
        """An attribute that names an axis of the first input, counted from the front."""
        return int(self.attribute(name, default)) % max(1, self.rank(0))

    def operand(self, index: int) -> Tensor:
        """Returns an input that controls the operator. Raises NotProven if a request can change its contents."""
        name = self.node.input[index]
        contents = self.observations.contents[1].get(name)
        if contents is None or name in self.row_values or name in self.set_by_request:
            raise NotProven(
                f"a request's values steer {label(self.node)}",
                "if an input sets them needlessly, give the node a constant with `set_initializer` and `replace_input`",
            )
        return contents

    def integers(self, name: str, index: int) -> list[int] | None:
        """A list that is an attribute in older opsets and an input in newer ones."""
        if self.has(index):
            return [int(item) for item in self.operand(index).ravel()]
        listed = self.attribute(name)
        return None if listed is None else list(listed)
