"""Keeps the headers that callers send again and again, so that each is read and checked once."""

from collections.abc import Hashable
from typing import TypeVar

_Known = TypeVar("_Known")

# Both count encoded bytes. Parsed, they take some ten times as much.
_LONGEST_BYTES = 2**14
_MOST_BYTES = 2**18


class HeaderCache(dict[Hashable, _Known]):
    """Starts afresh when it is full. Used on the event loop only."""

    _bytes = 0

    def remember(self, key: Hashable, size: int, known: _Known) -> None:
        if size > _LONGEST_BYTES:
            return
        if self._bytes + size > _MOST_BYTES:
            self.clear()
            self._bytes = 0
        self[key] = known
        self._bytes += size
