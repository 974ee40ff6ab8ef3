"""Models as the API shows them. The docstrings and examples here appear in the OpenAPI schema."""

from collections.abc import Collection, Mapping
from typing import Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from service.core.errors import listing, quote
from service.core.names import without_rollout
from service.core.tensors import Shape, Signature, Spec
from service.schemas.analysis import Analysis
from service.schemas.comparison import Comparison, Diff
from service.schemas.rollouts import RolloutSummary
from service.schemas.tasks import TaskName, TaskPlan
from service.schemas.triton_config import Kind
from service.store.records import ModelRecord, RolloutRecord

_ONLY_FOR_ADMIN = "needs the admin key, since it may quote the version's samples"


class Port(TypedDict):
    """An input or output. A dimension is a number, a name or null; a null shape is an unknown rank."""

    name: str
    dtype: str
    shape: Shape | None
    optional: NotRequired[bool]


class AliasTarget(TypedDict, total=False):
    """One version, or several with weights."""

    version: int
    weights: dict[str, float]


class Batching(BaseModel):
    mergeable: bool = Field(description="Whether admission showed that requests can share a run.")
    paddable: bool = Field(description="Whether it showed that requests of different lengths can, too.")
    reason: str
    merging: bool = Field(description="Whether requests do share runs, given the `batching` setting.")


class StaleAliases(BaseModel):
    """This server could not load a change to the model, and answers as it did before."""

    aliases: dict[str, AliasTarget] = Field(description="As they are served.", examples=[{"live": {"version": 2}}])
    reason: str


class Step(BaseModel):
    """A step of an ensemble."""

    model: str
    version: int | None = Field(description="Null means the live one.")
    inputs: dict[str, str] = Field(description="The ensemble's tensor that feeds each input of the model.")
    outputs: dict[str, str] = Field(description="The ensemble's name for each output of the model.")


class ModelSummary(BaseModel):
    name: str = Field(examples=["iris"])
    kind: Kind = Field(examples=["onnx"])
    in_repository: bool = Field(description="Whether it comes from the Triton repository.", examples=[False])
    versions: list[int] = Field(examples=[[1, 2, 3]])
    aliases: dict[str, AliasTarget] = Field(examples=[{"live": {"version": 3}}])


class Description(ModelSummary):
    """One version of a model."""

    version: int = Field(examples=[3])
    sha256: str = Field(description="Of the uploaded model file. For another kind than onnx, it identifies the load.")
    size_bytes: int | None = Field(
        description="Of the model file and its external weights. Null for another kind than onnx, "
        "and if the store cannot tell.",
        examples=[518],
    )
    created: str = Field(examples=["2026-01-31T12:00:00.000Z"])
    parent: str | None = Field(examples=["iris:2"])
    edits: list[dict[str, Any]] = Field(description="Without the admin key, only each `op`.", examples=[[]])
    inputs: list[Port] = Field(examples=[[{"name": "X", "dtype": "float32", "shape": ["N", 4], "optional": False}]])
    outputs: list[Port] = Field(examples=[[{"name": "label", "dtype": "int64", "shape": ["N"]}]])
    steps: list[Step] = Field([], description="Only an ensemble has any.")
    task: TaskName | None = Field(description="What it does with `text` or `images`.", examples=[None])
    assets: dict[str, str] = Field(description="The SHA-256 of each file of its folder.", examples=[{}])
    unloaded: bool = Field(description="Whether the repository API has unloaded the model.", examples=[False])
    loaded: bool = Field(description="If false, `devices` is where it would be tried, and `placement` is empty.")
    devices: list[str] = Field(examples=[["cpu"]])
    placement: dict[str, int] = Field(description="Nodes by device.", examples=[{"cpu": 12}])
    fallback_reason: str | None
    stale: StaleAliases | None
    rollout: RolloutSummary | None
    batching: Batching
    settings: dict[str, Any] = Field(examples=[{"device": "auto", "max_batch_rows": 64}])
    warnings: list[str] = Field(examples=[[]])
    etag: str = Field(exclude=True)
    has_samples: bool = Field(exclude=True)

    def hide_private(self) -> None:
        """For all but an admin. An edit may contain weights, and what was found on samples may quote their values."""
        self.edits = [{"op": edit["op"]} for edit in self.edits]
        if self.has_samples:
            self.batching.reason = f"the reason {_ONLY_FOR_ADMIN}"
            self.warnings = [f"each warning {_ONLY_FOR_ADMIN}"] if self.warnings else []


