"""The conversion of one node to the next opset, with the checks that need only the two schemas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from service.core.errors import quote
from service.core.tensors import Tensor
from service.graph.draft import bridge, splicing
from service.graph.draft.builder import Builder
from service.graph.opsets.supported import schema_of


class Unconvertible(Exception):
    """A node cannot be expressed in the target opset."""


def formal(parameters: Sequence[OpSchema.FormalParameter], index: int) -> OpSchema.FormalParameter:
    """Returns the schema's parameter for this position. The last one may be variadic."""
    return parameters[min(index, len(parameters) - 1)]


@dataclass
class Step:
    node: ir.Node
    old: int
    new: int
    target: int
    fresh: Callable[[str], str]
    # The nodes that have taken its place, which are still in the old opset.
    successors: list[ir.Node] = field(default_factory=list)

    @property
    def add(self) -> Builder:
        return Builder(self.node, self.fresh, f"{self.node.outputs[0].name}_")

    def obstacle(self, reason: str) -> Unconvertible:
        node = self.node
        which = quote(node.name) if node.name else f"that gives {quote(node.outputs[0].name)}"
        return Unconvertible(f"the {node.op_type} node {which} cannot be converted to opset {self.target}: {reason}")

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise self.obstacle(otherwise)

    def get(self, name: str) -> Any:
        """An attribute, or its default in the old opset."""
        if (held := self.node.attributes.get(name)) is None:
            return self._default(name)
        self.require(not held.is_ref(), f"each call sets its own `{name}`")
        return held.value

    def take(self, name: str) -> Any:
        value = self.get(name)
        self.node.attributes.pop(name, None)
        return value

    def put(self, name: str, value: Any) -> None:
        self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def shape(self, index: int = 0) -> ir.Shape | None:
        value = splicing.operand(self.node, index)
        tensor = splicing.fixed_tensor(value)
        return ir.Shape(tensor.shape.numpy()) if tensor is not None else value.shape if value is not None else None

    def rank(self, index: int = 0) -> int:
        if (shape := self.shape(index)) is None:
            raise self.obstacle("that takes the rank of its input, which is not declared")
        return shape.rank()

    def dtype(self) -> np.dtype[Any]:
        if (value := self.node.inputs[0]) is None or value.dtype is None:
            raise self.obstacle("that takes the type of its input, which is not declared")
        return value.dtype.numpy()

    def peek(self, index: int) -> Tensor | None:
        return splicing.fixed_array(splicing.operand(self.node, index))

    def take_input(self, index: int, name: str) -> Tensor | None:
        """Removes a constant input. None if the node has none there."""
        if (value := splicing.operand(self.node, index)) is None:
            return None
        array = self.peek(index)
        self.require(array is not None, f"`{name}` must be a constant before opset {self.old}")
        splicing.set_operand(self.node, index, None)
        splicing.drop_if_unused(value)
        return array

    def put_input(self, index: int, name: str, array: Tensor) -> None:
        splicing.set_operand(self.node, index, self.add.constant(array, array.dtype, name))

    def wrap_input(self, index: int, op_type: str, **attributes: Any) -> ir.Value:
        wrapped = self.add(op_type, self.node.inputs[index], **attributes)
        self.node.replace_input_with(index, wrapped)
        return wrapped

    def wrap_output(self, op_type: str, *others: ir.Value, **attributes: Any) -> None:
        self.add.after(self.node.outputs[0], op_type, *others, **attributes)
        self.node.outputs[0].shape = None

    def drop_lost_attributes(self) -> None:
        """Drops the attributes that the new opset lacks. Raises if one does not have its default value."""
        schema = schema_of(self.node.op_type, self.new)
        assert schema is not None
        for name in sorted(self.node.attributes.keys() - schema.attributes.keys()):
            value = self.take(name)
            # Neither has a default: one is a hint about memory, and the other changes nothing as all ones.
            is_idle = name == "consumed_inputs" or (name == "dilations" and set(value) <= {1})
            self.require(is_idle or value == self._default(name), f"opset {self.new} has no attribute `{name}`")

    def require_fit(self) -> None:
        node = self.node
        before, schema = schema_of(node.op_type, self.old), schema_of(node.op_type, self.new)
        if schema is None or (before is not None and before.since_version == schema.since_version):
            return
        self.require(not schema.deprecated, "the operator is withdrawn there")
        for name, attribute in schema.attributes.items():
            self.require(name in node.attributes or not attribute.required, f"`{name}` is required there")
        while len(node.outputs) > schema.max_output and not node.outputs[-1].name:
            node.resize_outputs(len(node.outputs) - 1)
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        self.require(schema.min_input <= len(node.inputs) <= schema.max_input, "it has other inputs there")
        self.require(len(node.outputs) <= schema.max_output, "it has fewer outputs there")
        bound: dict[str, ir.DataType] = {}
        for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
            for index, value in enumerate(values):
                if value is None or (spelled := _spelled(value.type)) is None or value.dtype is None:
                    continue
                parameter = formal(parameters, index)
                is_alike = bound.setdefault(parameter.type_str, value.dtype) == value.dtype
                self.require(
                    spelled in parameter.types and (is_alike or not parameter.is_homogeneous),
                    f"`{parameter.name}` cannot be {bridge.type_name(value)} there",
                )

    def _default(self, name: str) -> Any:
        schema = schema_of(self.node.op_type, self.old)
        if schema is None or name not in schema.attributes or not schema.attributes[name].default_value.type:
            return None
        return ir.serde.deserialize_attribute(schema.attributes[name].default_value).value


def _spelled(kind: ir.TypeProtocol | None) -> str | None:
    if isinstance(kind, ir.TensorType):
        return f"tensor({kind.dtype.name.lower()})" if kind.dtype else None
    if isinstance(kind, ir.SequenceType | ir.OptionalType) and (inner := _spelled(kind.elem_type)):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"
    return None
