"""The records of a store. Their fields are its format: see docs/store.md before changing one."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from service.core.names import LIVE, ROLLOUT, aliased_versions
from service.core.settings import Overrides
from service.schemas.rollouts import RolloutPlan, RolloutState
from service.schemas.triton_config import Kind, TritonConfig
from service.store import stored_settings

FORMAT: Literal[1] = 1
DIGEST_PATTERN = r"^[0-9a-f]{64}$"

_Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
_Form = TypeVar("_Form", bound=BaseModel)


def parsed(form: type[_Form], content: bytes | None) -> _Form | None:
    """Reads stored JSON. None if it is missing, damaged or of another form."""
    try:
        return form.model_validate_json(content or b"")
    except ValidationError:
        return None


class _Record(BaseModel):
    # A field that a later release adds survives a change made by this one, as in a rolling upgrade.
    model_config = ConfigDict(frozen=True, extra="allow")


class _WithSettings(_Record):
    # Only those that were set explicitly.
    settings: Overrides = {}

    @model_validator(mode="before")
    @classmethod
    def _join_settings(cls, fields: Any) -> Any:
        return stored_settings.joined(fields)

    @model_serializer(mode="wrap")
    def _split_settings(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return stored_settings.split(serialize(self))


class Content(_Record):
    """A version's files, each by its SHA-256.

    Only ONNX files are stored. For another kind, `model` and `runnable` are a digest that changes with its folder.
    """

    kind: Kind = Field("onnx", exclude_if=lambda kind: kind == "onnx")
    model: _Digest
    # By the location that the uploaded model gives for each.
    weights: dict[str, _Digest] = {}
    samples: _Digest | None = None
    # What onnxruntime loads: `model` itself, or a binary copy that names its weights files by digest.
    runnable: _Digest
    # The tokenizer and configuration, by path in the model's folder. If empty, it is left out, so that earlier
    # releases still recognize a repeated upload.
    assets: dict[str, _Digest] = Field({}, exclude_if=lambda assets: not assets)

    @property
    def digests(self) -> set[str]:
        """The files that onnxruntime needs, and the samples. Assets are stored apart from them."""
        if self.kind != "onnx":
            return set()
        return {self.model, self.runnable, *self.weights.values(), *filter(None, [self.samples])}


class TritonConfigRecord(_Record):
    """A Triton configuration, and the lines of its label files by output."""

    config: dict[str, Any]
    labels: dict[str, list[str]] = {}
    # The bytes, in hex, of each file that is not UTF-8. Its `labels` then have U+FFFD in their place.
    label_bytes: dict[str, str] = {}
    # The bytes, in hex, of each initial state's `data_file`, by the state's input.
    initial_data: dict[str, str] = {}

    @classmethod
    def of(cls, triton_config: TritonConfig) -> Self:
        config, labels = dict(triton_config.config), triton_config.labels
        files = {name: "\n".join(lines).encode(errors="surrogateescape") for name, lines in labels.items()}
        readable = {name: file.decode(errors="replace").split("\n") for name, file in files.items()}
        exact = {name: file.hex() for name, file in files.items() if readable[name] != list(labels[name])}
        initial = {name: file.hex() for name, file in triton_config.initial_data.items()}
        return cls(config=config, labels=readable, label_bytes=exact, initial_data=initial)

    @cached_property
    def triton_config(self) -> TritonConfig:
        exact = {name: bytes.fromhex(file).decode(errors="surrogateescape") for name, file in self.label_bytes.items()}
        labels = self.labels | {name: text.split("\n") for name, text in exact.items()}
        return TritonConfig(
            self.config, labels, {name: bytes.fromhex(file) for name, file in self.initial_data.items()}
        )


class VersionRecord(_WithSettings):
    content: Content
    # A digest of all the uploaded files, which identifies a repeated upload.
    upload: str
    created: str
    parent: str | None = None
    edits: list[dict[str, Any]] = []
    warnings: list[str] = []
    face: TritonConfigRecord | None = None
    # The digest of the live version's inputs, if this version answered them all at upload. It keeps no blob alive.
    answered_inputs: str | None = None


class Receipt(_Record):
    """Says that the request with an Idempotency-Key has made its change."""

    # A digest of the request, which tells it from another with the same key.
    request: str
    time: int
    # The newest version just after the request, and whether the request added it.
    version: int
    is_new: bool


class RolloutRecord(_Record, RolloutPlan):
    """A model's latest rollout. Its `version` is the candidate."""

    # The revision that started it.
    id: int
    # The version that was live then.
    baseline: int
    # By time.time.
    started: float = 0
    state: RolloutState = "running"
    # The position in `steps`, and when that step began or the rollout ended, by time.time.
    index: int = 0
    since: float
    # Why it ended.
    reason: str = ""

    @property
    def share(self) -> float:
        return self.steps[self.index]

    @property
    def is_at_last_step(self) -> bool:
        return self.index == len(self.steps) - 1

    @property
    def shadow(self) -> int | None:
        """The version that has no callers at this step, and answers copies of the other's requests."""
        return {0.0: self.version, 1.0: self.baseline}.get(self.share)

    @property
    def weights(self) -> dict[int, float]:
        """What `live` names at this step."""
        shares = {self.baseline: round(1 - self.share, 12), self.version: self.share}
        return {number: share for number, share in sorted(shares.items()) if share}


