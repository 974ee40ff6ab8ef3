"""What ONNX defines for an operator, where it defines it at all."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from service.core.errors import nearest, quote
from service.graph.draft.structure import nodes
from service.graph.opsets import supported
from service.schemas.edits import broken, refused

# For a domain that a model does not import yet.
DEFAULT_VERSIONS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> OpSchema | None:
    return supported.schema_of(node.op_type, opsets.get(node.domain, 0), node.domain)


def require_known(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Raises if ONNX lacks the operator at this opset. Operators of other domains are left to onnxruntime."""
    if node.domain not in ("", "ai.onnx.ml") or schema_of(node, opsets) is not None:
        return
    first: dict[str, int] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == node.domain:
            first[schema.name] = min(schema.since_version, first.get(schema.name, schema.since_version))
    if node.op_type in first:
        raise refused(
            f"{node.op_type} needs opset {first[node.op_type]}, and the model has {opsets[node.domain]}; "
            "put convert_opset before this edit"
        )
    # onnxruntime defines this operator in the standard domain, although ONNX does not.
    if node.op_type != "SimplifiedLayerNormalization":
        match = nearest(node.op_type, first)
        remedy = f"did you mean {quote(match)}?" if match else "check its spelling, or give its `domain`"
        raise refused(f"ONNX has no operator {quote(node.op_type)}; {remedy}")


def require_attached(model: ir.Model) -> None:
    """Raises if a node lacks a required input. Only optional inputs and the last ones of a list may be empty."""
    for node in nodes(model.graph):
        if None not in node.inputs or (schema := schema_of(node, model.opset_imports)) is None or not schema.inputs:
            continue
        used = max((index + 1 for index, value in enumerate(node.inputs) if value is not None), default=0)
        for index, value in enumerate(node.inputs[: max(used, schema.min_input)]):
            formal = schema.inputs[min(index, len(schema.inputs) - 1)]
            if value is None and formal.option != OpSchema.FormalParameterOption.Optional:
                raise broken(
                    f"input {index} of the node {quote(node.name)} is detached, and {node.op_type} needs it; "
                    "attach a value with replace_input",
                    node.name,
                )
