"""How two versions differ, as replies show it. The docstrings here appear in the OpenAPI schema."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field


class Changes(BaseModel):
    """Names. What was renamed counts as removed and added."""

    added: list[str] = []
    removed: list[str] = []
    changed: list[str] = []


class Diff(BaseModel):
    """What an edit changed, in bodies too."""

    nodes: Changes
    weights: Changes
    inputs: Changes
    outputs: Changes
    opsets: Changes = Field(description="By domain; the standard one is `ai.onnx`.")


class Difference(BaseModel):
    """One output of two versions, over all the inputs that were tried."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    max_abs_diff: float | None = Field(
        description="Infinity where only one side is finite. Null for strings, and if types or shapes differ."
    )
    mismatches: int = Field(description="Elements that differ: floats beyond rounding, and others at all.")
    elements: int
    is_float: bool = Field(True, exclude=True)
    reason: str | None = Field(None, description="Why the elements cannot be paired.")

    @classmethod
    def unpaired(cls, reason: str) -> Self:
        return cls(max_abs_diff=None, mismatches=0, elements=0, reason=reason)

    @property
    def differs(self) -> bool:
        return bool(self.mismatches) or self.reason is not None


class Cosine(BaseModel):
    """The cosine between each vector along the output's last axis and the parent's."""

    min: float
    mean: float


class Labels(BaseModel):
    """A label is an element that is no float, or the place of the highest score along the last axis."""

    changed: int
    total: int


class OutputComparison(Difference):
    """One output of an edit's result and of its parent, over all the inputs that were tried."""

    cosine: Cosine | None = Field(None, description="Null unless the output holds vectors of floats.")
    labels: Labels | None = None


class Size(BaseModel):
    """The model's file, with its external weights."""

    before_bytes: int
    after_bytes: int


class Speed(BaseModel):
    """The least CPU time of a few runs on the CPU."""

    before_ms: float
    after_ms: float
    shapes: dict[str, list[int]] = Field(description="Of the inputs of that run.")


class FreedSize(BaseModel):
    """A run of the result alone, at another size of an axis that the parent had fixed."""

    input: str
    axis: int
    shape: list[int] = Field(description="Of the input in that run.")
    error: str | None = Field(None, description="Null if the result answered.")


class Comparison(BaseModel):
    """Answers beside the parent's, for each output that is an output or an inner value of the parent."""

    ok: bool | None = Field(None, description="Whether all agree within 1e-4. Null if nothing was compared.")
    inputs: Literal["samples", "generated"] | None = None
    rows: int | None = Field(None, description="How many rows were tried, or requests if the model has no rows.")
    outputs: dict[str, OutputComparison] = {}
    freed_sizes: list[FreedSize] = []
    reason: str | None = Field(None, description="Why nothing was compared.")
    size: Size | None = None
    speed: Speed | None = Field(None, description="Null if nothing was compared, or the time ran out.")
