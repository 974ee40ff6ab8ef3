"""Stores settings so that replicas of different releases can share a record.

The first release uses whatever is in a record's `settings` without checking it. So that field gets only what the first
release understands. The rest goes in `later_settings`, from which each release takes what it understands itself.
"""

from typing import Any

from service.core.errors import Invalid
from service.core.settings import Overrides, parse_overrides

_LATER = "later_settings"
# The first release's settings, with the words that each takes. This table never changes.
_FIRST_RELEASE = {
    "device": ("auto", "cpu", "gpu"),
    "gpus": ("all",),
    "gpu_memory_mb": (),
    "gpu_path": ("plain", "bound", "graphs"),
    "sessions": ("auto",),
    "threads": ("auto",),
    "batching": ("auto", "off", "force"),
    "max_batch_rows": (),
    "max_wait_ms": (),
    "max_queue_rows": (),
    "timeout_ms": (),
    "keep_versions": ("all",),
    "precision": ("exact", "tf32"),
    "state": (),
}


def split(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's fields as they are stored."""
    first = {key: value for key, value in fields["settings"].items() if _is_of_first_release(key, value)}
    later = {key: value for key, value in (fields.get(_LATER, {}) | fields["settings"]).items() if key not in first}
    return _with(fields, first, later)


def joined(fields: Any) -> Any:
    """Undoes `split`. What only a later release understands stays apart, and so is kept but not used."""
    if not isinstance(fields, dict) or _LATER not in fields:
        return fields
    first, later = fields.get("settings", {}), fields[_LATER]
    if not (isinstance(first, dict) and isinstance(later, dict)):
        raise ValueError("the settings are not objects")
    # A key is in both only if the first release has set it since.
    later = {key: value for key, value in later.items() if key not in first}
    known = {key: value for key, value in later.items() if _is_known(key, value)}
    return _with(fields, first | known, {key: value for key, value in later.items() if key not in known})


def _with(fields: dict[str, Any], settings: Overrides, later: Overrides) -> dict[str, Any]:
    others = {name: value for name, value in fields.items() if name != _LATER}
    return others | {"settings": settings} | ({_LATER: later} if later else {})


def _is_of_first_release(key: str, value: object) -> bool:
    return key in _FIRST_RELEASE and (not isinstance(value, str) or value in _FIRST_RELEASE[key])


def _is_known(key: str, value: object) -> bool:
    try:
        parse_overrides({key: value})
    except Invalid:
        return False
    return True
