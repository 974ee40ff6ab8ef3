"""The settings of models and versions. They arrive as JSON, or as text from a query, file or variable."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from service.core.errors import Invalid, nearest, quote, suggest

Overrides: TypeAlias = dict[str, Any]
# How far onnxruntime may rewrite a graph.
Optimization: TypeAlias = Literal["all", "extended", "basic", "none"]
_Schema = TypeVar("_Schema", bound=BaseModel)

LONGEST_TIMEOUT_MS = 86_400_000
LONGEST_WAIT_MS = 60_000
LARGEST_COUNT = 1_000_000_000
MOST_COLUMNS = 16_384
MOST_KEPT_REQUESTS = 10_000
PROVIDER_PATTERN = r"^[a-z][a-z0-9_]{0,63}$"


def fold_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _false_as_off(value: object) -> object:
    """YAML tools such as Helm read `off` as a boolean, and write it back as `false`."""
    return "off" if value is False or value == "false" else value


def _device_ids(value: object) -> object:
    if isinstance(value, str) and value != "all":
        return value.strip("[]").split(",")
    return [value] if isinstance(value, int) else value


def _pairs(value: object) -> object:
    """Text is JSON, or `h0=hn,c0=cn`."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return orjson.loads(value)
    parts = [part.partition("=") for part in value.split(",")] if value.strip() else []
    pairs = {name.strip(): source.strip() for name, _, source in parts}
    if len(pairs) < len(parts):
        raise ValueError("an input is named twice")
    return pairs


def _names(value: object) -> object:
    """Text is JSON, or `age,plan`."""
    if not isinstance(value, str):
        return value
    return orjson.loads(value) if value.lstrip().startswith("[") else [name.strip() for name in value.split(",")]


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("a name appears twice")
    return names


Word = BeforeValidator(fold_case)
Number = BeforeValidator(_refuse_boolean)
_Count = Annotated[int, Field(ge=1, le=LARGEST_COUNT), Number]
_Cores = Annotated[int, Field(ge=1, le=256), Number]
_WaitMs = Annotated[float, Field(ge=0, le=LONGEST_WAIT_MS), Number]
_DeviceIds = Annotated[list[Annotated[int, Field(ge=0), Number]], Field(min_length=1, max_length=64)]
_ValueName = Annotated[str, Field(min_length=1, max_length=1024)]
_Columns = Annotated[
    list[_ValueName], Field(min_length=1, max_length=MOST_COLUMNS), BeforeValidator(_names), AfterValidator(_distinct)
]


