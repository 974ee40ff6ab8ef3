"""The requests and responses of `triton_python_backend_utils`."""

from __future__ import annotations

import json
from typing import Any, NoReturn

from .channel import Channel
from .errors import TritonError, Unsupported
from .tensor import Tensor, arrays_of, checked, received
from .wire import Item

_RELEASE_ALL = 1


class InferenceTrace:
    def get_context(self) -> None:
        """Triton's answer for a request that is not traced."""


class InferenceResponse:
    def __init__(self, output_tensors: Any = (), error: TritonError | None = None, parameters: Any = None) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"`error` must be a TritonError, and is a {type(error).__name__}")
        if parameters:
            raise Unsupported("InferenceResponse(parameters=...)", "response parameters")
        self._tensors, self._error = checked(output_tensors, "output_tensors"), error

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return ""


class InferenceRequest:
    """A request that `execute` gets, or one that the model makes to another model."""

    # Set when the process starts.
    channel: Channel
    # Its place in the batch, if it came from a caller.
    _place: int | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Any = (),
        requested_output_names: Any = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: Any = None,
        trace: Any = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if isinstance(requested_output_names, str):
            raise TypeError("`requested_output_names` must be a list of names")
        if not all(isinstance(value, (str, int, float)) for value in (parameters or {}).values()):
            raise TypeError("`parameters` may only hold strings, numbers and booleans")
        self._inputs = checked(inputs, "inputs")
        self._fields: dict[str, Any] = {
            "model": str(model_name),
            "version": int(model_version),
            "outputs": sorted(set(map(str, requested_output_names))),
            "id": str(request_id),
            "sequence": correlation_id if isinstance(correlation_id, str) else int(correlation_id),
            "flags": int(flags),
            "timeout": int(timeout),
            "parameters": dict(parameters or {}),
        }

    @classmethod
    def _received(cls, place: int, item: Item) -> InferenceRequest:
        request = cls.__new__(cls)
        request._place, request._fields, request._inputs = place, item.fields, received(item.tensors)
        return request

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._fields["outputs"])

    def request_id(self) -> str:
        return str(self._fields.get("id", ""))

    def correlation_id(self) -> Any:
        return self._fields.get("sequence", 0)

    def flags(self) -> int:
        return int(self._fields.get("flags", 0))

    def set_flags(self, flags: int) -> None:
        self._fields["flags"] = int(flags)

    def timeout(self) -> int:
        return int(self._fields.get("timeout", 0))

    def parameters(self) -> str:
        return json.dumps(self._fields.get("parameters", {}), separators=(",", ":"), ensure_ascii=False)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._place is not None and self.channel.is_cancelled(self._place)

    def exec(self, decoupled: bool = False) -> InferenceResponse:
        if decoupled:
            raise Unsupported("exec(decoupled=True)", "decoupled models")
        fields, tensors = self.channel.ask("call", self._fields, arrays_of(self._inputs))
        if "error" in fields:
            return InferenceResponse(error=TritonError(fields["error"], fields["code"]))
        return InferenceResponse(received(tensors))

    def async_exec(self, decoupled: bool = False) -> Any:
        # Imported late, since it is slow and few models need it.
        import asyncio

        return asyncio.get_running_loop().run_in_executor(None, self.exec, decoupled)

    def get_response_sender(self) -> NoReturn:
        raise Unsupported("get_response_sender", "decoupled models")

    def set_release_flags(self, flags: int) -> None:
        if flags != _RELEASE_ALL:
            raise Unsupported("set_release_flags", "rescheduling requests")
