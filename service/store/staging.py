"""A private folder for the files of one upload, until they are stored or dropped."""

import contextlib
import hashlib
import shutil
import uuid
from pathlib import Path

from service.store.disk import Lock, read_chunks

_COPY_BYTES = 2**22
_LOCK_FILE = "lock"


class StagedFile:
    """Written in order, and then named after its digest."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{uuid.uuid4().hex}.part"
        self._file = self._path.open("wb")
        self._digest = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._digest.update(chunk)

    def finish(self) -> Path:
        self._file.close()
        return self._path.replace(self._path.with_name(self._digest.hexdigest()))

    def abandon(self) -> None:
        # Closing the raw file skips the flush, which on a full disk would fail again.
        self._file.raw.close()


class Staging:
    """The folder is locked while in use, so that one left by a killed process can be recognized."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / uuid.uuid4().hex
        self.folder.mkdir()
        (self.folder / _LOCK_FILE).touch()
        self._lock = Lock(self.folder / _LOCK_FILE)
        self._files: list[StagedFile] = []

    def new_file(self) -> StagedFile:
        self._files.append(StagedFile(self.folder))
        return self._files[-1]

    def copy(self, source: Path) -> Path:
        staged = self.new_file()
        for chunk in read_chunks(source, _COPY_BYTES):
            staged.write(chunk)
        return staged.finish()

    def discard(self) -> None:
        for file in self._files:
            file.abandon()
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Deletes what killed processes left. The caller has the store to itself, so no draft is in use."""
    for entry in parent.iterdir():
        if entry.is_file():
            entry.unlink()
            continue
        # Taking the lock raises if the folder is in use. A process may have been killed before it made one.
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(FileNotFoundError):
                Lock(entry / _LOCK_FILE, wait=False).release()
            shutil.rmtree(entry, ignore_errors=True)
