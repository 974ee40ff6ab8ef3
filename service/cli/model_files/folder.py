"""Finds the model and its assets in a folder with the hub's layout, whether that is on disk or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from service.cli.options import MODEL_SUFFIXES
from service.core import assets
from service.core.assets import ModelFiles
from service.core.errors import Invalid, StartupError, TooLarge, listing, quote

# Without one of these, a config.json is of no use here, and may be some other program's.
_PREPROCESSORS = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")


class Folder(Protocol):
    @property
    def address(self) -> str:
        """As the user wrote it."""

    def files(self, directory: str) -> list[str]:
        """The paths of the files directly in this directory, which is `.` for the top."""

    def fetch(self, path: str) -> Path: ...


@dataclass(frozen=True)
class LocalFolder:
    root: Path

    @property
    def address(self) -> str:
        return str(self.root)

    def files(self, directory: str) -> list[str]:
        return [str(PurePosixPath(directory, file.name)) for file in visible(self.root / directory) if file.is_file()]

    def fetch(self, path: str) -> Path:
        return self.root / path


def visible(folder: Path) -> list[Path]:
    # Hidden names include the ._model.onnx that macOS adds, and the ..data of a Kubernetes volume.
    return sorted(folder.glob("[!.]*"))


def read_folder(folder: Folder, file: str | None = None) -> ModelFiles:
    path = choose_model(folder, file)
    found = find_assets(folder, path)
    return ModelFiles(folder.fetch(path), found)


def models_in(folder: Folder, directory: str = ".") -> list[str]:
    return [path for path in folder.files(directory) if path.lower().endswith(MODEL_SUFFIXES)]


def choose_model(folder: Folder, file: str | None = None) -> str:
    """Returns the path of `file`, or else of model.onnx or the only model, at the top or in onnx/."""
    top, exported = models_in(folder), models_in(folder, "onnx")
    if file is not None:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or str(path) not in folder.files(str(path.parent)):
            choices = f"it has {listing(top + exported)}" if top or exported else "give a path inside it"
            raise StartupError(f"{folder.address} has no file {quote(file)}; {choices}")
        return str(path)
    if not (models := top or exported):
        raise no_model(folder)
    chosen = [path for path in models if PurePosixPath(path).stem.lower() == "model"] or models
    if len(chosen) > 1:
        raise StartupError(
            f"{folder.address} holds {len(models)} models, {listing(models)}; "
            "choose one with --file, or name the file itself"
        )
    return chosen[0]


def no_model(folder: Folder) -> StartupError:
    source = folder.address.removeprefix("hf://").partition("@")[0] if "://" in folder.address else folder.address
    return StartupError(
        f"{folder.address} holds no .onnx file, at its top or in onnx/; to export one from a transformers model, "
        "run `pip install 'optimum-onnx[onnxruntime]'` in a new virtual environment, "
        f"then `optimum-cli export onnx --model {source} exported`, and use that folder"
    )


def find_assets(folder: Folder, model: str) -> dict[str, Path]:
    """Fetches the assets of the model with this path."""
    beside = str(PurePosixPath(model).parent)
    paths = assets.standard_assets([*folder.files("."), *folder.files(beside)], beside)
    if paths.keys().isdisjoint(_PREPROCESSORS):
        return {}
    found = {name: folder.fetch(path) for name, path in paths.items()}
    try:
        for name in found:
            assets.check_path(name)
        assets.check_limits(len(found), _size(found))
        for directory in _module_folders(found.get("modules.json")):
            assets.check_path(path := f"{directory}/config.json")
            if path in folder.files(directory):
                found[path] = folder.fetch(path)
                assets.check_limits(len(found), _size(found))
    except (Invalid, TooLarge) as error:
        raise StartupError(f"the assets of {folder.address} cannot be used: {error.message}") from None
    return found


def _size(files: dict[str, Path]) -> int:
    return sum(file.stat().st_size for file in files.values())


def _module_folders(modules: Path | None) -> list[str]:
    """The folders of sentence-transformers' modules, such as 1_Pooling."""
    try:
        paths = [PurePosixPath(module["path"]) for module in json.loads(modules.read_bytes())] if modules else []
    except (ValueError, TypeError, KeyError, RecursionError):
        # Leave it to the server to say what is wrong with the file.
        return []
    return [str(path) for path in paths if path.parts]
