"""Says why a folder of the Triton repository is not served."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from service.catalog.triton import folders
from service.core.errors import Invalid, NotFound, Unavailable, quote
from service.core.names import check_model_name
from service.store.store import Store


@dataclass(frozen=True)
class LeftOut:
    # None on a server without a repository.
    _root: Path | None
    _store: Store

    async def folders(self) -> list[str]:
        """The names of all the repository's folders, served or not."""
        try:
            return await asyncio.to_thread(folders.subfolders, self._root) if self._root else []
        except OSError as error:
            raise Unavailable(
                "repository_unavailable", f"the Triton repository cannot be read ({error.strerror}); check its volume"
            ) from None

    async def problem(self, name: str) -> str:
        try:
            check_model_name(name)
        except Invalid as error:
            return error.message
        record = await self._store.read_mirrored(name)
        return record.left_out_by.get(self._store.server) or record.problem or "the folder is new; load it"

    async def explained(self, name: str, error: NotFound) -> NotFound:
        """Adds the reason to the error, if the model is a folder of the repository."""
        if error.code != "model_not_found" or name not in await self.folders():
            return error
        return NotFound(error.code, f"{quote(name)} of the Triton repository is not served: {await self.problem(name)}")
