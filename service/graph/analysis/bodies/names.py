"""Gives the values of bodies names that are unique in the model, so that a name alone identifies a value."""

from collections import ChainMap

import onnx

from service.graph.files import Model
from service.graph.walk import bodies, fresh_name, graphs


def with_unique_names(model: Model) -> Model:
    """Returns a copy, whose main graph keeps its names."""
    copy = Model()
    copy.CopyFrom(model)
    _rename(copy.graph, set(), ChainMap())
    return copy


def renamed_copy(body: onnx.GraphProto, taken: set[str]) -> onnx.GraphProto:
    """Returns a copy whose own values have names that were not in `taken`, and are now."""
    copy = onnx.GraphProto()
    copy.CopyFrom(body)
    _rename(copy, taken, ChainMap())
    return copy


def all_names(graph: onnx.GraphProto) -> set[str]:
    return {name for each in graphs(graph) for name in _own_names(each)}


def _own_names(graph: onnx.GraphProto) -> list[str]:
    weights = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    names = [*(value.name for value in graph.input), *(tensor.name for tensor in weights)]
    return list(dict.fromkeys([*names, *(name for node in graph.node for name in node.output if name)]))


def _rename(graph: onnx.GraphProto, taken: set[str], outer: ChainMap[str, str]) -> None:
    names = outer.new_child({name: fresh_name(name, taken) for name in _own_names(graph)})
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = names[tensor.name]
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in bodies(node):
            _rename(body, taken, names)
