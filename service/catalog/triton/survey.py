"""Reads a model's folder for its kind, its configuration and its versions. Every function here blocks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from service.catalog.triton import folders
from service.catalog.triton.configuration import (
    CONFIG_FILE,
    MODEL_FILE,
    PYTHON_FILE,
    Configuration,
    Interpreter,
)
from service.catalog.triton.limits import MOST_CONFIG_BYTES
from service.core.errors import Invalid, quote
from service.core.names import check_model_name
from service.models.ensemble.graph import Graph
from service.schemas.triton_config import TritonConfig


class Survey(NamedTuple):
    configuration: Configuration
    # The versions that its policy picks.
    numbers: list[int]
    # How it is served differently from what the folder says.
    notes: list[str]


@dataclass(frozen=True)
class Surveyor:
    root: Path
    _interpreter: Interpreter

    def survey(self, name: str) -> Survey:
        check_model_name(name)
        folder = self.root / name
        try:
            text = folders.read_small(folder, CONFIG_FILE) or b""
            if (python := _as_python(folder, text)) is not None:
                configuration = self.read(name, python)
            else:
                configuration = self.read(name, text) if text else Configuration()
            if configuration.kind == "ensemble":
                # Its own faults are raised here, before a load touches any of its steps.
                require_ports(configuration.triton_config)
                Graph(configuration.triton_config)
            notes = list(configuration.warnings)
            return Survey(configuration, folders.chosen_versions(folder, configuration, notes), notes)
        except OSError as error:
            raise unreadable(error) from None

    def read(self, name: str, source: bytes | Mapping[str, Any]) -> Configuration:
        """Interprets a config.pbtxt or a parsed configuration, with the label files of the model's folder."""
        text = source if isinstance(source, bytes) else json.dumps(source)
        return self._interpreter.read(name, text, partial(folders.read_small, self.root / name), is_in_repository=True)


def require_ports(triton_config: TritonConfig) -> None:
    """Without an ONNX file, only the configuration can say what a model takes and gives."""
    for role, ports in (("input", triton_config.listed_inputs), ("output", triton_config.listed_outputs)):
        for name, port in ports.items():
            for key in ("name", "data_type", "dims"):
                if key not in port:
                    raise Invalid("invalid_config", f"the {role} {quote(name)} has no `{key}`; add it in {CONFIG_FILE}")
    if not triton_config.listed_inputs and not triton_config.listed_outputs:
        remedy = ", or add them in `auto_complete_config`" if triton_config.kind == "python" else ""
        raise Invalid("invalid_config", f"the model has no input and no output; list them in {CONFIG_FILE}{remedy}")


def unreadable(error: OSError) -> Invalid:
    name = Path(error.filename or "").name
    return Invalid("invalid_model", f"{quote(name)} cannot be read ({error.strerror}); check it and its permissions")


def _as_python(folder: Path, text: bytes) -> dict[str, Any] | None:
    """Returns the configuration with its backend, if it names none and Triton would take the model for Python."""
    with_code = [folder / name for name in folders.subfolders(folder) if (folder / name / PYTHON_FILE).is_file()]
    if not with_code or len(text) > MOST_CONFIG_BYTES:
        return None
    # Imported late, so that a server without Triton's configurations never loads protobuf.
    from service.codecs.oip.config_text import parse_pbtxt

    config = parse_pbtxt(text).config
    file = MODEL_FILE if any((version / MODEL_FILE).exists() for version in with_code) else PYTHON_FILE
    if "backend" in config or "platform" in config or config.get("default_model_filename", file) != PYTHON_FILE:
        return None
    return config | {"backend": "python"}
