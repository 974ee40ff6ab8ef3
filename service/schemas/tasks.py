"""How a version answers texts or images: what its files, its signature and its settings come to."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from service.core.errors import ServiceError
from service.core.tensors import Spec
from service.schemas.model_folder import TokenizerConfig
from service.schemas.preprocessing import ImageSteps

TaskName: TypeAlias = Literal["embed", "rerank", "classify", "classify_image"]
Activation: TypeAlias = Literal["softmax", "sigmoid", "none"]

TASK_SETTINGS = frozenset({"task", "pooling", "normalize"})


@dataclass(frozen=True)
class TextSteps:
    """How a text becomes the model's inputs."""

    inputs: tuple[Spec, ...]
    config: TokenizerConfig
    model_type: str | None
    # With the special tokens.
    most_tokens: int
    # If the inputs have a fixed length, shorter texts are padded to it.
    fixed_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    # RoBERTa and its relatives count positions from this id, and skip tokens that have it.
    position_pad_id: int | None = None


@dataclass(frozen=True)
class TaskPlan:
    name: TaskName | None = None
    # Why texts or images are refused. A version without a task always has one.
    problem: ServiceError | None = None
    warnings: tuple[str, ...] = ()
    # The model's output that the task reads.
    output: str = ""
    text: TextSteps | None = None
    # An image task's input, and how it is prepared.
    input: str = ""
    steps: ImageSteps | None = None
    # Empty if the output is pooled already.
    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    normalize: bool = False
    # How many values of an embedding are kept after all else.
    most_dimensions: int | None = None
    # Empty if the files name none.
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"

    @property
    def working(self) -> TaskName | None:
        return None if self.problem else self.name
