"""A store's keys as files in a folder that several processes may share."""

import contextlib
import errno
import os
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from service.core.errors import NO_ROOM, StartupError
from service.store import disk, layout
from service.store.staging import Staging, remove_abandoned

_FOLDERS = (layout.BLOBS, layout.MODELS, layout.VERDICTS, "staging")
_UPDATE_WAIT_SECONDS = 2
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Folder:
    def __init__(self, location: str) -> None:
        self._root = Path(location).expanduser().absolute()
        self._staging = self._root / "staging"
        self.location = str(self._root)
        try:
            self._open()
            self._require_conditional_writes()
        except OSError as error:
            raise StartupError(
                f"the store {self._root} cannot be used ({error.strerror}); "
                "name a writable folder, on a file system with hard links and locks, with --store"
            ) from None

    def _open(self) -> None:
        missing = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            disk.flush(folder.parent)
        marker = self._root / layout.MARKER
        if any((self._root / name).exists() for name in (*_FOLDERS, layout.ASSETS)) and not marker.exists():
            raise layout.foreign_files(self.location)
        if not marker.exists():
            disk.write(marker, layout.MARKER_CONTENT, self._root, replace=False)
        layout.require_format(marker.read_bytes(), self.location)
        for name in _FOLDERS:
            (self._root / name).mkdir(exist_ok=True)
        disk.flush(self._root)

    def _require_conditional_writes(self) -> None:
        probe = self._staging / f"{uuid.uuid4().hex}.draft"
        try:
            with disk.Lock(self._root / layout.MARKER, shared=True, wait=False):
                disk.write(probe, b"", self._staging, replace=False)
                probe.unlink()
        except OSError as error:
            # A folder that is read-only, full or being backed up still serves its models.
            if error.errno in (*_NO_HARD_LINKS, errno.ENOLCK):
                raise

    def ping(self) -> None:
        self.read(layout.JOURNAL)

    def read(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            self._require_present()
            return None

    def size(self, key: str) -> int | None:
        try:
            return (self._root / key).stat().st_size
        except FileNotFoundError:
            self._require_present()
            return None

    def keys(self, folder: str) -> list[str]:
        found: list[str] = []
        try:
            with os.scandir(self._root / folder) as listing:
                entries = [(f"{folder}/{entry.name}", entry.is_dir()) for entry in listing]
        except (FileNotFoundError, NotADirectoryError):
            self._require_present()
            return found
        for key, is_folder in entries:
            try:
                found += self.keys(key) if is_folder else [key]
            except OSError:
                found.append(f"{key}/")
        return found

    def times(self, folder: str) -> dict[str, float]:
        found = {}
        for key in self.keys(folder):
            with contextlib.suppress(FileNotFoundError):
                found[key] = (self._root / key).stat().st_mtime
        return found

    def _require_present(self) -> None:
        """Raises if the volume has gone, which would otherwise look like a store without models."""
        (self._root / layout.MODELS).stat()

    def create(self, key: str, content: bytes, needs: Collection[str] = ()) -> bool:
        path = self._root / key
        with self._shared_lock():
            for needed in needs:
                if self.size(needed) is None:
                    raise disk.missing(needed)
            path.parent.mkdir(exist_ok=True)
            disk.flush(path.parent.parent)
            return disk.write(path, content, self._staging, replace=False)

    def replace(self, key: str, content: bytes) -> None:
        with self._shared_lock():
            (self._root / key).parent.mkdir(parents=True, exist_ok=True)
            disk.write(self._root / key, content, self._staging, replace=True)

    def empty(self, key: str) -> None:
        try:
            self.replace(key, b"")
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            # Truncating needs no room. It is the last resort, since it also empties a backup made of hard links.
            with self._shared_lock():
                os.truncate(self._root / key, 0)

    def delete(self, key: str) -> None:
        with self._shared_lock():
            (self._root / key).unlink(missing_ok=True)

    def update(self, key: str, change: Callable[[bytes], bytes]) -> None:
        lock = self._root / f"{key}.lock"
        if not lock.exists():
            lock.touch()
        deadline = time.monotonic() + _UPDATE_WAIT_SECONDS
        with self._shared_lock():
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError), disk.Lock(lock, wait=False):
                    return self.replace(key, change(self.read(key) or b""))
                time.sleep(0.005)
            # The lock's holder is frozen. Starting afresh tells readers that they may have missed something.
            return self.replace(key, change(b""))

    def stage(self) -> Staging:
        with self._shared_lock():
            return Staging(self._staging)

    def hold(self, lasting: bool = True) -> "_Hold":
        return _Hold(self._root, self._shared_lock() if lasting else None)

    def sweep(self, find_garbage: Callable[[], set[str]]) -> bool:
        try:
            lock = disk.Lock(self._root / layout.MARKER, wait=False)
        except BlockingIOError:
            return False
        with lock:
            remove_abandoned(self._staging)
            for key in find_garbage():
                (self._root / key).unlink(missing_ok=True)
        return True

    def _shared_lock(self) -> disk.Lock:
        """Takes the shared lock. While anyone holds it, nothing is collected."""
        return disk.Lock(self._root / layout.MARKER, shared=True)


class _Hold:
    def __init__(self, root: Path, lock: disk.Lock | None) -> None:
        self.checks = disk.Checks()
        self._root = root
        self._lock = lock

    def fetch(self, key: str) -> Path | None:
        if self.checks.is_intact(self._root / key):
            return self._root / key
        # Raises if it is the volume that has gone.
        (self._root / layout.BLOBS).stat()
        return None

    def claim(self, keys: Collection[str]) -> None:
        """The lock covers every key."""

    def add(self, staging: Staging, keys: Collection[str]) -> None:
        moved: dict[str, Path] = {}
        for path in (self._root / key for key in keys):
            # The same bytes may be both a blob and an asset.
            staged = staging.copy(moved[path.name]) if path.name in moved else staging.folder / path.name
            # Keep an intact file. If replaced twice, it could get its old inode back and seem to have been written to.
            if staged.exists() and not disk.is_intact(path):
                if not path.parent.exists():
                    path.parent.mkdir(exist_ok=True)
                    disk.flush(self._root)
                disk.flush(staged)
                moved[path.name] = staged.replace(path)
        for folder in {self._root / layout.BLOBS, *(path.parent for path in moved.values())}:
            disk.flush(folder)

    def release(self, in_doubt: bool = False) -> None:
        if self._lock is not None:
            self._lock.release()
