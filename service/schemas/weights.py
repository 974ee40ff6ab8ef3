"""A request to read a weight, and its reply. The docstrings here appear in the OpenAPI schema."""

from pydantic import BaseModel, ConfigDict, Field

MOST_VALUES = 4096
LONGEST_STRING = 1000
MOST_BINS = 40


class WeightQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(description="A weight or the output of a Constant. With `attribute`, a node.")
    graph: str | None = Field(None, description="`NODE/ATTRIBUTE`: the body to look in, if several use the name.")
    attribute: str | None = Field(None, description="One that holds a tensor or a list, such as a tree's thresholds.")
    offset: int = Field(0, ge=0, lt=2**63, description="Of the first value, in row-major order.")
    limit: int = Field(100, ge=0, le=MOST_VALUES, description="The most values to return.")
    statistics: bool = Field(True, description="They take a reading of the whole tensor, so ask for them once.")


class Histogram(BaseModel):
    """A bin runs from its edge to just below the next. For floats, the last bin includes the last edge."""

    edges: list[int | float]
    counts: list[int]


class Statistics(BaseModel):
    """The range, the moments and the histogram are of the finite elements, and null if there are none."""

    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None


class Weight(BaseModel):
    dtype: str | None
    shape: list[int]
    elements: int
    statistics: Statistics | None = Field(description="Null for strings, or if they were not asked for.")
    offset: int
    values: list[bool | int | float | str] = Field(description=f"A string is cut at {LONGEST_STRING} characters.")
