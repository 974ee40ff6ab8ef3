"""Traversals of an onnx-ir graph that include the values which bodies capture. None recurses along a chain of nodes."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from service.graph.walk import fresh_name


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.value


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and every body inside it, outer ones first."""
    found = [graph]
    for outer in found:
        found.extend(body for node in outer for body in bodies(node))
    return found


def nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for each in graphs(graph) for node in each]


def all_nodes(model: ir.Model) -> list[ir.Node]:
    holders = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for holder in holders for node in nodes(holder)]


def own_values(graph: ir.Graph) -> list[ir.Value]:
    """Returns the inputs, weights and node outputs that the graph itself defines."""
    outputs = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *outputs)))


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and what its bodies take from outside themselves."""
    found = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        found += [value for inner in body for value in reads(inner) if value.graph is not body]
    return found


def is_dangling(value: ir.Value) -> bool:
    return value.producer() is None and not value.is_graph_input() and not value.is_initializer()


def needed_by(values: Iterable[ir.Value], stops: Collection[ir.Value] = ()) -> set[ir.Value]:
    """The values, and all that they are computed from, without looking behind `stops`."""
    found: set[ir.Value] = set()
    visited: set[ir.Node] = set()
    pending = list(values)
    while pending:
        found.add(value := pending.pop())
        if value not in stops and (node := value.producer()) is not None and node not in visited:
            visited.add(node)
            pending += reads(node)
    return found


def detach(node: ir.Node) -> None:
    """Ends every use that the node and its bodies make of a value."""
    for each in (node, *(inner for body in bodies(node) for inner in nodes(body))):
        each.resize_inputs(0)


def drop_nodes(graph: ir.Graph, unwanted: Iterable[ir.Node]) -> None:
    dropped = list(unwanted)
    for node in dropped:
        detach(node)
    graph.remove(dropped)


def drop_unneeded(graph: ir.Graph) -> None:
    """Drops the nodes and weights that no output needs, in bodies too. Inputs stay."""
    for each in reversed(graphs(graph)):
        needed = needed_by(each.outputs)
        drop_nodes(each, (node for node in each if needed.isdisjoint(node.outputs)))
        for name, weight in list(each.initializers.items()):
            if weight not in needed and not weight.is_graph_input():
                del each.initializers[name]


def drop_uncalled(model: ir.Model) -> None:
    """Drops the local functions that no node reaches."""
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph] if model.functions else []
    while pending:
        found = {node.op_identifier() for node in nodes(pending.pop())} & model.functions.keys() - called
        called |= found
        pending += [model.functions[key].graph for key in found]
    for key in model.functions.keys() - called:
        del model.functions[key]


def name_giver(graph: ir.Graph) -> Callable[[str], str]:
    """Gives names that no node or value of the graph has."""
    taken = {value.name or "" for each in graphs(graph) for value in own_values(each)}
    taken.update(value.name or "" for node in nodes(graph) for value in node.inputs if value is not None)
    taken.update(node.name or "" for node in nodes(graph))
    return lambda wanted: fresh_name(wanted, taken)
