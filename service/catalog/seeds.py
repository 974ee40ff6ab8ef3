"""Models named on the command line."""

import asyncio
from pathlib import Path

from service import logs
from service.catalog import changes
from service.catalog.deployer import Deployer
from service.catalog.publisher import Intent, Publisher
from service.errors import ServiceError, StartupError
from service.names import LIVE
from service.store.disk import digest_of
from service.store.records import Content


class Seeder:
    def __init__(self, deployer: Deployer, publisher: Publisher) -> None:
        self._deployer = deployer
        self._publisher = publisher

    async def plant(self, name: str, file: Path) -> None:
        """Publishes the file unless it is the last one published this way, so a restart undoes no upload."""
        try:
            record = await self._deployer.refresh(name)
            changes.require_writable(record)
            if record.seed is None or not await asyncio.to_thread(is_unchanged, file, record.seed):
                await self._publish(name, file)
            elif any(record.versions[number].content != record.seed for number in record.aliases[LIVE]):
                logs.warning(
                    "live is not the file on the command line, which has not changed since it was published",
                    model=name,
                    file=file,
                    live=list(record.aliases[LIVE]),
                )
        except (ServiceError, OSError) as error:
            if isinstance(error, ServiceError) and error.code == "version_disabled":
                logs.error("a model of the command line is left out", model=name, reason=error.message)
                return
            raise StartupError(f"{file} cannot be served: {error}") from None

    async def _publish(self, name: str, file: Path) -> None:
        async with self._publisher.staging() as staging:
            await self._publisher.publish(Intent(name, is_seed=True), await self._publisher.stage_file(staging, file))


def is_unchanged(file: Path, seed: Content) -> bool:
    expected = {file: seed.model} | {file.parent / location: digest for location, digest in seed.weights.items()}
    return all(path.is_file() and digest_of(path) == digest for path, digest in expected.items())
