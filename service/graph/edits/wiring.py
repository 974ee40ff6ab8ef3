"""Edits of single nodes, edges and weights. They may leave the graph invalid for a later edit to mend."""

from typing import Any

import onnx_ir as ir

from service.core.errors import listing, quote, suggest
from service.core.tensors import can_match
from service.graph.draft import bridge
from service.graph.draft.draft import Draft
from service.graph.draft.operators import DEFAULT_VERSIONS, require_known, schema_of
from service.graph.draft.splicing import take_over
from service.graph.draft.structure import detach, drop_nodes, is_dangling, nodes
from service.graph.edits import literals
from service.schemas.edits import AddNode, RemoveNode, ReplaceInput, SetAttribute, SetInitializer, refused

_MOST_GAP = 64


def add_node(draft: Draft, edit: AddNode) -> ir.Node:
    names = draft.names
    if names.has_node(edit.name):
        raise refused(f"the node {quote(edit.name)} exists already; choose another name, or remove it first")
    graph = names.body(edit.graph) if edit.graph else _scope(draft, edit.inputs, edit.outputs)
    node = ir.Node(
        edit.domain, edit.op_type, [], outputs=[ir.Value(name=name) for name in edit.outputs], name=edit.name
    )
    draft.model.opset_imports.setdefault(node.domain, DEFAULT_VERSIONS.get(node.domain, 1))
    if node.op_identifier() not in draft.model.functions:
        require_known(node, draft.model.opset_imports)
    graph.append(node)
    names.add_node(node)
    for value in node.outputs:
        if value.name:
            names.define(value, graph)
    node.resize_inputs(len(edit.inputs))
    for index, name in enumerate(edit.inputs):
        node.replace_input_with(index, names.reference(name, graph) if name else None)
    for name, data in edit.attributes.items():
        _set_attribute(draft, node, name, data)
    return node


def remove_node(draft: Draft, edit: RemoveNode) -> None:
    names, node = draft.names, draft.names.node(edit.node)
    graph, source = node.graph, next(iter(node.inputs), None)
    assert graph is not None
    if edit.bypass and (source is None or source.producer() is node):
        raise refused(f"the node {quote(node.name)} has no first input to take its place; remove it without `bypass`")
    names.forget_node(node)
    drop_nodes(graph, [node])
    for position, value in enumerate(node.outputs):
        if not (value.uses() or value.is_graph_output()):
            continue
        # Only the first output is the first input's counterpart: a Dropout's second is its mask.
        if edit.bypass and position == 0 and source is not None:
            _bypass(draft, graph, value, source)
            continue
        take_over(value, names.dangling(value.name or "", graph))


def _bypass(draft: Draft, graph: ir.Graph, value: ir.Value, source: ir.Value) -> None:
    """Connects the readers of `value` to `source`. A graph output keeps its name."""
    name = value.name or ""
    if value.is_graph_output():
        if source.producer() is not None and source.graph is graph and not source.is_graph_output():
            draft.names.rename(source, name)
        else:
            identity = ir.Node("", "Identity", [source], outputs=[source := ir.Value(name=name)], name="", graph=graph)
            draft.model.opset_imports.setdefault("", draft.opset)
            draft.names.add_node(identity)
            draft.names.define(source, graph)
    value.replace_all_uses_with(source, replace_graph_outputs=True)


def replace_input(draft: Draft, edit: ReplaceInput) -> None:
    node = draft.names.node(edit.node)
    assert node.graph is not None
    schema = schema_of(node, draft.model.opset_imports)
    # Optional inputs that were left out may be filled, and a list may grow.
    count = max(len(node.inputs), min(schema.max_input if schema else 2**31, len(node.inputs) + _MOST_GAP))
    if edit.index >= count:
        remedy = f"use 0 to {count - 1}" if count else "it takes none"
        raise refused(f"the node {quote(node.name)} has no input {edit.index}; {remedy}")
    node.resize_inputs(max(len(node.inputs), edit.index + 1))
    node.replace_input_with(edit.index, None if edit.value is None else draft.names.reference(edit.value, node.graph))


