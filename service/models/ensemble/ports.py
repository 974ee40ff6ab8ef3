"""The two ends of a tensor in an ensemble, and how it passes between a model with a batch axis and one without."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from service.codecs.oip.classification import as_tensor_spec
from service.codecs.oip.datatypes import has_batch_axis
from service.core.tensors import Shape, Signature, Spec, Tensor, can_match
from service.schemas.triton_config import TritonConfig


class Port(NamedTuple):
    dtype: str
    # With any batch axis. None if even the rank is unknown.
    shape: Shape | None
    is_batched: bool

    @property
    def dims(self) -> Shape | None:
        return self.shape and self.shape[self.is_batched :]

    def fits(self, other: "Port") -> bool:
        """Whether the shapes can agree, either with their batch axes or without them."""
        return any(
            ours is None or theirs is None or can_match(ours, theirs)
            for ours, theirs in ((self.shape, other.shape), (self.dims, other.dims))
        )

    def adapted(self, array: Tensor) -> Tensor:
        """Takes an array from a port that differs in `is_batched`, adding or dropping a batch axis of 1 if need be."""
        if (dims := self.dims) is None:
            return array
        if self.is_batched:
            return array[None] if can_match(array.shape, dims) else array
        return array[0, ...] if array.shape[:1] == (1,) and not can_match(array.shape, dims) else array


class Member(NamedTuple):
    """A step's model. Its ports are those that its own clients see."""

    signature: Signature
    triton_config: TritonConfig

    def input(self, name: str) -> Port:
        return self._port(self.signature.input_by_name[name], self.triton_config.listed_inputs)

    def output(self, name: str) -> Port:
        return self._port(as_tensor_spec(self.signature.output_by_name[name]), self.triton_config.listed_outputs)

    def labels(self, output: str) -> Sequence[str]:
        return self.triton_config.labels.get(output) or list(map(str, self.signature.output_by_name[output].classes))

    @property
    def required(self) -> list[str]:
        """The inputs that a caller must send. The server fills in those for sequences and ragged batches."""
        return [spec.name for spec in self.signature.required if spec.name not in self.triton_config.supplied_inputs]

    def _port(self, spec: Spec, listed: Mapping[str, Any]) -> Port:
        stated, shape = self.triton_config.is_batched, spec.shape
        is_batched = has_batch_axis(self.signature) if stated is None else stated
        if "dims" in listed.get(spec.name, ()):
            shape = tuple(None if size == -1 else size for size in self.triton_config.shapes(listed[spec.name])[0])
        elif shape is not None and len(shape) == is_batched:
            # Triton completes such a tensor with `dims` of [1].
            shape = (*shape, 1)
        return Port(spec.dtype, shape, is_batched)


def own_port(spec: Spec, triton_config: TritonConfig) -> Port:
    """An ensemble's input or output as its steps see it, which is inside any `reshape`."""
    return Port(spec.dtype, spec.shape, bool(triton_config.is_batched))
