"""Watches for NaN and infinity inside If, Loop and Scan bodies, whose values cannot be outputs.

Each such node gets one more output: a vector with two entries for every float in its bodies, for NaN and for infinity.
An entry is 0, or else 1 plus the flat position of the first such element that the node made and did not merely pass on,
in the first iteration that had one.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from service.graph import walk
from service.graph.builder import ProtoBuilder
from service.graph.files import Model

# The first with IsNaN, Where, and a Scan that has no batch axis.
_OLDEST_OPSET = 9
_FLOATS = {number for name, number in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}
# The operators that can make a NaN or an infinity at one position, while they pass one on at another.
ELEMENTWISE = frozenset(
    """Acos Acosh Add Asin Atanh Cast CastLike Cos Cosh Div Exp Log Mean Mod Mul Pow Reciprocal Scaler Sin Sinh Sqrt Sub
    Sum Tan""".split()  # noqa: SIM905
)

# Element types by name, with 0 for what is no tensor.
_Types = dict[str, int]


class Watched(NamedTuple):
    node: str
    op_type: str
    output: str
    is_nan: bool


class Watch(NamedTuple):
    vector: str
    entries: list[Watched]


class SubgraphNanCheck:
    def __init__(self, model: Model) -> None:
        # By the name of a node of the main graph.
        self.watches: dict[str, Watch] = {}
        self.unwatched: list[str] = []
        self.model = model
        owners = [node.name for node in model.graph.node if any(walk.bodies(node))]
        if walk.main_opset(model) < _OLDEST_OPSET:
            self.unwatched = owners
        elif owners:
            self.model = onnx.shape_inference.infer_shapes(model)
            build, types = ProtoBuilder(self.model.graph, "ortserve.watch."), _types_in(self.model.graph)
            for node in list(self.model.graph.node):
                if watch := self._watch_owner(node, build, types):
                    self.watches[node.name] = watch
            self._sort(self.model.graph)

    def _watch_owner(self, node: onnx.NodeProto, build: ProtoBuilder, types: _Types) -> Watch | None:
        bodies = [build.on(body) for body in walk.bodies(node)]
        if walk.operator(node) not in ("If", "Loop", "Scan"):
            self.unwatched += [node.name] if bodies else []
            return None
        found = [self._watch_body(body, types) for body in bodies]
        entries = [entry for watches in found for watch in watches for entry in watch.entries]
        if not entries:
            return None
        result = Watch(build.name(), entries)
        if node.op_type == "If":
            for body, own in zip(bodies, found, strict=True):
                parts = [w.vector if each is own else _zeros(body, len(w.entries)) for each in found for w in each]
                body.graph.output.append(_vector(body("Concat", *parts, axis=0), len(entries)))
            node.output.append(result.vector)
        else:
            self._carry(node, build, bodies[0]("Concat", *(w.vector for w in found[0]), axis=0), result)
        for body in bodies:
            self._sort(body.graph)
        return result

    def _carry(self, node: onnx.NodeProto, build: ProtoBuilder, current: str, result: Watch) -> None:
        """Makes the vector the first value that a Loop or a Scan carries from one iteration to the next."""
        body, size, earlier = build.on(*walk.bodies(node)), len(result.entries), build.name()
        is_known = body("Cast", earlier, to=TensorProto.BOOL)
        # A Loop's first inputs are its count and its condition, and its body's first output is the condition.
        at_input, at_output = (2, 1) if node.op_type == "Loop" else (0, 0)
        body.graph.input.insert(at_input, _vector(earlier, size))
        body.graph.output.insert(at_output, _vector(body("Where", is_known, earlier, current), size))
        node.input.extend([""] * (at_input - len(node.input)))
        node.input.insert(at_input, _zeros(build, size))
        node.output.insert(0, result.vector)

    def _watch_body(self, body: ProtoBuilder, outer: _Types) -> list[Watch]:
        types = outer | _types_in(body.graph)
        found: list[Watch] = []
        flags = cache(lambda name: self._flags(body, name))
        for node in list(body.graph.node):
            if any(walk.bodies(node)):
                found += filter(None, [self._watch_owner(node, body, types)])
                continue
            sources = [name for name in walk.reads(node) if types.get(name) in _FLOATS]
            for name in filter(None, node.output):
                if name not in types:
                    self.unwatched.append(node.name)
                for kind in (0, 1) if types.get(name) in _FLOATS else ():
                    code = self._first_made(body, node, flags(name)[kind], [flags(each)[kind] for each in sources])
                    found.append(Watch(code, [Watched(node.name, node.op_type, name, is_nan=kind == 0)]))
        return found

    def _flags(self, body: ProtoBuilder, value: str) -> tuple[str, str]:
        """Tensors that hold 1 where the value is NaN, and where it is infinite."""
        wide = body("Cast", value, to=TensorProto.DOUBLE)
        # x - x is NaN for both, and IsInf needs a newer opset.
        nan, either = (self._is_nan(body, each) for each in (wide, body("Sub", wide, wide)))
        return nan, body("Sub", either, nan)

    def _is_nan(self, body: ProtoBuilder, value: str) -> str:
        narrow = body("Cast", value, to=TensorProto.FLOAT)
        return body("Cast", body("IsNaN", narrow), to=TensorProto.FLOAT)

    def _first_made(self, body: ProtoBuilder, node: onnx.NodeProto, flags: str, of_inputs: list[str]) -> str:
        for passed_on in of_inputs:
            if node.op_type not in ELEMENTWISE:
                passed_on = body("ReduceMax", self._after_zero(body, passed_on), keepdims=0)
            flags = body("Relu", body("Sub", flags, passed_on))
        return body("ArgMax", self._after_zero(body, flags), axis=0, keepdims=1)

    def _after_zero(self, body: ProtoBuilder, flags: str) -> str:
        flat = body("Reshape", flags, body.constant([-1], np.int64))
        return body("Concat", body.constant([0]), flat, axis=0)

    @staticmethod
    def _sort(graph: onnx.GraphProto) -> None:
        """Moves Constants first, since a Loop's new input comes from one that was appended after the Loop."""
        graph.node.sort(key=lambda node: node.op_type != "Constant")


def _types_in(graph: onnx.GraphProto) -> _Types:
    """Returns the values' element types. Weights are left out, so that a bad one shows at the node that reads it."""
    weights = {tensor.name for tensor in graph.initializer}
    values = (each for each in (*graph.input, *graph.output, *graph.value_info) if each.name not in weights)
    return {value.name: value.type.tensor_type.elem_type for value in values if value.type.ByteSize()}


def _vector(name: str, size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [size])


def _zeros(build: ProtoBuilder, size: int) -> str:
    return build.constant([0] * size, np.int64)
