"""Finds which inputs decide an If's branch or a Loop's trip count. The model's names must be unique."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx

from service.core.tensors import Feeds
from service.graph.analysis.bodies.names import all_names
from service.graph.analysis.rows.observed import NotProven
from service.graph.files import Model
from service.graph.walk import (
    attribute,
    bodies,
    fresh_name,
    graphs,
    label,
    needed_nodes,
    nested_nodes,
    operator,
    reads,
    sort_nodes,
)

# Each combination costs a whole proof.
MOST_VARIANTS = 16
_FORCED = "ortserve.forced"
# Their results never fall as an operand rises.
_RISING = frozenset({"Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Max", "Min", "Clip", "Add"})


class Steering:
    """Follows the contents of values, but not their shapes, back to where they came from."""

    def __init__(self, model: Model, resizable: Iterable[str] = ()) -> None:
        """The shapes of the `resizable` values are followed too."""
        self._resizable = set(resizable)
        self._nodes = list(_needed_at_any_depth(model.graph))
        self._sources = defaultdict[str, list[str]](list)
        # The inputs of bodies that change from one iteration to the next.
        self.iterated: set[str] = set()
        for node in self._nodes:
            self._link(node)

    def origins(self, names: Iterable[str]) -> set[str]:
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._sources.get(name, ())
        return found

    def of_trip_counts(self) -> set[str]:
        """The values on which some Loop's trip count depends."""
        return self.origins(name for node in self._nodes if operator(node) == "Loop" for name in _controls(node))

    def require_rising_trip_counts(self, inputs: Feeds) -> None:
        """Raises NotProven if a smaller number in one of these inputs may make some Loop or Scan run longer."""
        numbers = [name for name, value in inputs.items() if value.dtype.kind != "O"]
        rising = {node.output[0]: node for node in self._nodes if operator(node) in _RISING}
        for node in self._nodes:
            if operator(node) == "Loop":
                terms = _terms(node.input[0], rising)
                others = {*terms.difference(rising, numbers), *_controls(node)[bool(node.input[0]) :]}
            else:
                others = self._resizable.intersection(node.input[-1:] if operator(node) == "Scan" else ())
            if found := self.origins(others).intersection(inputs):
                raise NotProven(
                    f"merging rounds differently, which can grow with each iteration of {label(node)}, "
                    f"and no limit on {min(found)[-80:]!r} bounds their number",
                    "make that input the trip count itself, or export the model with a constant for it",
                )

    def require_apart_from(self, row_inputs: Collection[str]) -> None:
        for node in self._nodes:
            if found := self.origins(_controls(node)).intersection(row_inputs):
                remedy = "if each row should choose, compute both branches and pick with Where"
                cause = f"the values in the rows of {min(found)[-80:]!r}"
                raise steered_by(node, cause, remedy if operator(node) == "If" else None)

    def _link(self, node: onnx.NodeProto) -> None:
        kind = operator(node)
        if kind == "If":
            for body in bodies(node):
                for name, result in zip(node.output, body.output, strict=False):
                    self._sources[name] += (result.name, node.input[0])
        elif kind in ("Loop", "Scan"):
            body, is_loop = attribute(node, "body"), kind == "Loop"
            first, results = 2 * is_loop, [value.name for value in body.output[is_loop:]]
            given = [value.name for value in body.input[first:]]
            states = given[: len(given) - attribute(node, "num_scan_inputs", 0)]
            self.iterated.update(given, (value.name for value in body.input[:is_loop]))
            links = ((given, node.input[first:]), (states, results), (node.output, results), (node.output, states))
            for names, sources in links:
                for name, source in zip(names, sources, strict=False):
                    self._sources[name].append(source)
            for name in node.output:
                self._sources[name] += _controls(node)
        elif kind not in ("Shape", "Size") or node.input[0] in self._resizable:
            for name in node.output:
                self._sources[name] += reads(node)
        self._sources.pop("", None)


def steered_by(node: onnx.NodeProto, cause: str, remedy: str | None = None) -> NotProven:
    decided = "branch" if operator(node) == "If" else "trip count"
    return NotProven(f"the {decided} of {label(node)} depends on {cause}", remedy)


def is_forced(node: onnx.NodeProto) -> bool:
    return operator(node) == "If" and node.input[0].startswith(_FORCED)


def variants(model: Model, inputs: Collection[str]) -> Iterator[Model]:
    """Yields a copy for each combination of the branches that values can choose, or the model itself if none can.

    A copy still computes each condition, so that the proof sees what that depends on, and then overrides it.
    """
    steering = Steering(model)
    changing = steering.iterated.union(inputs)
    ifs = (node for node in nested_nodes(model.graph.node) if operator(node) == "If")
    conditions = {node.input[0] for node in ifs if not changing.isdisjoint(steering.origins(node.input))}
    pending, complete = [dict[str, bool]()], []
    while pending:
        choices = pending.pop()
        if (condition := next(_undecided(model.graph, conditions, choices), None)) is None:
            complete.append(choices)
        else:
            pending += [choices | {condition: False}, choices | {condition: True}]
        if len(complete) + len(pending) > MOST_VARIANTS:
            raise NotProven(
                f"its If nodes have over {MOST_VARIANTS} combinations of branches",
                "export it with constants for the inputs that choose them",
            )
    for choices in complete:
        yield _forced(model, choices) if choices else model


def _controls(node: onnx.NodeProto) -> list[str]:
    if operator(node) == "Loop":
        return [name for name in (*node.input[:2], attribute(node, "body").output[0].name) if name]
    return list(node.input) if operator(node) == "If" else []


def _terms(name: str, producers: Mapping[str, onnx.NodeProto]) -> set[str]:
    """The value, and all that it follows from through these nodes."""
    found, pending = set[str](), [name]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += producers[name].input if name in producers else ()
    return found


def _needed_at_any_depth(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in needed_nodes(graph):
        yield node
        for body in bodies(node):
            yield from _needed_at_any_depth(body)


def _undecided(graph: onnx.GraphProto, conditions: set[str], choices: Mapping[str, bool]) -> Iterator[str]:
    """Yields those of the conditions that a run with these choices can still meet."""
    for node in needed_nodes(graph):
        if operator(node) != "If" or node.input[0] not in conditions:
            for body in bodies(node):
                yield from _undecided(body, conditions, choices)
        elif (choice := choices.get(node.input[0])) is None:
            yield node.input[0]
        else:
            yield from _undecided(attribute(node, "then_branch" if choice else "else_branch"), conditions, choices)


def _forced(model: Model, choices: Mapping[str, bool]) -> Model:
    copy, taken = Model(), all_names(model.graph)
    copy.CopyFrom(model)
    for graph in graphs(copy.graph):
        for node in list(graph.node):
            if operator(node) == "If" and (choice := choices.get(node.input[0])) is not None:
                constant, condition = fresh_name(_FORCED, taken), fresh_name(_FORCED, taken)
                value = onnx.numpy_helper.from_array(np.array(choice))
                graph.node.append(onnx.helper.make_node("Constant", [], [constant], value=value))
                graph.node.add(op_type="Or" if choice else "And", input=[node.input[0], constant], output=[condition])
                node.input[0] = condition
    sort_nodes(copy.graph)
    return copy
