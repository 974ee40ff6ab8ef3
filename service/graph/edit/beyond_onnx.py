"""Types and shapes that onnx cannot infer: those of its older ML operators, and of onnxruntime's own."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from service.graph.edit import bridge
from service.graph.edit.structure import nodes
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import SessionError

_FLOAT = ir.TensorType(ir.DataType.FLOAT)
_DTYPES = {bridge.dtype_name(dtype): dtype for dtype in ir.DataType}
_TARGETS = {"TreeEnsembleRegressor": "n_targets", "LinearRegressor": "targets", "SVMRegressor": ""}
_CLASSIFIERS = ("TreeEnsembleClassifier", "LinearClassifier", "SVMClassifier")


def of_ml_operators(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TypeAndShape]]:
    """As far as the input's shape is known when each is asked for."""
    for node in nodes(graph):
        if node.domain != "ai.onnx.ml" or not node.inputs or (source := node.inputs[0]) is None:
            continue
        shape = source.shape
        rows = shape[0] if shape is not None and shape.rank() == 2 else None
        if node.op_type in ("Scaler", "Normalizer"):
            yield node.outputs[0], ir.TypeAndShape(_FLOAT, shape)
        elif node.op_type in ("Imputer", "Binarizer"):
            yield node.outputs[0], ir.TypeAndShape(source.type, shape)
        elif node.op_type == "FeatureVectorizer":
            width = sum(_attribute(node, "inputdimensions", ir.AttributeType.INTS) or ()) or None
            yield node.outputs[0], ir.TypeAndShape(_FLOAT, ir.Shape([rows, width]))
        elif node.op_type in _TARGETS:
            width = _attribute(node, _TARGETS[node.op_type], ir.AttributeType.INT) or 1
            yield node.outputs[0], ir.TypeAndShape(_FLOAT, ir.Shape([rows, width]))
        elif node.op_type in _CLASSIFIERS and len(node.outputs) == 2:
            texts = _attribute(node, "classlabels_strings", ir.AttributeType.STRINGS)
            numbers = [_attribute(node, f"classlabels_{end}", ir.AttributeType.INTS) for end in ("ints", "int64s")]
            dtype = ir.DataType.STRING if texts else ir.DataType.INT64
            # An SVM may give a score for each pair of classes, and two classes may share one score.
            classes = len(texts or numbers[0] or numbers[1] or ())
            width = classes if classes > 2 and node.op_type != "SVMClassifier" else None
            yield node.outputs[0], ir.TypeAndShape(ir.TensorType(dtype), ir.Shape([rows]))
            yield node.outputs[1], ir.TypeAndShape(_FLOAT, ir.Shape([rows, width]))


def _attribute(node: ir.Node, name: str, kind: ir.AttributeType) -> Any:
    held = node.attributes.get(name)
    return held.value if held is not None and held.type == kind else None


def from_runtime(
    model: ir.Model, values: Sequence[ir.Value], weights_folder: Path
) -> Iterator[tuple[ir.Value, ir.TypeAndShape]]:
    """For tensors of the main graph, if the model loads."""
    proto = bridge.to_proto(model)
    outputs = {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values if value.name not in outputs)
    with contextlib.suppress(SessionError):
        found = open_as_written(proto.SerializeToString(), weights_folder, threads=1).signature().output_by_name
        for value in values:
            if (spec := found[value.name or ""]).dtype in _DTYPES and not spec.nullable:
                shape = None if spec.shape is None else ir.Shape(spec.shape)
                yield value, ir.TypeAndShape(ir.TensorType(_DTYPES[spec.dtype]), shape)