class ModelRecord(_WithSettings):
    """All of one model's state. A deleted model keeps a record without versions, for its `last_version`."""

    format: Literal[1] = FORMAT
    name: str
    revision: int = 0
    last_version: int = 0
    versions: dict[int, VersionRecord] = {}
    # The weight of each version that an alias names.
    aliases: dict[str, dict[int, float]] = {}
    # The start-up file that was published last.
    seed: Content | None = None
    # Earlier start-up files, the newest first. They keep no blobs alive.
    past_seeds: list[Content] = []
    unloaded: bool = False
    # For the copy of a Triton model: the repository's path, how it is served differently, and why it is left out.
    repository: str | None = None
    warnings: list[str] = []
    problem: str | None = None
    # The servers whose own folder lacked the model or had it broken, each with the reason. Others serve the copy.
    left_out_by: dict[str, str] = {}
    # Whether a load has named the model since it was last unloaded. If so, no ensemble's unload takes it along.
    is_requested: bool = Field(False, exclude_if=lambda is_requested: not is_requested)
    # Set for good once the copy has been of another kind than ONNX. See `layout.model_folder`.
    is_apart: bool = Field(False, exclude_if=lambda is_apart: not is_apart)
    # By a digest of the key.
    receipts: dict[str, Receipt] = {}
    rollout: RolloutRecord | None = Field(None, exclude_if=lambda rollout: rollout is None)

    @property
    def kind(self) -> Kind:
        return next((version.content.kind for version in self.versions.values()), "onnx")

    @property
    def running_rollout(self) -> RolloutRecord | None:
        """The rollout, unless it has ended or been overruled, perhaps by a release that knows no rollouts."""
        rollout = self.rollout
        if rollout is None or rollout.state != "running" or self.unloaded or ROLLOUT not in self.aliases:
            return None
        return rollout if self.aliases[LIVE] == rollout.weights else None

    @property
    def aliased(self) -> set[int]:
        return aliased_versions(self.aliases)

    @property
    def contents(self) -> list[Content]:
        return [version.content for version in self.versions.values()]

    def emptied(self) -> "ModelRecord":
        """The record of the model once it is deleted."""
        kept = ("name", "revision", "last_version", "repository", "is_apart")
        return ModelRecord(**{key: getattr(self, key) for key in kept})

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.versions and LIVE not in self.aliases:
            raise ValueError("there is no live version")
        if not self.aliased <= self.versions.keys() or not all(any(each.values()) for each in self.aliases.values()):
            raise ValueError("an alias names no version")
        if self.rollout is not None and not 0 <= self.rollout.index < len(self.rollout.steps):
            raise ValueError("the rollout is at no step")
        if any(content.kind != self.kind for content in self.contents):
            raise ValueError("the versions are of several kinds")
        if max(self.versions, default=0) > self.last_version:
            raise ValueError("a version's number would be used again")
        return self
