"""Models named on the command line."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from service.catalog import changes, startup_history
from service.catalog.model_manager import ModelManager
from service.catalog.publisher import Intent, Publisher
from service.core import logs
from service.core.assets import ModelFiles
from service.core.errors import ServiceError, StartupError
from service.core.names import LIVE
from service.store.disk import digest_of
from service.store.records import Content, ModelRecord


class StartupModels:
    def __init__(self, manager: ModelManager, publisher: Publisher, republishes: bool) -> None:
        self._manager = manager
        self._publisher = publisher
        self._republishes = republishes

    async def publish(self, name: str, files: ModelFiles) -> None:
        """Publishes the files unless the model has had them before, so that a restart undoes no rollout."""
        file = files.model
        try:
            record = await self._manager.refresh(name)
            changes.require_writable(record)
            if (old := await asyncio.to_thread(_old_content, record, files)) is None:
                await self._publish(name, files)
            elif not all(startup_history.same_files(record.versions[n].content, old) for n in record.aliases[LIVE]):
                await (self._publish(name, files) if self._republishes else self._pass_over(record, file, old))
        except (ServiceError, OSError) as error:
            if isinstance(error, ServiceError) and error.code == "version_disabled":
                logs.error("a model of the command line is left out", model=name, reason=error.message)
                return
            raise StartupError(f"{file} cannot be served: {error}") from None

    async def _publish(self, name: str, files: ModelFiles) -> None:
        intent = Intent(name, is_startup_model=True, republishes=self._republishes)
        async with self._publisher.staging() as staging:
            await self._publisher.publish(intent, await self._publisher.stage_files(staging, files))

    async def _pass_over(self, record: ModelRecord, file: Path, old: Content) -> None:
        logs.warning(
            "live is not the file on the command line, which was published before",
            model=record.name,
            file=file,
            live=list(record.aliases[LIVE]),
            remedy="to go back to it, push it, or start once with --republish",
        )
        if startup_history.with_past_startup_file(record, old) != record:
            # A store that this server may only read is served all the same.
            with contextlib.suppress(ServiceError):
                await self._manager.change(record.name, partial(startup_history.with_past_startup_file, content=old))


def _old_content(record: ModelRecord, files: ModelFiles) -> Content | None:
    assets = {path: digest_of(file) for path, file in files.assets.items()}
    return startup_history.old_content(record, partial(is_unchanged, files.model, digest=cache(digest_of)), assets)


def is_unchanged(file: Path, published: Content, digest: Callable[[Path], str] = digest_of) -> bool:
    expected = {file: published.model} | {file.parent / location: each for location, each in published.weights.items()}
    return all(path.is_file() and digest(path) == each for path, each in expected.items())
