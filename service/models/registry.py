"""Which version a ref means right now, and where it is loaded."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from service.core.errors import Invalid, NotFound, ServiceError, listing, nearest, quote, suggest
from service.core.names import Ref, aliased_versions, without_rollout
from service.core.remedies import for_repository
from service.core.tally import Tally
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.schemas.triton_config import TritonConfig
from service.store.records import ModelRecord

_PLAIN = TritonConfig()


class FailedRevision(NamedTuple):
    """Why a stored revision could not be loaded here, and when, by time.monotonic."""

    revision: int
    error: ServiceError
    when: float
    # The versions that keep answering although the store's aliases have moved.
    stale: set[int]


@dataclass
class ModelState:
    """All that this process knows of one model. A change replaces it whole, between two requests."""

    record: ModelRecord
    # The record's versions, plus those of a refused revision, which can still be requested by number.
    versions: Collection[int]
    # The model's setting, for requests that wait for a version to load.
    timeout_ms: float
    loaded: dict[int, Servable] = field(default_factory=dict)
    # Why a version did not load, and when, by time.monotonic.
    failures: dict[int, tuple[ServiceError, float]] = field(default_factory=dict)
    refusal: FailedRevision | None = None
    # This process's counts for the current step of `record.rollout`. None unless that is running.
    tally: Tally | None = None

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def aliases(self) -> Mapping[str, Mapping[int, float]]:
        return self.record.aliases

    @property
    def aliased(self) -> set[int]:
        return aliased_versions(self.aliases)

    def weights(self, selector: int | str) -> Mapping[int, float]:
        aliases = self.record.aliases
        return (type(selector) is str and aliases.get(selector)) or select(self.name, self.versions, aliases, selector)

    def triton_config(self, number: int) -> TritonConfig:
        return triton_config_of(self.record, number)


def triton_config_of(record: ModelRecord, number: int) -> TritonConfig:
    version = record.versions.get(number)
    triton_config = _PLAIN if version is None or version.face is None else version.face.triton_config
    return triton_config.in_repository if record.repository else triton_config


def select(
    name: str, versions: Collection[int], aliases: Mapping[str, Mapping[int, float]], selector: int | str
) -> Mapping[int, float]:
    """The versions that a number or an alias names, with their weights."""
    if isinstance(selector, str):
        if selector not in aliases:
            remedy = suggest(selector, without_rollout(aliases))
            raise NotFound("alias_not_found", f"{quote(name)} has no alias {quote(selector)}; {remedy}")
        return aliases[selector]
    if selector not in versions:
        raise NotFound(
            "version_not_found",
            f"{quote(name)} has no version {selector}; use one of: {listing(sorted(versions, reverse=True))}",
        )
    return {selector: 1}


def heaviest(weights: Mapping[int, float]) -> int:
    """Returns the version with the most weight. A tie goes to the oldest, which a canary is compared with."""
    return max(sorted(weights), key=weights.__getitem__)


class Registry:
    def __init__(self) -> None:
        self._models: dict[str, ModelState] = {}
        # They get each record that takes effect, even a deleted model's.
        self.observers: list[Callable[[ModelRecord], None]] = []

    def __iter__(self) -> Iterator[ModelState]:
        return iter(list(self._models.values()))

    def onnx_versions(self) -> list[tuple[str, int, OnnxServable]]:
        """The loaded versions that have sessions, with their names and numbers."""
        return [
            (name, number, servable)
            for name, state in self._models.items()
            for number, servable in state.loaded.items()
            if isinstance(servable, OnnxServable)
        ]

    def find(self, name: str) -> ModelState | None:
        return self._models.get(name)

    def record(self, name: str) -> ModelRecord | None:
        """Returns the record that is being served, or None for an unknown model."""
        return state.record if (state := self._models.get(name)) else None

    def get(self, ref: Ref) -> ModelState:
        state = self._models.get(ref.name)
        if state is None:
            raise self.no_such_model(ref.name)
        return state

    def put(self, state: ModelState) -> None:
        if state.versions:
            self._models[state.name] = state
        else:
            self._models.pop(state.name, None)
        for observe in self.observers:
            observe(state.record)

    def unload(self, name: str, number: int) -> bool:
        """Returns False if the version was not loaded. Requests that hold its servable are still answered."""
        state = self._models.get(name)
        return state is not None and state.loaded.pop(number, None) is not None

    def only_model(self) -> str:
        if len(self._models) == 1:
            return next(iter(self._models))
        if not self._models:
            raise NotFound("model_not_found", "the server has no model yet; upload one with `ortserve push`")
        raise Invalid("model_required", f"there are several models; set `model` to one of: {listing(self._models)}")

    def with_usable_remedy(self, name: str | None, error: ServiceError) -> ServiceError:
        """Returns the error with only such remedies as this model accepts."""
        state = self._models.get(name or "")
        return for_repository(error) if state and state.record.repository else error

    def no_such_model(self, name: str) -> NotFound:
        match = nearest(name, self._models)
        remedy = f"did you mean {quote(match)}?" if match else "GET /models lists those that exist"
        return NotFound("model_not_found", f"there is no model {quote(name)}; {remedy}")
