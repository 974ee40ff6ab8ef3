"""Remembers which model files were running when a worker died, across restarts on this host.

A worker keeps a file of notes locked while it lives. Python's fault handler writes its stacks there on a crash, and the
next worker to start turns the notes of the dead into incidents.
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
from pathlib import Path
from typing import NamedTuple

from service import logs

_STRIKES = 3
_MINUTES_KEPT = 30
# The name of a function through which all calls into one model go, and which stacks therefore show.
FRAME_PREFIX = "model_"
_FRAME = re.compile(rf"\b{FRAME_PREFIX}([0-9a-f]{{64}})\b")
_CRASH = "Fatal Python error"


class _Incident(NamedTuple):
    cause: str
    suspects: list[str]


class Incidents:
    """Raises OSError if there is no folder for them."""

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
        # Locked before it has the name that others look for.
        draft = self.folder / uuid.uuid4().hex
        self._notes = draft.open("ab", buffering=0)
        fcntl.flock(self._notes, fcntl.LOCK_EX)
        self._path = draft.rename(draft.with_suffix(".notes"))
        self._growing: list[str] = []
        faulthandler.enable(self._notes)

    def note_growing(self, digests: list[str]) -> None:
        """A kill leaves no trace of its sender. It counts only against runs that were taking much memory."""
        if digests != self._growing:
            self._growing = digests
            with contextlib.suppress(OSError):
                self._notes.truncate(0)
                self._notes.write(" ".join(FRAME_PREFIX + digest for digest in digests).encode())

    def record(self, cause: str, suspects: Iterable[str]) -> None:
        if digests := sorted(set(suspects)):
            with contextlib.suppress(OSError):
                (self.folder / f"{uuid.uuid4().hex}.json").write_text(json.dumps(_Incident(cause, digests)))

    def disabled(self) -> dict[str, str]:
        """The reason, by digest. A model that only ever ran beside another is not blamed for it."""
        incidents, reasons = self._recent(), {}
        for digest in {digest for incident in incidents for digest in incident.suspects}:
            own = [incident for incident in incidents if digest in incident.suspects]
            in_all = set(own[0].suspects).intersection(*(incident.suspects for incident in own))
            if len(own) >= _STRIKES and in_all == {digest}:
                causes = ", ".join(sorted({incident.cause for incident in own}))
                reasons[digest] = (
                    f"it is disabled, since it ended its worker {len(own)} times in {_MINUTES_KEPT} minutes "
                    f"({causes}); use another version, or wait until those are over"
                )
        return reasons

    def close(self) -> None:
        faulthandler.disable()
        with contextlib.suppress(OSError):
            self._path.unlink()
            self.folder.rmdir()

    def _recent(self) -> list[_Incident]:
        found = []
        for file in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if time.time() - file.stat().st_mtime > _MINUTES_KEPT * 60:
                    file.unlink()
                else:
                    found.append(_Incident(*json.loads(file.read_bytes())))
        return found

    def _examine(self, notes: Path) -> None:
        with contextlib.suppress(BlockingIOError, FileNotFoundError), notes.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            notes.unlink()
            growing, crashed, stacks = file.read().decode(errors="replace").partition(_CRASH)
            if not crashed:
                self.record("killed while taking memory", _FRAME.findall(growing))
                return
            logs.error("a worker crashed earlier", stacks=crashed + stacks[:8000])
            # A crash on one of onnxruntime's own threads has no current thread, and any run may be the cause.
            current = stacks.partition("Current thread")[2].partition("\n\n")[0]
            self.record("a crash", _FRAME.findall(current or stacks))
