"""Keeps collection and uploads apart in a bucket, which has no locks.

Each side first writes down the keys that it means to touch, and then reads the other side's notes, so that at least
one of them sees the other. The collector leaves claimed keys alone. A delete may arrive at any time after it was
decided, so a writer whose blob a sweep names also stores a spare copy, under a key that this sweep cannot name.
"""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable, Collection

from service.store import layout
from service.store.retries import Attempts
from service.store.s3 import S3

FOLDER = "claims"
# How long the claim of a killed writer counts, by the store's clock. The note of a sweep never expires.
CLAIM_SECONDS = 24 * 3600
# Garbage left after this long waits for the next sweep. Writers of the first release assume it ends in a minute.
_DELETING_SECONDS = 30


def claim(s3: S3, keys: Collection[str]) -> tuple[str, dict[str, str]]:
    """Claims keys against new sweeps. Returns the note, and a spare key for each that a running sweep may delete."""
    note = _write_note(s3, _new_note("write"), keys)
    earlier, spares = sweeps(s3), {}
    for key in keys:
        if threats := sorted(other for other, doomed in earlier.items() if key in doomed):
            # The name derives from those notes, so they cannot list it, and repeated uploads share it.
            spares[key] = f"{layout.spares(key)}/{hashlib.sha256(' '.join(threats).encode()).hexdigest()[:32]}"
    return note, spares


def sweeps(s3: S3) -> dict[str, set[str]]:
    """Returns, by note, the keys that each unfinished sweep may still delete, or delete a spare copy of."""
    notes = (note for note in s3.times(FOLDER) if note.endswith(".sweep"))
    return {note: set(map(layout.original_of, _read_note(s3, note))) for note in notes}


def sweep(s3: S3, find_garbage: Callable[[], set[str]]) -> tuple[set[str], bool]:
    """Deletes unclaimed garbage. Returns the deleted keys, and whether that was all of it."""
    deleted, sent = set[str](), dict[str, Attempts]()
    if not (doomed := find_garbage()):
        return deleted, True
    deadline, note = time.monotonic() + _DELETING_SECONDS, _new_note("sweep")
    try:
        _write_note(s3, note, doomed)
        claimed = _claimed(s3, note)
        # Look again after reading the claims: a writer that has dropped its claim has written its record by then.
        doomed &= find_garbage()
        for key in sorted(key for key in doomed if layout.original_of(key) not in claimed):
            if (seconds := deadline - time.monotonic()) < 0:
                break
            sent[key] = Attempts(seconds)
            s3.delete_one(key, sent[key])
            deleted.add(key)
    finally:
        if on_their_way := [key for key, attempts in sent.items() if attempts.may_still_arrive]:
            _write_note(s3, note, on_their_way)
        else:
            s3.delete([note])
    return deleted, deleted == doomed


def _claimed(s3: S3, own_note: str) -> set[str]:
    times = s3.times(FOLDER)
    claimed = set[str]()
    for note, written in times.items():
        if note.endswith(".sweep"):
            continue
        if times.get(own_note, written) - written > CLAIM_SECONDS:
            with contextlib.suppress(OSError):
                s3.delete([note])
        else:
            claimed |= _read_note(s3, note)
    return claimed


def _new_note(kind: str) -> str:
    return f"{FOLDER}/{uuid.uuid4().hex}.{kind}"


def _write_note(s3: S3, note: str, keys: Collection[str]) -> str:
    s3.replace(note, "\n".join(keys).encode())
    return note


def _read_note(s3: S3, note: str) -> set[str]:
    return set((s3.read(note) or b"").decode(errors="replace").split())
