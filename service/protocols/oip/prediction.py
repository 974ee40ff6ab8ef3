"""A prediction of the Open Inference Protocol, over HTTP or gRPC."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol, TypeVar

from service.codecs.inputs import checked_feeds, require_rank
from service.codecs.json_numbers import Numbers
from service.codecs.oip.classification import as_tensor, classify
from service.codecs.oip.datatypes import has_batch_axis, is_carried
from service.codecs.oip.http_body import raw_input
from service.codecs.oip.infer import InferRequest, InferResult
from service.codecs.oip.tensors import InferInput, decode_input, not_carried
from service.core.errors import Invalid, NotFound, quote, suggest
from service.core.tensors import Feeds, Signature, Spec, Tensor
from service.inference.call import Call, Prediction
from service.scheduling.execution import Answer
from service.schemas.triton_config import TritonConfig

_Encoded = TypeVar("_Encoded")

# Sorting and compressing take a hundred times as long as copying.
_SLOW_ENCODING_BYTES = 2**14
# Raw numbers are copied once at most, which up to here is quicker than a hand-off to a thread.
_LARGE_RAW_BYTES = 2**22
_LARGE_ITEMS = 2**14


class TritonModels(Protocol):
    def triton_config(self, name: str, version: int) -> TritonConfig: ...

    async def explained(self, name: str, error: NotFound) -> NotFound:
        """Adds why a model of a Triton repository was left out."""


class InferPrediction(Prediction[_Encoded]):
    def __init__(
        self,
        call: Call[_Encoded],
        request: InferRequest,
        body_bytes: int,
        models: TritonModels,
        write: Callable[[InferResult], _Encoded],
        compresses: bool = False,
    ) -> None:
        """`write` may be called on any thread."""
        self.call, self.body_bytes, self._request, self._models, self._write = call, body_bytes, request, models, write
        self.model, self.timeout_ms, self.sequence = request.ref, request.timeout_ms, request.sequence
        self.is_large = request.is_large or sum(map(_work, request.inputs)) > _LARGE_ITEMS
        if is_slow := compresses or any(wanted.classes for wanted in request.outputs):
            self.quick_answer_bytes = _SLOW_ENCODING_BYTES
        is_alone = self.is_large or is_slow or request.sequence
        self.batch_key = None if is_alone else (InferPrediction, request.ref, *request.outputs)

    @cached_property
    def _triton_config(self) -> TritonConfig:
        return self._models.triton_config(self.call.model, self.call.version)

    @property
    def has_inputs(self) -> bool:
        return bool(self._request.inputs) or self._request.raw is not None

    async def explained(self, error: Exception) -> Exception:
        name = self._request.ref.partition(":")[0]
        return await self._models.explained(name, error) if isinstance(error, NotFound) else error

    def discard_inputs(self) -> None:
        self._request.inputs = []

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        known = signature.output_by_name
        names = tuple(wanted.name for wanted in self._request.outputs) or self._triton_config.outputs
        names = names or tuple(spec.name for spec in signature.outputs if is_carried(spec)) or signature.output_names
        for name in names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
            if not is_carried(known[name]):
                raise not_carried(known[name], "output")
        return self._triton_config.in_order(names)

    def feeds(self, signature: Signature) -> Feeds:
        request = self._request
        if request.raw is not None:
            given = raw_input(request.raw, signature.required, self._triton_config)
            return checked_feeds({given.name: given}, signature, self._decode)
        feeds = checked_feeds({given.name: given for given in request.inputs}, signature, self._decode)
        if self.sequence is not None and self.sequence.start:
            return _configured_zeros(self._triton_config, signature, feeds) | feeds
        return feeds

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> _Encoded:
        # An optional output may be absent.
        present = ((name, value) for name, value in zip(names, answer.outputs, strict=True) if value is not None)
        specs = signature.output_by_name
        outputs = {
            name: self._triton_config.shown(
                name, as_tensor(value, specs[name].classes) if specs[name].classes else value
            )
            for name, value in present
        }
        for name, classes, _ in self._request.outputs:
            if classes and name in outputs:
                outputs[name] = self._classified(signature, name, outputs[name], classes)
        parameters = {"device": ",".join(answer.devices)}
        if answer.fallback is not None:
            parameters["fallback_reason"] = answer.fallback.reason
        return self._write(InferResult(self.call.model, self.call.version, outputs, parameters))

    def _decode(self, given: InferInput, spec: Spec) -> Tensor:
        array = self._triton_config.fed(spec.name, decode_input(given, spec))
        # The caller stated a shape, so a missing batch axis is a mistake.
        require_rank(array, spec)
        return array

    def _classified(self, signature: Signature, name: str, scores: Tensor, classes: int) -> Tensor:
        labels = self._triton_config.labels.get(name) or list(map(str, signature.output_by_name[name].classes))
        return classify(name, scores, classes, labels, scores.ndim > 0 and self._has_rows(signature, name, scores))

    def _has_rows(self, signature: Signature, name: str, scores: Tensor) -> bool:
        triton_config = self._triton_config
        # Such rows have been answered one by one, as requests of their own.
        is_joined = signature.fixed_at_one_row and len(scores) > 1
        if triton_config.is_batched or (is_joined and "reshape" not in triton_config.listed_outputs.get(name, ())):
            return True
        if triton_config.is_batched is False:
            return not triton_config.is_complete and has_batch_axis(signature)
        return bool(signature.row_inputs) and (scores.ndim > 1 or signature.output_by_name[name].has_free_rows)


def _configured_zeros(triton_config: TritonConfig, signature: Signature, feeds: Feeds) -> Feeds:
    """Returns a sequence's first state as zeros, sized by `initial_state` since the model may leave sizes free."""
    rows = next((len(array) for array in feeds.values() if array.ndim), 1)
    zeros: Feeds = {}
    for name, initial in triton_config.initial_states.items():
        if (spec := signature.input_by_name.get(name)) is not None and spec.has_default and spec.shape:
            zeros[name] = spec.zeros([rows] * bool(triton_config.is_batched) + initial["dims"])
    return zeros


def _work(given: InferInput) -> int:
    """Estimates the cost of decoding an input, in units of one converted value."""
    if isinstance(given.data, list):
        return len(given.data)
    if isinstance(given.data, Numbers):
        return given.data.array.size
    return len(given.data) // (4 if given.datatype == "BYTES" else _LARGE_RAW_BYTES // _LARGE_ITEMS)
