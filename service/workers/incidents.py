"""Remembers which model files were running when a worker died, across restarts on this host.

A worker keeps a file of notes locked while it lives. Python's fault handler writes its stacks there on a crash, and the
next worker to start turns each unlocked file into an incident.
"""

import contextlib
import faulthandler
import fcntl
import hashlib
import json
import os
import re
import stat
import tempfile
import time
import uuid
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from service.core import logs

_MINUTES_KEPT = 30
# All calls into a model go through a function named with this prefix and its digest, so that stacks name the model.
FRAME_PREFIX = "model_"
_FRAME = re.compile(rf"\b{FRAME_PREFIX}([0-9a-f]{{64}})\b")
_CRASH = "Fatal Python error"


class Proof(Enum):
    """Evidence that a file can work. The value is how many incidents in a row, without it, disable the file."""

    LOADED = 3
    # Higher, since a few bad requests in a row say little about the file.
    ANSWERED = 10


class Standing(NamedTuple):
    # The reason why each disabled file is disabled, by digest.
    disabled: dict[str, str]
    # The files that have yet to answer since their last incident.
    suspects: set[str]


class _Incident(NamedTuple):
    cause: str
    suspects: list[str]
    # When the worker started, by time.time.
    started: float


class Incidents:
    """The incidents of one store's workers. Creating it raises OSError if its folder cannot be used."""

    def __init__(self, store: str) -> None:
        where = store if "://" in store else Path(store).expanduser().absolute()
        key = hashlib.sha256(os.fsencode(f"{os.getuid()} {where}")).hexdigest()[:16]
        self.folder = Path(tempfile.gettempdir(), f"ortserve-incidents-{key}")
        self.folder.mkdir(0o700, exist_ok=True)
        found = self.folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(f"{self.folder} is not a folder of this user's")
        for notes in self.folder.glob("*.notes"):
            self._examine(notes)
        self._started = time.time()
        # Lock the file before renaming it, or another worker could take it for a dead worker's notes.
        draft = self.folder / f"{uuid.uuid4().hex}-{int(self._started * 1e6)}"
        self._notes = draft.open("ab", buffering=0)
        fcntl.flock(self._notes, fcntl.LOCK_EX)
        self._path = draft.rename(draft.with_suffix(".notes"))
        self._growing: list[str] = []

    def catch_crashes(self) -> None:
        faulthandler.enable(self._notes)

    def note_growing(self, digests: list[str]) -> None:
        """Notes the models whose runs are taking much memory. Only they are blamed if the worker is killed."""
        if digests != self._growing:
            self._growing = digests
            # The watching thread may get here after `close`.
            with contextlib.suppress(OSError, ValueError):
                self._notes.truncate(0)
                self._notes.write(" ".join(FRAME_PREFIX + digest for digest in digests).encode())

    def record(self, cause: str, suspects: Iterable[str], started: float | None = None) -> None:
        """Records an incident. Pass `started` if it ended another worker than this one."""
        if digests := sorted(set(suspects)):
            incident = _Incident(cause, digests, self._started if started is None else started)
            with contextlib.suppress(OSError):
                (self.folder / f"{uuid.uuid4().hex}.json").write_text(json.dumps(incident))

    def acquit(self, digest: str, proof: Proof) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f"{digest}.{proof.name.lower()}").touch()

    def standing(self) -> Standing:
        incidents, standing = self._recent(), Standing({}, set())
        for digest in {digest for _, incident in incidents for digest in incident.suspects}:
            for proof in Proof:
                since = self._time_of(digest, proof)
                own = _in_a_row([each for each in incidents if digest in each[1].suspects], since)
                if own:
                    standing.suspects.add(digest)
                # A model that only ever ran beside another is not blamed for it.
                if len(own) >= proof.value and set.intersection(*(set(each.suspects) for each in own)) == {digest}:
                    causes = ", ".join(sorted({incident.cause for incident in own}))
                    standing.disabled[digest] = (
                        f"it is disabled, since it ended its worker {len(own)} times in {_MINUTES_KEPT} minutes "
                        f"({causes}) and never {proof.name.lower()} in between; "
                        "use another version, or wait until those minutes are over"
                    )
        return standing

    def cause_since(self, digest: str, but_not: str, since: float) -> str | None:
        """Returns the cause of an incident since that time which counts against the one file and not the other."""
        recent = (each for when, each in self._recent() if when >= since)
        return next((each.cause for each in recent if digest in each.suspects and but_not not in each.suspects), None)

    def close(self) -> None:
        faulthandler.disable()
        self._notes.close()
        with contextlib.suppress(OSError):
            self._path.unlink()
            self.folder.rmdir()

    def _recent(self) -> list[tuple[float, _Incident]]:
        """Returns the recent incidents with their times, and deletes the expired files."""
        found = []
        for file in self.folder.glob("*.*"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if file.suffix == ".notes":
                    continue
                if time.time() - (when := file.stat().st_mtime) > _MINUTES_KEPT * 60:
                    file.unlink()
                elif file.suffix == ".json":
                    found.append((when, _Incident(*json.loads(file.read_bytes()))))
        return found

    def _time_of(self, digest: str, proof: Proof) -> float:
        try:
            return (self.folder / f"{digest}.{proof.name.lower()}").stat().st_mtime
        except OSError:
            return 0

    def _examine(self, notes: Path) -> None:
        with contextlib.suppress(BlockingIOError, FileNotFoundError), notes.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            notes.unlink()
            started = int(notes.stem.partition("-")[2] or 0) / 1e6
            growing, crashed, stacks = file.read().decode(errors="replace").partition(_CRASH)
            if not crashed:
                self.record("killed while taking memory", _FRAME.findall(growing), started)
                return
            logs.error("a worker crashed earlier", stacks=crashed + stacks[:8000])
            # A crash on one of onnxruntime's own threads has no current thread, and any run may be the cause.
            current = stacks.partition("Current thread")[2].partition("\n\n")[0]
            self.record("a crash", _FRAME.findall(current or stacks), started)


def _in_a_row(incidents: list[tuple[float, _Incident]], since: float) -> list[_Incident]:
    """Returns the incidents after `since`. Workers that overlapped count once, since one burst can end them all."""
    row, last = [], 0.0
    for when, incident in sorted(incidents):
        if when > since and incident.started >= last:
            row.append(incident)
            last = when
    return row
