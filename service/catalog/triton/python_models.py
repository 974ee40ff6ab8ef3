"""Starts Python models from this server's own Triton repository.

A record chooses only a name and a version's number. Whether any code runs, and which file in which environment, is
decided by the folder's own configuration, which is read again for each start.
"""

import asyncio
import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from service.catalog.model_manager import ModelManager
from service.catalog.triton import folders
from service.catalog.triton.configuration import Configuration
from service.catalog.triton.survey import Surveyor, require_ports, unreadable
from service.core.config import Config
from service.core.errors import Invalid, ServiceError, quote
from service.models.interface import signature_of
from service.models.python.code import ModelCode
from service.models.servable import Servable
from service.scheduling.runner import Resources
from service.store.records import ModelRecord, TritonConfigRecord
from service.telemetry.collection import Metrics

if TYPE_CHECKING:
    from service.models.python.host import PythonHost

# How long a question about readiness waits for a start.
_START_SECONDS = 2


class _Completion(NamedTuple):
    stated: Configuration
    digest: str
    completed: Configuration


@dataclass(eq=False)
class PythonModels:
    _surveyor: Surveyor
    _config: Config
    _resources: Resources
    _manager: ModelManager
    _metrics: Metrics
    _host: "PythonHost | None" = None
    # By name and version, the last completion. Each takes a process and the model's imports.
    _completions: dict[tuple[str, int], _Completion] = field(default_factory=dict)
    # By name and version, the digest with which it last started in this worker.
    _started: dict[tuple[str, int], str] = field(default_factory=dict)

    async def completed(self, name: str, number: int, stated: Configuration) -> tuple[Configuration, str]:
        """Returns the configuration after `auto_complete_config`, and a digest that changes with the folder."""
        code = ModelCode(name, number, self._surveyor.root / name)
        try:
            await asyncio.to_thread(folders.require_code, code.folder / str(number), stated.model_file)
            digest = await asyncio.to_thread(folders.fingerprint, code.folder, number)
            known = self._completions.get((name, number))
            if known is None or (known.stated, known.digest) != (stated, digest):
                config = await self._started_host().complete(code, dict(stated.triton_config.config))
                completed = await asyncio.to_thread(self._surveyor.read, name, config)
                require_ports(completed.triton_config)
                known = self._completions[name, number] = _Completion(stated, digest, completed)
        except OSError as error:
            raise unreadable(error) from None
        return known.completed, digest

    async def open(self, record: ModelRecord, number: int) -> Servable:
        name = record.name
        stated, numbers, _ = await asyncio.to_thread(self._surveyor.survey, name)
        if record.repository is None or stated.kind != "python" or number not in numbers:
            raise _not_as_loaded(name, f"no such Python model as version {number}")
        completed, fingerprint = await self.completed(name, number, stated)
        own, face = completed.triton_config, record.versions[number].face
        # Requests are checked against the record's configuration, so the two must agree.
        if face is None or face.config != own.config:
            raise _not_as_loaded(name, "another configuration")
        signature, meter = signature_of(own), self._metrics.meter(name, number)
        settings = self._manager.settings(record, number, signature)
        code = ModelCode(name, number, self._surveyor.root / name)
        self._started.pop((name, number), None)
        servable = await self._started_host().start(code, own.in_repository, settings, meter)
        self._started[name, number] = version_digest(fingerprint, face)
        return servable

    async def why_not_ready(self, record: ModelRecord, number: int) -> str | None:
        """For a version that is not running here. Unless its files have started before, only a start can tell."""
        name, version = record.name, record.versions[number]
        try:
            fingerprint = await asyncio.to_thread(folders.fingerprint, self._surveyor.root / name, number)
            known = version.content.model, self._started.get((name, number))
            if version.face is None or version_digest(fingerprint, version.face) not in known:
                await asyncio.wait_for(asyncio.shield(self._manager.load(name, number)), _START_SECONDS)
        except TimeoutError:
            return "its processes are starting; try again shortly"
        except OSError as error:
            return unreadable(error).message
        except ServiceError as error:
            return error.message
        return None

    async def stop(self) -> None:
        if self._host is not None:
            await self._host.stop()

    def _started_host(self) -> "PythonHost":
        # Imported late, since most servers have no Python model.
        from service.models.python.host import PythonHost

        self._host = self._host or PythonHost(self._config, self._resources, self._manager.calls)
        return self._host


def version_digest(fingerprint: str, face: TritonConfigRecord) -> str:
    """Stands for the content of a version that has no files in the store."""
    return hashlib.sha256(f"{fingerprint} {face.model_dump_json()}".encode()).hexdigest()


def _not_as_loaded(name: str, difference: str) -> Invalid:
    return Invalid(
        "invalid_model",
        f"this server's folder {quote(name)} is not the one that was loaded, since it has {difference}; "
        "give every server the same folder, and load the model again",
    )
