"""What a model imports as `triton_python_backend_utils`."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import numpy as np

from . import wire
from .errors import TritonError as TritonError
from .errors import TritonModelException as TritonModelException
from .errors import Unsupported
from .model_config import ModelConfig as ModelConfig
from .requests import InferenceRequest as InferenceRequest
from .requests import InferenceResponse as InferenceResponse
from .tensor import TYPE_NUMBERS
from .tensor import Tensor as Tensor

TRITON_STRING_TO_NUMPY = {**wire.NUMPY_TYPES, "TYPE_BOOL": bool}
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1

_LONGEST_LOG_MESSAGE = 8192
_UNSUPPORTED = {
    "MetricFamily": "custom metrics",
    "Metric": "custom metrics",
    "load_model": "loading models from a model",
    "unload_model": "unloading models from a model",
}
# Set when the process starts.
_model_dir = ""


def __getattr__(name: str) -> NoReturn:
    if name in _UNSUPPORTED:
        # An AttributeError, so that a model which checks with `hasattr` can do without.
        raise AttributeError(str(Unsupported(name, _UNSUPPORTED[name])))
    raise AttributeError(f"ortserve's triton_python_backend_utils has no `{name}`")


class PreferredMemory:
    """Only a preference. Outputs are always on the CPU, as `is_cpu` says."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class Logger:
    INFO, WARNING, ERROR, VERBOSE = "info", "warning", "error", "debug"

    @staticmethod
    def log(message: str, level: str = INFO) -> None:
        with contextlib.suppress(ConnectionError):
            InferenceRequest.channel.tell("log", level=str(level), text=str(message)[:_LONGEST_LOG_MESSAGE])

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_model_dir() -> str:
    return _model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    question = {"model": str(model_name), "version": int(model_version or -1)}
    return bool(InferenceRequest.channel.ask("is_ready", question, {}).fields.get("is_ready"))


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return _port_named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return _port_named(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next((wire.NUMPY_TYPES[name] for name, number in TYPE_NUMBERS.items() if number == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    return TYPE_NUMBERS.get(wire.type_name(np.dtype(data_type)) or "")


def serialize_byte_tensor(input_tensor: np.ndarray[Any, Any]) -> bytes | None:
    return wire.join_strings(input_tensor.ravel().tolist()) if input_tensor.dtype.kind in "OSU" else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> np.ndarray[Any, Any]:
    return np.array(wire.split_strings(encoded_tensor), object)


def _tensor_named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None


def _port_named(ports: Any, name: str) -> Any:
    return next((port for port in ports if port["name"] == name), None)
