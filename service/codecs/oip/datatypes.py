"""The protocol's names for dtypes."""

from service.core.tensors import Signature, Spec

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "string": "BYTES",
}


def config_datatype(dtype: str) -> str:
    return "TYPE_STRING" if dtype == "string" else f"TYPE_{DATATYPES[dtype]}"


# By a configuration's `data_type`.
DTYPES = {config_datatype(dtype): dtype for dtype in DATATYPES}


def is_carried(spec: Spec) -> bool:
    """Whether the protocol can carry this value: a tensor of one of its datatypes, or a classifier's maps."""
    return spec.dtype in DATATYPES or bool(spec.classes)


def has_batch_axis(signature: Signature) -> bool:
    """Whether the model has a batch axis, by the rule that Triton uses to complete a configuration."""
    return all(spec.has_free_rows or spec.classes for spec in signature.required + signature.outputs)
