"""The errors of `triton_python_backend_utils`."""

from __future__ import annotations


class TritonModelException(Exception):
    pass


class Unsupported(TritonModelException):
    def __init__(self, name: str, feature: str) -> None:
        super().__init__(f"`{name}` is for {feature}, which ortserve does not support")


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: str | bytes, code: int = INTERNAL) -> None:
        self._message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        self._code = int(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message
