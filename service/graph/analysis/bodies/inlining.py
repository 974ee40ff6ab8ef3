"""Writes the nodes of bodies out in the main graph. The model's names must be unique."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from service.graph.analysis.bodies.flat import Branch, Loop, Stacked, State
from service.graph.analysis.bodies.names import all_names, renamed_copy
from service.graph.analysis.bodies.steering import is_forced
from service.graph.builder import NodeBuilder
from service.graph.files import Model
from service.graph.walk import attribute, fresh_name, main_opset, needed_nodes, nested_nodes, operator, reads

Nodes = list[onnx.NodeProto]


class _Builder(NodeBuilder[str, str]):
    def __init__(self, fresh: Callable[[str], str]) -> None:
        super().__init__(fresh, "ortserve.flat.")
        self.nodes = Nodes()

    def _add(self, name: str, op_type: str, operands: Sequence[str], output: str, attributes: dict[str, Any]) -> str:
        self.nodes.append(onnx.helper.make_node(op_type, operands, [output], **attributes))
        return output


class Inliner:
    """With `peels`, a Loop's first iteration gets a copy of its own, since it may broadcast the states."""

    def __init__(self, model: Model, inputs: Iterable[str], peels: bool) -> None:
        self._opset, self._peels = main_opset(model), peels
        self._taken = all_names(model.graph)
        # The values that follow from an input or an iteration. Bodies that read none of them stay as they are.
        self._varying = set(inputs)
        self._empty_lists: set[str] = set()
        # The graphs whose weights the nodes may read.
        self.graphs: list[onnx.GraphProto] = []
        self.branches: dict[str, Branch] = {}
        self.loops: dict[str, Loop] = {}
        # The sequences to which a Loop only appends, each with the item of one iteration.
        self.lists: dict[str, str] = {}

    def is_undecided(self, node: onnx.NodeProto) -> bool:
        return operator(node) == "If" and self._may_vary(node)

    def contents(self, graph: onnx.GraphProto) -> Nodes:
        """Returns the graph's nodes in order, with a copy of its body before each loop. Each If stays as it is."""
        self.graphs.append(graph)
        add = self._builder()
        for node in needed_nodes(graph):
            kind = operator(node)
            if kind == "SequenceEmpty":
                self._empty_lists.update(node.output)
            elif self._may_vary(node):
                if kind == "Loop":
                    self._loop(add, node)
                # Before opset 9, Scan had a batch axis of its own.
                elif kind == "Scan" and self._opset > 8:
                    self._scan(add, node)
                elif kind == "ConcatFromSequence" and node.input[0] in self.lists:
                    self._join_list(node)
                self._varying.update(filter(None, node.output))
            add.nodes.append(node)
        return add.nodes

    def branch(self, node: onnx.NodeProto, taken: bool) -> Nodes:
        """Returns the nodes that replace an If."""
        body, add = attribute(node, "then_branch" if taken else "else_branch"), self._builder()
        self.branches[add("Identity", node.input[0])] = Branch(node, taken)
        add.nodes += self.contents(body)
        for result, name in zip(body.output, node.output, strict=True):
            add("Identity", result.name, output=name)
        return add.nodes

    def _may_vary(self, node: onnx.NodeProto) -> bool:
        # With its branch forced, even a loop over constants gives another result than it does in the model.
        return not self._varying.isdisjoint(reads(node)) or _may_branch(node)

    def _loop(self, add: _Builder, node: onnx.NodeProto) -> None:
        limit, starts = (name and add("Identity", name) for name in node.input[:2])
        body, initial, finals = attribute(node, "body"), node.input[2:], [*node.output]
        finals += [""] * (len(body.output) - 1 - len(finals))
        lists = [at for at, name in enumerate(initial) if name in self._empty_lists and _only_appends(body, at)]
        carried = [at for at in range(len(initial)) if at not in lists]
        counter, before, (goes_on, *results) = self._iteration(add, body, initial, lists)
        # Each branch is proven by itself, so all must keep the form in which a state starts.
        states, peels = [], self._peels and not _may_branch(node)
        if peels:
            first, first_results = goes_on, results
            counter, before, (goes_on, *results) = self._iteration(add, body, results[: len(initial)], lists)
            goes_on = add("And", first, goes_on)
            # What the first iteration adds to an output must have the form of what the others add.
            states = [State(first_results[at], results[at], "") for at in range(len(results)) if at not in carried]
        states += [State(before[at], results[at], finals[at]) for at in carried]
        stacked = [Stacked(results[at], finals[at], 0) for at in range(len(initial), len(results))]
        self.lists |= {finals[at]: results[at] for at in lists if finals[at]}
        self._note(Loop(node, counter, limit, starts, goes_on, states, stacked, _may_branch(node), peels))

    def _iteration(
        self, add: _Builder, original: onnx.GraphProto, initial: Sequence[str], lists: list[int]
    ) -> tuple[str, list[str], list[str]]:
        """Copies a Loop's body. Returns its counter, its states and its results, with an item for each list."""
        body = renamed_copy(original, self._taken)
        counter, condition, *states = (value.name for value in body.input)
        add("Identity", add.constant(_filled(body.input[0], 0), np.int64), output=counter)
        # An iteration runs only while its condition is true.
        add("Identity", add.constant(_filled(body.input[1], True), np.bool_), output=condition)
        for at, (name, source) in enumerate(zip(states, initial, strict=True)):
            if at in lists:
                body.output[1 + at].name = next(node.input[1] for node in body.node if name in node.input)
            else:
                add("Identity", source, output=name)
        return counter, states, self._results(add, body)

    def _scan(self, add: _Builder, node: onnx.NodeProto) -> None:
        body = renamed_copy(attribute(node, "body"), self._taken)
        given = [value.name for value in body.input]
        count = len(given) - attribute(node, "num_scan_inputs")
        axes = attribute(node, "scan_input_axes") or [0] * (len(given) - count)
        shape = add("Shape", node.input[count])
        limit = add("Gather", shape, add.constant(axes[0], np.int64))
        counter = add.constant(0, np.int64)
        for name, source in zip(given[:count], node.input, strict=False):
            add("Identity", source, output=name)
        for name, source, axis in zip(given[count:], node.input[count:], axes, strict=True):
            add("Gather", source, counter, output=name, axis=axis)
        results = self._results(add, body)
        finals = [*node.output, *[""] * len(results)]
        states = list(map(State, given[:count], results, finals))
        new_axes = attribute(node, "scan_output_axes") or [0] * len(results)
        stacked = list(map(Stacked, results[count:], finals[count:], new_axes))
        self._note(Loop(node, counter, limit, "", "", states, stacked, _may_branch(node)))

    def _results(self, add: _Builder, body: onnx.GraphProto) -> list[str]:
        self._varying.update(value.name for value in body.input)
        add.nodes += self.contents(body)
        results = [add("Identity", value.name) for value in body.output]
        self._varying.update(results)
        return results

    def _note(self, loop: Loop) -> None:
        self.loops |= {name: loop for name in loop.node.output if name}

    def _join_list(self, node: onnx.NodeProto) -> None:
        """PyTorch writes a scan output as a list that is stacked or concatenated after the Loop."""
        name, final = node.input[0], node.output[0]
        stacked = Stacked(self.lists[name], final, attribute(node, "axis"), bool(attribute(node, "new_axis")))
        self.loops[final] = self.loops[name]._replace(states=[], stacked=[stacked])

    def _builder(self) -> _Builder:
        return _Builder(lambda wanted: fresh_name(f"{wanted}.{len(self._taken)}", self._taken))


def _may_branch(node: onnx.NodeProto) -> bool:
    return any(map(is_forced, nested_nodes([node])))


def _only_appends(body: onnx.GraphProto, state: int) -> bool:
    """Whether each iteration adds one item to the end of this state, and nothing else reads it."""
    before, after = body.input[2 + state].name, body.output[1 + state].name
    readers = [node for node in body.node if not {before, after}.isdisjoint(reads(node))]
    if len(readers) != 1 or sum(value.name in (before, after) for value in body.output) != 1:
        return False
    node = readers[0]
    return operator(node) == "SequenceInsert" and reads(node)[::2] == [before] and list(node.output) == [after]


def _filled(declared: onnx.ValueInfoProto, value: int) -> int | list[int]:
    """onnxruntime passes a Loop's counter and condition as scalars, unless the body declares them with an axis."""
    return [value] if declared.type.tensor_type.shape.dim else value
