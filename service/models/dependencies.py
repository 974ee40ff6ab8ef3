"""Which loaded versions answer a request together."""

import contextlib
from typing import TypeAlias

from service.core.errors import NotFound
from service.models.registry import Registry

_Version: TypeAlias = tuple[str, int]


def needed_with(registry: Registry, name: str) -> set[_Version]:
    """Returns the versions that some request needs as well as this model, such as the other steps of its ensembles."""
    called: dict[_Version, set[_Version]] = {}
    for state in registry:
        for number, servable in state.loaded.items():
            for ref in servable.depends_on:
                with contextlib.suppress(NotFound):
                    numbers = registry.get(ref).weights(ref.selector)
                    called.setdefault((state.name, number), set()).update((ref.name, each) for each in numbers)
    needed = set[_Version]()
    for caller in called:
        group = newest = {caller}
        while newest := {each for version in newest for each in called.get(version, ())} - group:
            group = group | newest
        if any(model == name for model, _ in group):
            needed |= group
    return needed
