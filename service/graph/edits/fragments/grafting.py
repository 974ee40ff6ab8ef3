"""Moves a fragment's nodes into a model: one opset for both, and no name used twice."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from service.core.errors import Invalid, listing, quote
from service.graph.draft import bridge
from service.graph.draft.draft import Draft
from service.graph.draft.operators import require_known, schema_of
from service.graph.draft.order import put_in_order
from service.graph.draft.structure import all_nodes, graphs, nodes, own_values
from service.graph.files import Model
from service.graph.opsets.convert import converted
from service.schemas.edits import refused

_FUNCTIONS_IR_VERSION = 10


def splice(
    draft: Draft, message: Model, bound: Mapping[str, str], public: set[str], keeps_output_names: bool
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Moves the fragment into the draft. Returns its inputs that are not `bound` to a model value, and its outputs.

    Names that callers will see are kept: the model's `public` ones, and the fragment's inputs and perhaps outputs.
    """
    fragment = _read(draft, message, bound)
    fragment = _in_the_same_opsets(draft, fragment)
    _add_functions(draft, fragment)
    graph = fragment.graph
    targets = {value: draft.names.existing(bound[value.name or ""]) for value in graph.inputs if value.name in bound}
    inputs = [value for value in graph.inputs if value not in targets]
    outputs = list(graph.outputs)
    if untyped := [value.name for value in inputs if value.type is None]:
        raise refused(f"the fragment's inputs {listing(untyped)} have no type; declare them, as in `float[N,4] x`")
    weights = [value for value in graph.initializers.values() if value not in targets]
    fixed = {*inputs, *(outputs if keeps_output_names else ())} - targets.keys()
    _separate_names(draft, [v for each in graphs(graph) for v in own_values(each) if v not in targets], fixed, public)

    for collection in (graph.inputs, graph.outputs, graph.initializers):
        collection.clear()
    for value, target in targets.items():
        value.replace_all_uses_with(target)
    moved = list(graph)
    graph.remove(moved)
    draft.graph.extend(moved)
    for weight in weights:
        draft.graph.initializers.add(weight)
    draft.declared.update(outputs)
    draft.reindex()
    return inputs, [targets.get(value, value) for value in outputs]


def _read(draft: Draft, message: Model, bound: Mapping[str, str]) -> ir.Model:
    fragment = bridge.to_ir(message, draft.weights_folder)
    for node in nodes(fragment.graph):
        if node.domain not in fragment.opset_imports:
            raise refused(f"the fragment's header lacks the domain {quote(node.domain)}; add it to its opset_import")
        if node.op_identifier() not in fragment.functions and node.op_identifier() not in draft.model.functions:
            require_known(node, fragment.opset_imports)
    put_in_order(fragment.graph)
    _restate_sizes(draft, fragment.graph, bound)
    # Converting it may need the ranks of what it reads, and the model knows them better.
    for value in fragment.graph.inputs:
        if value.name in bound and (target := draft.names.existing(bound[value.name or ""])).type is not None:
            value.type, value.shape = target.type, target.shape or value.shape
    return fragment


def _restate_sizes(draft: Draft, graph: ir.Graph, bound: Mapping[str, str]) -> None:
    """Renames the fragment's sizes to the model's. onnxruntime trusts declared sizes, and equates equal names."""
    symbols: dict[str, int | str | None] = {}
    is_confirmed = True
    for value in graph.inputs:
        if value.name in bound and (theirs := bridge.dimensions(value)) is not None:
            ours = bridge.dimensions(draft.names.existing(bound[value.name or ""])) or []
            for size, actual in zip(theirs, ours if len(ours) == len(theirs) else [None] * len(theirs), strict=True):
                is_confirmed &= not isinstance(size, int) or size == actual
                if isinstance(size, str) and symbols.get(size) is None:
                    symbols[size] = actual
    # A fragment that has no names for the model's sizes is taken to use the model's own.
    taken = {size for value in own_values(draft.graph) for size in bridge.dimensions(value) or ()} if symbols else ()

    def restated(size: int | str | None, is_output: bool) -> int | str | None:
        if not isinstance(size, str):
            return size if is_confirmed or not is_output else None
        if size in symbols:
            return symbols[size]
        while size in taken:
            size = f"{size}_2"
        return size

    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if (sizes := bridge.dimensions(value)) is not None:
            value.shape = ir.Shape([restated(size, not value.is_graph_input()) for size in sizes])


