"""An inference request as an HTTP body: a JSON object, and after it the tensors that travel as binary data."""

import marshal
import math
from itertools import accumulate, pairwise
from typing import Any

from service.codecs.json_numbers import Numbers
from service.codecs.json_text import parse_data
from service.codecs.oip.datatypes import DATATYPES
from service.codecs.oip.header_cache import HeaderCache
from service.codecs.oip.infer import InferHeader, InferRequest, WantedOutput, count, refuse_shared_memory
from service.codecs.oip.tensors import InferInput, not_carried
from service.core.errors import Invalid, Unreadable, quote
from service.core.tensors import NUMPY_DTYPES, Spec
from service.schemas.triton_config import TritonConfig

JSON_LENGTH = b"inference-header-content-length"

_KINDS: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
# The last one whose bytes do not depend on which objects are shared.
_MARSHAL_VERSION = 2


def json_length(header: bytes | None, body: bytes) -> int:
    if header is None:
        return len(body)
    if not (header.isdigit() and len(header) < 20 and int(header) <= len(body)):
        raise Unreadable(
            "invalid_request",
            f"Inference-Header-Content-Length is {quote(header.decode(errors='replace'))} and the body has "
            f"{len(body)} bytes; set it to the length of the JSON, before any compression",
        )
    return int(header)


def parse_body(name: str, version: str, body: bytes, length: int) -> InferRequest:
    """Parses a body whose first `length` bytes are JSON. Unknown fields are ignored, since clients add their own."""
    return _read(name, version, parse_data(body[:length], as_numbers=True), memoryview(body)[length:])


class BodyParser:
    """Equals `parse_body`, errors included, but reads a repeated header only once. Used on the event loop only."""

    def __init__(self) -> None:
        # Each header comes with the places of its inputs in the binary data, or with none if they are in the JSON.
        self._by_fields = HeaderCache[tuple[InferHeader, list[slice]]]()
        # Without an id, the JSON before binary data repeats to the byte.
        self._by_text = HeaderCache[tuple[InferHeader, list[slice]]]()

    def parse(self, name: str, version: str, body: bytes, length: int) -> InferRequest:
        text, rest = body[:length], len(body) - length
        if rest and (known := self._by_text.get((name, version, text, rest))):
            binary = memoryview(body)[length:]
            return known[0], "", [binary[place] for place in known[1]]
        fields = parse_data(text, True)
        try:
            identity, data = fields.pop("id", ""), [entry.pop("data", None) for entry in fields["inputs"]]
            # Unlike equality, these bytes tell 1 from 1.0 and true.
            key = name, version, marshal.dumps(fields, _MARSHAL_VERSION), rest
        except (AttributeError, KeyError, TypeError, ValueError):
            return parse_body(name, version, body, length)
        if (known := self._by_fields.get(key)) and type(identity) is str:
            header, places = known
            if not places and set(map(type, data)) == {list}:
                return header, identity, data
            if places and not any(data):
                binary = memoryview(body)[length:]
                return header, identity, [binary[place] for place in places]
        fields["id"] = identity
        for entry, each in zip(fields["inputs"], data, strict=True):
            entry["data"] = each
        header, identity, data = _read(name, version, fields, memoryview(body)[length:])
        if header.sequence is None and set(map(type, data)) in ({list}, {memoryview}):
            ends = accumulate((len(each) for each in data if type(each) is memoryview), initial=0)
            known = known or (header, [slice(*place) for place in pairwise(ends)])
            self._by_fields.remember(key, len(name) + len(version) + len(key[2]), known)
            if rest and not identity:
                self._by_text.remember((name, version, text, rest), len(name) + len(version) + length, known)
        return header, identity, data