def set_attribute(draft: Draft, edit: SetAttribute) -> None:
    _set_attribute(draft, draft.names.node(edit.node), edit.name, edit.value)


def _set_attribute(draft: Draft, node: ir.Node, name: str, data: Any) -> None:
    schema, former = schema_of(node, draft.model.opset_imports), node.attributes.get(name)
    kind = former.type if former else None
    if schema is not None and former is None:
        if name not in schema.attributes:
            raise refused(
                f"{node.op_type} has no attribute {quote(name)} in opset {draft.model.opset_imports[node.domain]}; "
                + _attribute_remedy(name, schema)
            )
        kind = ir.AttributeType(int(schema.attributes[name].type))  # type: ignore[call-overload]
    dtype = bridge.dtype_name(former.value.dtype) if former and former.type == ir.AttributeType.TENSOR else None
    if former is not None and former.type == ir.AttributeType.GRAPH:
        draft.names.forget_body(former.value)
        for inner in former.value:
            detach(inner)
    node.attributes.pop(name, None)
    if data is not None:
        node.attributes[name] = attribute = literals.attribute(name, data, kind, dtype, draft.model)
        if attribute.type == ir.AttributeType.GRAPH:
            _capture(draft, node, attribute.value)


def _attribute_remedy(name: str, schema: Any) -> str:
    if any(formal.name == name for formal in schema.inputs):
        return "it is an input there, so use set_initializer and replace_input"
    return suggest(name, sorted(schema.attributes)) if schema.attributes else "it takes none, so leave it out"


def _capture(draft: Draft, node: ir.Node, body: ir.Graph) -> None:
    """Binds what a new body reads and does not define."""
    assert node.graph is not None
    for inner in nodes(body):
        draft.model.opset_imports.setdefault(inner.domain, DEFAULT_VERSIONS.get(inner.domain, 1))
        for index, value in enumerate(inner.inputs):
            if value is not None and is_dangling(value):
                inner.replace_input_with(index, draft.names.reference(value.name or "", node.graph))
    draft.names.add_body(node, body)


def set_initializer(draft: Draft, edit: SetInitializer) -> None:
    if edit.value is None:
        raise refused('`value` is empty; give a number or nested lists, and write "NaN" if that is meant')
    names = draft.names
    graph = names.body(edit.graph) if edit.graph else _scope(draft, [], [edit.name])
    value = names.visible(edit.name, graph)
    if value is not None and (producer := value.producer()) is not None:
        raise refused(f"{quote(edit.name)} is computed by the node {quote(producer.name)}; remove that node first")
    tensor = literals.tensor(edit.value, edit.dtype or (None if value is None else bridge.type_name(value)), edit.name)
    if value is None or is_dangling(value):
        value = ir.Value(name=edit.name)
        names.define(value, graph)
    elif value.is_graph_input() and value.graph is not draft.graph:
        raise refused(f"{quote(edit.name)} is an input of a body; set the value that its node passes in")
    elif value.is_graph_input() and not value.is_initializer():
        draft.warnings.append(f"the input {quote(edit.name)} is now optional, with this value as its default")
    # An input keeps its free dimensions, for the callers who do set it.
    declared, sizes = bridge.dimensions(value), tensor.shape.numpy()
    if not value.is_graph_input() or not (declared is None or can_match(declared, sizes)):
        value.shape = ir.Shape(sizes)
    value.type, value.const_value = ir.TensorType(tensor.dtype), tensor
    (value.graph if value.graph is not None else graph).initializers.add(value)


def _scope(draft: Draft, inputs: list[str], outputs: list[str]) -> ir.Graph:
    """The innermost graph that holds a value which is read, or waits for one which is defined."""
    names, found = draft.names, draft.graph
    for name in filter(None, (*inputs, *outputs)):
        homes = [names.home(value) for value in names.values(name)]
        if not homes or not set(names.scopes(found)).isdisjoint(homes):
            continue
        homes = [home for home in homes if found in names.scopes(home)]
        if len(homes) != 1:
            paths = listing(names.path(names.home(value)) for value in names.values(name))
            raise refused(f"{quote(name)} is a value of the bodies {paths}; say which is meant with `graph`")
        found = homes[0]
    return found
