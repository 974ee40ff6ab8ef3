"""How a version looks to the protocol's clients, where a Triton configuration says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from service.errors import Invalid, quote
from service.tensors import Tensor

_FREE = -1


@dataclass(frozen=True)
class Face:
    # The fields that are honoured, as in the protocol's JSON, without those that have their default.
    config: Mapping[str, Any] = field(default_factory=dict)
    # By output.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def listed_inputs(self) -> dict[str, dict[str, Any]]:
        return {port.get("name", ""): port for port in self.config.get("input", ())}

    @cached_property
    def listed_outputs(self) -> dict[str, dict[str, Any]]:
        return {port.get("name", ""): port for port in self.config.get("output", ())}

    @cached_property
    def outputs(self) -> tuple[str, ...] | None:
        """Those of a request that names none."""
        return tuple(self.listed_outputs) or None

    @cached_property
    def is_batched(self) -> bool | None:
        """A `max_batch_size` of 0 cannot be told from none, so it counts only beside listed inputs or outputs."""
        if self.config.get("max_batch_size"):
            return True
        return False if self.listed_inputs or self.listed_outputs else None

    def shapes(self, port: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """Of a listed input or output, with any batch axis: as clients see it, and as the model does."""
        batch, dims = [_FREE] if self.is_batched else [], port.get("dims", [])
        return batch + dims, batch + (port["reshape"].get("shape", []) if "reshape" in port else dims)

    def fed(self, input_name: str, array: Tensor) -> Tensor:
        port = self.listed_inputs.get(input_name)
        if port is None or "reshape" not in port:
            return array
        outer, inner = self.shapes(port)
        if not _matches(array, outer):
            raise Invalid(
                "invalid_shape", f"the input {quote(input_name)} has the shape {list(array.shape)}; send {outer}"
            )
        return _reshaped(array, outer, inner)

    def shown(self, output_name: str, array: Tensor) -> Tensor:
        port = self.listed_outputs.get(output_name)
        if port is None:
            return array
        if "reshape" not in port:
            # `dims` cannot be empty in Triton, which shows a scalar as [1].
            return array.reshape(1) if array.ndim == 0 and self.shapes(port)[0] == [1] else array
        outer, inner = self.shapes(port)
        if not _matches(array, inner):
            raise Invalid(
                "invalid_shape",
                f"the output {quote(output_name)} has the shape {list(array.shape)}, but its `reshape` says {inner}; "
                "check the inputs' shapes and the model's configuration",
            )
        return _reshaped(array, inner, outer)


def _matches(array: Tensor, shape: list[int]) -> bool:
    return array.ndim == len(shape) and all(
        wanted in (_FREE, size) for wanted, size in zip(shape, array.shape, strict=True)
    )


def _reshaped(array: Tensor, source: list[int], target: list[int]) -> Tensor:
    """Free dimensions keep their sizes and their order."""
    free = (size for declared, size in zip(source, array.shape, strict=True) if declared == _FREE)
    return array.reshape([next(free) if declared == _FREE else declared for declared in target])