def _read(name: str, version: str, fields: Any, binary: memoryview) -> InferRequest:
    if type(fields) is not dict:
        raise Invalid("invalid_request", 'the body is not a JSON object; send {"inputs": [...]}')
    inputs = []
    for entry in _entries("inputs", _field(fields, "inputs", list, "the request")):
        given, size = _input(entry, binary)
        inputs.append(given)
        binary = binary[size:]
    if binary:
        raise Unreadable(
            "invalid_request",
            f"the body has {len(binary)} bytes that belong to no input; "
            "make each binary_data_size the length of that input's data",
        )
    outputs = [
        WantedOutput.of(_field(entry, "name", str, "an output"), _field(entry, "parameters", dict, "an output", {}))
        for entry in _entries("outputs", _field(fields, "outputs", list, "the request", []))
    ]
    identity = _field(fields, "id", str, "the request", "")
    header = InferHeader.of(name, version, _field(fields, "parameters", dict, "the request", {}), inputs, outputs)
    return header, identity, [given.data for given in inputs]


def raw_input(body: bytes, specs: tuple[Spec, ...], triton_config: TritonConfig) -> InferInput:
    """Reads a body without JSON as the model's only input. Raises unless its length determines the shape."""
    if len(specs) != 1:
        raise _not_raw(f"the model has {len(specs)} required inputs")
    spec = specs[0]
    if spec.dtype not in DATATYPES:
        raise not_carried(spec, "input")
    stated = triton_config.sent_shape(spec.name)
    sizes = stated or [size if type(size) is int else -1 for size in spec.shape or ()]
    if spec.dtype == "string":
        return InferInput(spec.name, "BYTES", [1] * len(sizes), [body])
    if sizes.count(-1) > 1 and sizes[0] == -1 and (triton_config.is_batched or not stated):
        sizes[0] = 1
    if sizes.count(-1) > 1 or (spec.shape is None and not stated):
        raise _not_raw(f"input {quote(spec.name)} has several free dimensions")
    step = NUMPY_DTYPES[spec.dtype].itemsize * abs(math.prod(sizes))
    shape = [len(body) // max(step, 1) if size == -1 else size for size in sizes]
    return InferInput(spec.name, DATATYPES[spec.dtype], shape, body)


def _input(entry: dict[str, Any], binary: memoryview) -> tuple[InferInput, int]:
    """Returns the input, and the number of bytes that it takes from the start of `binary`."""
    name = _field(entry, "name", str, "an input")
    owner = f"input {quote(name)}"
    datatype, shape = _field(entry, "datatype", str, owner), _field(entry, "shape", list, owner)
    parameters = _field(entry, "parameters", dict, owner, {})
    refuse_shared_memory(parameters)
    size = count(parameters, "binary_data_size")
    if size is None:
        data = entry["data"] if type(entry.get("data")) is Numbers else _field(entry, "data", list, owner)
        return InferInput(name, datatype, shape, data), 0
    if entry.get("data"):
        raise Invalid("invalid_request", f"{owner} has both `data` and binary_data_size; keep one")
    if size > len(binary):
        raise Unreadable(
            "invalid_request",
            f"{owner} has a binary_data_size of {size}, but only {len(binary)} bytes are left in the body; "
            "send all of its data, and the JSON's length as Inference-Header-Content-Length",
        )
    return InferInput(name, datatype, shape, binary[:size]), size


def _field(fields: dict[str, Any], key: str, kind: type, owner: str, default: Any = None) -> Any:
    value = fields.get(key)
    if value is None:
        value = default
    if type(value) is not kind:
        raise Invalid("invalid_request", f"{quote(key)} of {owner} is missing or not valid; send {_KINDS[kind]}")
    return value


def _entries(key: str, entries: list[Any]) -> list[dict[str, Any]]:
    if not all(type(entry) is dict for entry in entries):
        raise Invalid("invalid_request", f"{quote(key)} is not valid; send an array of objects, each with a `name`")
    return entries


def _not_raw(cause: str) -> Invalid:
    return Invalid(
        "invalid_request", f"Inference-Header-Content-Length is 0, but {cause}; send the JSON before the binary data"
    )
