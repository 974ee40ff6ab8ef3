"""Parses a request to run or to compare models, from a body and a query string."""

import base64
import json
import re
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError

from service.codecs.json_text import parse_data, parse_document
from service.codecs.npy import NPY, NPZ, read_npy, read_npz
from service.codecs.predict_request import is_binary
from service.codecs.tables.formats import TABLE_BODY_TYPES, table_body
from service.core.errors import Invalid, TooLarge, listing, quote, suggest
from service.core.names import DEVICE_CHOICES, KeptKind
from service.core.tensors import Tensor
from service.schemas.runs import MOST_TURNS, Assertions, CompareRequest, Fact, Inputs, RunRequest, Side

_Schema = TypeVar("_Schema", bound=BaseModel)
Arrays = Tensor | dict[str, Tensor]

_QUERY_FIELDS = ("device", "seed", "steps", "profile", "outputs", "sane_floats")
_SOURCES = ("inputs", "turns", "inputs_file", "kept", "text", "images")
_TURN_KEY = re.compile(r"turn_([0-9]{1,9})/(.+)", re.DOTALL | re.IGNORECASE)
_SCHEMA_AT: dict[object, type[BaseModel]] = {"assert": Assertions, "a": Side, "b": Side}
_FORMS = {
    "device": f"use {DEVICE_CHOICES}",
    "symbols": 'write {"S": 12}, with whole numbers from 0',
    "output_facts": 'write {"y": {"dtype": "float32", "shape": [1, 10]}}',
    "op_counts": 'write {"Conv": 2}',
    "turns": "write a list with an object of inputs for each turn",
    **dict.fromkeys("ab", 'write {"model": "NAME:1", "device": "cpu"}'),
}


def parse_run_request(body: bytes, media_type: str, query: str, max_bytes: int) -> RunRequest:
    fields = _fields_of(body, media_type, max_bytes)
    from_query: dict[str, Any] = {}
    for key, text in parse_qsl(query, keep_blank_values=True):
        if key not in _QUERY_FIELDS:
            raise _wrong(f"there is no query parameter {quote(key)}; {suggest(key, _QUERY_FIELDS)}")
        if key in fields or (key in from_query and key != "outputs"):
            raise _wrong(f"{quote(key)} is given twice; keep one")
        # `outputs=` is the empty list.
        from_query[key] = [*from_query.get(key, []), *filter(None, [text])] if key == "outputs" else text
    if "sane_floats" in from_query:
        if "assert" in fields:
            raise _wrong("the query has `sane_floats`, and the body has `assert`; put it in `assert`")
        from_query["assert"] = {"sane_floats": from_query.pop("sane_floats")}
    request = _validate(RunRequest, fields | from_query)
    if request.assertions.outputs is not None and request.assertions.outputs_file is not None:
        raise _wrong("`assert` has both `outputs` and `outputs_file`; keep one")
    return _with_one_source(request)


def _fields_of(body: bytes, media_type: str, max_bytes: int) -> dict[str, Any]:
    if media_type in (NPY, NPZ):
        return {"inputs_file": base64.b64encode(body).decode()}
    if media_type in TABLE_BODY_TYPES:
        return {"inputs": table_body(body, media_type, max_bytes)}
    if media_type.startswith("image/"):
        return {"images": [body]}
    return _object(parse_document(body)) if body.strip() else {}


def parse_compare_request(body: bytes) -> CompareRequest:
    return _with_one_source(_validate(CompareRequest, _object(parse_document(body))))


def compared_refs(body: bytes) -> tuple[str, str]:
    """Returns the two models to compare. The slow, strict parsing of the rest is left to the sandbox."""
    request = _validate(CompareRequest, _object(parse_data(body)))
    return request.a.model, request.b.model


def kept_kind(body: bytes, media_type: str, schema: type[Inputs]) -> KeptKind | None:
    """Returns which kept requests a run or a comparison names. Any other body is left to the sandbox."""
    if is_binary(media_type) or b'"kept"' not in body:
        return None
    return _with_one_source(_validate(schema, _object(parse_document(body)))).kept


def with_inputs_file(body: bytes, npz: bytes) -> bytes:
    """Returns the body with this file in place of `kept`."""
    return json.dumps(parse_document(body) | {"kept": None, "inputs_file": base64.b64encode(npz).decode()}).encode()


def read_file(encoded: str, max_bytes: int, subject: str) -> Arrays | list[dict[str, Tensor]]:
    """Decodes a base64 npy or npz. `turn_N/` keys make it a list of turns, each with the unprefixed keys too."""
    try:
        content = base64.b64decode(encoded)
    except ValueError:
        raise _wrong(f"{subject} is not base64; encode the file's bytes") from None
    if not content.startswith(b"PK"):
        return read_npy(content, subject)
    turns: dict[int, dict[str, Tensor]] = {}
    shared: dict[str, Tensor] = {}
    for key, array in read_npz(content, max_bytes, subject).items():
        match = _TURN_KEY.fullmatch(key)
        holder, name = (turns.setdefault(int(match[1]), {}), match[2]) if match else (shared, key)
        if holder.setdefault(name, array) is not array:
            raise _wrong(f"{subject} holds {quote(key)} twice, in two spellings; keep one")
    if missing := [f"turn_{number}/" for number in range(len(turns)) if number not in turns]:
        raise _wrong(f"{subject} lacks {listing(missing)}; number the turns from 0, without gaps")
    _limit_turns(len(turns))
    return [shared | turns[number] for number in range(len(turns))] or shared


def _object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise _wrong('the body is not a JSON object; send {"inputs": ...}, or {} for generated inputs')
    return {key: value for key, value in document.items() if value is not None}


_Request = TypeVar("_Request", bound=Inputs)


def _with_one_source(request: _Request) -> _Request:
    given = [field for field in _SOURCES if getattr(request, field, None) is not None]
    if len(given) > 1:
        raise _wrong(f"the request has {listing(given)}; keep one of them")
    _limit_turns(len(request.turns or ()))
    return request


def _limit_turns(count: int) -> None:
    if count > MOST_TURNS:
        raise TooLarge("run_too_large", f"the run has {count} turns; send at most {MOST_TURNS}")


def _validate(schema: type[_Schema], fields: dict[str, Any]) -> _Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # A misspelt field is also a missing one, and the spelling is the better hint.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    # pydantic reports no location for a key that is not valid text, such as half of a surrogate pair.
    if not (path := first["loc"]):
        raise _wrong(f"there is no field {quote(first['input'])}; {suggest('', schema.model_fields)}")
    if first["type"] == "extra_forbidden":
        holder = schema if len(path) == 1 else _SCHEMA_AT[path[0]] if len(path) == 2 else Fact
        known = [field.alias or name for name, field in holder.model_fields.items()]
        inside = f" in {quote(path[-2])}" if len(path) > 1 else ""
        raise _wrong(f"there is no field {quote(path[-1])}{inside}; {suggest(path[-1], known)}")
    # Past the fields, pydantic's path names the branches of a union.
    place = ".".join(str(part) for part in path[: 2 if path[0] in (*_SCHEMA_AT, "symbols") else 1])
    form = next((_FORMS[str(part)] for part in path[1::-1] if part in _FORMS), None)
    problem = "is missing" if first["type"] == "missing" else f"cannot hold {quote(first['input'])}"
    raise _wrong(f"{quote(place)} {problem}; {form or first['msg'].replace('Input should', 'it should')}")


def _wrong(message: str) -> Invalid:
    return Invalid("invalid_request", message)