class Settings(BaseModel):
    """Each description says what is valid; it ends the message for a wrong value."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    device: Annotated[Literal["auto", "cpu", "gpu"], Word] = Field("auto", description="auto, cpu or gpu")
    provider: Annotated[str, Field(pattern=PROVIDER_PATTERN), Word] = Field(
        "auto", description="auto, or the name of a provider that `ortserve doctor` lists"
    )
    gpus: Annotated[Literal["all"] | _DeviceIds, BeforeValidator(_device_ids), Word] = Field(
        "all", description="all, or a list of up to 64 device ids such as [0, 1]"
    )
    gpu_memory_mb: _Count | None = Field(None, description="a whole number from 1, or null for no cap")
    gpu_path: Annotated[Literal["plain", "bound", "graphs"], Word] = Field(
        "plain", description="plain, bound or graphs"
    )
    sessions: Annotated[Literal["auto"] | _Cores, Word] = Field(
        "auto", description="auto, or a whole number from 1 to 256"
    )
    threads: Annotated[Literal["auto"] | _Cores, Word] = Field(
        "auto", description="auto, or a whole number from 1 to 256"
    )
    batching: Annotated[Literal["auto", "off", "force"], BeforeValidator(_false_as_off), Word] = Field(
        "auto", description="auto, off or force"
    )
    max_batch_rows: _Count = Field(64, description="a whole number from 1")
    max_wait_ms: Annotated[Literal["auto"] | _WaitMs, Word] = Field(
        "auto", description=f"auto, or a number from 0 to {LONGEST_WAIT_MS}"
    )
    max_queue_rows: _Count = Field(16_384, description="a whole number from 1")
    timeout_ms: Annotated[float, Field(gt=0, le=LONGEST_TIMEOUT_MS), Number] = Field(
        60_000, description=f"a number above 0, up to {LONGEST_TIMEOUT_MS}"
    )
    keep_versions: Annotated[Literal["all"] | _Count, Word] = Field("all", description="all, or a whole number from 1")
    keep_requests: Annotated[int, Field(ge=0, le=MOST_KEPT_REQUESTS), Number] = Field(
        0, description=f"a whole number from 0 to {MOST_KEPT_REQUESTS}"
    )
    keep_requests_mb: Annotated[float, Field(gt=0, le=256), Number] = Field(
        32, description="a number above 0, up to 256"
    )
    precision: Annotated[Literal["exact", "tf32"], Word] = Field("exact", description="exact or tf32")
    optimization: Annotated[Optimization, Word] = Field("all", description="all, extended, basic or none")
    state: Annotated[dict[_ValueName, _ValueName], Field(max_length=1024), BeforeValidator(_pairs)] = Field(
        {}, description='up to 1024 inputs, each with the output that feeds it, as {"h0": "hn"} or h0=hn,c0=cn'
    )
    task: Annotated[Literal["auto", "embed", "rerank", "classify", "classify_image", "none"], Word] = Field(
        "auto", description="auto, embed, rerank, classify, classify_image or none"
    )
    pooling: Annotated[Literal["auto", "mean", "cls", "last"], Word] = Field(
        "auto", description="auto, mean, cls or last"
    )
    normalize: Annotated[Literal["auto"] | bool, Word] = Field("auto", description="auto, true or false")
    columns: _Columns | None = Field(
        None, description=f'up to {MOST_COLUMNS} different names, as ["age", "plan"] or age,plan, or null for none'
    )


# The others belong to the model.
VERSION_SETTINGS = frozenset(
    {"batching", "precision", "optimization", "state", "task", "pooling", "normalize", "columns"}
)


def are_same(first: Settings, second: Settings) -> bool:
    """A stated `pooling` or `normalize` overrules a model's files, and the same value as a default does not."""
    restated = (first.model_fields_set ^ second.model_fields_set) & {"pooling", "normalize"}
    return first == second and all(getattr(first, key) == "auto" for key in restated)


def validate(schema: type[_Schema], values: Mapping[str, Any]) -> _Schema:
    """Raises an error that names the first wrong key or value, and the nearest valid one."""
    for key in values:
        _require_known(schema, key)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    field = schema.model_fields[key]
    match = nearest(values[key], _words(field.annotation))
    shown = f" cannot be {quote(values[key])}" if field.repr else " is not valid"
    hint = f" (did you mean {quote(match)}?)" if match else ""
    raise Invalid("invalid_setting", f"the setting {quote(key)}{shown}; use {field.description}{hint}")


def parse_overrides(values: Mapping[str, Any]) -> Overrides:
    """Returns the validated values by name. A None is kept, and asks for the server's default."""
    for key in values:
        _require_known(Settings, key)
    parsed = validate(Settings, {key: value for key, value in values.items() if value is not None})
    return {key: None if value is None else getattr(parsed, key) for key, value in values.items()}


def _require_known(schema: type[BaseModel], key: str) -> None:
    if key not in schema.model_fields:
        match = nearest(key, schema.model_fields, cutoff=0.3)
        remedy = f"did you mean {quote(match)}?" if match else suggest(key, schema.model_fields)
        raise Invalid("unknown_setting", f"there is no setting {quote(key)}; {remedy}")


def _words(annotation: object) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in get_args(annotation) for word in _words(argument)]
