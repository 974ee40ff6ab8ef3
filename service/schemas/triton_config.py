"""A version's Triton configuration, which decides how Open Inference Protocol clients see the version."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from service.core.errors import Invalid, quote
from service.core.tensors import Tensor
from service.schemas.controls import Control
from service.schemas.queue_policy import QueuePolicies

Kind: TypeAlias = Literal["onnx", "python", "ensemble"]

_FREE = -1


@dataclass(frozen=True)
class TritonConfig:
    # As the protocol's JSON, without the fields that have their default. A map's keys are strings.
    config: Mapping[str, Any] = field(default_factory=dict)
    # By output. A byte that is not UTF-8 is a surrogate, as the error handler `surrogateescape` makes it.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The content of each initial state's `data_file`, by the state's input.
    initial_data: Mapping[str, bytes] = field(default_factory=dict)
    is_in_repository: bool = False

    @cached_property
    def in_repository(self) -> "TritonConfig":
        return replace(self, is_in_repository=True)

    @cached_property
    def kind(self) -> Kind:
        if self.config.get("platform") == "ensemble":
            return "ensemble"
        return "python" if self.config.get("backend") == "python" else "onnx"

    @cached_property
    def listed_inputs(self) -> dict[str, dict[str, Any]]:
        return {port.get("name", ""): port for port in self.config.get("input", ())}

    @cached_property
    def listed_outputs(self) -> dict[str, dict[str, Any]]:
        return {port.get("name", ""): port for port in self.config.get("output", ())}

    @cached_property
    def outputs(self) -> tuple[str, ...] | None:
        """The outputs for a request that names none, or None if the configuration lists none."""
        return tuple(self.listed_outputs) or None

    @property
    def is_complete(self) -> bool:
        """A repository's is not unless it lists inputs and outputs. Triton then also sets its `max_batch_size`."""
        return bool(self.listed_inputs and self.listed_outputs) or not self.is_in_repository

    @cached_property
    def is_batched(self) -> bool | None:
        """Whether there is a batch axis, or None if unknown. A `max_batch_size` of 0 counts only beside a shape."""
        if self.config.get("max_batch_size"):
            return True
        if self.kind != "onnx":
            return False
        ports = (*self.listed_inputs.values(), *self.listed_outputs.values())
        return False if any("dims" in port or "reshape" in port for port in ports) else None

    @cached_property
    def initial_states(self) -> dict[str, dict[str, Any]]:
        """The initial states whose shapes are fully given, by input name."""
        return {
            state.get("input_name", ""): initial
            for state in self.states
            for initial in state.get("initial_state", ())
            if min(initial.get("dims", [_FREE])) >= 0
        }

    @cached_property
    def initial_dims(self) -> dict[str, list[int]]:
        """Each state's first shape, where it is not left to be inferred from the model. A free size starts as 1."""
        states = self.states if self.kind != "onnx" else ()
        dims = {state["input_name"]: list(map(abs, state["dims"])) for state in states}
        return dims | {name: initial["dims"] for name, initial in self.initial_states.items()}

    @cached_property
    def initial_files(self) -> dict[str, str]:
        """The path of each `data_file` in the model's folder, by the state's input."""
        return {
            state.get("input_name", ""): f"initial_state/{initial['data_file']}"
            for state in self.states
            for initial in state.get("initial_state", ())
            if "data_file" in initial
        }

    @cached_property
    def states(self) -> list[dict[str, Any]]:
        return list(self.config.get("sequence_batching", {}).get("state", ()))

    @cached_property
    def controls(self) -> tuple[Control, ...]:
        return tuple(map(Control.of, self.config.get("sequence_batching", {}).get("control_input", ())))

    @cached_property
    def idle_seconds(self) -> float | None:
        """How long a sequence may go without a turn, if that is stated."""
        return self.config.get("sequence_batching", {}).get("max_sequence_idle_microseconds", 0) / 1e6 or None

    @cached_property
    def queue_policies(self) -> QueuePolicies:
        return QueuePolicies(self.config.get("dynamic_batching", {}) if self.is_in_repository or self.config else None)

    @cached_property
    def batch_inputs(self) -> dict[str, dict[str, Any]]:
        return self._by_target("batch_input")

    @cached_property
    def batch_outputs(self) -> dict[str, dict[str, Any]]:
        return self._by_target("batch_output")

    @cached_property
    def supplied_inputs(self) -> frozenset[str]:
        """The model's inputs that the server fills in."""
        states = (state.get("input_name", "") for state in self.states)
        return frozenset((*self.batch_inputs, *states, *(control.name for control in self.controls)))

    @cached_property
    def flat_inputs(self) -> frozenset[str]:
        """The inputs that an ONNX model gets without a batch axis: the ragged ones and the batch inputs."""
        ragged = (name for name, port in self.listed_inputs.items() if "allow_ragged_batch" in port)
        return frozenset((*ragged, *self.batch_inputs) if self.kind == "onnx" else ())

    def _by_target(self, key: str) -> dict[str, dict[str, Any]]:
        # Triton's Python backend gives its model each request as it came.
        stated = self.config.get(key, ()) if self.kind == "onnx" else ()
        return {name: each for each in stated for name in each.get("target_name", ())}

    def in_order(self, outputs: Iterable[str]) -> tuple[str, ...]:
        """Triton replies with the outputs sorted by name, in whatever order they were listed or asked for."""
        return tuple(sorted(outputs) if self.is_in_repository else outputs)

    def sent_shape(self, input_name: str) -> list[int] | None:
        """Returns the input's shape as `dims` states it, with any batch axis, or None if it is not stated."""
        port = self.listed_inputs.get(input_name, {})
        return self.shapes(port)[0] if "dims" in port else None

    def shapes(self, port: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """Returns a listed input's or output's shape, with any batch axis: as clients see it, and as the model does."""
        batch, dims = [_FREE] if self.is_batched else [], port.get("dims", [])
        return batch + dims, batch + (port["reshape"].get("shape", []) if "reshape" in port else dims)

    def reshaped(self, input_name: str, sent: Sequence[int]) -> list[int]:
        """Returns an input's shape after any `reshape`. Raises if it contradicts `dims` that are enforced."""
        port = self.listed_inputs.get(input_name)
        if port is None or not ("reshape" in port or (self.is_in_repository and "dims" in port)):
            return list(sent)
        outer, inner = self.shapes(port)
        if not _matches(sent, outer):
            raise Invalid("invalid_shape", f"the input {quote(input_name)} has the shape {list(sent)}; send {outer}")
        return _reshaped(sent, outer, inner)

    def fed(self, input_name: str, array: Tensor) -> Tensor:
        if (port := self.listed_inputs.get(input_name)) is None:
            return array
        shape = self.reshaped(input_name, array.shape)
        return array.ravel() if "allow_ragged_batch" in port and self.kind == "onnx" else array.reshape(shape)

    def shown(self, output_name: str, array: Tensor) -> Tensor:
        port = self.listed_outputs.get(output_name)
        if port is None:
            return array
        if "reshape" not in port:
            # `dims` cannot be empty in Triton, which shows an ONNX scalar, or one for each row, as [1].
            dims = port.get("dims", ())
            lacks_axes = self.kind == "onnx" and array.ndim == int(bool(self.is_batched)) and set(dims) == {1}
            return array.reshape(*array.shape, *dims) if lacks_axes else array
        outer, inner = self.shapes(port)
        if not _matches(array.shape, inner):
            raise Invalid(
                "invalid_shape",
                f"the output {quote(output_name)} has the shape {list(array.shape)}, but its `reshape` says {inner}; "
                "check the inputs' shapes and the model's configuration",
            )
        return array.reshape(_reshaped(array.shape, inner, outer))


def _matches(shape: Sequence[int], stated: list[int]) -> bool:
    return len(shape) == len(stated) and all(
        wanted in (_FREE, size) for wanted, size in zip(stated, shape, strict=True)
    )


def _reshaped(shape: Sequence[int], source: list[int], target: list[int]) -> list[int]:
    """Converts a shape that matches `source` to `target`. Free dimensions keep their sizes and their order."""
    free = (size for declared, size in zip(source, shape, strict=True) if declared == _FREE)
    return [next(free) if declared == _FREE else declared for declared in target]
