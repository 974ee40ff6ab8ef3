"""A model's inputs and outputs as its Triton configuration states them."""

from collections.abc import Mapping
from typing import Any

from service.codecs.oip.datatypes import DATATYPES
from service.core.tensors import BytesSpec, Signature, Spec
from service.schemas.triton_config import TritonConfig

_DTYPES = {f"TYPE_{datatype}": dtype for dtype, datatype in DATATYPES.items()} | {"TYPE_STRING": "string"}


def signature_of(triton_config: TritonConfig) -> Signature:
    """The signature of a model that has no ONNX file. Like a graph's, its shapes are those after any `reshape`.

    Every input and output must have its `data_type`.
    """

    def spec(port: Mapping[str, Any]) -> Spec:
        dtype, shape = _DTYPES[port["data_type"]], triton_config.shapes(port)[1]
        sizes = tuple(None if size == -1 else size for size in shape)
        kind = BytesSpec if dtype == "string" else Spec
        return kind(port.get("name", ""), dtype, sizes, nullable=port.get("optional", False))

    return Signature(
        tuple(map(spec, triton_config.listed_inputs.values())), tuple(map(spec, triton_config.listed_outputs.values()))
    )
