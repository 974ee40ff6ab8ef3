"""Edits of a model's names, inputs and outputs."""

import onnx_ir as ir

from service.core.errors import Invalid, listing, quote, suggest
from service.graph.draft import annotations, bridge
from service.graph.draft.draft import Draft
from service.graph.draft.structure import drop_uncalled, drop_unneeded, graphs, is_dangling, needed_by, own_values
from service.schemas.edits import Extract, Rename, SetInputShapes, SetOutputs, refused

_Sizes = list[int | str | None]


def settle_if_valid(draft: Draft) -> bool:
    """Settles the draft if it is valid, for an edit that benefits from types but may also repair a broken graph."""
    try:
        draft.settle()
    except Invalid:
        return False
    return True


def rename(draft: Draft, edit: Rename) -> dict[str, str]:
    """Returns those of the renames that are in the main graph."""
    names = draft.names
    moves = [(value, new) for old, new in edit.names.items() for value in _named(draft, old, edit.graph)]
    in_main = {value.name or "": new for value, new in moves if names.home(value) is draft.graph}
    # Temporary names come first, so that two values may swap.
    for value, _ in moves:
        names.forget_value(value)
        value.name = names.fresh("renamed")
    for value, new in sorted(moves, key=lambda move: is_dangling(move[0])):
        home = names.home(value)
        if is_dangling(value):
            value.replace_all_uses_with(names.reference(new, home), replace_graph_outputs=True)
            continue
        names.require_free(new, home)
        value.name = new
        names.define(value, home)
    first_names = {now: first for first, now in draft.renamed.items()}
    for old, new in in_main.items():
        if old in first_names or old not in draft.renamed:
            draft.renamed[first_names.get(old, old)] = new
    return in_main


def _named(draft: Draft, name: str, path: str | None) -> list[ir.Value]:
    """The value that the body at `path` knows by this name. Without a path, those of all bodies."""
    names = draft.names
    if not (found := names.values(name)):
        raise names.no_such_value(name)
    bodies = [names.path(home) for home in map(names.home, found) if home is not draft.graph]
    if path is None:
        if len(bodies) > 1:
            draft.warnings.append(
                f"{quote(name)} was renamed in each of the bodies {listing(bodies)}; to choose one, set `graph`"
            )
        return found
    if (value := names.visible(name, names.body(path))) is None:
        raise refused(f"the body {quote(path)} has no value {quote(name)}; set `graph` to one of {listing(bodies)}")
    return [value]


def set_outputs(draft: Draft, edit: SetOutputs) -> None:
    settle_if_valid(draft)
    graph = draft.graph
    graph.outputs[:] = [draft.names.existing(name) for name in edit.outputs]
    annotations.complete(draft.model, list(graph.outputs), draft.weights_folder)
    drop_unneeded(graph)
    needed = needed_by(graph.outputs)
    if unused := [value for value in graph.inputs if value not in needed]:
        graph.inputs[:] = [value for value in graph.inputs if value in needed]
        drop_unneeded(graph)
        draft.warnings.append(f"no output needs the inputs {listing(value.name for value in unused)}, so they are gone")
    drop_uncalled(draft.model)
    draft.reindex()


def extract(draft: Draft, edit: Extract) -> None:
    settle_if_valid(draft)
    graph, names = draft.graph, draft.names
    cuts, outputs = ([names.existing(name) for name in listed] for listed in (edit.inputs, edit.outputs))
    needed = needed_by(outputs, stops=set(cuts))
    if missing := [v.name for v in graph.inputs if v in needed and v not in cuts and not v.is_initializer()]:
        raise refused(f"the outputs also need the inputs {listing(missing)}; add them to `inputs`")
    annotations.complete(draft.model, [*cuts, *outputs], draft.weights_folder)
    graph.outputs[:] = outputs
    graph.inputs[:] = [_as_input(draft, value) for value in cuts]
    drop_unneeded(graph)
    drop_uncalled(draft.model)
    draft.reindex()


def _as_input(draft: Draft, value: ir.Value) -> ir.Value:
    if value.is_graph_input():
        return value
    if value.type is None:
        raise refused(f"the type of {quote(value.name)} cannot be inferred; cut the graph at another value")
    name = value.name or ""
    # Its node stays if another of its outputs is needed.
    value.name = draft.names.fresh(name)
    cut = ir.Value(name=name, type=value.type, shape=value.shape, doc_string=value.doc_string)
    value.replace_all_uses_with(cut, replace_graph_outputs=True)
    return cut


def set_input_shapes(draft: Draft, edit: SetInputShapes) -> None:
    is_valid = settle_if_valid(draft)
    # Required inputs come first, as in a model's description.
    inputs = {value.name or "": value for value in sorted(draft.graph.inputs, key=ir.Value.is_initializer)}
    if isinstance(edit.shapes, list) and len(edit.shapes) > len(inputs):
        raise refused(
            f"there are {len(edit.shapes)} shapes for the inputs {listing(inputs)}; give at most one shape for each"
        )
    shapes = edit.shapes if isinstance(edit.shapes, dict) else dict(zip(inputs, edit.shapes, strict=False))
    for name in shapes:
        if name not in inputs:
            raise refused(f"the model has no input {quote(name)}; {suggest(name, inputs)}")
        if isinstance(inputs[name].type, ir.OpaqueType):
            raise refused(f"the input {quote(name)} is a map, which has no shape; leave it out")
    before = {value: bridge.dimensions(value) for value in inputs.values()}
    for name, shape in shapes.items():
        inputs[name].shape = None if shape is None else ir.Shape(shape)
    if is_valid and all(_only_narrows(sizes, bridge.dimensions(value)) for value, sizes in before.items()):
        _carry_sizes_over(draft, before)


def _only_narrows(before: _Sizes | None, after: _Sizes | None) -> bool:
    if before is None or after is None or len(before) != len(after):
        return before is after
    return all(was == size for was, size in zip(before, after, strict=True) if isinstance(was, int))


def _carry_sizes_over(draft: Draft, before: dict[ir.Value, _Sizes | None]) -> None:
    """Keeps the fixed sizes of inner values, since the exporter knew more of them than inference does.

    A name is not replaced by its new number: exporters often give one name to sizes that differ.
    """
    successors: dict[int | str | None, set[int | str | None]] = {}
    for value, sizes in before.items():
        for was, size in zip(sizes or (), bridge.dimensions(value) or (), strict=True):
            successors.setdefault(was, set()).add(size)
    names = {was: size for was, (size, *others) in successors.items() if was and isinstance(size, str) and not others}
    for value in (value for graph in graphs(draft.graph) for value in own_values(graph) if value not in before):
        if (sizes := bridge.dimensions(value)) is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size or "") for size in sizes])
    draft.adopt(draft.model)
