"""The edits as users write them. Each docstring appears in the OpenAPI schema."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
)

from service.core.errors import Invalid, ServiceError, TooLarge, listing, quote, suggest
from service.core.settings import Number, Word

MAX_EDITS = 10_000
# A version's record is rewritten with every change to its model, so it holds no weights.
_LONGEST_REMEMBERED_FIELD = 2**14
_DEEPEST = 40


def _digits_as_text(value: object) -> object:
    """Old exporters number their values, and nobody quotes a number in YAML."""
    return str(value) if type(value) is int else value


def _no_repeats(names: list[str]) -> list[str]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{quote(name)} is given twice")
        if name:
            seen.add(name)
    return names


def _dimension(value: object) -> object:
    if value is None or (type(value) is int and 0 <= value < 2**63):
        return value
    if value == "?" or (type(value) is int and value == -1):
        return None
    if isinstance(value, str) and value.strip() and not value.strip().lstrip("-").isdecimal():
        return value
    raise ValueError("a dimension is a whole number without quotes, a name, or null")


def _null_as_empty(value: object) -> object:
    return "" if value is None else _digits_as_text(value)


_Name = Annotated[str, Field(min_length=1), BeforeValidator(_digits_as_text)]
_Names = Annotated[list[_Name], AfterValidator(_no_repeats)]
# An optional input or output that is left out.
_Slot = Annotated[str, BeforeValidator(_null_as_empty)]
_Shape = Annotated[list[Annotated[int | str | None, BeforeValidator(_dimension)]], Field(max_length=32)] | None
_Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]


class _Fields(BaseModel):
    # Each is built at its first use, so that neither a start nor an upload pays for them all.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Encoded(_Fields):
    base64: str


class Stored(_Fields):
    ref: str


Fragment: TypeAlias = str | Encoded | Stored


class ApplyFragment(_Fields):
    """Attaches a graph after the model. `connect` maps the fragment's inputs to the model's values."""

    op: Literal["apply_fragment"]
    fragment: Fragment
    connect: dict[_Name, _Name] = {}
    keep_outputs: StrictBool = False


class PrependFragment(_Fields):
    """Attaches a graph before the model. `connect` maps the model's inputs to the fragment's outputs."""

    op: Literal["prepend_fragment"]
    fragment: Fragment
    connect: dict[_Name, _Name] = {}


class AddNode(_Fields):
    """`graph` names a body as NODE/ATTRIBUTE; by default the node goes where its values are."""

    op: Literal["add_node"]
    op_type: _Name
    inputs: list[_Slot] = []
    outputs: Annotated[list[_Slot], Field(min_length=1), AfterValidator(_no_repeats)]
    name: _Slot = ""
    domain: _Slot = ""
    attributes: dict[str, Any] = {}
    graph: _Name | None = None


class RemoveNode(_Fields):
    """With `bypass`, the node's consumers read its first input."""

    op: Literal["remove_node"]
    node: _Name
    bypass: StrictBool = False


class ReplaceInput(_Fields):
    """Rewires one edge; null detaches it."""

    op: Literal["replace_input"]
    node: _Name
    index: Annotated[int, Field(ge=0), Number]
    value: _Name | None


class SetAttribute(_Fields):
    """Null removes the attribute."""

    op: Literal["set_attribute"]
    node: _Name
    name: _Name
    value: Any


class SetInitializer(_Fields):
    """Adds or replaces a weight. `dtype` defaults to the one it had."""

    op: Literal["set_initializer"]
    name: _Name
    value: Any
    dtype: Annotated[str | None, Word] = None
    graph: _Name | None = None


class Rename(_Fields):
    """Renames values, all at once, so two may swap. `graph` names a body, where several have a value of one name."""

    op: Literal["rename"]
    names: dict[_Name, _Name]
    graph: _Name | None = None


class SetOutputs(_Fields):
    """Any values become the outputs, and what none of them needs is dropped."""

    op: Literal["set_outputs"]
    outputs: Annotated[_Names, Field(min_length=1)]


class Extract(_Fields):
    """Keeps the subgraph between these values."""

    op: Literal["extract"]
    inputs: _Names
    outputs: Annotated[_Names, Field(min_length=1)]


class SetInputShapes(_Fields):
    """Shapes by input name or by position. A dimension is a number, a name or null."""

    op: Literal["set_input_shapes"]
    shapes: dict[_Name, _Shape] | list[_Shape]


class InferShapes(_Fields):
    """Infers every shape, with the input sizes that the weights imply."""

    op: Literal["infer_shapes"]


class Verified(_Fields):
    """A rewrite whose answers are compared with the model's."""

    op: str
    allow_unverified: StrictBool = Field(False, description="Go ahead even where the result cannot be verified.")


class DynamicBatch(Verified):
    """Frees a batch size that was fixed at export."""

    op: Literal["dynamic_batch"]


class Optimize(Verified):
    """Folds constants, drops no-ops and merges nodes, into standard ONNX."""

    op: Literal["optimize"]


class ConvertOpset(Verified):
    op: Literal["convert_opset"]
    opset: Annotated[int, Field(ge=1, le=1000), Number]


