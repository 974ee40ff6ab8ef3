"""How each server is asked for a prediction."""

import json
from typing import Any

DATATYPES = {"float32": "FP32", "int64": "INT64", "object": "BYTES"}
JSON_LENGTH = "Inference-Header-Content-Length"
PATHS = {
    "ortserve": "/predict",
    "mosec": "/inference",
    "triton": "/v2/models/model/infer",
    "mlserver": "/v2/models/model/infer",
    "fastapi": "/predict",
}


def request_body(server: str, row: dict[str, Any], model: str = "model") -> bytes:
    if server in ("triton", "mlserver"):
        fields = {"inputs": [_tensor(server, name, array) for name, array in row.items()]}
    else:
        fields = {"inputs": {name: array.tolist() for name, array in row.items()}}
    if server == "ortserve":
        fields = {"model": model} | (fields["inputs"] if "text" in row else fields)
    return json.dumps(fields, separators=(",", ":")).encode()


def binary_request(row: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The body and headers for /v2, with binary tensors both ways."""
    inputs = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in row.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return b"".join([text, *(array.tobytes() for array in row.values())]), {JSON_LENGTH: str(len(text))}


def _tensor(server: str, name: str, array: Any) -> dict[str, Any]:
    # peers/on_mlserver.py says why its rows are nested.
    shape, data = ([len(array)], array) if server == "mlserver" else (array.shape, array.ravel())
    return {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": shape, "data": data.tolist()}


def outputs_of(reply: bytes) -> dict[str, Any]:
    outputs = json.loads(reply)["outputs"]
    return outputs if isinstance(outputs, dict) else {tensor["name"]: tensor["data"] for tensor in outputs}
