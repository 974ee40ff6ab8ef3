"""The request that starts a rollout, and its status. The docstrings here appear in the OpenAPI schema."""

from itertools import pairwise
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_validator

from service.core.settings import Number
from service.core.tally import ShadowComparison

MOST_STEPS = 32

RolloutState: TypeAlias = Literal["running", "promoted", "rolled_back", "cancelled"]
_Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), Number]


class RolloutPlan(BaseModel):
    version: Annotated[int, Field(ge=1, description="The candidate.", examples=[3]), Number]
    steps: list[_Share] = Field(
        [0.0, 0.1, 0.5, 1.0],
        min_length=1,
        max_length=MOST_STEPS,
        description="The candidate's shares of `live`, rising. At 0 it is a shadow; `[0]` stays one until cancelled.",
    )
    step_requests: Annotated[int, Field(ge=1, le=10**9, description="That the candidate gets in a step."), Number] = 200
    step_s: Annotated[float, Field(ge=0, le=30 * 86400, description="The least time of a step."), Number] = 60
    max_error_rate: _Share = Field(0.01, description="The share of requests that only the candidate may fail.")
    max_slowdown: Annotated[float, Field(ge=1, le=10**6, description="As a multiple of live's latency."), Number] = 2
    max_disagreement: _Share | None = Field(
        None, description="The share of shadowed requests with any output past the tolerance. Null only reports it."
    )


class RolloutRequest(RolloutPlan):
    """Takes a version through the steps to `live`, or back."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if any(share >= following for share, following in pairwise(self.steps)):
            raise ValueError("each of `steps` must be greater than the one before, as in [0, 0.1, 0.5, 1]")
        if self.max_disagreement is not None and self.steps[0] != 0:
            raise ValueError("`max_disagreement` is judged in the shadow; begin `steps` with 0")
        return self


class RolloutSummary(BaseModel):
    """A model's latest rollout."""

    version: int = Field(description="The candidate.", examples=[3])
    baseline: int = Field(description="The version that was live at the start.", examples=[2])
    state: RolloutState
    step: float = Field(description="The candidate's share of `live` at the current or final step.", examples=[0.1])
    reason: str = Field(description="Why it ended. In the status of a running one, what it waits for.")


class StepFigures(BaseModel):
    requests: int
    errors: int
    median_ms: float | None
    p90_ms: float | None


class RolloutStatus(RolloutPlan, RolloutSummary):
    """A model's latest rollout, with the counts of all workers and replicas."""

    id: int = Field(description="Higher for each later rollout of the model.")
    holding: bool = Field(description="Whether it has passed a last step below 1, and stays there.")
    figures: dict[Literal["candidate", "baseline"], StepFigures] = Field(description="Of the current or final step.")
    comparison: ShadowComparison = Field(description="Of all requests that both versions answered.")
    warnings: list[str]
