"""Turns the arguments of `ortserve serve` into named models."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from service.cli.model_files import hub
from service.cli.model_files.folder import (
    LocalFolder,
    choose_model,
    find_assets,
    models_in,
    no_model,
    read_folder,
    visible,
)
from service.core.assets import ModelFiles
from service.core.errors import Invalid, StartupError, quote
from service.core.names import check_model_name


def find_models(arguments: list[str], file: str | None = None) -> dict[str, ModelFiles]:
    if file is not None and len(arguments) != 1:
        raise StartupError("--file chooses a model in one folder or repository; name exactly one")
    found: dict[str, ModelFiles] = {}
    for argument in arguments:
        try:
            named = list(_expand(argument, file))
        except OSError as error:
            raise StartupError(f"{argument} cannot be read: {error.strerror}; check the path") from None
        for name, files in named:
            if not found.setdefault(name, files).model.samefile(files.model):
                raise StartupError(
                    f"{found[name].model} and {files.model} would both be named {name!r}; "
                    "name them as NAME=MODEL.onnx or NAME=FOLDER"
                )
    return found


def _expand(argument: str, file: str | None) -> Iterator[tuple[str, ModelFiles]]:
    name, source = _split(argument)
    if source.startswith(hub.SCHEME):
        repository = hub.parse_address(source)
        yield name or _name_from(repository.id.rpartition("/")[2], source), hub.download(repository, file)
    elif (path := Path(source)).is_dir():
        if name is None and file is None:
            yield from _all_models(path)
        else:
            yield name or _name_from(path.resolve().name, path), read_folder(LocalFolder(path), file)
    elif not path.is_file():
        raise StartupError(f"there is no file {path}; check the path")
    elif file is not None:
        raise StartupError(f"{path} is not a folder for --file to choose from; leave --file out")
    else:
        yield name or _name_from(path.stem, path), ModelFiles(path)


def _split(argument: str) -> tuple[str | None, str]:
    name, has_name, rest = argument.partition("=")
    is_named = has_name and "/" not in name and not Path(argument).exists()
    # An unset shell variable must not come to mean the working folder.
    if not (rest if is_named else argument):
        raise StartupError(f"{quote(argument)} has no path; write MODEL.onnx, NAME=MODEL.onnx or a folder")
    if not is_named:
        return None, argument
    try:
        check_model_name(name)
    except Invalid as error:
        raise StartupError(error.message) from None
    # Shells leave a ~ after = alone. Path.expanduser would raise for an unknown user.
    return name, os.path.expanduser(rest)  # noqa: PTH111


def _all_models(path: Path) -> Iterator[tuple[str, ModelFiles]]:
    """Each file under its own name, and each subfolder's model under the subfolder's."""
    folder = LocalFolder(path)
    models = [path / each for each in models_in(folder)]
    children = [LocalFolder(child) for child in visible(path) if child.is_dir()]
    children = [child for child in children if models_in(child) or "onnx/model.onnx" in child.files("onnx")]
    if not models and not children:
        raise no_model(folder)
    for model in models:
        # Among other models, only model.onnx and variants such as model_fp16.onnx are surely the tokenizer's.
        has_assets = len(models) == 1 or model.stem.lower().partition("_")[0] == "model"
        yield _name_from(model.stem, model), ModelFiles(model, find_assets(folder, model.name) if has_assets else {})
    for child in children:
        files = read_folder(folder, f"onnx/{choose_model(child)}") if child.root.name == "onnx" else read_folder(child)
        yield _name_from(child.root.name, child.root), files


def _name_from(text: str, path: Path | str) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip("._-").rstrip("-")[:128]
    if not name:
        raise StartupError(f"no model name can be made from {path}; name it as NAME={path}")
    return name
