"""The OpenAPI description of inference, which FastAPI does not route and so cannot derive."""

from typing import Any

from service.admin.predict_openapi import PREDICT, TIMING
from service.codecs.oip.datatypes import DATATYPES

_TEXT = {"type": "string"}


def _object(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": {**properties, "parameters": {"type": "object"}}}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


_TENSOR = _object(
    ["name", "datatype", "shape"],
    name=_TEXT,
    datatype={"enum": list(DATATYPES.values())},
    shape=_array({"type": "integer", "minimum": 0}),
    data=_array({}),
)
_REQUEST = _object(["inputs"], id=_TEXT, inputs=_array(_TENSOR), outputs=_array(_object(["name"], name=_TEXT)))
_RESPONSE = _object(["model_name", "outputs"], id=_TEXT, model_name=_TEXT, model_version=_TEXT, outputs=_array(_TENSOR))
_EXAMPLE = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 4], "data": [5.1, 3.5, 1.4, 0.2]}]}
_WITH_BINARY_DATA = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def _operation(identity: str, *in_path: str) -> dict[str, Any]:
    return {
        "tags": ["Open Inference Protocol"],
        "summary": "Infer",
        "operationId": identity,
        "parameters": [*({"name": name, "in": "path", "required": True, "schema": _TEXT} for name in in_path), TIMING],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": _REQUEST, "example": _EXAMPLE}, **_WITH_BINARY_DATA},
        },
        "responses": {
            **PREDICT["responses"],
            "200": {
                "description": "The outputs",
                "content": {"application/json": {"schema": _RESPONSE}, **_WITH_BINARY_DATA},
            },
        },
    }


INFER_PATHS = {
    "/v2/models/{name}/infer": {"post": _operation("infer", "name")},
    "/v2/models/{name}/versions/{version}/infer": {"post": _operation("infer_version", "name", "version")},
}
