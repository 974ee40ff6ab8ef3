"""An inference request and its result, whichever transport carried them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from service.codecs.oip.shapes import Shapes
from service.codecs.oip.tensors import Data, InferInput
from service.codecs.sequence import LONGEST_ID, SequenceStep
from service.core.errors import Invalid, NotFound, quote
from service.core.request_context import NO_CONTEXT, RequestContext
from service.core.settings import LONGEST_TIMEOUT_MS
from service.core.tensors import Signature, Tensor
from service.schemas.triton_config import TritonConfig

Parameters = Mapping[str, Any]

_OWN_PARAMETERS = frozenset(
    {"binary_data_output", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end", "sequence_turn"}
)


class WantedOutput(NamedTuple):
    name: str
    # How many of its largest values to give, with their indices; 0 for the tensor itself.
    classes: int = 0
    # None means that the request's `wants_binary` decides.
    is_binary: bool | None = None

    @classmethod
    def of(cls, name: str, parameters: Parameters) -> Self:
        refuse_shared_memory(parameters)
        return cls(name, count(parameters, "classification") or 0, flag(parameters, "binary_data"))


class Accepted(NamedTuple):
    """What a header came to for the version that last accepted it."""

    signature: Signature
    triton_config: TritonConfig
    output_names: tuple[str, ...]
    # The shape in which the model takes each input.
    fed_shapes: list[tuple[int, ...]]
    shapes: Shapes


@dataclass(slots=True, eq=False)
class InferHeader:
    """A request without its id and its inputs' data. Requests with equal headers may share one instance."""

    ref: str
    # The name, datatype and shape of each.
    inputs: Sequence[tuple[str, str, list[int]]] = ()
    outputs: tuple[WantedOutput, ...] = ()
    timeout_ms: float | None = None
    sequence: SequenceStep | None = None
    wants_binary: bool = False
    # The body has no JSON, and is the data of the model's only input.
    is_raw: bool = False
    context: RequestContext = NO_CONTEXT
    classifies: bool = field(init=False)
    accepted: Accepted | None = field(init=False, default=None)
    _chosen: dict[str, bool] = field(init=False)

    def __post_init__(self) -> None:
        self.classifies = any(wanted.classes for wanted in self.outputs)
        self._chosen = {wanted.name: wanted.is_binary for wanted in self.outputs if wanted.is_binary is not None}

    @classmethod
    def of(
        cls, name: str, version: str, parameters: Parameters, inputs: list[InferInput], outputs: list[WantedOutput]
    ) -> Self:
        _require_unique(inputs, "input")
        _require_unique(outputs, "output")
        declared = [(given.name, given.datatype, given.shape) for given in inputs]
        if not parameters:
            return cls(ref_of(name, version), declared, tuple(outputs))
        microseconds = count(parameters, "timeout")
        timeout_ms = min(microseconds / 1000, LONGEST_TIMEOUT_MS) if microseconds else None
        wants_binary = bool(flag(parameters, "binary_data_output"))
        step = _step(parameters)
        context = _context(parameters, step, microseconds or 0)
        return cls(ref_of(name, version), declared, tuple(outputs), timeout_ms, step, wants_binary, context=context)

    def is_binary(self, output_name: str) -> bool:
        return self._chosen.get(output_name, self.wants_binary)


# The header, the id, and each input's data: parsed, but not yet checked against a model. A plain tuple is the quickest.
InferRequest = tuple[InferHeader, str, list[Data]]


@dataclass(slots=True)
class InferResult:
    model: str
    version: int
    # In the order of the reply.
    outputs: dict[str, Tensor]
    # Where it ran, and why the CPU took over if it did.
    parameters: dict[str, str]


def ref_of(name: str, version: str) -> str:
    """Joins a name and a version (a number or an alias) into a model reference. No version means `live`."""
    if not name:
        raise NotFound("model_not_found", "the request names no model; set its model name")
    return f"{name}:{version}" if version else name


def count(parameters: Parameters, key: str) -> int | None:
    value = parameters.get(key)
    if value is None or (type(value) is int and 0 <= value < 2**64):
        return value
    raise _wrong(key, value, "a whole number from 0")


def flag(parameters: Parameters, key: str) -> bool | None:
    value = parameters.get(key)
    if value is None or type(value) is bool:
        return value
    raise _wrong(key, value, "true or false")


def refuse_shared_memory(parameters: Parameters) -> None:
    """Raises if the parameters of an input or an output ask for shared memory."""
    if "shared_memory_region" in parameters:
        raise Invalid(
            "extension_not_supported", "the shared memory extensions are not supported; send tensors in the request"
        )


def _step(parameters: Parameters) -> SequenceStep | None:
    identity = parameters.get("sequence_id")
    start, end = bool(flag(parameters, "sequence_start")), bool(flag(parameters, "sequence_end"))
    if type(identity) is not str:
        identity = str(count(parameters, "sequence_id") or "")
    if len(identity) > LONGEST_ID or (not identity and (start or end)):
        wanted = f"a number above 0, or a string of 1 to {LONGEST_ID} characters"
        raise _wrong("sequence_id", parameters.get("sequence_id"), wanted)
    return SequenceStep(identity, start, end, count(parameters, "sequence_turn")) if identity else None


def _context(parameters: Parameters, step: SequenceStep | None, timeout_microseconds: int) -> RequestContext:
    custom = {
        key: value
        for key, value in parameters.items()
        if key not in _OWN_PARAMETERS and not key.startswith("triton_") and isinstance(value, str | int | float)
    }
    priority = parameters.get("priority")
    # Any other value has always been accepted, and counts as none.
    priority = priority if type(priority) is int and 0 < priority < 2**64 else 0
    context = RequestContext(priority=priority, timeout_microseconds=timeout_microseconds, parameters=custom)
    if step is not None:
        return context._replace(sequence_id=parameters["sequence_id"], sequence_start=step.start, sequence_end=step.end)
    return context if priority or timeout_microseconds or custom else NO_CONTEXT


def _require_unique(named: Sequence[InferInput | WantedOutput], role: str) -> None:
    if len(named) > 1:
        name, times = Counter(each.name for each in named).most_common(1)[0]
        if times > 1:
            raise Invalid("invalid_request", f"{role} {quote(name)} is listed {times} times; keep one")


def _wrong(key: str, value: object, wanted: str) -> Invalid:
    return Invalid("invalid_request", f"the parameter {quote(key)} cannot be {quote(value)}; send {wanted}")
