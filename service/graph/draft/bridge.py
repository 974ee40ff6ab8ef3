"""Converts between ONNX's messages and onnx-ir, which by itself refuses maps and drops sparse weights."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from service.graph.files import Model
from service.graph.walk import all_nodes, bodies, operator, tensors
from service.schemas.edits import refused

# Inside onnx-ir, a type that holds a map is an opaque type of this domain, named by its bytes in hex.
_MAP_DOMAIN = "ortserve.map"
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def to_ir(model: Model, weights_folder: Path) -> ir.Model:
    """Converts the model, and modifies the message. External weights are read from the folder only when needed."""
    for graph in _graphs(model):
        _densify(graph, weights_folder)
    for declared in _declarations(model):
        _hide_map(declared.type)
    for tensor in tensors(model):
        _normalize(tensor)
    if model.ir_version < 4:
        _unlist_weights(model)
    try:
        converted = ir.serde.deserialize_model(model)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        detail = str(cause).partition(". ")[0][:200]
        raise refused(f"the graph is not valid ONNX ({detail}); correct it where it was made") from None
    if "ai.onnx" in converted.opset_imports:
        converted.opset_imports[""] = converted.opset_imports.pop("ai.onnx")
    for holder in (converted.graph, *(function.graph for function in converted.functions.values())):
        ir.external_data.set_base_dir(holder, weights_folder)
    return converted


def to_proto(model: ir.Model) -> Model:
    proto = ir.serde.serialize_model(model)
    for declared in _declarations(proto):
        _reveal_map(declared.type)
    for graph in _graphs(proto):
        # A weight states its own type and shape.
        weights = {tensor.name for tensor in graph.initializer}
        kept = [info for info in graph.value_info if info.name not in weights or info.doc_string or info.metadata_props]
        if len(kept) < len(graph.value_info):
            graph.ClearField("value_info")
            graph.value_info.extend(kept)
    for tensor in tensors(proto):
        # onnx-ir writes a tensor's metadata twice.
        if entries := {entry.key: entry.value for entry in tensor.metadata_props}:
            tensor.ClearField("metadata_props")
            onnx.helper.set_metadata_props(tensor, dict(sorted(entries.items())))
    return proto


def read_type(declared: onnx.TypeProto) -> ir.TypeAndShape:
    _hide_map(declared)
    return ir.TypeAndShape(
        ir.serde.deserialize_type_proto_for_type(declared), ir.serde.deserialize_type_proto_for_shape(declared)
    )


def type_name(value: ir.Value) -> str | None:
    """Returns the type as model descriptions write it, such as `float32` or `seq(map(int64,float32))`."""
    if isinstance(value.type, ir.TensorType):
        return dtype_name(value.type.dtype)
    declared = onnx.TypeProto() if value.type is None else ir.serde.serialize_type(value.type)
    _reveal_map(declared)
    return _type_name(declared)


def dtype_name(dtype: ir.DataType) -> str | None:
    if dtype == ir.DataType.UNDEFINED:
        return None
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def dimensions(value: ir.Value) -> list[int | str | None] | None:
    if value.shape is None:
        return None
    # Some exporters write -1 for a free dimension.
    return [(size if size >= 0 else None) if isinstance(size, int) else size.value or None for size in value.shape]


def _type_name(declared: onnx.TypeProto) -> str | None:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return dtype_name(ir.DataType(declared.tensor_type.elem_type))
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            key = dtype_name(ir.DataType(declared.map_type.key_type))
            return f"map({key},{_type_name(declared.map_type.value_type)})"
    return None


def _graphs(model: Model) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from bodies(node)


def _declarations(model: Model) -> Iterator[onnx.ValueInfoProto]:
    for graph in _graphs(model):
        yield from (*graph.input, *graph.output, *graph.value_info)
    for function in model.functions:
        yield from function.value_info


def _holds_map(declared: onnx.TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_map(getattr(declared, kind).elem_type)
    return declared.HasField("map_type")


def _hide_map(declared: onnx.TypeProto) -> None:
    if _holds_map(declared):
        name = declared.SerializeToString().hex()
        declared.opaque_type.domain, declared.opaque_type.name = _MAP_DOMAIN, name


def _reveal_map(declared: onnx.TypeProto) -> None:
    if declared.HasField("opaque_type") and declared.opaque_type.domain == _MAP_DOMAIN:
        declared.ParseFromString(bytes.fromhex(declared.opaque_type.name))


def _normalize(tensor: onnx.TensorProto) -> None:
    """ONNX has two encodings for the same numbers, and equal graphs must save to equal bytes."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    tensor.ClearField("data_location")
    if not tensor.doc_string:
        tensor.ClearField("doc_string")
    if tensor.data_type != onnx.TensorProto.STRING and not tensor.HasField("raw_data"):
        tensor.raw_data = ir.serde.TensorProtoTensor(tensor).tobytes()
        for field in _TYPED_FIELDS:
            tensor.ClearField(field)


def _densify(graph: onnx.GraphProto, weights_folder: Path) -> None:
    """Replaces sparse tensors with dense ones, as onnxruntime does when it loads them."""
    graph.initializer.extend(_dense(sparse, weights_folder) for sparse in graph.sparse_initializer)
    graph.ClearField("sparse_initializer")
    for node in graph.node:
        if operator(node) == "Constant" and node.attribute and node.attribute[0].HasField("sparse_tensor"):
            dense = _dense(node.attribute[0].sparse_tensor, weights_folder)
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto, weights_folder: Path) -> onnx.TensorProto:
    values, indices = (numpy_helper.to_array(part, str(weights_folder)) for part in (sparse.values, sparse.indices))
    dense = np.full(tuple(sparse.dims), "" if values.dtype.kind in "OU" else 0, values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _unlist_weights(model: Model) -> None:
    """Before IR version 4 every weight had to be listed as an input, although no caller could set it."""
    model.ir_version = 4
    for graph in _graphs(model):
        weights = {tensor.name for tensor in graph.initializer}
        kept = [declared for declared in graph.input if declared.name not in weights]
        graph.ClearField("input")
        graph.input.extend(kept)
