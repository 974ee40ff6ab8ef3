"""Declares protobuf messages without generated code. Importing this imports protobuf."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

# Not the default pool, where the stubs of tritonclient and KServe claim the same names.
POOL = descriptor_pool.DescriptorPool()

_FIELD = re.compile(
    r"(?:(?P<label>repeated|optional) |oneof (?P<oneof>\w+) )?"
    r"(?:map<(?P<key>\w+), (?P<value>[\w.]+)>|(?P<type>[\w.]+)) (?P<name>\w+) = (?P<number>\d+)"
)


def declare(
    file_name: str,
    messages: Mapping[str, Sequence[str]],
    enums: Mapping[str, Sequence[str]] | None = None,
    imports: Sequence[str] = (),
    package: str = "inference",
) -> None:
    """Adds a proto3 file to the pool.

    A field reads `string name = 1`, `repeated int64 dims = 2`, `optional string id = 3`, `map<string, Type> all = 4`
    or `oneof choice bool flag = 5`. A type is named in full within its package, as `Outer.Inner`, and an outer message
    comes before its inner ones. An enum's values count from 0.
    """
    file = FileDescriptorProto(name=file_name, package=package, syntax="proto3", dependency=imports)
    declared: dict[str, DescriptorProto] = {}
    for path, fields in messages.items():
        outer, _, name = path.rpartition(".")
        declared[path] = (declared[outer].nested_type if outer else file.message_type).add(name=name)
        for field in fields:
            _add_field(declared[path], f".{package}", path, field)
    for path, values in (enums or {}).items():
        outer, _, name = path.rpartition(".")
        enum = (declared[outer] if outer else file).enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    POOL.AddSerializedFile(file.SerializeToString())


def message_class(name: str, package: str = "inference") -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))


def _add_field(message: DescriptorProto, package: str, path: str, declaration: str) -> None:
    parts = _FIELD.fullmatch(declaration)
    assert parts is not None, declaration
    name, kind = parts["name"], parts["type"]
    if parts["key"]:
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
        _add_field(entry, package, path, f"{parts['key']} key = 1")
        _add_field(entry, package, path, f"{parts['value']} value = 2")
        kind = f"{path}.{entry.name}"
    label = "LABEL_REPEATED" if parts["key"] or parts["label"] == "repeated" else "LABEL_OPTIONAL"
    field = message.field.add(name=name, number=int(parts["number"]), label=label)
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        # The pool finds out whether it is a message or an enum.
        field.type_name = f"{package}.{kind}"
    if parts["label"] == "optional":
        field.proto3_optional = True
    if oneof := f"_{name}" if field.proto3_optional else parts["oneof"]:
        if all(each.name != oneof for each in message.oneof_decl):
            message.oneof_decl.add(name=oneof)
        field.oneof_index = [each.name for each in message.oneof_decl].index(oneof)
