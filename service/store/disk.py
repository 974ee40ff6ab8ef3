"""Writes that survive a crash, locks that die with their process, and the check of a file against its name."""

import errno
import fcntl
import hashlib
import os
import uuid
import weakref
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
        return False
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)
    return True


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(blob: Path) -> bool:
    # Read whole each time: decay changes neither a file's size nor its times.
    try:
        return digest_of(blob) == blob.name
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
