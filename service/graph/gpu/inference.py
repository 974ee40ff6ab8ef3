"""The types and shapes that hold for every request. A model's own declarations are often wrong."""

from pathlib import Path

import onnx

from service.core.tensors import NUMPY_DTYPES
from service.graph import traits, walk
from service.graph.files import Model
from service.runtime.onnxruntime_sessions import open_as_written


def inferred(model: Model, weights_folder: Path) -> onnx.GraphProto:
    """Returns a copy of the graph with the types and shapes that can be inferred. Its nodes must be sorted."""
    bare = Model()
    bare.CopyFrom(model)
    _add_runtime_types(bare, weights_folder)
    return infer_in_place(bare)


def infer_in_place(bare: Model) -> onnx.GraphProto:
    """As `inferred`, for a copy that may be changed, and without onnxruntime's own operators."""
    graph = bare.graph
    # A request may replace an input's default, so no shape may be inferred from its values.
    settable = traits.request_inputs(bare)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in settable:
            del graph.initializer[index]
    bodies = walk.graphs(graph)[1:]
    # onnxruntime enforces a declared shape only on inputs that are tensors.
    unenforced = [value for value in graph.input if not value.type.HasField("tensor_type")]
    unenforced += [value for each in (graph, *bodies) for value in (*each.value_info, *each.output)]
    for value in (*unenforced, *(value for body in bodies for value in body.input)):
        _clear_shape(value.type)
    return onnx.shape_inference.infer_shapes(bare).graph


def _add_runtime_types(model: Model, weights_folder: Path) -> None:
    """Asks onnxruntime for the output types of its own operators, at which onnx's inference would stop."""
    graph = model.graph
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    own = (node for node in graph.node if not onnx.defs.has(node.op_type, node.domain))
    if not (names := [name for node in own for name in node.output if name and name not in declared]):
        return
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    found = open_as_written(model.SerializeToString(), weights_folder, threads=1).signature().output_by_name
    del graph.output[-len(names) :]
    for name in names:
        if (dtype := NUMPY_DTYPES.get(found[name].dtype)) is not None:
            element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            graph.value_info.append(onnx.helper.make_tensor_value_info(name, element, None))


def _clear_shape(declared: onnx.TypeProto) -> None:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        declared.tensor_type.ClearField("shape")
    elif kind in ("sequence_type", "optional_type"):
        _clear_shape(getattr(declared, kind).elem_type)
