"""Control-plane bodies, and the OpenAPI entries of the routes that read their own bodies."""

from typing import Annotated, Any, Literal, Self

from fastapi import Path
from pydantic import BaseModel, ConfigDict, Field, model_validator

from service.catalog.descriptions import EditedVersion, ModelSummary
from service.core.names import KeptKind
from service.core.settings import Number, Settings
from service.schemas.edits import Edit
from service.schemas.rollouts import RolloutRequest

_Version = Annotated[int, Field(ge=1, lt=10**18), Number]

Name = Annotated[str, Path(examples=["iris"])]
Ref = Annotated[str, Path(description="NAME, NAME:VERSION or NAME:ALIAS", examples=["iris:3"])]


class Error(BaseModel):
    error: str = Field(
        description="The cause and the remedy.", examples=["there is no model 'irs'; did you mean 'iris'?"]
    )
    code: str = Field(examples=["model_not_found"])


class ModelList(BaseModel):
    models: list[ModelSummary]


class AliasBody(BaseModel):
    """Either one version, or several that share the traffic in proportion to their weights."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    version: _Version | None = None
    weights: dict[_Version, Annotated[float, Field(ge=0, le=1e12), Number]] | None = Field(None, max_length=64)

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if (self.version is None) == (self.weights is None):
            raise ValueError("exactly one of `version` and `weights` is needed")
        if self.weights is not None and not any(self.weights.values()):
            raise ValueError("at least one weight must be above 0")
        return self

    @property
    def as_weights(self) -> dict[int, float]:
        return {self.version: 1.0} if self.version is not None else self.weights or {}


class EditBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    edits: list[Edit]
    dry_run: bool = Field(False, description="Check and compare, but store nothing.")
    activate: bool = Field(False, description="Whether the version becomes `live`.")
    save_as: str | None = Field(None, description="Another model's name, for the result.")
    kept: KeptKind | None = Field(None, description="The kept requests to use, and store, as the result's samples.")
    graph: bool = Field(False, description="Whether the reply has the result's graph.")


class GraphNode(BaseModel):
    name: str
    op_type: str
    domain: str
    module: str | None = Field(None, description="The PyTorch module that it came from, if the exporter noted that.")
    inputs: list[str] = Field(description="An optional input that is left out is empty.")
    outputs: list[str]
    attributes: dict[str, Any] = Field(description="A body has `inputs`, `outputs`, `nodes` and `values` of its own.")


class GraphValue(BaseModel):
    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    producer: str | None
    consumers: list[str]
    initializer: bool
    data: list[Any] | None = Field(None, description="The elements of a weight that has up to 16.")


class Graph(BaseModel):
    inputs: list[str]
    outputs: list[str]
    nodes: list[GraphNode]
    values: list[GraphValue]
    op_counts: dict[str, int] = Field(description="Bodies included.")
    opsets: dict[str, int]
    functions: list[str]
    metadata: dict[str, str]


class EditedGraph(Graph):
    """Under the names that further edits in the same list would use."""

    saved_names: dict[str, str] = Field(description="Of unnamed nodes that the saved file, and `diff`, call otherwise.")


class EditReply(EditedVersion):
    """The result of an edit."""

    graph: EditedGraph | None = Field(None, description="Only if the request asks for it.")


class GpuStatus(BaseModel):
    id: int
    device: str = Field(examples=["webgpu:0"])
    provider: str = Field(examples=["webgpu"])
    problem: str | None = Field(description="Why its provider cannot use this card.")
    name: str
    compute_capability: str | None
    memory_mb: int | None
    memory_used_mb: int | None
    utilization: float | None


class Devices(BaseModel):
    cpus: int = Field(description="How many CPUs the server may use.")
    gpus: list[GpuStatus]
    providers: dict[str, str | None] = Field(description="Why each provider cannot be used, or null if it can.")
    cuda_available: bool
    cuda_problem: str | None = Field(description="That provider's entry in `providers`.")
    onnxruntime: str


class Rights(BaseModel):
    """For each kind of request, the refusal that this caller would get, or null if it is allowed."""

    key: Literal["none", "wrong", "predict", "admin"] = Field(description="Which key the request has.")
    predict: Error | None = Field(description="Predictions and descriptions.")
    inspect: Error | None = Field(description="Graphs, files, dry runs, traces and comparisons.")
    change: Error | None = Field(description="Uploads, saved edits, aliases, settings, rollouts and deletes.")


class Status(BaseModel):
    status: str = Field(examples=["ok"])


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "Refused"},
    "5XX": {"model": Error, "description": "Not possible now"},
}

BINARY = {"type": "string", "format": "binary"}


def query(name: str, schema: dict[str, Any], description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "required": False, "schema": schema, "description": description}


def _json_body(schema: dict[str, Any], **examples: dict[str, Any]) -> dict[str, Any]:
    named = {name: {"value": value} for name, value in examples.items()}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "examples": named}}}}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """A schema's own `$defs` cannot be referred to from inside an OpenAPI document."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}


def model_body(model: type[BaseModel], **examples: dict[str, Any]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return _json_body(_inlined(schema, schema["$defs"]), **examples)


EDIT = model_body(
    EditBody,
    rename={"edits": [{"op": "rename", "names": {"X": "features"}}], "dry_run": True},
    softmax={"edits": [{"op": "apply_fragment", "fragment": "scores = Softmax (logits)"}], "activate": True},
)
EDIT["requestBody"]["content"]["multipart/form-data"] = {
    "schema": {
        "type": "object",
        "required": ["request"],
        "properties": {
            "request": {"type": "string", "description": "The JSON body.", "examples": ['{"edits": []}']},
            "samples": {**BINARY, "description": "An npz of real inputs, in place of the version's."},
        },
    }
}
ALIAS = _json_body(AliasBody.model_json_schema(), rollback={"version": 3}, canary={"weights": {"3": 0.9, "4": 0.1}})
ROLLOUT = _json_body(
    RolloutRequest.model_json_schema(),
    defaults={"version": 3},
    same_answers={"version": 3, "steps": [0, 0.5, 1], "max_disagreement": 0.01},
)
PATCH = _json_body(
    Settings.model_json_schema(), limits={"max_batch_rows": 128, "timeout_ms": 2000}, cpu={"device": "cpu"}
)
UPLOAD = {
    "parameters": [
        query("activate", {"type": "boolean"}, "Whether it becomes `live`. Left out, it does, or is a 409."),
        query("samples", {"type": "string", "enum": ["null"]}, "`null` inherits none from the live version."),
        query("assets", {"type": "string", "enum": ["inherit", "null"]}, "Takes the live version's assets, or none."),
        *(query(name, {"type": "string"}, str(field.description)) for name, field in Settings.model_fields.items()),
    ],
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": BINARY},
            "text/plain": {
                "schema": {"type": "string"},
                "example": '<ir_version: 10, opset_import: ["" : 21]>\ng (float[N] x) => (float[N] y) { y = Neg (x) }',
            },
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "required": ["model"],
                    "properties": {
                        "model": BINARY,
                        "data": {"type": "array", "items": BINARY, "description": "External weights."},
                        "assets": {
                            "type": "array",
                            "items": BINARY,
                            "description": "The tokenizer and configuration. Each is named by its path.",
                        },
                        "samples": {**BINARY, "description": "An npz of real inputs."},
                    },
                }
            },
        },
    },
}
