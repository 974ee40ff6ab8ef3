"""The names of models, aliases, refs and devices."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from service.core.errors import Invalid, NotFound, quote

LIVE = "live"
# Names both versions of a running rollout, so that every release keeps them stored and loaded. No ref can spell it.
ROLLOUT = "_rollout"
# A model's two samples of real requests.
KeptKind: TypeAlias = Literal["recent", "disagreed"]
KEPT_KINDS: tuple[KeptKind, ...] = ("recent", "disagreed")
# Where a run or a comparison may take place.
DEVICE_PATTERN = r"cpu|gpu|reference|[a-z][a-z0-9_]{0,63}:[0-9]{1,4}"
DEVICE_CHOICES = "cpu, gpu, reference, or a card as `ortserve doctor` names it"

_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,127}")
_REF = re.compile(rf"({_MODEL_NAME.pattern})(?::(?:([0-9]{{1,18}})|({_ALIAS.pattern})))?")
_Weights = TypeVar("_Weights")


class Ref(NamedTuple):
    name: str
    selector: int | str


@lru_cache(maxsize=4096)
def parse_ref(text: str) -> Ref:
    match = _REF.fullmatch(text)
    if match is None:
        raise NotFound("model_not_found", f"{quote(text)} names no model; write NAME, NAME:VERSION or NAME:ALIAS")
    name, number, alias = match.groups()
    return Ref(name, int(number) if number else alias or LIVE)


def aliased_versions(aliases: Mapping[str, Mapping[int, float]]) -> set[int]:
    return {number for weights in aliases.values() for number in weights}


def without_rollout(aliases: Mapping[str, _Weights]) -> dict[str, _Weights]:
    """Returns the aliases that users see."""
    return {alias: weights for alias, weights in aliases.items() if alias != ROLLOUT}


def check_model_name(name: str) -> None:
    if not _MODEL_NAME.fullmatch(name):
        raise Invalid(
            "invalid_name",
            f"{quote(name)} is not a model name; use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit",
        )


def check_alias(alias: str) -> None:
    if not _ALIAS.fullmatch(alias):
        raise Invalid(
            "invalid_name",
            f"{quote(alias)} is not an alias; use up to 128 letters, digits, '.', '_' and '-', starting with a letter",
        )
