"""Puts downloaded files in place atomically, and replaces a different file only when asked to."""

import filecmp
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from service.cli.terminal import CliError
from service.core.errors import quote

_CHUNK_BYTES = 2**20


@contextmanager
def scratch_near(target: Path) -> Iterator[Path]:
    """A temporary folder on the target's file system, from which a move is atomic."""
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".ortserve-", dir=nearest) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise CliError(f"{target} cannot be written ({error.strerror}); choose another place with -o") from None


def write_chunks(path: Path, chunks: Iterable[bytes]) -> Path:
    with path.open("wb") as file:
        file.writelines(chunks)
    return path


def unpack(archive: Path, model: Path) -> dict[Path, Path]:
    """Unpacks beside the archive, and returns the files by destination. The model comes last."""
    files: dict[Path, Path] = {}
    try:
        with zipfile.ZipFile(archive) as opened:
            model_entry, *others = opened.infolist()
            targets = {model.parent / _confined(entry.filename): entry for entry in others}
            if model in targets:
                raise CliError(f"the model's weights are named {quote(model.name)} too; give it another name with -o")
            for index, (target, entry) in enumerate((targets | {model: model_entry}).items()):
                files[target] = archive.with_name(str(index))
                with opened.open(entry) as source, files[target].open("wb") as copy:
                    shutil.copyfileobj(source, copy, _CHUNK_BYTES)
    except (zipfile.BadZipFile, ValueError) as error:
        raise CliError(f"the download is damaged ({error}); try again") from None
    return files


def put_in_place(files: Mapping[Path, Path], overwrite: bool) -> None:
    """Moves each file to the path that is its key, after all of them are known to fit."""
    for target, file in files.items():
        if not target.exists():
            continue
        if not target.is_file():
            raise CliError(f"{target} exists and is not a file; choose another place with -o")
        if not overwrite and not filecmp.cmp(target, file, shallow=False):
            raise CliError(f"{target} exists with other content; choose another place with -o, or pass --force")
    for target, file in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _confined(name: str) -> str:
    # Read as a Windows path, which knows both separators and drive letters.
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not path.parts:
        raise CliError(f"the download holds {quote(name)}, which is outside its folder; check --url")
    return name
