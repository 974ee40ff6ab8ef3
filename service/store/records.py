"""The records of a store. Their fields are its format: see docs/store.md before changing one."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from service.names import aliased_versions
from service.settings import Overrides

FORMAT: Literal[1] = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Content(_Record):
    """A version's files, each by its SHA-256."""

    model: str
    # By the location that the uploaded model gives for each.
    weights: dict[str, str] = {}
    samples: str | None = None
    # What onnxruntime loads: `model` itself, or its binary form with digests for locations.
    runnable: str

    @property
    def digests(self) -> set[str]:
        return {self.model, self.runnable, *self.weights.values(), *filter(None, [self.samples])}


class VersionRecord(_Record):
    content: Content
    # One digest over all that was uploaded, by which a repeated upload is known.
    upload: str
    created: str
    parent: str | None = None
    edits: list[dict[str, Any]] = []
    settings: Overrides = {}
    warnings: list[str] = []


class ModelRecord(_Record):
    """All of one model's state. A deleted model keeps a record without versions, for its `last_version`."""

    format: Literal[1] = FORMAT
    name: str
    revision: int = 0
    last_version: int = 0
    versions: dict[int, VersionRecord] = {}
    # The weight of each version that an alias names.
    aliases: dict[str, dict[int, float]] = {}
    settings: Overrides = {}
    # What was last published from the command line.
    seed: Content | None = None

    @property
    def aliased(self) -> set[int]:
        return aliased_versions(self.aliases)
