"""What a folder and a bucket both offer. Every method blocks, is safe in any thread, and fails with OSError."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from service.store.disk import Checks
from service.store.staging import Staging


class Hold(Protocol):
    """One task's use of files. Each has its digest for a name, and the blobs share a folder, as models expect."""

    checks: Checks

    def fetch(self, key: str) -> Path | None:
        """Returns a local file that has just been checked against its digest. None if it is missing or damaged."""

    def claim(self, keys: Collection[str]) -> None:
        """Keeps what is about to be written from being collected before a record names it."""

    def add(self, staging: Staging, keys: Collection[str]) -> None:
        """Stores staged or fetched files durably, replacing any damaged file of the same name."""

    def release(self, in_doubt: bool = False) -> None:
        """Ends the hold. Pass `in_doubt` if a commit may still arrive, so that its files stay claimed."""


class Backend(Protocol):
    @property
    def location(self) -> str: ...

    def ping(self) -> None:
        """Raises OSError unless the store answers."""

    def read(self, key: str) -> bytes | None: ...

    def size(self, key: str) -> int | None: ...

    def keys(self, folder: str) -> list[str]:
        """Lists keys at any depth. A subfolder that cannot be listed appears as its name and a slash."""

    def times(self, folder: str) -> dict[str, float]:
        """When each key of a folder without subfolders was written."""

    def create(self, key: str, content: bytes, needs: Collection[str] = ()) -> bool:
        """Writes a new key. Returns False if it is taken, and raises FileNotFoundError if one in `needs` is gone."""

    def replace(self, key: str, content: bytes) -> None: ...

    def empty(self, key: str) -> None:
        """Drops the content and keeps the key taken."""

    def delete(self, key: str) -> None:
        """Deletes a key. Use it only if the key is never needed again, or its loss does no harm."""

    def update(self, key: str, change: Callable[[bytes], bytes]) -> None:
        """Replaces the content by a function of it, without losing another writer's update."""

    def stage(self) -> Staging: ...

    def hold(self, lasting: bool = True) -> Hold:
        """Begins a use of blobs. Only a lasting hold may add files, and its files outlive their version's deletion."""

    def sweep(self, find_garbage: Callable[[], set[str]]) -> bool:
        """Deletes the keys that `find_garbage` returns, safely beside writers. False if some need another try."""
