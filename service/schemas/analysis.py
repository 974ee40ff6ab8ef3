"""What validation learned about a model. `graph` writes it, `store` keeps it and `scheduling` obeys it."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

from service.core.tensors import Signature

# Raise this when a check or a field changes its meaning: stored analyses are then recomputed.
CHECKS_REVISION = 9
# The proof of padding bounds its sums for lengths up to this.
LONGEST_PADDED = 2**16

# The shape of each required input, in the signature's order, with one row in those that have rows.
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
# The positions of each row at which a mask must be on, from the least strict to the most.
MustBeOn: TypeAlias = Literal["any", "first", "all"]


class RowAxes(BaseModel):
    """Where the rows lie. An input that is not named has none; an output that is not named has them first."""

    inputs: dict[str, int]
    outputs: dict[str, int] = {}


class Padding(BaseModel):
    """How a request may be made longer: on the right, with `off` in the mask and zeros in the other inputs."""

    # The length axis of each input that has one.
    inputs: dict[str, int]
    # A causal model may have no mask.
    mask: str | None = None
    on: int = 1
    off: int = 0
    # A request is padded only if its mask meets this. A query that sees no real key spreads over the padding too.
    must_be_on: MustBeOn = "any"
    # The length axes of each output that has some.
    outputs: dict[str, tuple[int, ...]] = {}
    # A request is padded only if these inputs hold no number of a larger magnitude, and no NaN.
    largest: dict[str, float] = {}


class LengthLimit(BaseModel):
    """The most positions that a table of the model has room for."""

    # Lengths that count together, as a text and its cache do. Each is given by its axis in the inputs that have it.
    lengths: list[dict[str, int]]
    most: int


class OutputSize(BaseModel):
    """An output has at least the product of these as elements, unless an input is empty."""

    factor: int = 1
    # For each free size, the inputs and axes that declare it. The shortest counts.
    lengths: list[list[tuple[str, int]]] = []
    # Inputs all of whose values are factors too, as those of a shape are.
    counts: list[str] = []


class Cut(BaseModel):
    """These outputs take only as much of an input as the shapes of other inputs ask for."""

    outputs: list[str]
    by: list[str]


class Analysis(BaseModel):
    """Holds no device facts, so it is as true on the next host as on this one."""

    signature: Signature
    mergeable: bool
    reason: str
    # For a mergeable model, the batch axes along which merging was proven.
    row_axes: RowAxes | None = None
    # The groups of input axes that must be equally long for the proof to hold at every size but 0.
    # If None, the proof is repeated for each combination of shapes that callers send.
    equal_sizes: list[list[tuple[str, int]]] | None = None
    # The largest magnitudes that may share a run, by input or by feature, if merging affects rounding or NaNs.
    largest: dict[str, list[float]] = {}
    # The most values in a row of all inputs together that may share a run, if longer rows round too differently.
    most_row_size: int | None = None
    # Whether the requests that may share a run also get the same answer on one thread as on several.
    threads_agree: bool = False
    # Of a mergeable model whose inputs have a free length: how it was proven paddable, and why it is or is not.
    padding: Padding | None = None
    padding_reason: str | None = None
    # The digest of an npz of inputs that the model is known to answer: for warm-up and proving a GPU.
    example: str | None = None
    cut_inputs: dict[str, Cut] = {}
    length_limits: list[LengthLimit] = []
    # The digest of the file to serve, if the model needs guards against requests that would crash onnxruntime.
    guarded: str | None = None
    output_sizes: dict[str, OutputSize] = {}
    # The main graph's node count, so that a server need not read the file for it. Older analyses lack it.
    node_count: int | None = None
    draws_random_numbers: bool
    # The outputs that float16 has rounded.
    float16_outputs: list[str] = []
    # Whether the cost of a run follows from the size of its inputs alone.
    steady_cost: bool
    warnings: list[str]

    @property
    def digests(self) -> set[str]:
        """The digests of the files that validation made, and can make again."""
        return {digest for digest in (self.example, self.guarded) if digest}
