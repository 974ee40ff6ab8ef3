"""Moves a model to another opset, one version at a time.

onnx's own converter is not used: going down it changes Softmax's answers, and it loses names and functions.
"""

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from service.core.errors import quote
from service.graph.draft import annotations, bridge
from service.graph.draft.draft import Draft
from service.graph.draft.splicing import inline
from service.graph.draft.structure import name_giver, nodes
from service.graph.opsets.changes import DOWN, NEWEST_LISTED, UP
from service.graph.opsets.step import Step, Unconvertible
from service.graph.opsets.supported import NEWEST_OPSET, OLDEST_OPSET, schema_of
from service.schemas.edits import refused


def convert_opset(draft: Draft, opset: int) -> None:
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise refused(f"onnxruntime does not run opset {opset}; choose one from {OLDEST_OPSET} to {NEWEST_OPSET}")
    if draft.model.opset_imports.get("") == opset:
        draft.warnings.append(f"the model has opset {opset} already")
    draft.adopt(converted(draft.model, opset, draft.weights_folder, draft.warnings))


def converted(model: ir.Model, opset: int, weights_folder: Path, warnings: list[str]) -> ir.Model:
    """The model itself if it has that opset, and otherwise a copy. External weights stay where they are."""
    holders: list[ir.Model | ir.Function] = [model, *model.functions.values()]
    present = {holder.opset_imports[""] for holder in holders if "" in holder.opset_imports}
    if present == {opset} and "" in model.opset_imports:
        return model
    if (newest := max(opset, *present, 0)) > NEWEST_LISTED:
        raise refused(f"opset {newest} is unknown; export with opset {NEWEST_OPSET} or an older one")
    try:
        return convert_copy(lambda: bridge.to_ir(bridge.to_proto(model), weights_folder), opset, warnings)
    except Unconvertible as error:
        raise refused(f"{error}; choose another opset, or replace that node first") from None


def convert_copy(make_copy: Callable[[], ir.Model], opset: int, warnings: list[str]) -> ir.Model:
    """Returns a converted copy, starting over whenever functions must be inlined first. Raises Unconvertible."""
    obstacles: dict[ir.OperatorIdentifier, str] = {}
    while True:
        copy = make_copy()
        inline(copy, set(obstacles))
        if not (found := _convert_functions(copy, opset)):
            break
        obstacles |= found
    annotations.infer(copy)
    _convert(copy.graph, opset)
    copy.ir_version = max(copy.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    warnings.extend(f"the function {quote(key[1])} was inlined, since {why}" for key, why in obstacles.items())
    return copy


def _convert_functions(model: ir.Model, opset: int) -> dict[ir.OperatorIdentifier, str]:
    """Converts the functions, and returns the reason for each that cannot be converted without being inlined."""
    obstacles = {}
    for key, function in model.functions.items():
        try:
            _convert(function.graph, opset)
        except Unconvertible as error:
            obstacles[key] = str(error)
    return obstacles


def _convert(graph: ir.Graph, opset: int) -> None:
    source = graph.opset_imports.get("", opset)
    fresh = name_giver(graph)
    direction = 1 if opset > source else -1
    for old in range(source, opset, direction):
        pending = _standard_nodes(graph)
        for node in pending:
            step = Step(node, old, old + direction, opset, fresh)
            _take(step)
            pending += step.successors
    for node in _standard_nodes(graph):
        # Types are judged only at the end, since an opset on the way may lack one that the last has.
        Step(node, source, opset, opset, fresh).require_fit()
    graph.opset_imports[""] = opset


def _take(step: Step) -> None:
    op_type, newer = step.node.op_type, max(step.old, step.new)
    before, after = schema_of(op_type, step.old), schema_of(op_type, step.new)
    if before is None or (after is not None and before.since_version == after.since_version):
        return
    step.require(newer <= NEWEST_LISTED, f"what it means in opset {newer} is unknown")
    if change := (UP if step.new > step.old else DOWN).get((op_type, newer)):
        change(step)
    if not step.successors:
        step.require(after is not None, f"the operator exists only from opset {step.old} on")
        step.drop_lost_attributes()


def _standard_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in nodes(graph) if node.domain == ""]
