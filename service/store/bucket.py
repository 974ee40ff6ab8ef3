"""A store's keys as objects in an S3 bucket, with the blobs in use copied to a local cache."""

import contextlib
import errno
import random
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from service.core.errors import NO_ROOM, StartupError
from service.store import claims, disk, layout
from service.store.cache import Cache
from service.store.s3 import S3
from service.store.s3_address import Address
from service.store.staging import Staging

_MOST_UPDATE_TRIES = 20


class Bucket:
    def __init__(self, address: Address, cache: Cache, read_only: bool = False) -> None:
        self.location = address.url
        self._cache = cache
        try:
            self._s3 = S3(address)
            self._open(read_only)
        except OSError as error:
            raise StartupError(
                f"the store {self.location} at {address.endpoint} cannot be used ({error.strerror}); "
                "check s3_endpoint, s3_region and the keys, and that the bucket exists"
            ) from None

    def _open(self, read_only: bool) -> None:
        has_files = self.size(layout.MARKER) is None and any(
            map(self.keys, (layout.ASSETS, layout.BLOBS, layout.MODELS, layout.VERDICTS, claims.FOLDER))
        )
        # Check the marker again, since another replica may have created the store meanwhile.
        if has_files and self.size(layout.MARKER) is None:
            raise layout.foreign_files(self.location)
        if (marker := self.read(layout.MARKER)) is not None:
            layout.require_format(marker, self.location)
        try:
            self._require_conditional_writes()
        except OSError as error:
            # With read-only credentials or a full bucket, the models can still be served.
            if marker is None or not (error.errno in NO_ROOM or (read_only and error.errno == errno.EACCES)):
                raise
        if marker is None:
            self._s3.create(layout.MARKER, layout.MARKER_CONTENT)

    def _require_conditional_writes(self) -> None:
        s3, probe = self._s3, f"probe-{uuid.uuid4().hex}"
        try:
            first = s3.create(probe, b"1") and not s3.create(probe, b"2") and s3.read_tagged(probe)
            obeys = first and first[0] == b"1" and s3.swap(probe, b"3", first[1]) and not s3.swap(probe, b"4", first[1])
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            obeys = False
        s3.delete([probe])
        if not obeys:
            raise StartupError(
                f"the store {self.location} lacks conditional writes (If-None-Match and If-Match), without which "
                "replicas would overwrite each other's versions; upgrade it, or use a folder"
            )

    def ping(self) -> None:
        self._s3.ping(layout.JOURNAL)

    def read(self, key: str) -> bytes | None:
        return self._s3.read(key)

    def size(self, key: str) -> int | None:
        if not layout.is_file(key):
            return self._s3.size(key)
        return next((size for _, size in _copies(self._s3, key)), None)

    def keys(self, folder: str) -> list[str]:
        return list(self._s3.times(folder))

    def times(self, folder: str) -> dict[str, float]:
        return self._s3.times(folder)

    def create(self, key: str, content: bytes, needs: Collection[str] = ()) -> bool:
        for needed in needs:
            if self.size(needed) is None:
                raise disk.missing(needed)
        return self._s3.create(key, content)

    def replace(self, key: str, content: bytes) -> None:
        self._s3.replace(key, content)

    def empty(self, key: str) -> None:
        self._s3.empty(key)

    def delete(self, key: str) -> None:
        self._s3.delete([key])

    def update(self, key: str, change: Callable[[bytes], bytes]) -> None:
        for _ in range(_MOST_UPDATE_TRIES):
            found = self._s3.read_tagged(key)
            if self._s3.swap(key, change(found[0]), found[1]) if found else self._s3.create(key, change(b"")):
                return
            time.sleep(random.uniform(0, 0.05))
        raise OSError(errno.EBUSY, f"too many replicas write {key} at once")

    def stage(self) -> Staging:
        return self._cache.stage()

    def hold(self, lasting: bool = True) -> "_Hold":
        return _Hold(self._s3, self._cache)

    def sweep(self, find_garbage: Callable[[], set[str]]) -> bool:
        deleted, is_done = claims.sweep(self._s3, find_garbage)
        self._cache.trim(unwanted=map(layout.digest_of, filter(layout.is_file, deleted)))
        self._settle_spares()
        return is_done

    def _settle_spares(self) -> None:
        """Restores each blob that a late delete removed, and drops the spare copies that are no longer needed."""
        if not (spares := self.keys(layout.SPARES)):
            return
        sweeps = claims.sweeps(self._s3)
        for spare in spares:
            key = layout.original_of(spare)
            if self._s3.size(key) is None and not self._restore(key):
                continue
            if not any(key in doomed for doomed in sweeps.values()):
                self._s3.delete([spare])

    def _restore(self, key: str) -> bool:
        hold = self.hold()
        try:
            if (file := hold.fetch(key)) is not None:
                self._s3.upload(key, file)
            return file is not None
        finally:
            hold.release()


class _Hold:
    def __init__(self, s3: S3, cache: Cache) -> None:
        self.checks = disk.Checks()
        self._s3 = s3
        self._cache = cache
        self._holder = cache.stage()
        self._notes: list[str] = []
        self._spares: dict[str, str] = {}
        self._has_grown = False

    def fetch(self, key: str) -> Path | None:
        path = self._cache.pin(self._holder, digest := layout.digest_of(key))
        if self.checks.is_intact(path):
            return path
        self._has_grown = True
        for source, size in _copies(self._s3, key):
            # Room is made first, since the disk may be no larger than the cache.
            self._cache.trim(room=size)
            copy = self._holder.new_file()
            if self._s3.download(source, copy.write):
                return self.checks.note(file.replace(path)) if (file := copy.finish()).name == digest else None
        return None

    def claim(self, keys: Collection[str]) -> None:
        note, spares = claims.claim(self._s3, keys)
        self._notes.append(note)
        self._spares |= spares

    def add(self, staging: Staging, keys: Collection[str]) -> None:
        self._has_grown = True
        for key in keys:
            path = self._cache.pin(self._holder, digest := layout.digest_of(key))
            if (staging.folder / digest).exists():
                (staging.folder / digest).replace(path)
            elif self.fetch(key) is None:
                continue
            if key in self._spares:
                self._s3.upload(self._spares[key], path)
            self._s3.upload(key, path)

    def release(self, in_doubt: bool = False) -> None:
        self._holder.discard()
        # Failures are harmless here: a leftover note expires, and the next hold trims the cache.
        with contextlib.suppress(OSError):
            self._s3.delete([] if in_doubt else self._notes)
        with contextlib.suppress(OSError):
            if self._has_grown:
                self._cache.trim()


def _copies(s3: S3, blob: str) -> Iterator[tuple[str, int]]:
    """Yields the keys that hold a blob, with their sizes. Spare copies are listed only if they are needed."""

    def keys() -> Iterator[str]:
        yield blob
        yield from s3.times(layout.spares(blob))
        # A collection may have restored the blob and dropped the spare meanwhile.
        yield blob

    return ((key, size) for key in keys() if (size := s3.size(key)) is not None)
