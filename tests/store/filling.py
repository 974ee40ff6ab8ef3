"""Puts blobs and records into a store, without a server."""

import contextlib

from service.store import layout
from service.store.garbage import Garbage
from service.store.ledger import Ledger
from service.store.records import Content, ModelRecord, VersionRecord


@contextlib.contextmanager
def uploading(backend, content):
    """Gives the digest of a stored blob, which is held as during an upload."""
    staging, hold = backend.stage(), backend.hold()
    try:
        file = staging.new_file()
        file.write(content)
        digest = file.finish().name
        hold.claim([layout.blob(digest)])
        hold.add(staging, [layout.blob(digest)])
        yield digest
    finally:
        hold.release()
        staging.discard()


def add_blob(backend, content):
    with uploading(backend, content) as digest:
        return digest


def record_of(name, digest, revision=1):
    version = VersionRecord(content=Content(model=digest, runnable=digest), upload="", created="")
    return ModelRecord(name=name, revision=revision, last_version=1, versions={1: version}, aliases={"live": {1: 1}})


def collect(backend):
    return Garbage(backend, Ledger(backend)).collect()


def blobs_in(backend):
    return {key.removeprefix("blobs/") for key in backend.keys("blobs")}


def copy_model(backend, name, names):
    """Many models without a validation for each."""
    record = Ledger(backend).read(name)
    for each in names:
        content = record.model_copy(update={"name": each, "revision": 1}).model_dump_json().encode()
        assert backend.create(layout.record(layout.model_folder(each), 1), content)
