"""Which key a client command sends."""

import re
from collections.abc import Mapping
from pathlib import Path

import typer

# The admin key comes first, since it also predicts.
_VARIABLES = ("ORTSERVE_ADMIN_KEY", "ORTSERVE_PREDICT_KEY")


def find_key(flag: str | None, environment: Mapping[str, str]) -> str | None:
    """The variables are the server's too, and may list several keys; any one of them will do."""
    if flag:
        return _checked(flag.strip(), "--key")
    for variable in _VARIABLES:
        if keys := environment.get(variable, "").strip():
            return _checked(keys.split(",")[0].strip(), variable)
        if path := environment.get(file_variable := f"{variable}_FILE", "").strip():
            return _checked(_first_in_file(Path(path), file_variable), file_variable)
    return None


def _first_in_file(path: Path, source: str) -> str:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise typer.BadParameter(f"the key file cannot be read: {error}", param_hint=source) from None
    keys = [key for line in lines if (key := line.strip()) and not key.startswith("#")]
    if not keys:
        raise typer.BadParameter("the key file is empty; write one key on each line", param_hint=source)
    return keys[0]


def _checked(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise typer.BadParameter("a key is printable ASCII without spaces", param_hint=source)
    return key
