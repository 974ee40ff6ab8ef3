"""Requests to run and to compare, and their replies. The docstrings here appear in the OpenAPI schema."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from service.core.names import DEVICE_CHOICES, DEVICE_PATTERN, KeptKind
from service.core.settings import Number, Word
from service.schemas.comparison import Difference

REFERENCE = "reference"
MOST_TURNS = 10_000

_Size = Annotated[int, Field(ge=0, le=2**31), Number]
_Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
_Device = Annotated[
    str,
    Field(pattern=f"^({DEVICE_PATTERN})$", description=DEVICE_CHOICES),
    Word,
]
_State = Annotated[
    dict[str, str] | None, Field(description="Outputs by the input that they feed; the version's setting by default.")
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Tolerances(_Strict):
    """Each is 1e-4 by default, 1e-3 on a GPU, and 1e-2 for a graph that computes in float16."""

    rtol: _Tolerance | None = None
    atol: _Tolerance | None = None

    def or_default(self, default: float) -> tuple[float, float]:
        return default if self.rtol is None else self.rtol, default if self.atol is None else self.atol


class Fact(_Strict):
    dtype: str | None = None
    shape: list[_Size | str | None] | None = Field(None, description="Sizes, names of dimensions, or null for any.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.dtype is None and self.shape is None:
            raise ValueError("a dtype or a shape is needed")
        return self


class Assertions(Tolerances):
    sane_floats: bool = Field(False, description="No node makes a NaN or an infinity, or mishandles a given one.")
    output_count: _Size | None = None
    outputs: dict[str, Any] | list[dict[str, Any]] | None = Field(
        None, description="Values by name for the last turn, or a list of those for each turn."
    )
    outputs_file: str | None = Field(None, description="In place of `outputs`: an npz of them, in base64.")
    partial: bool | None = Field(
        None, description="Whether tensor outputs may be left out; by default of `outputs`, but not of `outputs_file`."
    )
    output_facts: dict[str, Fact] = {}
    op_counts: dict[str, _Size] = {}


class Inputs(_Strict):
    inputs: Any = Field(None, description="As for a prediction. Those left out are generated.")
    turns: list[Any] | None = Field(None, min_length=1, description="In place of `inputs`: those of each turn.")
    inputs_file: str | None = Field(None, description="In place of `inputs`: an npy or npz, in base64.")
    kept: KeptKind | None = Field(None, description="In place of `inputs`: the model's kept requests, each as a turn.")
    symbols: dict[str, _Size] = Field({}, description="Sizes of named dimensions, for generated inputs.")
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = 0


class Placed(_Strict):
    device: _Device = "cpu"
    state: _State = None


class RunRequest(Inputs, Placed):
    text: Any = Field(None, description="In place of `inputs`: as for a prediction. Each text is a turn.")
    images: Any = Field(None, description="In place of `inputs`: as for a prediction. Each image is a turn.")
    outputs: list[str] | None = Field(None, description="The outputs whose values the reply holds; all by default.")
    steps: bool = False
    profile: bool = False
    assertions: Assertions = Field(Assertions(), alias="assert")


class Side(Placed):
    model: str = Field(description="A ref.")


class CompareRequest(Inputs, Tolerances):
    a: Side
    b: Side
    samples: bool = Field(False, description="In place of `inputs`: the samples of `a`, or else of `b`, if any.")


class Summary(BaseModel):
    """A value in brief. A sequence or a map has its length for a shape."""

    name: str
    dtype: str | None = Field(description="Null for a value that is absent.")
    shape: list[int] | None = None
    min: float | int | str | None = Field(None, description="NaN is left out.")
    max: float | int | str | None = None
    elements: int = 0
    non_finite: int = 0
    first: list[Any] = []


class Ports(BaseModel):
    inputs: list[Summary]
    outputs: list[Summary]


class Step(Ports):
    node: str
    op_type: str


class Timing(BaseModel):
    node: str
    op_type: str
    device: str | None
    time_ms: float | None = Field(description="Over all turns. Null for a node that is not run as such.")


class Failure(BaseModel):
    assertion: Literal["sane_floats", "output_count", "outputs", "output_facts", "op_counts"]
    message: str
    expected: Any
    found: Any
    node: str | None = None
    output: str | None = None
    position: list[int] | None = None
    turn: int | None = None


class Turn(BaseModel):
    outputs: dict[str, Any] = {}
    summary: Ports | None = None
    steps: list[Step] | None = None


class Ran(BaseModel):
    model: str
    version: int | None
    device: str


class RunReply(Ran, Turn):
    """With `turns` in the request, `outputs`, `summary` and `steps` are in each turn."""

    ok: bool
    failures: list[Failure]
    generated: list[str] = Field(description="The inputs that were made up.")
    warnings: list[str]
    profile: list[Timing] | None = None
    turns: list[Turn] | None = None


class Divergence(Difference):
    """The first node that the differing outputs depend on, and whose results differ."""

    node: str
    op_type: str
    output: str
    node_in_b: str
    turn: int
    position: list[int] | None = Field(description="Of the first element that differs.")
    a: Any = Field(description="That element.")
    b: Any


class CompareReply(BaseModel):
    ok: bool
    a: Ran
    b: Ran
    rtol: float = Field(description="With `atol`, the loosest of any output.")
    atol: float
    outputs: dict[str, Difference] = Field(description="Under the names that `a` has, over all turns.")
    first_divergence: Divergence | None
    turns: int = Field(description="How many times each side ran.")
    samples_of: str | None = Field(description="The version whose samples were the inputs.")
    generated: list[str]
    warnings: list[str]
