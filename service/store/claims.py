"""Keeps collection and uploads apart in a bucket, which has no locks.

Each side first writes down the keys that it means to touch, and then reads the other side's notes, so that at least
one of them sees the other. The collector leaves claimed keys alone; a writer waits until a sweep of its keys is over.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Collection

from service.store.s3 import LONGEST_REQUEST_SECONDS, S3

FOLDER = "claims"
# How long the note of a killed process counts. Ages are by the store's clock alone.
CLAIM_SECONDS = 24 * 3600
SWEEP_SECONDS = 60
# Leaves a delete that has been sent ample time to arrive within its sweep.
_DELETING_SECONDS = SWEEP_SECONDS - 3 * LONGEST_REQUEST_SECONDS


def claim(s3: S3, keys: Collection[str]) -> str:
    """Once this returns, nobody deletes the keys until the note that it gives is deleted."""
    note = _write_note(s3, "write", keys)
    times = s3.times(FOLDER)
    listed = time.monotonic()
    for other, written in times.items():
        if other.endswith(".sweep"):
            # A second more, since times are given in whole seconds.
            ends = listed + SWEEP_SECONDS + 1 - (times.get(note, written) - written)
            while time.monotonic() < ends and not _read_note(s3, other).isdisjoint(keys):
                time.sleep(0.1)
    return note


def sweep(s3: S3, find_garbage: Callable[[], set[str]]) -> tuple[set[str], bool]:
    """The keys that were deleted, and whether that was all of the garbage."""
    deleted = set[str]()
    if not (doomed := find_garbage()):
        return deleted, True
    deadline = time.monotonic() + _DELETING_SECONDS
    note = _write_note(s3, "sweep", doomed)
    claimed = _claimed(s3, note)
    # Only now: a writer whose claim has gone has written its record before.
    doomed &= find_garbage()
    for key in sorted(doomed - claimed):
        if time.monotonic() > deadline:
            break
        s3.delete([key])
        deleted.add(key)
    # After a failure the note stays, since a delete may still be on its way.
    s3.delete([note])
    return deleted, deleted == doomed


def _claimed(s3: S3, own_note: str) -> set[str]:
    times = s3.times(FOLDER)
    claimed = set[str]()
    for note, written in times.items():
        is_sweep = note.endswith(".sweep")
        if times.get(own_note, written) - written > (SWEEP_SECONDS + 1 if is_sweep else CLAIM_SECONDS):
            with contextlib.suppress(OSError):
                s3.delete([note])
        elif not is_sweep:
            claimed |= _read_note(s3, note)
    return claimed


def _write_note(s3: S3, kind: str, keys: Collection[str]) -> str:
    note = f"{FOLDER}/{uuid.uuid4().hex}.{kind}"
    s3.replace(note, "\n".join(keys).encode())
    return note


def _read_note(s3: S3, note: str) -> set[str]:
    return set((s3.read(note) or b"").decode(errors="replace").split())
