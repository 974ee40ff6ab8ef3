"""The values that a model takes and gives, and how they are declared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Tensor: TypeAlias = npt.NDArray[Any]
# A tensor, a list (sequence), a dict (map) or None (an absent optional).
Value: TypeAlias = Any
Feeds: TypeAlias = dict[str, Value]
Dimension: TypeAlias = int | str | None
Shape: TypeAlias = tuple[Dimension, ...]

# What `isbuiltin` says of the types that ml_dtypes adds to numpy.
_REGISTERED_DTYPE = 2
# The types that numpy lacks and onnxruntime has.
NARROW_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
    )
}
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "string": np.dtype(object),
    **{
        name: np.dtype(name)
        for name in (
            *("bool", "float16", "float32", "float64"),
            *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        )
    },
    **NARROW_DTYPES,
}


def kind_of(dtype: np.dtype[Any]) -> str:
    """Returns numpy's `kind`, corrected for the narrow types, most of which report V."""
    if dtype.isbuiltin != _REGISTERED_DTYPE:
        return dtype.kind
    return "f" if "float" in dtype.name else dtype.name[0]


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest finite number of a numeric type."""
    describe: Any = ml_dtypes.finfo if kind_of(dtype) == "f" else ml_dtypes.iinfo
    return float(describe(dtype).min), float(describe(dtype).max)


def is_narrow(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == _REGISTERED_DTYPE


def widened(array: Tensor) -> Tensor:
    """Converts bfloat16, float8, int4 and the like to a native numpy type that holds them exactly."""
    if array.dtype.isbuiltin != _REGISTERED_DTYPE:
        return array
    name = array.dtype.name
    return array.astype(np.float32 if "float" in name else np.uint8 if name.startswith("u") else np.int8)


def has_equal_sizes(feeds: Feeds, groups: Iterable[Iterable[tuple[str, int]]]) -> bool:
    """Whether the inputs of each group are equally long on their axes, and not empty."""
    for group in groups:
        sizes = {feeds[name].shape[axis] for name, axis in group}
        if len(sizes) > 1 or 0 in sizes:
            return False
    return True


def can_match(left: Sequence[Dimension], right: Sequence[Dimension]) -> bool:
    """Whether the shapes have one rank, and equal sizes wherever both are fixed."""
    return len(left) == len(right) and all(
        one == other or not (isinstance(one, int) and isinstance(other, int))
        for one, other in zip(left, right, strict=True)
    )


def sequence_element(dtype: str) -> str | None:
    """`float32` for `seq(float32)`; None for what is not a sequence."""
    return dtype[4:-1] if dtype.startswith("seq(") else None


def map_types(dtype: str) -> tuple[str, str] | None:
    """`("int64", "float32")` for `map(int64,float32)`; None for what is not a map."""
    if not dtype.startswith("map("):
        return None
    key, _, value = dtype[4:-1].partition(",")
    return key, value


@dataclass(frozen=True)
class Spec:
    """One input or output. The shape of a sequence is that of its elements."""

    name: str
    dtype: str
    shape: Shape | None
    # An input that is also an initializer.
    has_default: bool = False
    # ONNX's optional type.
    nullable: bool = False
    # For a ZipMap's output: the keys of its maps, in the model's order.
    classes: tuple[int | str, ...] = ()
    takes_bytes: ClassVar[bool] = False

    @property
    def required(self) -> bool:
        return not (self.has_default or self.nullable)

    @cached_property
    def is_tensor(self) -> bool:
        return "(" not in self.dtype

    @cached_property
    def is_supported(self) -> bool:
        """False for complex numbers, sparse tensors, and narrow types inside a sequence or a map."""
        element = self.dtype.rstrip(")").replace(",", "(").rpartition("(")[2]
        is_reachable = self.is_tensor or element not in NARROW_DTYPES
        return element in NUMPY_DTYPES and is_reachable and "sparse_tensor(" not in self.dtype

    @property
    def has_free_rows(self) -> bool:
        return self.is_tensor and bool(self.shape and not isinstance(self.shape[0], int))

    @property
    def has_one_row(self) -> bool:
        return self.is_tensor and not self.nullable and bool(self.shape and self.shape[0] == 1)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        """A tensor of its type that holds zeros, or empty strings."""
        return np.full(shape, "", object) if self.dtype == "string" else np.zeros(shape, NUMPY_DTYPES[self.dtype])


class BytesSpec(Spec):
    """Strings that need not be UTF-8, as ONNX's must. An element is `str` if it is UTF-8, and `bytes` otherwise."""

    takes_bytes = True


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    @cached_property
    def input_by_name(self) -> dict[str, Spec]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def output_by_name(self) -> dict[str, Spec]:
        return {spec.name: spec for spec in self.outputs}

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.output_by_name)

    @cached_property
    def has_only_supported_outputs(self) -> bool:
        return all(spec.is_supported for spec in self.outputs)

    @cached_property
    def required(self) -> tuple[Spec, ...]:
        return tuple(spec for spec in self.inputs if spec.required)

    @cached_property
    def row_inputs(self) -> tuple[str, ...]:
        """The required inputs whose first dimension is free: the ones that merging would stack."""
        return tuple(spec.name for spec in self.required if spec.has_free_rows)

    def row_axis(self, spec: Spec) -> int:
        """Where the batch axis goes when a single row comes without it."""
        return 0

    @cached_property
    def fixed_at_one_row(self) -> bool:
        """Such a model answers a request of several rows one row at a time."""
        # A ZipMap's output declares no length. It has one map for each row.
        outputs = tuple(spec for spec in self.outputs if not spec.dtype.startswith("seq(map("))
        return bool(self.required) and all(spec.has_one_row for spec in self.required + outputs)
