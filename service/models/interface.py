"""A model's inputs and outputs as its Triton configuration states them."""

from collections.abc import Mapping
from typing import Any

from service.codecs.oip.datatypes import DTYPES, config_datatype
from service.core.tensors import BytesSpec, Signature, Spec
from service.schemas.triton_config import TritonConfig


class _StatedSignature(Signature):
    # Only an ONNX model answers several rows one at a time. Here a first size of 1 means just that.
    fixed_at_one_row = False


def signature_of(triton_config: TritonConfig) -> Signature:
    """The signature of a model that has no ONNX file. Like a graph's, its shapes are those after any `reshape`.

    Every input and output must have its `data_type`.
    """

    def spec(port: Mapping[str, Any]) -> Spec:
        dtype, shape = DTYPES[port["data_type"]], triton_config.shapes(port)[1]
        sizes = tuple(None if size == -1 else size for size in shape)
        kind = BytesSpec if dtype == "string" else Spec
        return kind(port.get("name", ""), dtype, sizes, nullable=port.get("optional", False))

    inputs, outputs = dict(triton_config.listed_inputs), dict(triton_config.listed_outputs)
    for control in triton_config.controls:
        inputs[control.name] = {"name": control.name, "data_type": config_datatype(control.dtype), "dims": [1]}
    for state in triton_config.states:
        port = {"data_type": state["data_type"], "dims": state["dims"]}
        inputs[state["input_name"]] = port | {"name": state["input_name"]}
        outputs.setdefault(state["output_name"], port | {"name": state["output_name"]})
    return _StatedSignature(tuple(map(spec, inputs.values())), tuple(map(spec, outputs.values())))
