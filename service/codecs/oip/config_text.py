"""Reads a model configuration, as config.pbtxt or as JSON. Importing this imports protobuf."""

import codecs
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format

from service.codecs.json_text import parse_document
from service.codecs.oip.schema import message
from service.core.errors import Invalid, ServiceError, quote

ModelConfig = message("ModelConfig")

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[\w.+-]+|\S""")
_OPENERS, _CLOSERS = frozenset("{<["), frozenset("}>]")
_QUOTED_LINE = re.compile(r" : '.*': ")
_LONGEST_CAUSE = 300


class Parsed(NamedTuple):
    # As the protocol's JSON, without the fields that have their default.
    config: dict[str, Any]
    # The paths of fields that Triton does not have.
    ignored: list[str]


def decode(content: bytes, errors: str = "replace") -> str:
    """Decodes UTF-8 or UTF-16 text and normalizes its line ends. `errors` is as for bytes.decode."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", content.decode("utf-16" if is_wide else "utf-8-sig", errors))


def parse_pbtxt(content: bytes) -> Parsed:
    text, ignored = _without_unknown_fields(decode(content))
    try:
        return Parsed(_plain(text_format.Parse(text, ModelConfig())), ignored)
    except (text_format.ParseError, ValueError) as error:
        cause = _QUOTED_LINE.sub(" : ", str(error))[:_LONGEST_CAUSE]
        raise _invalid(f"config.pbtxt is not in protobuf's text format ({cause})") from None


def parse_json(text: str) -> Parsed:
    try:
        document = parse_document(text.encode(errors="replace"))
    except ServiceError:
        document = None
    if not isinstance(document, dict):
        raise Invalid("invalid_config", "`config` is not a JSON object; send the configuration as JSON text")
    ignored: list[str] = []
    try:
        config = json_format.ParseDict(_known_part(document, ModelConfig.DESCRIPTOR, "", ignored), ModelConfig())
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError, SystemError) as error:
        raise _invalid(f"`config` is no model configuration ({ascii(str(error))[1:-1][:_LONGEST_CAUSE]})") from None
    return Parsed(_plain(config), list(dict.fromkeys(ignored)))


def _without_unknown_fields(text: str) -> tuple[str, list[str]]:
    """Blanks out unknown fields and lists them. protobuf's own skipping names none, and fails on `field [{...}]`."""
    found = [match for match in _TOKEN.finditer(text) if not match[0].startswith("#")]
    tokens = [match[0] for match in found] + [""]
    # For each open message: its type, its path, and the field of the outer one that it belongs to.
    opened: list[tuple[Any, str, Any]] = [(ModelConfig.DESCRIPTOR, "", None)]
    characters, ignored, field, at = list(text), [], None, 0
    while token := tokens[at]:
        descriptor, path, _ = opened[-1]
        end = at + 1
        if token.isidentifier() and (tokens[end] == ":" or tokens[end] in _OPENERS):
            if (field := descriptor.fields_by_name.get(token)) is None:
                end = _end_of_field(tokens, at)
                ignored.append(path + token)
                start, stop = found[at].start(), found[end - 1].end()
                characters[start:stop] = re.sub(r".", " ", text[start:stop])
        elif token in ("{", "<"):
            if field is None or field.message_type is None:
                break
            opened.append((field.message_type, f"{path}{field.name}.", field))
            field = None
        elif token in ("}", ">") and len(opened) > 1:
            field = opened.pop()[2]
        at = end
    return "".join(characters), list(dict.fromkeys(ignored))


def _end_of_field(tokens: list[str], start: int) -> int:
    at, depth = start + (2 if tokens[start + 1] == ":" else 1), 0
    while True:
        depth += (tokens[at] in _OPENERS) - (tokens[at] in _CLOSERS)
        if not tokens[at] or depth < 0:
            raise _invalid(f"the field {quote(tokens[start])} of config.pbtxt is cut off or lacks a bracket")
        at += 1
        # Strings side by side are one value.
        if not depth and not (tokens[at - 1][0] in "\"'" and tokens[at].startswith(("'", '"'))):
            return at + (tokens[at] in (",", ";"))


def _known_part(value: Any, descriptor: Any, path: str, ignored: list[str]) -> Any:
    if descriptor is None:
        return value
    if isinstance(value, list):
        return [_known_part(each, descriptor, path, ignored) for each in value]
    if not isinstance(value, dict):
        if value is None:
            return None
        raise _invalid(f"{quote(path.rstrip('.'))} in `config` must be an object")
    if descriptor.GetOptions().map_entry:
        inner = descriptor.fields_by_name["value"].message_type
        return {key: _known_part(item, inner, path, ignored) for key, item in value.items()}
    known, fields = {}, {name: field for field in descriptor.fields for name in (field.name, field.json_name)}
    for key, item in value.items():
        if (field := fields.get(key)) is not None:
            known[key] = _known_part(item, field.message_type, f"{path}{field.name}.", ignored)
        # A configuration that Triton gave out has every field, most of them empty.
        elif item:
            ignored.append(path + key)
    return known


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the fields that have their default, as Triton's JSON does. Absent messages stay absent."""
    return _plain(json_format.ParseDict(dict(config), ModelConfig()), has_defaults=True)


def _plain(parsed: Any, has_defaults: bool = False) -> dict[str, Any]:
    """Converts a message to JSON values, with 64-bit integers as numbers as in Triton (protobuf writes strings)."""
    fields = [field for field, _ in parsed.ListFields()]
    if has_defaults:
        fields = [field for field in parsed.DESCRIPTOR.fields if not field.has_presence or field in fields]
    return {field.name: _plain_field(field, getattr(parsed, field.name), has_defaults) for field in fields}


def _plain_field(field: Any, value: Any, has_defaults: bool) -> Any:
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        inner = field.message_type.fields_by_name["value"]
        return {str(key): _plain_value(inner, value[key], has_defaults) for key in sorted(value)}
    if field.is_repeated:
        return [_plain_value(field, each, has_defaults) for each in value]
    return _plain_value(field, value, has_defaults)


def _plain_value(field: Any, value: Any, has_defaults: bool) -> Any:
    if field.message_type is not None:
        return _plain(value, has_defaults)
    if isinstance(value, float) and not math.isfinite(value):
        raise _invalid(f"the configuration's {quote(field.name)} cannot be {value}")
    if field.enum_type is None:
        return value
    if value not in field.enum_type.values_by_number:
        raise _invalid(f"the configuration's {quote(field.name)} cannot be {value}")
    return field.enum_type.values_by_number[value].name


def _invalid(cause: str) -> Invalid:
    return Invalid("invalid_config", f"{cause}; correct it")
