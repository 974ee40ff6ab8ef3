"""A case's tensors on the wire, written and read with nothing of the server's."""

import io
import json
from typing import Any

import httpx
import numpy as np

from conformance.cases import Case, is_float, is_narrow

_NPZ = "application/x-npz"


class Refused(Exception):
    """A 422 in the documented form."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Fault(Exception):
    """The server did what it never should."""


def checked(reply: httpx.Response, status: int) -> httpx.Response:
    if reply.status_code == status:
        return reply
    if reply.status_code == 422 and reply.json().keys() == {"error", "code"}:
        raise Refused(reply.json()["code"], reply.json()["error"])
    raise Fault(f"{reply.request.method} {reply.request.url.path} gave {reply.status_code}: {reply.text[:300]}")


def predict_json(http: httpx.Client, description: dict[str, Any], case: Case) -> dict[str, Any]:
    body = {"model": description["name"], "inputs": {name: _to_json(value) for name, value in case.inputs.items()}}
    outputs = checked(http.post("/predict", content=json.dumps(body)), 200).json()["outputs"]
    dtypes = _output_dtypes(description)
    return {name: _from_json(data, dtypes[name], case.outputs.get(name)) for name, data in outputs.items()}


def fits_npz(case: Case) -> bool:
    return all(isinstance(value, np.ndarray) for value in (*case.inputs.values(), *case.outputs.values()))


def predict_npz(http: httpx.Client, description: dict[str, Any], case: Case) -> dict[str, Any]:
    body = io.BytesIO()
    np.savez(body, **{name: _savable(value) for name, value in case.inputs.items()})
    headers = {"Content-Type": _NPZ, "Accept": _NPZ}
    reply = http.post("/predict", content=body.getvalue(), headers=headers, params={"model": description["name"]})
    dtypes = _output_dtypes(description)
    return {
        name: _restored(array, dtypes[name]) for name, array in np.load(io.BytesIO(checked(reply, 200).content)).items()
    }


def _output_dtypes(description: dict[str, Any]) -> dict[str, str]:
    return {spec["name"]: spec["dtype"] for spec in description["outputs"]}


def _savable(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if is_narrow(array) else array.astype(str) if array.dtype == object else array


def _restored(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "string":
        return array.astype(object)
    if not is_narrow(np.empty(0, dtype)):
        return array
    if not np.array_equal(array.astype(dtype).astype(array.dtype), array, equal_nan=True):
        raise Fault(f"an output holds numbers that {dtype} does not")
    return array.astype(dtype)


def _to_json(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value.tolist() if value.size else {"shape": value.shape, "data": []}


def _from_json(data: Any, dtype: str, expected: Any) -> Any:
    if data is None:
        return None
    if dtype.startswith("seq("):
        hints = [*(expected or ()), *[None] * len(data)]
        return [_from_json(item, dtype[4:-1], hint) for item, hint in zip(data, hints, strict=False)]
    target = np.empty(0, object if dtype == "string" else dtype)
    array = np.array(data, object)
    array = array.astype(np.float64) if is_float(target) else array
    # Nesting ends at the first empty dimension, so only npz shows the ones behind it.
    if not array.size and isinstance(expected, np.ndarray) and expected.shape[: array.ndim] == array.shape:
        array = array.reshape(expected.shape)
    return _restored(array.astype(np.float32), dtype) if is_narrow(target) else array.astype(target.dtype)