class ToFloat16(Verified):
    """Computes in float16. Refused if an output moves by more than `tolerance`."""

    op: Literal["to_float16"]
    tolerance: _Tolerance | None = None


class Quantize(Verified):
    """Stores weights in 8 bits. Refused if an output moves by more than `tolerance`."""

    op: Literal["quantize"]
    tolerance: _Tolerance | None = None
    method: Annotated[Literal["auto", "per_token", "static", "dynamic", "weights"], Word] = "auto"


class TensorizeTrees(Verified):
    """Turns tree ensembles into plain tensor operators, which a GPU can run."""

    op: Literal["tensorize_trees"]
    strategy: Annotated[Literal["auto", "gemm", "traversal"], Word] = "auto"


Edit: TypeAlias = (
    ApplyFragment
    | PrependFragment
    | AddNode
    | RemoveNode
    | ReplaceInput
    | SetAttribute
    | SetInitializer
    | Rename
    | SetOutputs
    | Extract
    | SetInputShapes
    | InferShapes
    | DynamicBatch
    | Optimize
    | ConvertOpset
    | ToFloat16
    | Quantize
    | TensorizeTrees
)
# The edits that rewrite a whole graph, which must be valid when they begin.
WholeGraph: TypeAlias = InferShapes | DynamicBatch | Optimize | ConvertOpset | ToFloat16 | Quantize | TensorizeTrees
_BY_OP: dict[str, type[Edit]] = {get_args(kind.model_fields["op"].annotation)[0]: kind for kind in get_args(Edit)}
_FORMS = {
    "fragment": 'use ONNX text, {"base64": "..."} or {"ref": "other:2"}',
    "shapes": 'write {"x": ["N", 4]} or [["N", 4]]; a dimension is a whole number without quotes, a name, or null',
}


class BrokenGraph(Invalid):
    """An invalid graph, found some time after the edit that broke it. `names` are the nodes and values at fault."""

    names: tuple[str | None, ...] = ()


def broken(reason: str, *names: str | None) -> BrokenGraph:
    error = BrokenGraph("invalid_edit", reason)
    error.names = names
    return error


def refused(reason: str) -> Invalid:
    return Invalid("invalid_edit", reason)


@contextmanager
def blamed_on(index: int, op: str | None = None) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        raise error.within(f"edit {index} ({op}):" if op else f"edit {index}:") from None


def parse_edits(given: list[Any]) -> list[Edit]:
    if len(given) > MAX_EDITS:
        raise TooLarge("too_many_edits", f"the list has over {MAX_EDITS} edits; send it in parts, or use a fragment")
    edits = []
    for index, document in enumerate(given):
        with blamed_on(index):
            op = _op(document)
        with blamed_on(index, op):
            edits.append(_parse(_BY_OP[op], document | {"op": op}))
    return edits


def documents(edits: list[Edit]) -> list[dict[str, Any]]:
    return [edit.model_dump(exclude_unset=True) for edit in edits]


def history(edits: list[Edit]) -> list[dict[str, Any]]:
    """The edits as a version remembers them: strict JSON, with a digest in place of each large field."""
    return [{key: _remembered(value) for key, value in fields.items()} for fields in documents(edits)]


def _remembered(value: Any) -> Any:
    text = json.dumps(value)
    if len(text) > _LONGEST_REMEMBERED_FIELD:
        return {"omitted_bytes": len(text), "sha256": hashlib.sha256(text.encode()).hexdigest()}
    return json.loads(text, parse_constant=str)


def _op(document: Any) -> str:
    if not isinstance(document, dict) or not isinstance(document.get("op"), str):
        raise refused('it has no `op`; write each edit as an object such as {"op": "optimize"}')
    op: str = document["op"].strip().lower()
    if op not in _BY_OP:
        raise refused(f"there is no op {quote(document['op'])}; {suggest(op, _BY_OP)}")
    return op


def _parse(kind: type[Edit], document: dict[str, Any]) -> Edit:
    fields = [field for field in kind.model_fields if field != "op"]
    for key in document:
        if key not in kind.model_fields:
            raise refused(f"it has no field {quote(key)}; {suggest(key, fields) if fields else 'give `op` alone'}")
    if _depth(document) > _DEEPEST:
        raise refused(f"it is nested over {_DEEPEST} levels deep; give a tensor as its `shape` and flat `data`")
    try:
        json.dumps(document, ensure_ascii=False).encode()
        return kind.model_validate(document)
    except UnicodeEncodeError:
        raise refused("it holds half of a surrogate pair, which is not text; correct the escape") from None
    except ValidationError as error:
        first = error.errors()[0]
    field = str(first["loc"][0])
    if field not in document:
        raise refused(f"`{field}` is missing; its fields are {listing(fields)}")
    remedy = _FORMS.get(field) or f"{quote(first['input'])} must change ({first['msg'].removeprefix('Value error, ')})"
    raise refused(f"`{field}` is not valid; {remedy}")


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth, level = depth + 1, [item for held in level for item in (held.values() if type(held) is dict else held)]
    return depth
