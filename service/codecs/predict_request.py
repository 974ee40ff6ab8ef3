"""The envelope of a prediction: which model, which outputs, which sequence, and how long it may take."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from service.codecs.inputs import feeds_from_arrays, feeds_from_json, unsupported
from service.codecs.json_numbers import count_byte
from service.codecs.json_text import parse_data
from service.codecs.npy import NPY, NPZ, npz_bytes, read_npy, read_npz
from service.codecs.sequence import QUERY_FIELDS as _SEQUENCE_FIELDS
from service.codecs.sequence import SequenceStep, from_query, parse_step
from service.core.errors import Invalid, TooLarge, quote, suggest
from service.core.settings import LONGEST_TIMEOUT_MS
from service.core.tensors import Feeds, Signature

_QUERY_FIELDS = ("model", "outputs", "timeout_ms", *_SEQUENCE_FIELDS)
_BODY_FIELDS = frozenset({"inputs", "model", "outputs", "timeout_ms", "sequence"})
_MOST_JSON_GROWTH = 16


@dataclass(slots=True)
class PredictRequest:
    """Parsed, but not yet checked against a model."""

    inputs: Any
    inputs_are_arrays: bool
    model: str | None
    outputs: list[str] | None
    timeout_ms: float | None
    sequence: SequenceStep | None

    def feeds(self, signature: Signature) -> Feeds:
        return (feeds_from_arrays if self.inputs_are_arrays else feeds_from_json)(self.inputs, signature)

    def output_names(self, signature: Signature) -> tuple[str, ...]:
        if self.outputs is None and signature.has_only_supported_outputs:
            return signature.output_names
        known, names = signature.output_by_name, signature.output_names
        if self.outputs is not None:
            # A comma separates names, unless it is part of one.
            parts = ([name] if name in known else name.split(",") for name in self.outputs)
            names = tuple(dict.fromkeys(name for part in parts for name in part))
        for name in names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
            if not known[name].is_supported:
                raise unsupported(known[name], "output")
        return names


def parsed_bytes(body: bytes, media_type: str, max_bytes: int) -> int:
    """Estimates the extra memory that the body takes once it is parsed. Raises TooLarge if that is too much."""
    if media_type == NPY:
        return 0
    if media_type == NPZ:
        return min(npz_bytes(body), max_bytes)
    values, containers = count_byte(body, b","), count_byte(body, b"[") + count_byte(body, b"{")
    # A number that takes an object of its own also takes four bytes of text.
    size = 8 * values + min(24 * values, 6 * len(body)) + 64 * containers
    if size > _MOST_JSON_GROWTH * max_bytes:
        raise TooLarge(
            "body_too_large",
            f"the JSON has so many arrays that it would take over {_MOST_JSON_GROWTH * max_bytes} bytes once parsed; "
            "send it as npy, or raise max_body_mb",
        )
    return size


def parse_request(body: bytes, media_type: str, query: bytes, max_bytes: int) -> PredictRequest:
    fields: dict[str, Any]
    if are_arrays := media_type in (NPY, NPZ):
        fields = {"inputs": read_npy(body) if media_type == NPY else read_npz(body, max_bytes)}
    elif type(fields := parse_data(body, True)) is not dict or not _BODY_FIELDS.issuperset(fields):
        raise _not_a_request(fields)
    if query:
        _add_query(fields, query)
    model, outputs, timeout = fields.get("model"), fields.get("outputs"), fields.get("timeout_ms")
    if model is not None and type(model) is not str:
        raise _wrong_field("model", 'a string such as "iris" or "iris:3"')
    if outputs is not None and not (type(outputs) is list and set(map(type, outputs)) == {str}):
        raise _wrong_field("outputs", "a list of one or more output names")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout <= LONGEST_TIMEOUT_MS):
        raise _wrong_field("timeout_ms", f"a number above 0, up to {LONGEST_TIMEOUT_MS}")
    # Like every other field, null means absent; as a bare value it would be read as one NaN.
    inputs, sequence = fields.get("inputs"), fields.get("sequence")
    step = None if sequence is None else parse_step(sequence)
    return PredictRequest({} if inputs is None else inputs, are_arrays, model, outputs, timeout, step)


def _not_a_request(document: Any) -> Invalid:
    if type(document) is not dict:
        return Invalid("invalid_request", 'the body is not a JSON object; send {"inputs": ...}')
    unknown = next(key for key in document if key not in _BODY_FIELDS)
    return Invalid(
        "invalid_request",
        f"a prediction has no field {quote(unknown)} (the model's inputs go under 'inputs'); "
        + suggest(unknown, sorted(_BODY_FIELDS)),
    )


def _add_query(fields: dict[str, Any], query: bytes) -> None:
    outputs = []
    for key, text in parse_qsl(query.decode("utf-8", "replace"), keep_blank_values=True):
        if key not in _QUERY_FIELDS:
            raise Invalid("invalid_request", f"there is no query parameter {quote(key)}; {suggest(key, _QUERY_FIELDS)}")
        if key == "outputs":
            outputs.append(text)
        elif key in _SEQUENCE_FIELDS:
            if fields.get("sequence") is None:
                fields["sequence"] = {}
            # `parse_step` refuses any other type later.
            if type(fields["sequence"]) is dict:
                _set_once(fields["sequence"], *from_query(key, text))
        else:
            _set_once(fields, key, _number_or_text(text) if key == "timeout_ms" else text)
    if outputs:
        _set_once(fields, "outputs", outputs)


def _set_once(fields: dict[str, Any], key: str, value: Any) -> None:
    if fields.get(key) not in (None, value):
        raise Invalid("invalid_request", f"{quote(key)} is given twice, with different values; keep one")
    fields[key] = value


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _wrong_field(field: str, wanted: str) -> Invalid:
    return Invalid("invalid_request", f"{quote(field)} is not valid; send {wanted}")
