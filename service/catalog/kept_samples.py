"""Gathers and clears the requests that all of a server's workers have kept."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from service.catalog.analyses import Analyses
from service.catalog.catalog import Catalog
from service.catalog.kept_npz import Form, Npz, to_npz
from service.catalog.model_manager import ModelManager
from service.core import logs
from service.core.config import mebibytes
from service.core.errors import Conflict, NotFound, Unavailable, quote
from service.core.names import KeptKind, check_model_name
from service.core.remedies import for_repository
from service.models.kept_requests import KeptRequest

# The file must fit in a run's body as base64.
_SHARE_OF_BODY = 0.7
_WHY_NONE = {
    "recent": "send predictions first; those of sequences, or with inputs that are not tensors, are not kept",
    "disagreed": "they come from a rollout's shadow",
}


@dataclass(eq=False)
class KeptSamples:
    _catalog: Catalog
    _manager: ModelManager
    _analyses: Analyses
    # Returns each worker's answer to a question, or None if one does not answer.
    _ask_workers: Callable[[str, Any], Awaitable[list[Any] | None]]
    _max_body_bytes: int

    async def npz(self, ref: str, kind: KeptKind, form: Form) -> tuple[int, Npz]:
        """Returns the version's number, and the model's kept requests as inputs of that version."""
        record, number = await self._catalog.resolve(ref)
        analysis = await self._analyses.get(record.versions[number].content)
        settings = self._manager.settings(record, number, analysis.signature)
        if not settings.keep_requests:
            error = Conflict(
                "requests_not_kept",
                f'{quote(record.name)} keeps no requests; PATCH it with {{"keep_requests": 200}}, and send predictions',
            )
            raise for_repository(error) if record.repository else error
        answers = await self._ask("kept_requests", (record.name, kind))
        most_bytes = min(mebibytes(settings.keep_requests_mb), int(self._max_body_bytes * _SHARE_OF_BODY))

        def build() -> Npz:
            requests: list[KeptRequest] = [request for answer in answers for request in pickle.loads(answer)]
            if not requests:
                raise NotFound(
                    "kept_requests_not_found",
                    f"this replica has kept no {kind} request of {quote(record.name)}; {_WHY_NONE[kind]}",
                )
            newest = sorted(requests, key=lambda request: request.when)[::-1][: settings.keep_requests]
            return to_npz([request.feeds for request in newest], analysis, settings.state, form, most_bytes)

        npz = await asyncio.to_thread(build)
        logs.info("kept requests read", model=record.name, kind=kind, requests=npz.requests)
        return number, npz

    async def clear(self, name: str) -> None:
        check_model_name(name)
        await self._catalog.resolve(name)
        await self._ask("clear_kept_requests", name)
        logs.info("kept requests cleared", model=name)

    async def _ask(self, question: str, argument: object) -> list[Any]:
        if (answers := await self._ask_workers(question, argument)) is None:
            raise Unavailable("not_ready", "one of the server's workers does not answer; try again")
        return answers
