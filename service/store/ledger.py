"""Reads and writes the records of models. Every method blocks."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from functools import partial

from service.core import logs
from service.core.errors import Unavailable
from service.store import journal, layout, needs
from service.store.backend import Backend
from service.store.records import ModelRecord, parsed
from service.store.reserve import Reserve, retry_with_room


class Ledger:
    def __init__(self, backend: Backend) -> None:
        self.reserve = Reserve(backend)
        # By folder, the key of each record that could not be read at the last try.
        self.damaged: dict[str, str] = {}
        self._backend = backend
        # By folder, a revision known to exist. It saves most reads a listing, which grows with a model's history.
        self._hints: dict[str, int] = {}
        self._unannounced = set[str]()
        self._announcing = threading.Lock()

    def revisions(self) -> dict[str, int]:
        """The newest revision in each model's folder."""
        newest = layout.newest_revisions(self._backend.keys(layout.MODELS))
        self._hints.update(newest)
        for folder in self.damaged.copy().keys() - newest.keys():
            self.damaged.pop(folder, None)
        return newest

    def read(self, name: str, repository: str | None = None) -> ModelRecord:
        """A model that never existed has an empty record at revision 0."""
        if repository is not None and (apart := self.read_folder(layout.model_folder(name, repository, True))):
            return apart
        return self.read_folder(layout.model_folder(name, repository)) or ModelRecord(name=name, repository=repository)

    def read_folder(self, folder: str) -> ModelRecord | None:
        record = self._read_newest(folder)
        self.damaged.pop(folder, None)
        return record

    def note_damage(self, folder: str, revision: int) -> None:
        if self.damaged.get(folder) != (key := layout.record(folder, revision)):
            self.damaged[folder] = key
            logs.error("a record is damaged; restore it from a backup, or delete its model", record=key)

    def _read_newest(self, folder: str) -> ModelRecord | None:
        hint = self._hints.get(folder)
        if (
            hint
            and self._backend.size(layout.record(folder, hint + 1)) is None
            and (known := self._parse(folder, hint))
        ):
            return known
        tried = None
        while revision := layout.newest_revisions(self._backend.keys(folder)).get(folder):
            if record := self._parse(folder, revision):
                self._hints[folder] = revision
                return record
            # It may have been superseded and emptied since the listing.
            if revision == tried:
                self.note_damage(folder, revision)
                raise Unavailable(
                    "store_unavailable",
                    f"the record {layout.record(folder, revision)} is damaged or from a newer ortserve; "
                    "restore it from a backup, upgrade, or delete the whole model",
                )
            tried = revision
        return None

    def _parse(self, folder: str, revision: int) -> ModelRecord | None:
        return parsed(ModelRecord, self._backend.read(layout.record(folder, revision)))

    def commit(self, record: ModelRecord, new_files: Collection[str] = ()) -> bool:
        """Writes the record. Returns False if another writer took this revision first."""
        folder = layout.model_folder(record.name, record.repository, record.is_apart)
        key, content = layout.record(folder, record.revision), record.model_dump_json(indent=1).encode()
        create = partial(self._backend.create, key, content, new_files)
        try:
            if not retry_with_room(create, self._make_room(folder, record)):
                return False
        except OSError:
            # The write may have succeeded despite the error.
            self._unannounced.add(record.name)
            raise
        self._hints[folder] = record.revision
        self.announce(record.name)
        # The change is durable by now, so a full disk must not report it as failed.
        with contextlib.suppress(OSError):
            # An old revision keeps its name, which stops a slow writer from taking it again.
            if record.revision > 2:
                self._backend.empty(layout.record(folder, record.revision - 2))
        with contextlib.suppress(OSError):
            self._backend.delete(layout.needs(folder, record.revision - 1))
            needs.write(self._backend, folder, record)
            if new_files:
                self.reserve.fill()
        return True

    def _make_room(self, folder: str, record: ModelRecord) -> Iterator[None]:
        """Frees a little room at each step, for a delete or a change that may have to precede one. Not for uploads."""
        current = self._parse(folder, record.revision - 1)
        versions = set(current.versions if current else ())
        if record.versions.keys() - versions:
            return
        is_delete = not record.versions or record.versions.keys() != versions
        yield from self.reserve.release(is_delete)
        if current is not None and is_delete:
            # The store may never have had room for a reserve. All of this would be removed after the delete anyway.
            if record.revision > 2:
                self._backend.empty(layout.record(folder, record.revision - 2))
                yield
            self._backend.delete(layout.needs(folder, current.revision))
            yield
            unneeded = needs.of_record(current) - needs.of_record(record)
            for key in self._backend.keys(layout.VERDICTS):
                if key.partition("-")[0] in unneeded:
                    self._backend.delete(key)
                    yield

    def delete_damaged(self, name: str) -> bool:
        """Deletes a model with a damaged record by writing an empty one after it. False if it is not damaged."""
        folder = layout.model_folder(name)
        while revision := layout.newest_revisions(self._backend.keys(folder)).get(folder):
            if self._parse(folder, revision) is not None:
                break
            # No revision adds more than one version, so no number is given twice.
            if self.commit(ModelRecord(name=name, revision=revision + 1, last_version=revision)):
                return True
        return False

    @property
    def has_unannounced(self) -> bool:
        return bool(self._unannounced)

    def announce(self, *names: str) -> None:
        """Tells other processes to read these models again. If that fails, the next call repeats it."""
        self._unannounced.update(names)
        with self._announcing:
            due = self._unannounced.copy()
            self._unannounced -= due
            try:
                if due:
                    self._backend.update(layout.JOURNAL, lambda old: journal.extended(old, due))
            except OSError:
                self._unannounced |= due
