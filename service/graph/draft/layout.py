"""Decides where an edited model's weights lie. Files that it still needs are kept as they are."""

import hashlib
import shutil
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir

from service.graph.files import Model
from service.graph.walk import graphs, tensors

# The bytes of weights that stay in the model's file: if it had external weights, and at most (protobuf allows 2 GB).
_INSIDE_BESIDE_FILES = 2**24
_INSIDE_AT_MOST = 3 * 2**29
# Shape inference cannot read a file, so operands stay inside.
_SMALLEST_EXTERNAL = 2**11
# Tensors that begin on a page can be mapped into memory.
_ALIGNMENT = 2**12


def lay_out(model: Model, folder: Path, scratch: Path) -> dict[str, Path]:
    """Moves weights in or out of the model. Returns its weights files, all in one folder, by their digests."""
    external = [tensor for tensor in tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    used: Counter[str] = Counter()
    for tensor in external:
        used[_location(tensor)] += ir.serde.deserialize_tensor(tensor).nbytes
    # A file that is mostly unused is dropped, or it would keep the version as large as its parent.
    kept = {name: folder / name for name, size in used.items() if 2 * size >= (folder / name).stat().st_size}
    for tensor in external:
        if _location(tensor) not in kept:
            _bring_inside(tensor, folder)
    weights = (tensor for graph in graphs(model.graph) for tensor in graph.initializer)
    large = [tensor for tensor in weights if len(tensor.raw_data) >= _SMALLEST_EXTERNAL]
    if sum(len(tensor.raw_data) for tensor in large) <= (_INSIDE_BESIDE_FILES if external else _INSIDE_AT_MOST):
        return kept
    new = _move_outside(large, scratch)
    # onnxruntime reads weights from one folder, and onnx refuses links.
    for name, file in kept.items():
        if not (scratch / name).exists():
            shutil.copyfile(file, scratch / name)
    return {name: scratch / name for name in (*kept, new.name)}


def _location(tensor: onnx.TensorProto) -> str:
    return next(entry.value for entry in tensor.external_data if entry.key == "location")


def _bring_inside(tensor: onnx.TensorProto, folder: Path) -> None:
    tensor.raw_data = ir.serde.deserialize_tensor(tensor, folder).tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _move_outside(moved: list[onnx.TensorProto], scratch: Path) -> Path:
    draft, extents = scratch / "weights.part", []
    with draft.open("w+b") as file:
        for tensor in moved:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            extents.append((file.tell(), file.write(tensor.raw_data)))
        file.seek(0)
        name = hashlib.file_digest(file, "sha256").hexdigest()
    for tensor, (offset, length) in zip(moved, extents, strict=True):
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    return draft.replace(scratch / name)
