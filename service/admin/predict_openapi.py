"""The OpenAPI entry of /predict, which FastAPI does not serve."""

from typing import Any

from service.admin.schemas import BINARY, ERRORS, query
from service.codecs.npy import NPY, NPZ
from service.codecs.sequence import LONGEST_ID
from service.codecs.tables.formats import ARROW, CSV, PARQUET

_PREDICT_FIELDS: dict[str, dict[str, Any]] = {
    "model": {"type": "string", "description": "A ref; optional with one model or `default_model`."},
    "outputs": {"type": "array", "items": {"type": "string"}, "description": "All by default."},
    "timeout_ms": {"type": "number", "exclusiveMinimum": 0, "description": "The request's deadline."},
    "truncate": {"type": "boolean", "description": "False refuses a text that is too long, which is otherwise cut."},
}
_STRINGS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
_DATA_FIELDS: dict[str, dict[str, Any]] = {
    "inputs": {"description": "Arrays by input name, or one bare array."},
    "text": {**_STRINGS, "description": "One text or several, for a model with a tokenizer."},
    "images": {**_STRINGS, "description": "JPEG, PNG or WebP files in base64, for a model that classifies images."},
    "records": {
        "type": "array",
        "minItems": 1,
        "items": {"type": "object"},
        "description": "Rows, whose keys are matched to the model's inputs, or to its `columns`.",
    },
}
_TABLES = {
    CSV: {"schema": {"type": "string"}, "example": "age,plan\n40,basic\n"},
    PARQUET: {"schema": BINARY},
    ARROW: {"schema": BINARY},
}
_SEQUENCE_FIELDS: dict[str, dict[str, Any]] = {
    "id": {"type": "string", "minLength": 1, "maxLength": LONGEST_ID, "description": "The sequence's name."},
    "start": {"type": "boolean", "description": "Whether the sequence begins with this turn, from zeros."},
    "end": {"type": "boolean", "description": "Whether the state is dropped after this turn."},
    "turn": {"type": "integer", "minimum": 0, "description": "Counts from 0 or 1; one out of order is a 409."},
}
_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
TIMING = query("timing", {"type": "boolean"}, "Adds the header Server-Timing to the reply.")
PREDICT: dict[str, Any] = {
    "tags": ["predict"],
    "summary": "Predict",
    "description": "Send one of `inputs`, `text`, `images` and `records`, or a binary body. "
    "`Accept` may ask for npz or a table, which have the model, version and device in their headers.",
    "operationId": "predict",
    "parameters": [
        *(query(name, schema, schema["description"]) for name, schema in _PREDICT_FIELDS.items()),
        *(query(f"sequence_{name}", schema, schema["description"]) for name, schema in _SEQUENCE_FIELDS.items()),
        TIMING,
    ],
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": {
                    "type": "object",
                    "additionalProperties": False,
                    "properties": {
                        **_DATA_FIELDS,
                        **_PREDICT_FIELDS,
                        "sequence": {
                            "type": "object",
                            "description": "Keeps the model's `state` between calls.",
                            "additionalProperties": False,
                            "required": ["id"],
                            "properties": _SEQUENCE_FIELDS,
                        },
                    },
                },
                "example": {"model": "iris", "inputs": {"X": [[5.1, 3.5, 1.4, 0.2]]}, "outputs": ["label"]},
            },
            NPY: {"schema": BINARY},
            NPZ: {"schema": BINARY},
            **_TABLES,
            **{f"image/{name}": {"schema": BINARY} for name in ("jpeg", "png", "webp")},
        },
    },
    "responses": {
        "200": {
            "description": "The outputs, and which version computed them where",
            "content": {
                "application/json": {
                    "schema": {
                        "type": "object",
                        "required": ["model", "version", "device", "outputs"],
                        "properties": {
                            "model": {"type": "string"},
                            "version": {"type": "integer"},
                            "device": {"type": "string"},
                            "fallback_reason": {"type": "string"},
                            "turn": {"type": "integer", "description": "In a sequence, this turn's number."},
                            "truncated": {
                                "type": "array",
                                "items": {"type": "integer"},
                                "description": "For `text`, the positions of those that were cut.",
                            },
                            "outputs": {"type": "object"},
                        },
                    },
                    "example": {"model": "iris", "version": 3, "device": "cpu", "outputs": {"label": [0]}},
                },
                NPZ: {"schema": BINARY},
                **_TABLES,
                CSV: {"schema": {"type": "string"}, "example": "label,probabilities.0,probabilities.1\n0,0.9,0.1\n"},
            },
        },
        **{status: {"description": entry["description"], "content": _ERROR} for status, entry in ERRORS.items()},
    },
}
