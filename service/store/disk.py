"""Writes that survive a crash, locks that die with their process, and the check of a file against its name."""

import errno
import fcntl
import hashlib
import os
import uuid
import weakref
from collections.abc import Generator
from pathlib import Path


def flush(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: bytes, drafts: Path, *, replace: bool) -> bool:
    """Makes the file appear whole or not at all. Without `replace`, False if it exists already."""
    draft = drafts / f"{uuid.uuid4().hex}.draft"
    try:
        draft.write_bytes(content)
        flush(draft)
        if replace:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    except FileExistsError:
        # NFS sends a request again if its reply was lost, and then finds the link that it has just made.
        if not path.samefile(draft):
            return False
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)
    return True


def read_chunks(path: Path, size: int = 2**20) -> Generator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(size):
            yield chunk


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(blob: Path) -> bool:
    # Hash the whole file each time, since corruption changes neither its size nor its times.
    try:
        return digest_of(blob) == blob.name
    except FileNotFoundError:
        return False


class Checks:
    """Checks blobs against their digests, and remembers each one's stat so that a later write is noticed."""

    def __init__(self) -> None:
        self._statuses: dict[Path, os.stat_result] = {}

    def is_intact(self, blob: Path) -> bool:
        try:
            status = blob.stat()
        except FileNotFoundError:
            return False
        if is_whole := is_intact(blob):
            self._statuses[blob] = status
        return is_whole

    def note(self, blob: Path) -> Path:
        """Registers a file that was checked as it was written."""
        self._statuses[blob] = blob.stat()
        return blob

    def written(self) -> list[str]:
        """Returns the names of the blobs that may have been written to since their check."""
        return [blob.name for blob, status in list(self._statuses.items()) if _was_written(blob, status)]


def _was_written(blob: Path, before: os.stat_result) -> bool:
    try:
        now = blob.stat()
        # A write counts even if it left the same bytes, as copying over the file does.
        if os.path.samestat(now, before) and now.st_mtime_ns != before.st_mtime_ns:
            return True
        # Other changes need a new hash: a repeated upload replaces the file, and the cache touches it on each use.
        is_touched = (now.st_ino, now.st_size, now.st_ctime_ns) != (before.st_ino, before.st_size, before.st_ctime_ns)
        return is_touched and digest_of(blob) != blob.name
    except FileNotFoundError:
        return False


def missing(key: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{key} was collected before its record was written")


class Lock:
    """An advisory lock on a file, held until it is released or dropped. Without `wait`, BlockingIOError if taken."""

    def __init__(self, path: Path, *, shared: bool = False, wait: bool = True) -> None:
        # NFS grants an exclusive lock only on a file that is open for writing.
        descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR)
        self._close = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        self._close()

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