def _in_the_same_opsets(draft: Draft, fragment: ir.Model) -> ir.Model:
    for domain in sorted(_domains(fragment)):
        theirs = fragment.opset_imports[domain]
        ours = draft.model.opset_imports.setdefault(domain, theirs)
        if ours == theirs or _means_the_same(fragment, domain, ours):
            continue
        if not domain:
            fragment = _in_one_standard_opset(draft, fragment)
        elif _means_the_same(draft.model, domain, theirs):
            draft.model.opset_imports[domain] = theirs
        else:
            raise refused(
                f"the fragment needs version {theirs} of {quote(domain)} and the model version {ours}; "
                f"write the fragment for version {ours}"
            )
    return fragment


def _in_one_standard_opset(draft: Draft, fragment: ir.Model) -> ir.Model:
    """Converts the fragment to the model's opset if it can, since that changes less, and otherwise the model."""
    ours, theirs = draft.opset, fragment.opset_imports[""]
    advice = f"the fragment has opset {theirs} and the model {ours}"
    try:
        if theirs < ours:
            return converted(fragment, ours, draft.weights_folder, draft.warnings)
        with contextlib.suppress(Invalid):
            return converted(fragment, ours, draft.weights_folder, draft.warnings)
        # The oldest opset in which all of the fragment's operators are what they are in its own.
        oldest = next(opset for opset in range(ours, theirs + 1) if _means_the_same(fragment, "", opset))
        draft.settle()
        draft.adopt(converted(draft.model, oldest, draft.weights_folder, draft.warnings))
    except Invalid as error:
        raise error.within(f"{advice}, and", code="invalid_edit") from None
    draft.warnings.append(f"{advice}, so the model was converted to opset {oldest}")
    return fragment


def _domains(model: ir.Model) -> set[str]:
    return {node.domain for node in all_nodes(model)} & model.opset_imports.keys()


def _means_the_same(model: ir.Model, domain: str, version: int) -> bool:
    def since(node: ir.Node, opsets: Mapping[str, int]) -> int | None:
        schema = schema_of(node, opsets)
        return None if schema is None else schema.since_version

    kinds = {node.op_type: node for node in all_nodes(model) if node.domain == domain}
    return all(since(node, model.opset_imports) == since(node, {domain: version}) for node in kinds.values())


def _add_functions(draft: Draft, fragment: ir.Model) -> None:
    for key, function in fragment.functions.items():
        ours = draft.model.functions.setdefault(key, function)
        if ours is not function and ir.serde.serialize_function(ours) != ir.serde.serialize_function(function):
            raise refused(f"the model has another function named {quote(function.name)}; rename the fragment's")
        draft.model.ir_version = max(draft.model.ir_version, _FUNCTIONS_IR_VERSION)


def _separate_names(draft: Draft, values: list[ir.Value], fixed: set[ir.Value], public: set[str]) -> None:
    names, taken = draft.names, {value.name for value in values}

    def fresh(wanted: str) -> str:
        while (name := names.fresh(wanted)) in taken:
            pass
        return name

    for value in values:
        name = value.name or ""
        if not (clashing := names.values(name)):
            continue
        if value not in fixed:
            value.name = fresh(name)
        elif name in public:
            raise refused(
                f"the fragment's {quote(name)} has the name of one of the model's inputs or outputs; "
                "give it another, or rename the model's first"
            )
        else:
            for other in clashing:
                names.rename(other, fresh(name))
