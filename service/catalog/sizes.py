"""How large a version's files are. Records do not say, so the store is asked once for each set of files."""

from collections import OrderedDict

from service.core.errors import Unavailable
from service.store.records import Content
from service.store.store import Store

_MOST_REMEMBERED = 10_000


class Sizes:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Files are named by their digests, so a size never goes stale.
        self._known: OrderedDict[frozenset[str], int] = OrderedDict()

    async def of(self, content: Content) -> int | None:
        """The bytes of the model's file and its external weights. None if the store lacks one, or does not answer."""
        digests = frozenset([content.model, *content.weights.values()])
        if digests not in self._known:
            try:
                sizes = await self._store.sizes(digests)
            except Unavailable:
                return None
            if len(sizes) < len(digests):
                return None
            self._known[digests] = sum(sizes.values())
            if len(self._known) > _MOST_REMEMBERED:
                self._known.popitem(last=False)
        return self._known[digests]
