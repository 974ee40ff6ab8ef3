"""Assets: the tokenizer and configuration files that a version has beside its model, by their paths in its folder."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from service.core.errors import Invalid, TooLarge, quote

MOST_ASSETS = 64
MOST_ASSET_BYTES = 64 * 2**20
# What the hub's libraries read, as glob patterns.
STANDARD_NAMES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
)

_LONGEST_PATH = 255
_PATH = re.compile(r"(?:\w[\w.-]*/){0,3}\w[\w.-]*", re.ASCII)


class ModelFiles(NamedTuple):
    """A local model. Its external weights lie beside it."""

    model: Path
    assets: Mapping[str, Path] = {}


def standard_assets(paths: Iterable[str], model_folder: str = "onnx") -> dict[str, str]:
    """Returns the path of each standard file by its name. It is at the top, or else beside the model."""
    named = [path for path in map(PurePosixPath, paths) if any(map(path.match, STANDARD_NAMES))]
    return {path.name: str(path) for folder in (model_folder, ".") for path in named if str(path.parent) == folder}


def check_path(path: str) -> None:
    if len(path) > _LONGEST_PATH or not _PATH.fullmatch(path):
        raise Invalid(
            "invalid_request",
            f"{quote(path)} is not an asset's path; give its path in the model's folder, such as "
            f"1_Pooling/config.json: up to {_LONGEST_PATH} letters, digits, '.', '_' and '-', at most 3 folders deep",
        )
    if path.lower().endswith(".onnx"):
        raise Invalid("invalid_request", f"{quote(path)} is a model, and not an asset; send one, as the part `model`")


def check_limits(count: int, size: int) -> None:
    if count > MOST_ASSETS or size > MOST_ASSET_BYTES:
        raise TooLarge(
            "body_too_large",
            f"a version may have {MOST_ASSETS} assets, of {MOST_ASSET_BYTES // 2**20} MB in all; "
            "send only the tokenizer and the configuration",
        )


def check_distinct(assets: Collection[str], weights: Iterable[str]) -> None:
    """Raises unless all the files fit in one folder, also on a file system that ignores case."""
    files = [(name, PurePosixPath(name.lower())) for name in (*assets, *weights)]
    for index, (name, path) in enumerate(files[: len(assets)]):
        for other_name, other in files[index + 1 :]:
            if path.is_relative_to(other) or other.is_relative_to(path):
                raise Invalid(
                    "invalid_request",
                    f"the asset {quote(name)} cannot be in one folder with {quote(other_name)}; leave it out",
                )
