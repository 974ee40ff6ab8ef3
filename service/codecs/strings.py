"""The elements of string tensors. Each is `str`, or `bytes` if it is not UTF-8, which no ONNX model takes or gives."""

from service.core.errors import Invalid, NotAcceptable, quote
from service.core.tensors import Spec, Value


def string_of(item: bytes | memoryview, spec: Spec) -> str | bytes:
    try:
        return str(item, "utf-8")
    except UnicodeDecodeError:
        if spec.takes_bytes:
            return bytes(item)
        raise not_utf8(spec) from None


def has_bytes(value: Value) -> bool:
    return getattr(value, "dtype", None) == "O" and bytes in map(type, value.flat)


def not_utf8(spec: Spec) -> Invalid:
    return Invalid(
        "invalid_value", f"input {quote(spec.name)} holds bytes that are not UTF-8, as ONNX strings are; send text"
    )


def require_text(name: str, value: Value) -> None:
    """For an output that goes into a format which holds only text."""
    if has_bytes(value):
        raise NotAcceptable(
            "not_acceptable",
            f"output {quote(name)} holds bytes that are not UTF-8, which JSON and tables cannot hold; "
            "ask /v2 for binary data, or /predict for npz",
        )
