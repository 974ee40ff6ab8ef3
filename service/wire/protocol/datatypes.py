"""The protocol's names for dtypes."""

from service.tensors import Spec

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "string": "BYTES",
}


def is_carried(spec: Spec) -> bool:
    """The protocol has no maps, sequences, float8 or 4-bit types."""
    return spec.dtype in DATATYPES
