"""Copies the bodies of If, Loop and Scan into the main graph, since a run exposes no value inside a body."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from service.graph.builder import ProtoBuilder
from service.graph.files import Model
from service.graph.walk import attribute, bodies, main_opset, needed_nodes, nested_nodes, operator


@dataclass(frozen=True)
class Link:
    """A value that passes into or out of a body."""

    node: onnx.NodeProto
    source: str
    target: str
    # The source is this output of the named body, or this input of the node.
    index: int
    body: str | None = None
    # The axis that is scanned along, which only one of the two has.
    dropped: int | None = None
    added: int | None = None


class Flat:
    """Each copied body runs its first iteration. Copied nodes keep their names, and their values get a prefix."""

    def __init__(self, model: Model, enters: Callable[[str, bool], bool]) -> None:
        """`enters` is asked about the condition of each If, for both of its branches."""
        self.opset = main_opset(model)
        self.nodes: list[onnx.NodeProto] = []
        self.links: list[Link] = []
        # The inputs of bodies, which change from one iteration to the next.
        self.iterated: list[str] = []
        # Trip counts and conditions, each with the node that it steers.
        self.steering: list[tuple[onnx.NodeProto, str]] = []
        self.skipped: list[onnx.NodeProto] = []
        self._enters = enters
        self._added = Model()
        self._build = ProtoBuilder(self._added.graph, "ortserve.flat.")
        for node in needed_nodes(model.graph):
            self._visit(node)
        self.model = model
        if self.links:
            self.model = Model()
            self.model.CopyFrom(model)
            self.model.MergeFrom(self._added)

    def _visit(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        kind = operator(node)
        if kind == "If":
            self._if(node)
        elif kind == "Loop":
            self._loop(node)
        elif kind == "Scan" and self.opset > 8:
            self._scan(node)

    def _if(self, node: onnx.NodeProto) -> None:
        self.steering.append((node, node.input[0]))
        for branch in ("then_branch", "else_branch"):
            if not self._enters(node.input[0], branch == "then_branch"):
                self.skipped.append(node)
                continue
            outputs = self._copy_body(node, branch)
            self.links += [Link(node, name, node.output[at], at, branch) for at, name in enumerate(outputs)]

    def _loop(self, node: onnx.NodeProto) -> None:
        counter, condition, *states = self._body_inputs(node)
        self._constant(counter, onnx.TensorProto.INT64, 0)
        self._constant(condition, onnx.TensorProto.BOOL, True)
        self._bind(node, states, 2)
        goes_on, *outputs = self._copy_body(node, "body")
        self.steering += [(node, name) for name in (*node.input[:2], goes_on) if name]
        self._link_outputs(node, states, outputs, 1, [])

    def _scan(self, node: onnx.NodeProto) -> None:
        inputs, count = self._body_inputs(node), attribute(node, "num_scan_inputs")
        states = inputs[:-count]
        self._bind(node, states, 0)
        for at, axis in enumerate(attribute(node, "scan_input_axes") or [0] * count, len(states)):
            self._build("Gather", node.input[at], self._build.constant(0, np.int64), output=inputs[at], axis=axis)
            self.links.append(Link(node, node.input[at], inputs[at], at, dropped=axis))
        self._link_outputs(node, states, self._copy_body(node, "body"), 0, attribute(node, "scan_output_axes", []))

    def _body_inputs(self, node: onnx.NodeProto) -> list[str]:
        names = [_prefix(node, "body") + value.name for value in attribute(node, "body").input]
        self.iterated += names
        return names

    def _bind(self, node: onnx.NodeProto, states: list[str], first: int) -> None:
        for at, state in enumerate(states, first):
            self._build("Identity", node.input[at], output=state)
            self.links.append(Link(node, node.input[at], state, at))

    def _link_outputs(
        self, node: onnx.NodeProto, states: list[str], outputs: list[str], first: int, axes: list[int]
    ) -> None:
        for at, (inner, outer) in enumerate(zip(outputs, [*node.output, *[""] * len(outputs)], strict=False)):
            if at < len(states):
                self.links.append(Link(node, inner, states[at], first + at, "body"))
                if outer:
                    self.links.append(Link(node, states[at], outer, first + at, "body"))
            elif outer:
                axis = axes[at - len(states)] if axes else 0
                self.links.append(Link(node, inner, outer, first + at, "body", added=axis))

    def _copy_body(self, node: onnx.NodeProto, name: str) -> list[str]:
        body: onnx.GraphProto = attribute(node, name)
        own = [value.name for value in body.input] + [tensor.name for tensor in body.initializer]
        own += [output for inner in body.node for output in inner.output if output]
        prefix = _prefix(node, name)
        renamed = {value: prefix + value for value in own}
        for tensor in body.initializer:
            self._added.graph.initializer.append(tensor)
            self._added.graph.initializer[-1].name = renamed[tensor.name]
        for inner in needed_nodes(body):
            self._added.graph.node.append(inner)
            copy = self._added.graph.node[-1]
            copy.output[:] = [renamed.get(value, value) for value in copy.output]
            for each in nested_nodes([copy]):
                each.input[:] = [renamed.get(value, value) for value in each.input]
                for output in (output for held in bodies(each) for output in held.output):
                    output.name = renamed.get(output.name, output.name)
            self._visit(copy)
        outputs = [renamed.get(value.name, value.name) for value in body.output]
        self._added.graph.output.extend(onnx.ValueInfoProto(name=value) for value in dict.fromkeys(outputs))
        return outputs

    def _constant(self, name: str, dtype: int, value: int) -> None:
        self._added.graph.initializer.append(onnx.helper.make_tensor(name, dtype, [], [value]))


def _prefix(node: onnx.NodeProto, body: str) -> str:
    return f"{next(filter(None, node.output))}/<{body}>/"
