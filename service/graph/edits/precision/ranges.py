"""Makes a model report on its values: their least and greatest elements, or their tokens."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from service.graph.draft.builder import Builder
from service.graph.draft.draft import Draft
from service.graph.draft.splicing import is_standard
from service.graph.draft.structure import drop_unneeded

Ranges: TypeAlias = dict[str, tuple[float, float]]


def computed_floats(draft: Draft) -> list[str]:
    """The float32 inputs and results of the main graph. What lies inside a body cannot be an output."""
    results = (value for node in draft.graph if not is_standard(node, "Constant") for value in node.outputs)
    floats = ir.TensorType(ir.DataType.FLOAT)
    return [value.name for value in (*draft.graph.inputs, *results) if value.name and value.type == floats]


def report_ranges(draft: Draft, names: Iterable[str]) -> dict[str, list[str]]:
    """Replaces the outputs with each value's minimum and maximum, and returns their names for each value."""
    reports = {}
    draft.graph.outputs.clear()
    for name in names:
        add = Builder(draft.graph, draft.names.fresh, f"{name}_")
        ends = [add(op_type, draft.names.existing(name)) for op_type in ("ReduceMin", "ReduceMax")]
        draft.graph.outputs.extend(ends)
        reports[name] = [end.name or "" for end in ends]
    drop_unneeded(draft.graph)
    return reports


def report_tokens(draft: Draft, widths: Mapping[str, int]) -> dict[str, str]:
    """Replaces the outputs with each value as a matrix of tokens, and returns that matrix's name for each value."""
    reports = {}
    draft.graph.outputs.clear()
    for name, width in widths.items():
        add = Builder(draft.graph, draft.names.fresh, f"{name}_")
        draft.graph.outputs.append(matrix := add("Reshape", draft.names.existing(name), np.array([-1, width])))
        reports[name] = matrix.name or ""
    drop_unneeded(draft.graph)
    return reports
