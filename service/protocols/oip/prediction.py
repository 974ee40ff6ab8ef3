"""A prediction of the Open Inference Protocol, over HTTP or gRPC."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar, cast

from service.codecs.json_numbers import Numbers
from service.codecs.oip.classification import as_tensor, classify
from service.codecs.oip.datatypes import has_batch_axis, is_carried
from service.codecs.oip.http_body import raw_input
from service.codecs.oip.infer import Accepted, InferRequest, InferResult
from service.codecs.oip.shapes import Shapes
from service.codecs.oip.tensors import InferInput, decode_alike, decode_input, not_carried
from service.core.errors import Invalid, quote, suggest
from service.core.request_context import NO_CONTEXT, RequestContext
from service.core.tensors import Feeds, Signature, Tensor, Value
from service.inference.call import Call, Prediction
from service.scheduling.execution import Answer
from service.scheduling.rows import require_rows
from service.schemas.triton_config import TritonConfig

_Encoded = TypeVar("_Encoded")

# Sorting and compressing take a hundred times as long as copying.
_SLOW_ENCODING_BYTES = 2**14
# Raw numbers are copied once at most, which up to here is quicker than a hand-off to a thread.
_LARGE_RAW_BYTES = 2**22
_LARGE_ITEMS = 2**14


class TritonModels(Protocol):
    def triton_config(self, name: str, version: int) -> TritonConfig: ...


class InferPrediction(Prediction[_Encoded]):
    """Each transport has a subclass, which writes the replies.

    A header is checked once against a version. After that only the data is left to convert, and requests that share
    the header are converted and encoded together at about the cost of one.
    """

    _found_config: TritonConfig | None = None
    # The name and shape of a raw body's input.
    _raw_shape: dict[str, list[int]] | None = None

    def __init__(self, call: Call[_Encoded], request: InferRequest, body_bytes: int, models: TritonModels) -> None:
        self.call, self.body_bytes, self._models = call, body_bytes, models
        header, self._id, self._data = request
        self._header, self.model, self.timeout_ms, self.sequence = (
            header,
            header.ref,
            header.timeout_ms,
            header.sequence,
        )
        self.batch_key = None if header.sequence else (type(self), header.ref, header.outputs)
        if header.context is not NO_CONTEXT:
            self._apply_context()
        if header.classifies:
            self.encode_slowly()
        # No item takes less than a byte.
        if body_bytes > _LARGE_ITEMS and not header.is_raw and sum(map(_work, self._inputs())) > _LARGE_ITEMS:
            self.convert_slowly()

    def _apply_context(self) -> None:
        """An inline batch knows no priority and no queue policy, so such requests go through the queue."""
        if self._header.context.priority:
            self.batch_key = None
        if self.timeout_ms and self._models.triton_config(self._header.ref.partition(":")[0], 0).is_in_repository:
            # Here it is no deadline. It limits the wait in the queue, and only if the queue's policy allows that.
            self.timeout_ms = self.batch_key = None

    def convert_slowly(self) -> None:
        self.is_large, self.batch_key = True, None

    def encode_slowly(self) -> None:
        self.quick_answer_bytes, self.batch_key = _SLOW_ENCODING_BYTES, None

    @abstractmethod
    def _write(self, result: InferResult) -> _Encoded:
        """It may be called on any thread."""

    @abstractmethod
    def _write_each(self, ids: list[str], first: InferResult, stacked: dict[str, Tensor]) -> list[_Encoded] | None:
        """Writes a result like `first` for each id, with a row of `stacked` as its values. None if it cannot."""

    @property
    def _triton_config(self) -> TritonConfig:
        # cached_property would take a lock.
        if self._found_config is None:
            self._found_config = self._models.triton_config(self.call.model, self.call.version)
        return self._found_config

    @property
    def context(self) -> RequestContext:
        return self._header.context._replace(id=self._id) if self._id else self._header.context

    @property
    def has_inputs(self) -> bool:
        return bool(self._data)

    def copy_for(self, call: Call[Any]) -> Self:
        other = super().copy_for(call)
        other._found_config = None
        return other

    def discard_inputs(self) -> None:
        self._data = []

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        if (accepted := self._accepted(signature)) is not None:
            return accepted.output_names
        known = signature.output_by_name
        names = tuple(wanted.name for wanted in self._header.outputs) or self._triton_config.outputs
        names = names or tuple(spec.name for spec in signature.outputs if is_carried(spec)) or signature.output_names
        for name in names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
            if not is_carried(known[name]):
                raise not_carried(known[name], "output")
        return self._triton_config.in_order(names)

    def feeds(self, signature: Signature) -> Feeds:
        header, triton_config = self._header, self._triton_config
        if header.is_raw:
            specs = tuple(spec for spec in signature.required if spec.name not in triton_config.batch_inputs)
            given = raw_input(cast(bytes, self._data[0]), specs, triton_config)
            self._raw_shape = {given.name: given.shape}
            return self._shapes(signature).feeds({given.name: given}, decode_input)
        accepted = None if self.is_large else self._accepted(signature)
        if accepted is not None and (feeds := self._joined_feeds([self], signature, accepted.fed_shapes)) is not None:
            return feeds
        shapes = self._shapes(signature)
        feeds = shapes.feeds({given.name: given for given in self._inputs()}, decode_input)
        if self.sequence is None and not triton_config.batch_inputs:
            fed_shapes = [array.shape for array in feeds.values()]
            header.accepted = Accepted(signature, triton_config, self.output_names(signature), fed_shapes, shapes)
        return feeds

    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> _Encoded:
        return self._write(self._result(signature, names, answer))

    @classmethod
    def stacked_feeds(cls, batch: Sequence[Self], signature: Signature) -> tuple[Feeds, list[int]]:
        if cls._share_header(batch):
            first, (size,) = super().stacked_feeds(batch[:1], signature)
            shapes = [(size * len(batch), *first[name].shape[1:]) for name, _, _ in batch[0]._header.inputs]
            if (feeds := cls._joined_feeds(batch, signature, shapes)) is not None:
                return feeds, [size] * len(batch)
        return super().stacked_feeds(batch, signature)

    @classmethod
    def encode_each(
        cls, batch: Sequence[Self], signature: Signature, names: tuple[str, ...], answer: Answer, sizes: list[int]
    ) -> list[_Encoded]:
        first, replies = batch[0], None
        if cls._share_header(batch):
            require_rows(answer.outputs, [0] * len(names), sum(sizes))
            tensors = _tensors(signature, names, answer.outputs)
            if all(array.size and not array.dtype.hasobject for array in tensors.values()):
                own = Answer([output[: sizes[0]] for output in answer.outputs], answer.devices)
                stacked = {name: array.reshape(len(batch), -1) for name, array in tensors.items()}
                replies = first._write_each([each._id for each in batch], first._result(signature, names, own), stacked)
        return replies or super().encode_each(batch, signature, names, answer, sizes)

    @classmethod
    def _share_header(cls, batch: Sequence[Self]) -> bool:
        config = batch[0]._triton_config
        return len({each._header for each in batch}) == 1 and not (config.batch_inputs or config.batch_outputs)

    @classmethod
    def _joined_feeds(cls, batch: Sequence[Self], signature: Signature, shapes: list[tuple[int, ...]]) -> Feeds | None:
        """Converts the data of requests whose shared header has been accepted. None if each needs the full checks."""
        feeds: Feeds = {}
        for index, (name, _, declared) in enumerate(batch[0]._header.inputs):
            values = decode_alike([each._data[index] for each in batch], declared, signature.input_by_name[name])
            if values is None:
                return None
            feeds[name] = values.reshape(shapes[index])
        return feeds

    def _accepted(self, signature: Signature) -> Accepted | None:
        found = self._header.accepted
        return found if found and found.signature is signature and found.triton_config is self._triton_config else None

    def _shapes(self, signature: Signature) -> Shapes:
        if (accepted := self._accepted(signature)) is not None:
            return accepted.shapes
        sent = self._raw_shape or {name: shape for name, _, shape in self._header.inputs}
        return Shapes(self._triton_config, signature, sent)

    def _inputs(self) -> list[InferInput]:
        return [InferInput(*declared, data) for declared, data in zip(self._header.inputs, self._data, strict=True)]

    def _result(self, signature: Signature, names: tuple[str, ...], answer: Answer) -> InferResult:
        outputs, triton_config = _tensors(signature, names, answer.outputs), self._triton_config
        if answer.order:
            outputs = {name: outputs[name] for name in answer.order if name in outputs}
        if triton_config.is_in_repository or triton_config.config:
            shapes = self._shapes(signature)
            outputs = {name: shapes.shown(name, array) for name, array in outputs.items()}
        for name, classes, _ in self._header.outputs:
            if classes and name in outputs:
                outputs[name] = self._classified(signature, answer, name, outputs[name], classes)
        parameters = {"device": ",".join(answer.devices)}
        if answer.fallback is not None:
            parameters["fallback_reason"] = answer.fallback.reason
        return InferResult(self.call.model, self.call.version, outputs, parameters)

    def _classified(self, signature: Signature, answer: Answer, name: str, scores: Tensor, classes: int) -> Tensor:
        labels = answer.labels(name) if answer.labels else self._triton_config.labels.get(name)
        labels = labels or list(map(str, signature.output_by_name[name].classes))
        return classify(name, scores, classes, labels, scores.ndim > 0 and self._has_rows(signature, name, scores))

    def _has_rows(self, signature: Signature, name: str, scores: Tensor) -> bool:
        triton_config = self._triton_config
        # Such rows have been answered one by one, as requests of their own.
        is_joined = signature.fixed_at_one_row and len(scores) > 1
        if triton_config.is_batched or (is_joined and "reshape" not in triton_config.listed_outputs.get(name, ())):
            return True
        if triton_config.is_batched is False:
            return triton_config.kind == "onnx" and not triton_config.is_complete and has_batch_axis(signature)
        return bool(signature.row_inputs) and (scores.ndim > 1 or signature.output_by_name[name].has_free_rows)


def _tensors(signature: Signature, names: tuple[str, ...], values: list[Value]) -> dict[str, Tensor]:
    specs = signature.output_by_name
    return {
        name: as_tensor(value, specs[name].classes) if specs[name].classes else value
        for name, value in zip(names, values, strict=True)
        # An optional output may be absent.
        if value is not None
    }


def _work(given: InferInput) -> int:
    """Estimates the cost of decoding an input, in units of one converted value."""
    if isinstance(given.data, list):
        return len(given.data)
    if isinstance(given.data, Numbers):
        return given.data.array.size
    return len(given.data) // (4 if given.datatype == "BYTES" else _LARGE_RAW_BYTES // _LARGE_ITEMS)
