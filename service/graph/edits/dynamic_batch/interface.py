"""The batch axis as a model's inputs and outputs declare it."""

from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

import onnx_ir as ir

from service.core.errors import quote
from service.graph import walk
from service.graph.analysis.rows.flow import Layout
from service.graph.draft import bridge
from service.graph.draft.draft import Draft
from service.graph.draft.structure import all_nodes, graphs, own_values
from service.graph.edits.dynamic_batch.survey import HIDDEN, Survey
from service.graph.edits.trial import laid_out
from service.graph.files import Model


def runnable(draft: Draft, scratch: Path) -> tuple[Model, Path]:
    """The model with its functions inlined and its nodes named as in the draft, and the folder of its weights."""
    draft.settle()
    model, folder = laid_out(bridge.to_proto(draft.model), draft, scratch)
    return walk.inlined(model), folder


def inline_functions(draft: Draft) -> None:
    draft.adopt(bridge.to_ir(walk.inlined(bridge.to_proto(draft.model)), draft.weights_folder))
    draft.warnings.append("the model's functions were inlined, since the batch size was baked into them")


def measures_shapes(draft: Draft) -> bool:
    return any(node.op_type == "Shape" for node in all_nodes(draft.model))


def declare_batch(draft: Draft, layouts: Mapping[str, Layout], batch: int, survey: Survey | None = None) -> None:
    """Names the batch on each input and output that has a layout. Without a survey, outputs keep their sizes."""
    inputs = [value for value in draft.graph.inputs if value.name in layouts]
    name = _batch_name(draft, inputs)
    declared = {value: bridge.dimensions(value) for value in draft.graph.outputs if value.name in layouts}
    for value in inputs:
        value.shape = _with_size(bridge.dimensions(value) or [], layouts[value.name or ""].axis, name)
    draft.settle()
    for value, sizes in declared.items():
        output, layout = value.name or "", layouts[value.name or ""]
        if not isinstance(value.type, ir.TensorType) or value.is_graph_input():
            continue
        if survey is not None:
            seen = survey.shape(output)
            if output not in survey.unsteady:
                sizes = list(seen)
            elif sizes is None or len(sizes) != len(seen):
                sizes = [None] * len(seen)
        if layout == HIDDEN:
            value.shape = ir.Shape([name, *(sizes or [])])
            draft.warnings.append(f"the output {quote(output)} had no batch axis, and now has one in front")
        elif survey is not None and survey.shape(output)[layout.axis] != batch:
            value.shape = _with_size(sizes or [], layout.axis, None)
        elif sizes:
            value.shape = _with_size(sizes, layout.axis, name)


def _with_size(sizes: Iterable[int | str | None], axis: int, size: str | None) -> ir.Shape:
    return ir.Shape([size if at == axis else old for at, old in enumerate(sizes)])


def _batch_name(draft: Draft, inputs: list[ir.Value]) -> str:
    for value in inputs:
        if isinstance(present := (bridge.dimensions(value) or [None])[0], str):
            return present
    values = (value for graph in graphs(draft.graph) for value in own_values(graph))
    taken = {size for value in values for size in bridge.dimensions(value) or []}
    return next(name for at in count(1) if (name := f"N{at}" if at > 1 else "N") not in taken)
