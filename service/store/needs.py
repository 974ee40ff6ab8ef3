"""The keys that a record needs, and a stored copy of that list for collection to use if the record is damaged."""

import hashlib

from service.store import layout
from service.store.backend import Backend
from service.store.records import ModelRecord


def of_record(record: ModelRecord) -> set[str]:
    """Returns the keys of the record's files, and the key stems of its analyses."""
    return layout.files(*record.contents) | set(map(layout.analysis_stem, record.contents))


def write(backend: Backend, folder: str, record: ModelRecord) -> None:
    keys = "\n".join(sorted(of_record(record))).encode()
    backend.replace(layout.needs(folder, record.revision), _checksum(keys) + b"\n" + keys)


def read(backend: Backend, folder: str, revision: int) -> set[str] | None:
    checksum, _, keys = (backend.read(layout.needs(folder, revision)) or b"").partition(b"\n")
    return set(keys.decode().split()) if checksum == _checksum(keys) else None


def _checksum(keys: bytes) -> bytes:
    return hashlib.sha256(keys).hexdigest().encode()
