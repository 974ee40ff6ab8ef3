"""Finds the blobs and verdicts that no record needs. Blocks, and serves one caller at a time."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

from service.errors import Unavailable
from service.store import layout
from service.store.backend import Backend
from service.store.ledger import Ledger

_BLOB = re.compile(rf"{layout.BLOBS}/[0-9a-f]{{64}}")
_VERDICT = re.compile(rf"{layout.VERDICTS}/[^/]+\.json")
_READS_AT_ONCE = 8


class Garbage:
    def __init__(self, backend: Backend, ledger: Ledger) -> None:
        self._backend = backend
        self._ledger = ledger
        # What each revision and each verdict needs, so that only new ones are read.
        self._of_records: dict[tuple[str, int], set[str]] = {}
        self._of_verdicts: dict[str, set[str]] = {}

    def find(self) -> set[str]:
        revisions = list(self._ledger.revisions().items())
        verdicts = set(filter(_VERDICT.fullmatch, self._backend.keys(layout.VERDICTS)))
        with ThreadPoolExecutor(_READS_AT_ONCE, "collect") as readers:
            try:
                self._of_records = dict(zip(revisions, readers.map(self._record_needs, revisions), strict=True))
            except Unavailable:
                # A record that cannot be read may need any blob.
                return set()
            needed = set[str]().union(*self._of_records.values())
            kept = [key for key in verdicts if key.partition("-")[0] in needed]
            self._of_verdicts = dict(zip(kept, readers.map(self._verdict_needs, kept), strict=True))
        blobs = set(filter(_BLOB.fullmatch, self._backend.keys(layout.BLOBS)))
        return (blobs | verdicts) - needed.union(kept, *self._of_verdicts.values())

    def _record_needs(self, revision: tuple[str, int]) -> set[str]:
        if revision[1] and revision in self._of_records:
            return self._of_records[revision]
        record = self._ledger.read_folder(revision[0])
        contents = [version.content for version in record.versions.values()] if record else []
        blobs = {layout.blob(digest) for content in contents for digest in content.digests}
        return blobs | {layout.verdict_stem(content) for content in contents}

    def _verdict_needs(self, key: str) -> set[str]:
        if known := self._of_verdicts.get(key):
            return known
        with contextlib.suppress(ValueError, KeyError, TypeError):
            # Not read as a Verdict: it may be another release's, with other fields.
            return {layout.blob(json.loads(self._backend.read(key) or b"")["example"])}
        return set()
