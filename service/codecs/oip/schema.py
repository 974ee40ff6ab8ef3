"""The message classes of the files in proto/, which `make proto` compiles. Importing this imports protobuf."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

DESCRIPTOR_SET = Path(__file__).with_name("proto") / "descriptors.binpb"
INFERENCE_SERVICE = "inference.GRPCInferenceService"
HEALTH_PACKAGE = "grpc.health.v1"
REFLECTION_PACKAGE = "grpc.reflection.v1"
FILES = {file.name: file for file in FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file}

# A private pool: generated code would use the default one, where tritonclient and KServe register the same names.
_POOL = descriptor_pool.DescriptorPool()
for _file in FILES.values():
    _POOL.Add(_file)


def message(name: str, package: str = "inference") -> Any:
    """The class of a message. Raises KeyError if no file declares it."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{package}.{name}"))


def file_declaring(symbol: str) -> str | None:
    """The name of the file that declares a message, field, enum, service or method."""
    with suppress(KeyError):
        return str(_POOL.FindMethodByName(symbol).containing_service.file.name)
    with suppress(KeyError):
        return str(_POOL.FindFileContainingSymbol(symbol).name)
    return None
