"""What onnxruntime answers by itself, with none of the server's code."""

from typing import Any

import onnx
import onnx.inliner
import onnxruntime

from conformance.cases import Case, is_narrow

_NEWEST_OPSET = 28

onnxruntime.set_default_logger_severity(4)


def bare_answer(case: Case) -> dict[str, Any] | None:
    """On plain numpy feeds. None if it fails."""
    return _run(case.model, case.inputs)


def runtime_answer(case: Case) -> dict[str, Any] | None:
    """Also for the types that numpy lacks, which go in as weights and come out through a Cast that loses nothing."""
    model = _in_known_opset(case.model)
    weights = {name: value for name, value in case.inputs.items() if is_narrow(value)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    for output in model.graph.output:
        if is_narrow(case.outputs[output.name]):
            wide = f"{output.name}_as_float"
            model.graph.node.append(onnx.helper.make_node("Cast", [output.name], [wide], to=onnx.TensorProto.FLOAT))
            output.name, output.type.tensor_type.elem_type = wide, onnx.TensorProto.FLOAT
    found = _run(model, {name: value for name, value in case.inputs.items() if name not in weights})
    if found is None:
        return None
    pairs = zip(case.outputs.items(), found.values(), strict=True)
    return {name: value.astype(expected.dtype) if is_narrow(expected) else value for (name, expected), value in pairs}


def _in_known_opset(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy. onnx's inliner spells out the newer operators, and the opset is lowered only if none remains."""
    opset = next((entry.version for entry in original.opset_import if not entry.domain), 0)

    def newer(model: onnx.ModelProto) -> list[tuple[str, str]]:
        used = {node.op_type for node in _nodes(model.graph) if not node.domain}
        return [("", name) for name in used if onnx.defs.get_schema(name, opset).since_version > _NEWEST_OPSET]

    model = onnx.ModelProto()
    model.CopyFrom(original)
    if names := newer(model):
        model = onnx.inliner.inline_selected_functions(model, names, inline_schema_functions=True)
    if not newer(model):
        for entry in model.opset_import:
            entry.version = min(entry.version, _NEWEST_OPSET)
    return model


def _nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [*graph.node, *(inner for node in graph.node for held in node.attribute for inner in _nodes(held.g))]


def _run(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any] | None:
    names = [output.name for output in model.graph.output]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, feeds), strict=True))
    # Its exception classes share no base.
    except Exception:
        return None
