"""The store, in a folder that several processes may share. Every method blocks. See docs/store.md."""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from service.errors import StartupError, Unavailable
from service.store import disk
from service.store.records import DIGEST_PATTERN, FORMAT, Content, ModelRecord
from service.store.staging import Staging, remove_abandoned
from service.verdict import Verdict

_MARKER = "ortserve-store.json"
_FOLDERS = ("blobs", "models", "verdicts", "staging")


class FolderStore:
    def __init__(self, location: str) -> None:
        if "://" in location:
            raise StartupError(f"the store {location!r} is a URL; give the path of a folder")
        self.root = Path(location).expanduser().absolute()
        self._blobs, self._models, self._verdicts, self._staging = (self.root / name for name in _FOLDERS)
        self._changed = self.root / "changed"
        try:
            self._open()
        except OSError as error:
            raise StartupError(
                f"the store {self.root} cannot be used ({error.strerror}); name a writable folder with --store"
            ) from None

    def _open(self) -> None:
        missing = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            disk.flush(folder.parent)
        marker = self.root / _MARKER
        # Unknown files in these folders would be collected as garbage.
        if any((self.root / name).exists() for name in _FOLDERS) and not marker.exists():
            raise StartupError(f"{self.root} holds other files than a store's; name a new folder with --store")
        if not marker.exists():
            disk.write(marker, json.dumps({"format": FORMAT}).encode(), self.root, replace=False)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if json.loads(marker.read_bytes())["format"] == FORMAT:
                for name in _FOLDERS:
                    (self.root / name).mkdir(exist_ok=True)
                disk.flush(self.root)
                return
        raise StartupError(f"{marker} does not name store format {FORMAT}; a newer ortserve may be needed")

    def hold(self) -> disk.Lock:
        """While this is held nothing is collected, so blobs may be added before a record names them."""
        return disk.Lock(self.root / _MARKER, shared=True)

    def stage(self) -> Staging:
        with self.hold():
            return Staging(self._staging)

    def blob(self, digest: str) -> Path:
        """Blobs share one folder, so a model finds its weights beside it, under their digests."""
        return self._blobs / digest

    def add_blobs(self, staging: Staging, digests: Iterable[str]) -> None:
        for digest in digests:
            staged = staging.folder / digest
            if staged.exists():
                disk.flush(staged)
                # Also over a blob of that name, which mends it if it was damaged.
                staged.replace(self.blob(digest))
        disk.flush(self._blobs)

    def read_verdict(self, content: Content, checks: str) -> Verdict | None:
        try:
            verdict = Verdict.model_validate_json(self._verdict_file(content, checks).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return verdict if verdict.example is None or self.blob(verdict.example).exists() else None

    def write_verdict(self, content: Content, checks: str, verdict: Verdict) -> None:
        path = self._verdict_file(content, checks)
        disk.write(path, verdict.model_dump_json().encode(), self._staging, replace=True)

    def _verdict_file(self, content: Content, checks: str) -> Path:
        return self._verdicts / f"{_verdict_key(content)}-{checks}.json"

    def change_token(self) -> bytes:
        """Differs after every commit, so one read tells whether any model has changed."""
        try:
            return self._changed.read_bytes()
        except FileNotFoundError:
            return b""

    def read_all(self) -> tuple[list[ModelRecord], list[Unavailable]]:
        """The records that can be read, and an error for each that cannot."""
        records, errors = [], []
        for folder in sorted(self._models.iterdir()):
            try:
                if (record := _read_newest(folder)) is not None:
                    records.append(record)
            except Unavailable as error:
                errors.append(error)
            except OSError as error:
                message = f"the record of {folder.name} cannot be read ({error.strerror}); check its folder"
                errors.append(Unavailable("store_unavailable", message))
        return records, errors

    def read(self, name: str) -> ModelRecord:
        """A model that never existed has an empty record at revision 0."""
        return _read_newest(self._model_folder(name)) or ModelRecord(name=name)

    def commit(self, record: ModelRecord) -> bool:
        """False if another writer took this revision first. The caller holds the store."""
        folder = self._model_folder(record.name)
        folder.mkdir(exist_ok=True)
        disk.flush(self._models)
        content = record.model_dump_json(indent=1).encode()
        if not disk.write(folder / f"{record.revision}.json", content, self._staging, replace=False):
            return False
        # The change is durable by now, so a full disk must not report it as failed.
        with contextlib.suppress(OSError):
            disk.write(self._changed, uuid.uuid4().hex.encode(), self._staging, replace=True)
            # An old revision keeps its name, which stops a slow writer from taking it again.
            if record.revision > 2:
                disk.write(folder / f"{record.revision - 2}.json", b"", self._staging, replace=True)
        return True

    def _model_folder(self, name: str) -> Path:
        # `Iris` and `iris` are two models, also where the file system ignores case.
        return self._models / f"{name}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def collect(self) -> bool:
        """Deletes what no record needs. False if a writer is at work, and it must be tried again."""
        try:
            lock = disk.Lock(self.root / _MARKER, wait=False)
        except BlockingIOError:
            return False
        with lock:
            remove_abandoned(self._staging)
            records, unreadable = self.read_all()
            # A record that cannot be read may need any blob.
            if not unreadable:
                self._sweep([version.content for record in records for version in record.versions.values()])
        return True

    def _sweep(self, contents: list[Content]) -> None:
        needed = set[str]().union(*(content.digests for content in contents))
        keys = {_verdict_key(content) for content in contents}
        for file in self._verdicts.glob("*.json"):
            if file.name.partition("-")[0] not in keys:
                file.unlink()
                continue
            with contextlib.suppress(ValueError, KeyError, TypeError):
                # Not read as a Verdict: it may be another release's, with other fields.
                needed.add(json.loads(file.read_bytes())["example"])
        for file in self._blobs.iterdir():
            if file.name not in needed and re.match(DIGEST_PATTERN, file.name):
                file.unlink()


def _verdict_key(content: Content) -> str:
    return hashlib.sha256(f"{content.runnable} {content.samples or ''}".encode()).hexdigest()


def _revisions(folder: Path) -> list[int]:
    # Not glob, to which a folder that may not be read is empty: its blobs would be collected.
    try:
        return [int(file.stem) for file in folder.iterdir() if re.fullmatch(r"[0-9]+\.json", file.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _read_newest(folder: Path) -> ModelRecord | None:
    tried = None
    while True:
        if not (revisions := _revisions(folder)):
            return None
        newest = folder / f"{max(revisions)}.json"
        try:
            return ModelRecord.model_validate_json(newest.read_bytes())
        except ValidationError:
            # It may have been superseded and emptied since the listing.
            if newest == tried:
                raise Unavailable(
                    "store_unavailable",
                    f"the record {folder.name}/{newest.name} is damaged or from a newer ortserve; "
                    "restore it from a backup, or upgrade",
                ) from None
            tried = newest
