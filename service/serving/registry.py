"""Which version a ref means right now, and where it is loaded."""

import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from service.errors import Invalid, NotFound, ServiceError, listing, nearest, quote, suggest
from service.names import Ref, aliased_versions
from service.serving.batcher import Batcher


@dataclass
class Deployment:
    """One model as this process serves it. A change replaces it whole, between two requests."""

    name: str
    revision: int
    versions: Collection[int]
    aliases: Mapping[str, Mapping[int, float]]
    loaded: dict[int, Batcher] = field(default_factory=dict)
    # Why a version did not load, and when, by time.monotonic.
    failures: dict[int, tuple[ServiceError, float]] = field(default_factory=dict)
    # The model's setting, for requests that wait for a version to load.
    timeout_ms: float | None = None

    @property
    def aliased(self) -> set[int]:
        return aliased_versions(self.aliases)

    def weights(self, selector: int | str) -> Mapping[int, float]:
        return select(self.name, self.versions, self.aliases, selector)

    def draw(self, selector: int | str) -> int:
        """The version for one prediction."""
        weights = self.weights(selector)
        if len(weights) == 1:
            return next(iter(weights))
        return random.choices(list(weights), list(weights.values()))[0]


def select(
    name: str, versions: Collection[int], aliases: Mapping[str, Mapping[int, float]], selector: int | str
) -> Mapping[int, float]:
    """The versions that a number or an alias names, with their weights."""
    if isinstance(selector, str):
        if selector not in aliases:
            raise NotFound(
                "alias_not_found", f"{quote(name)} has no alias {quote(selector)}; {suggest(selector, aliases)}"
            )
        return aliases[selector]
    if selector not in versions:
        raise NotFound(
            "version_not_found",
            f"{quote(name)} has no version {selector}; use one of: {listing(sorted(versions, reverse=True))}",
        )
    return {selector: 1}


def heaviest(weights: Mapping[int, float]) -> int:
    """Of equals, the oldest: the one that a canary is tried against."""
    return max(sorted(weights), key=weights.__getitem__)


class Registry:
    def __init__(self) -> None:
        self._models: dict[str, Deployment] = {}

    def __iter__(self) -> Iterator[Deployment]:
        return iter(list(self._models.values()))

    def find(self, name: str) -> Deployment | None:
        return self._models.get(name)

    def get(self, ref: Ref) -> Deployment:
        deployment = self._models.get(ref.name)
        if deployment is None:
            raise self.no_such_model(ref.name)
        return deployment

    def put(self, deployment: Deployment) -> None:
        if deployment.versions:
            self._models[deployment.name] = deployment
        else:
            self._models.pop(deployment.name, None)

    def unload(self, name: str, number: int) -> bool:
        """False if the version was not loaded. Requests that hold its batcher are still answered."""
        deployment = self._models.get(name)
        return deployment is not None and deployment.loaded.pop(number, None) is not None

    def only_model(self) -> str:
        if len(self._models) == 1:
            return next(iter(self._models))
        if not self._models:
            raise NotFound("model_not_found", "the server has no model yet; upload one with `ortserve push`")
        raise Invalid("model_required", f"there are several models; set `model` to one of: {listing(self._models)}")

    def no_such_model(self, name: str) -> NotFound:
        match = nearest(name, self._models)
        remedy = f"did you mean {quote(match)}?" if match else "GET /models lists those that exist"
        return NotFound("model_not_found", f"there is no model {quote(name)}; {remedy}")
