"""Writes that survive a crash, and locks that die with their process."""

import fcntl
import os
import uuid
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


class Lock:
    """An advisory lock on a file, held until `release`. Without `wait`, BlockingIOError if taken."""

    def __init__(self, path: Path, *, shared: bool = False, wait: bool = True) -> None:
        # NFS grants an exclusive lock only on a file that is open for writing.
        self._descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR)
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        os.close(self._descriptor)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
