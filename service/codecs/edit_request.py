"""Parses an edit request from a request body or a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from service.core.errors import Invalid, quote, suggest
from service.core.names import KEPT_KINDS, KeptKind
from service.schemas.edits import Edit, parse_edits

_FORM = 'write {"edits": [{"op": "optimize"}]}'
_SAMPLES = "send -F request=@edits.json -F samples=@inputs.npz, or give `ortserve edit` --samples"
_OPTIONS: dict[str, tuple[type, str]] = {
    "dry_run": (bool, "true or false"),
    "activate": (bool, "true or false"),
    "graph": (bool, "true or false"),
    "kept": (str, "recent or disagreed"),
    "save_as": (str, "a model's name in quotes, or null"),
}


@dataclass(frozen=True)
class EditRequest:
    edits: list[Edit]
    dry_run: bool = False
    activate: bool = False
    save_as: str | None = None
    graph: bool = False
    # An npz file that takes the place of the parent's samples.
    samples: Path | None = None
    # Or else which of the model's kept requests do.
    kept: KeptKind | None = None


def parse_edit_request(document: Any) -> EditRequest:
    if not isinstance(document, dict):
        raise Invalid("invalid_request", f"the request is not an object; {_FORM}")
    options = {key: value for key, value in document.items() if key != "edits"}
    for key, value in options.items():
        if key == "samples":
            raise Invalid("invalid_request", f"`samples` are a file of their own; {_SAMPLES}")
        if key not in _OPTIONS:
            remedy = f"edits go in a list, so {_FORM}" if "op" in options else suggest(key, ["edits", *_OPTIONS])
            raise Invalid("invalid_request", f"the request has no field {quote(key)}; {remedy}")
        is_valid = value in KEPT_KINDS if key == "kept" else isinstance(value, _OPTIONS[key][0])
        if value is not None and not is_valid:
            raise Invalid("invalid_request", f"`{key}` cannot be {quote(value)}; use {_OPTIONS[key][1]}")
    if not isinstance(document.get("edits"), list):
        raise Invalid("invalid_request", f"`edits` is missing, or is not a list; {_FORM}")
    given = {key: value for key, value in options.items() if value is not None}
    return EditRequest(parse_edits(document["edits"]), **given)
