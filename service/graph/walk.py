"""Traversals of an ONNX model that include its subgraphs and functions."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any

import onnx
import onnx.inliner

from service.graph.files import Model


def operator(node: onnx.NodeProto) -> str:
    """`Relu`, or `com.microsoft.Gelu` outside the standard domain."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label(node: onnx.NodeProto) -> str:
    """Describes a node for a message: by its name, or by its output if it has none."""
    if node.name:
        return f"the {node.op_type} node {node.name[-80:]!r}"
    return f"the {node.op_type} node that gives {next(iter(node.output), '')[-80:]!r}"


def fresh_name(wanted: str, taken: set[str]) -> str:
    """The wanted name, with a number behind it if it is taken. The result is added to `taken`."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for candidate in node.attribute:
        if candidate.name == name:
            return onnx.helper.get_attribute_value(candidate)
    return default


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for candidate in node.attribute:
        if candidate.HasField("g"):
            yield candidate.g
        yield from candidate.graphs


def has_bodies(model: Model) -> bool:
    return any(any(bodies(node)) for node in model.graph.node)


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node after the nodes of its bodies."""
    for node in nodes:
        for body in bodies(node):
            yield from nested_nodes(body.node)
        yield node


def graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, and then every body inside it."""
    return [graph, *(body for node in nested_nodes(graph.node) for body in bodies(node))]


def all_nodes(model: Model) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph, of the functions, and of their bodies."""
    return nested_nodes(chain(model.graph.node, *(function.node for function in model.functions)))


def reads(node: onnx.NodeProto) -> list[str]:
    """The names whose contents a node may use, those that its bodies capture included."""
    # CastLike takes only the type of its second input.
    names = list(node.input[:1] if operator(node) == "CastLike" else node.input)
    for body in bodies(node):
        names += [name for inner in body.node for name in reads(inner)]
        names += [output.name for output in body.output]
    return [name for name in names if name]


def main_opset(model: Model) -> int:
    """The version of the standard operators in the main graph."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after its producers. onnxruntime takes any order."""
    nodes = list(graph.node)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    pending = [producer[output.name] for output in graph.output if output.name in producer]
    producers: dict[int, list[int]] = {}
    while pending:
        index = pending.pop()
        if index not in producers:
            producers[index] = [producer[name] for name in reads(nodes[index]) if name in producer]
            pending += producers[index]
    return [nodes[index] for index in TopologicalSorter(producers).static_order()]


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sorts the nodes of the graph and of its bodies topologically, in place."""
    nodes = list(graph.node)
    for node in nodes:
        for body in bodies(node):
            sort_nodes(body)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    producers = {
        index: [producer[name] for name in reads(node) if name in producer] for index, node in enumerate(nodes)
    }
    if any(earlier > index for index, needed in producers.items() for earlier in needed):
        rank = {id(nodes[index]): place for place, index in enumerate(TopologicalSorter(producers).static_order())}
        graph.node.sort(key=lambda node: rank[id(node)])


def tensors(model: Model) -> Iterator[onnx.TensorProto]:
    """Every tensor that onnxruntime might read from a file."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        for node in function.node:
            yield from _attribute_tensors(node.attribute)


def inlined(model: Model) -> Model:
    if not model.functions:
        return model
    return onnx.inliner.inline_local_functions(model)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _attribute_tensors(node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for held in attributes:
        if held.HasField("t"):
            yield held.t
        yield from held.tensors
        for sparse in (*([held.sparse_tensor] if held.HasField("sparse_tensor") else []), *held.sparse_tensors):
            yield from (sparse.values, sparse.indices)
        for graph in (*([held.g] if held.HasField("g") else []), *held.graphs):
            yield from _graph_tensors(graph)
