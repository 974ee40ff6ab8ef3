"""Finds files in a Triton repository, which it never writes to. Every function here blocks."""

import hashlib
import os
import re
import secrets
from pathlib import Path, PurePosixPath

from service.catalog.triton.configuration import MODEL_FILE, Configuration
from service.catalog.triton.limits import MOST_FILE_BYTES
from service.core.errors import Invalid, listing, quote

_VERSION = re.compile(r"[1-9][0-9]{0,17}")
# Folders that Triton itself keeps beside the versions.
_OTHER_FOLDERS = frozenset({"configs", "initial_state", "warmup"})
_MOST_FINGERPRINTED_FILES = 200_000


def subfolders(folder: Path) -> list[str]:
    # Hidden names include .git, and the ..data of a Kubernetes volume.
    return sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith(".") and entry.is_dir())


def read_small(folder: Path, name: str) -> bytes | None:
    """Returns a configuration or label file, cut just past the size limit, or None if it does not exist."""
    path = inside(folder, name)
    # A broken link must not be mistaken for a model without a configuration.
    if not path.is_symlink() and not path.exists():
        return None
    if not path.is_file():
        raise Invalid("invalid_config", f"{quote(name)} is not a file, or links to none; replace it")
    with path.open("rb") as file:
        return file.read(MOST_FILE_BYTES + 1)


def chosen_versions(folder: Path, configuration: Configuration, warnings: list[str]) -> list[int]:
    policy = configuration.triton_config.config.get("version_policy", {})
    names = [name for name in subfolders(folder) if name not in _OTHER_FOLDERS]
    present = sorted(int(name) for name in names if _VERSION.fullmatch(name))
    others = [name for name in names if not _VERSION.fullmatch(name)]
    # A Python model keeps its packages and data beside its versions.
    if others := [name for name in others if configuration.kind != "python" or name.isdecimal()]:
        warnings.append(f"the folders {listing(others)} are ignored; a version is a number from 1, without leading 0")
    if not present and configuration.kind == "ensemble":
        # An ensemble's version is an empty folder, which git and object stores drop.
        present = [number for number in policy.get("specific", {}).get("versions", ()) if number > 0] or [1]
    if not present:
        raise Invalid("invalid_model", f"the folder holds no version; put the model in 1/{configuration.model_file}")
    chosen = present
    if "specific" in policy:
        wanted = set(policy["specific"].get("versions", ()))
        chosen = sorted(wanted.intersection(present))
        if absent := sorted(wanted.difference(present)):
            warnings.append(f"`version_policy` names the versions {listing(absent)}, which have no folder")
    elif "all" not in policy:
        chosen = present[-policy.get("latest", {}).get("num_versions", 1) :]
    if not chosen:
        raise Invalid("invalid_config", f"`version_policy` picks no version; name one of {listing(present)}")
    return chosen


def model_file(version: Path, name: str) -> Path:
    path = inside(version, name)
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        there = sorted(entry.name for entry in (path if path.is_dir() else version).iterdir())
        raise Invalid(
            "invalid_model",
            f"there is no file {quote(str(file.relative_to(version.parent)))} (found: {listing(there)}); "
            "ONNX and Python are served, and `default_model_filename` names a file that is called otherwise",
        )
    return file


def require_code(version: Path, name: str) -> None:
    if not inside(version, name).is_file():
        raise Invalid(
            "invalid_model",
            f"there is no file {quote(f'{version.name}/{name}')}; add it, or name the code in `default_model_filename`",
        )


def fingerprint(folder: Path, number: int) -> str:
    """A digest that changes whenever a file of this version does, or one beside the versions. It opens no file."""
    digest, room = hashlib.sha256(), _MOST_FINGERPRINTED_FILES
    for parent, names, files in os.walk(folder, followlinks=True):
        other_versions = set(filter(_VERSION.fullmatch, names)) - {str(number)} if parent == str(folder) else set()
        names[:] = sorted(set(names) - other_versions - {"__pycache__", ".git"})
        if (room := room - len(names) - len(files)) < 0:
            return secrets.token_hex(32)
        for path in (Path(parent, name) for name in sorted(files)):
            if path.exists():
                status = path.stat()
                digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise Invalid("invalid_config", f"the file {quote(name)} is outside the model's folder; name one inside it")
    return folder / path
