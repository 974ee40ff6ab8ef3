"""Reads a stored version's weights in the sandbox."""

from dataclasses import dataclass

from service.catalog.catalog import Catalog
from service.sandbox.launcher import Sandbox
from service.schemas.jobs.weight import ReadWeight
from service.schemas.weights import Weight, WeightQuery
from service.store.store import Store


@dataclass(eq=False)
class WeightReader:
    _store: Store
    _sandbox: Sandbox
    _catalog: Catalog

    async def read(self, ref: str, query: WeightQuery) -> tuple[int, Weight]:
        """Returns the version's number, and what the query asks for."""
        async with self._store.hold() as blobs:
            record, number = await self._catalog.resolve(ref)
            source = await self._catalog.source(blobs, record, number)
            async with self._store.staging() as staging:
                weight = await self._sandbox.run(staging.folder, ReadWeight(source, query))
            await blobs.require_unchanged()
            return number, weight
