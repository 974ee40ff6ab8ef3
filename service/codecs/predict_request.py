"""The envelope of a prediction: which model, which outputs, which sequence, and how long it may take."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from urllib.parse import parse_qsl

from service.codecs.inputs import feeds_from_arrays, feeds_from_json, unsupported
from service.codecs.json_numbers import Numbers, count_byte
from service.codecs.json_text import parse_data
from service.codecs.npy import NPY, NPZ, npz_bytes, read_npy, read_npz
from service.codecs.sequence import QUERY_FIELDS as _SEQUENCE_FIELDS
from service.codecs.sequence import SequenceStep, from_query, parse_step
from service.codecs.tables.formats import TABLE_BODY_TYPES, table_body
from service.codecs.tables.records import feeds_from_columns, feeds_from_records
from service.core.columns import columns_of
from service.core.errors import Invalid, TooLarge, quote, suggest
from service.core.settings import LONGEST_TIMEOUT_MS
from service.core.tensors import Feeds, Signature

Kind: TypeAlias = Literal["json", "arrays", "text", "images", "records", "table"]

_KIND_OF_FIELD: dict[str, Kind] = {"inputs": "json", "text": "text", "images": "images", "records": "records"}
_QUERY_FIELDS = ("model", "outputs", "timeout_ms", "truncate", "timing", *_SEQUENCE_FIELDS)
_TENSOR_FIELDS = frozenset({"inputs", "model", "outputs", "timeout_ms", "sequence"})
BODY_FIELDS = _TENSOR_FIELDS | {"truncate", *_KIND_OF_FIELD}
_MOST_JSON_GROWTH = 16


@dataclass(slots=True)
class PredictRequest:
    """Parsed, but not yet checked against a model."""

    # The value of the field that `kind` stands for, or what a binary body holds.
    inputs: Any
    kind: Kind
    model: str | None
    outputs: list[str] | None
    timeout_ms: float | None
    sequence: SequenceStep | None
    truncate: bool = True

    def feeds(self, signature: Signature) -> Feeds:
        if self.kind == "json":
            try:
                return feeds_from_json(self.inputs, signature)
            except Invalid as error:
                if error.code != "unknown_input" or not columns_of(signature):
                    raise
            return feeds_from_columns(self.inputs, signature)
        if self.kind == "table":
            from service.codecs.tables.reading import feeds_from_body

            return feeds_from_body(self.inputs, signature)
        return (feeds_from_records if self.kind == "records" else feeds_from_arrays)(self.inputs, signature)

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
    if media_type == NPY or media_type.startswith("image/"):
        return 0
    if media_type == NPZ:
        return min(npz_bytes(body), max_bytes)
    if media_type in TABLE_BODY_TYPES:
        table = table_body(body, media_type, max_bytes)
        from service.codecs.tables.reading import decoded_bytes

        return decoded_bytes(table)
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
    kind: Kind = "json"
    if media_type and (binary := _binary_inputs(body, media_type, max_bytes)):
        kind, fields = binary[0], {"inputs": binary[1]}
    elif type(fields := parse_data(body, True)) is not dict:
        raise Invalid("invalid_request", 'the body is not a JSON object; send {"inputs": ...}')
    elif not _TENSOR_FIELDS.issuperset(fields):
        kind = _take_kind(fields)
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
    if (truncate := fields.get("truncate")) is not None and type(truncate) is not bool:
        raise _wrong_field("truncate", "true or false")
    return PredictRequest({} if inputs is None else inputs, kind, model, outputs, timeout, step, truncate is not False)


def is_binary(media_type: str) -> bool:
    """Whether a body of this type is anything but JSON, which every other type is taken for."""
    return media_type in (NPY, NPZ, *TABLE_BODY_TYPES) or media_type.startswith("image/")


def _binary_inputs(body: bytes, media_type: str, max_bytes: int) -> tuple[Kind, Any] | None:
    if media_type in (NPY, NPZ):
        return "arrays", read_npy(body) if media_type == NPY else read_npz(body, max_bytes)
    if media_type in TABLE_BODY_TYPES:
        return "table", table_body(body, media_type, max_bytes)
    return ("images", [body]) if media_type.startswith("image/") else None


def _take_kind(fields: dict[str, Any]) -> Kind:
    """Moves the request's data to "inputs", and returns its kind."""
    if (unknown := next((key for key in fields if key not in BODY_FIELDS), None)) is not None:
        raise Invalid(
            "invalid_request",
            f"a prediction has no field {quote(unknown)} (the model's inputs go under 'inputs'); "
            + suggest(unknown, sorted(BODY_FIELDS)),
        )
    first, *others = [field for field in _KIND_OF_FIELD if fields.get(field) is not None] or ["inputs"]
    if others:
        raise Invalid("invalid_request", f"the request has both {quote(first)} and {quote(others[0])}; send only one")
    data = fields.get(first)
    fields["inputs"] = data.as_lists() if type(data) is Numbers and first != "inputs" else data
    return _KIND_OF_FIELD[first]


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
        elif key == "timing":
            if text.lower() not in ("true", "false"):
                raise _wrong_field("timing", "true or false")
        elif key == "truncate":
            _set_once(fields, key, {"true": True, "false": False}.get(text.lower(), text))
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
