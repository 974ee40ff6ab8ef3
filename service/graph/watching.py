"""Watches for NaN and infinity inside If, Loop and Scan bodies, whose values cannot be outputs.

Each such node gets one more output: a vector with an entry for every float in its bodies. The entry is 0, or else 1
plus the flat position of the first bad element, in the first iteration that had one.
"""

from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from service.graph import walk
from service.graph.files import Model

# The first with IsNaN, Where, and a Scan that has no batch axis.
_OLDEST_OPSET = 9
_FLOATS = {number for name, number in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}


class Watched(NamedTuple):
    node: str
    op_type: str
    output: str


class Watch(NamedTuple):
    vector: str
    entries: list[Watched]


class Watching:
    def __init__(self, model: Model) -> None:
        # By the name of a node of the main graph.
        self.watches: dict[str, Watch] = {}
        self.unwatched: list[str] = []
        self.model = model
        self._numbers = count()
        owners = [node.name for node in model.graph.node if any(walk.bodies(node))]
        opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        if opset < _OLDEST_OPSET:
            self.unwatched = owners
        elif owners:
            self.model = onnx.shape_inference.infer_shapes(model)
            for node in list(self.model.graph.node):
                if watch := self._watch_owner(node, self.model.graph):
                    self.watches[node.name] = watch
            self._sort(self.model.graph)

    def _watch_owner(self, node: onnx.NodeProto, graph: onnx.GraphProto) -> Watch | None:
        bodies = list(walk.bodies(node))
        if walk.operator(node) not in ("If", "Loop", "Scan"):
            self.unwatched += [node.name] if bodies else []
            return None
        found = [self._watch_body(body) for body in bodies]
        entries = [entry for watches in found for watch in watches for entry in watch.entries]
        if not entries:
            return None
        result = Watch(self._name(), entries)
        if node.op_type == "If":
            for body, own in zip(bodies, found, strict=True):
                parts = [w.vector if each is own else self._zeros(body, len(w.entries)) for each in found for w in each]
                body.output.append(_vector(self._add(body, "Concat", *parts, axis=0), len(entries)))
            node.output.append(result.vector)
        else:
            self._carry(node, graph, self._add(bodies[0], "Concat", *(w.vector for w in found[0]), axis=0), result)
        for body in bodies:
            self._sort(body)
        return result

    def _carry(self, node: onnx.NodeProto, graph: onnx.GraphProto, current: str, result: Watch) -> None:
        """Makes the vector the first value that a Loop or a Scan carries from one iteration to the next."""
        (body,), size, earlier = walk.bodies(node), len(result.entries), self._name()
        is_known = self._add(body, "Cast", earlier, to=TensorProto.BOOL)
        # A Loop's first inputs are its count and its condition, and its body's first output is the condition.
        at_input, at_output = (2, 1) if node.op_type == "Loop" else (0, 0)
        body.input.insert(at_input, _vector(earlier, size))
        body.output.insert(at_output, _vector(self._add(body, "Where", is_known, earlier, current), size))
        node.input.extend([""] * (at_input - len(node.input)))
        node.input.insert(at_input, self._zeros(graph, size))
        node.output.insert(0, result.vector)

    def _watch_body(self, body: onnx.GraphProto) -> list[Watch]:
        types = {value.name: value.type for value in (*body.output, *body.value_info) if value.type.ByteSize()}
        found = []
        for node in list(body.node):
            outputs = [name for name in node.output if name]
            if inner := self._watch_owner(node, body):
                found.append(inner)
            for name in outputs:
                if name not in types:
                    self.unwatched.append(node.name)
                elif (kind := types[name].tensor_type.elem_type) in _FLOATS:
                    found.append(Watch(self._first_bad(body, name, kind), [Watched(node.name, node.op_type, name)]))
        return found

    def _first_bad(self, body: onnx.GraphProto, value: str, kind: int) -> str:
        wide = value if kind == TensorProto.DOUBLE else self._add(body, "Cast", value, to=TensorProto.FLOAT)
        # x - x is NaN for exactly the values in question, and IsInf needs a newer opset.
        nothing = self._add(body, "Cast", self._add(body, "Sub", wide, wide), to=TensorProto.FLOAT)
        flags = self._add(body, "Cast", self._add(body, "IsNaN", nothing), to=TensorProto.FLOAT)
        flat = self._add(body, "Reshape", flags, self._constant(body, np.array([-1], np.int64)))
        shifted = self._add(body, "Concat", self._constant(body, np.zeros(1, np.float32)), flat, axis=0)
        return self._add(body, "ArgMax", shifted, axis=0, keepdims=1)

    def _zeros(self, graph: onnx.GraphProto, size: int) -> str:
        return self._constant(graph, np.zeros(size, np.int64))

    def _constant(self, graph: onnx.GraphProto, array: Any) -> str:
        return self._add(graph, "Constant", value=numpy_helper.from_array(array))

    def _add(self, graph: onnx.GraphProto, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._name()
        graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _name(self) -> str:
        return f"ortserve.watch.{next(self._numbers)}"

    @staticmethod
    def _sort(graph: onnx.GraphProto) -> None:
        """A Loop's new input comes from a Constant that was added behind it."""
        graph.node.sort(key=lambda node: node.op_type != "Constant")


def _vector(name: str, size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [size])