class EditedVersion(Description):
    """The result of an edit."""

    version: int | None = Field(description="Null after a dry run.", examples=[3])  # type: ignore[assignment]
    diff: Diff
    comparison: Comparison


class Change(ModelSummary):
    """A model after a change to its aliases or versions."""

    warnings: list[str] = []
    etag: str = Field(exclude=True)


def summary_fields(record: ModelRecord, versions: Collection[int] | None = None) -> dict[str, Any]:
    return {
        "name": record.name,
        "kind": record.kind,
        "in_repository": record.repository is not None,
        "versions": sorted(record.versions if versions is None else versions),
        "aliases": alias_targets(record.aliases),
    }


def alias_targets(aliases: Mapping[str, Mapping[int, float]]) -> dict[str, AliasTarget]:
    return {alias: _target(weights) for alias, weights in without_rollout(aliases).items()}


def describe_rollout(rollout: RolloutRecord | None) -> RolloutSummary | None:
    if rollout is None:
        return None
    return RolloutSummary(**rollout.model_dump(include=set(RolloutSummary.model_fields)), step=rollout.share)


def describe_batching(analysis: Analysis, merging: bool) -> Batching:
    reason = "; ".join(filter(None, (analysis.reason, analysis.padding_reason)))
    return Batching(mergeable=analysis.mergeable, paddable=analysis.padding is not None, reason=reason, merging=merging)


def ports(signature: Signature) -> dict[str, list[Port]]:
    return {
        "inputs": [_port(spec) | {"optional": not spec.required} for spec in signature.inputs],
        "outputs": [_port(spec) | {"optional": True} if spec.nullable else _port(spec) for spec in signature.outputs],
    }


def breaking_changes(before: Signature, after: Signature, number: int) -> list[str]:
    """Lists what would break for callers of `before` if version `number`, with the signature `after`, answered."""
    found = []
    for role, old, new in (
        ("input", before.input_by_name, after.input_by_name),
        ("output", before.output_by_name, after.output_by_name),
    ):
        for name, spec in old.items():
            if name not in new:
                found.append(f"drops the {role} {quote(name)}")
            elif new[name].dtype != spec.dtype:
                found.append(f"retypes the {role} {quote(name)} from {spec.dtype} to {new[name].dtype}")
            elif _reshapes(spec.shape, new[name].shape, narrowing_counts=role == "input"):
                found.append(f"changes the shape of the {role} {quote(name)} to {list(new[name].shape or ())}")
    was_required = {spec.name for spec in before.required}
    found += [f"requires the input {quote(spec.name)}" for spec in after.required if spec.name not in was_required]
    return [f"version {number} {change}" for change in found]


def lost_task(before: TaskPlan, after: TaskPlan, number: int) -> list[str]:
    if before.working in (None, after.working):
        return []
    if after.problem is None:
        return [f"version {number} changes the task from {before.name} to {after.name}"]
    return [f"version {number} loses the task {before.name} ({after.problem.message.replace('; ', ': ')})"]


def lost_state(before: Mapping[str, str], after: Mapping[str, str], number: int) -> list[str]:
    if not (lost := [name for name in before if name not in after]):
        return []
    return [f"version {number} does not keep {listing(lost)} between turns; for new sequences to, PATCH its `state`"]


def _reshapes(old: Shape | None, new: Shape | None, narrowing_counts: bool) -> bool:
    if old is None or new is None:
        return False
    return len(old) != len(new) or any(
        isinstance(size, int) and size != was and (narrowing_counts or isinstance(was, int))
        for was, size in zip(old, new, strict=True)
    )


def _port(spec: Spec) -> Port:
    return {"name": spec.name, "dtype": spec.dtype, "shape": spec.shape}


def _target(weights: Mapping[int, float]) -> AliasTarget:
    if len(weights) == 1:
        return {"version": next(iter(weights))}
    return {"weights": {str(number): weight for number, weight in weights.items()}}
