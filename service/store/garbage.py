"""Deletes what no record needs. It blocks, and serves one caller at a time."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from service.core.errors import Unavailable
from service.store import layout, needs, replies, reports
from service.store.backend import Backend
from service.store.ledger import Ledger
from service.store.reserve import retry_with_room

_VERDICT = re.compile(rf"{layout.VERDICTS}/[^/]+\.json")
_READS_AT_ONCE = 8

_Revision = tuple[str, int]


class Garbage:
    def __init__(self, backend: Backend, ledger: Ledger) -> None:
        self._backend = backend
        self._ledger = ledger
        # What each revision and each analysis needs, so that only new ones are read.
        self._of_records: dict[_Revision, set[str]] = {}
        self._of_analyses: dict[str, set[str]] = {}

    def collect(self) -> bool:
        """Returns False if a writer is in the way. Raises if a damaged record leaves it unknown what is needed."""
        # A bucket's sweep begins by writing a note, which may need the reserve's room.
        is_done = retry_with_room(partial(self._backend.sweep, self.find), self._ledger.reserve.release(True))
        # A store that is full or read-only does without these.
        with contextlib.suppress(OSError):
            if is_done:
                replies.trim(self._backend)
                reports.trim(self._backend, self._ledger)
            if self._of_records:
                self._ledger.reserve.fill()
                self._complete_lists()
        return is_done

    def find(self) -> set[str]:
        revisions = list(self._ledger.revisions().items())
        analyses = set(filter(_VERDICT.fullmatch, self._backend.keys(layout.VERDICTS)))
        with ThreadPoolExecutor(_READS_AT_ONCE, "collect") as readers:
            found = dict(zip(revisions, readers.map(self._record_needs, revisions), strict=True))
            self._of_records = {revision: keys for revision, keys in found.items() if keys is not None}
            listed = [self._listed_needs(revision) for revision, keys in found.items() if keys is None]
            needed = set[str]().union(*self._of_records.values(), *listed)
            kept = [key for key in analyses if key.partition("-")[0] in needed]
            self._of_analyses = dict(zip(kept, readers.map(self._analysis_needs, kept), strict=True))
        needed = needed.union(kept, *self._of_analyses.values())
        stored = (key for folder in (layout.BLOBS, layout.ASSETS, layout.SPARES) for key in self._backend.keys(folder))
        return {key for key in (*filter(layout.is_file, stored), *analyses) if layout.original_of(key) not in needed}

    def _record_needs(self, revision: _Revision) -> set[str] | None:
        if revision[1] and revision in self._of_records and revision[0] not in self._ledger.damaged:
            return self._of_records[revision]
        try:
            record = self._ledger.read_folder(revision[0])
        except Unavailable:
            return None
        except OSError:
            # This raises if the whole store is down, and not only this file.
            self._backend.ping()
            self._ledger.note_damage(*revision)
            return None
        return needs.of_record(record) if record else set()

    def _listed_needs(self, revision: _Revision) -> set[str]:
        if (keys := needs.read(self._backend, *revision)) is None:
            raise Unavailable(
                "store_unavailable",
                f"the record {layout.record(*revision)} cannot be read and has no list of its files, so it may need "
                "any; restore it from a backup, or delete the whole model",
            )
        return keys

    def _complete_lists(self) -> None:
        """Writes the lists of needed keys that an earlier release or a failed writer left out, and drops old ones."""
        present = set(self._backend.keys(layout.NEEDS))
        for folder, revision in self._of_records:
            if layout.needs(folder, revision) not in present and (record := self._ledger.read_folder(folder)):
                needs.write(self._backend, folder, record)
        newest = {layout.needs(*revision).rpartition(".")[0]: revision[1] for revision in self._of_records}
        for key in present:
            stem, _, number = key.rpartition(".")
            if number.isdecimal() and int(number) < newest.get(stem, 0):
                self._backend.delete(key)

    def _analysis_needs(self, key: str) -> set[str]:
        if known := self._of_analyses.get(key):
            return known
        with contextlib.suppress(ValueError, KeyError, TypeError):
            # Not parsed as an Analysis, since another release may have written it with other fields.
            analysis = json.loads(self._backend.read(key) or b"")
            return {layout.blob(analysis[field]) for field in ("example", "guarded") if field in analysis}
        return set()
