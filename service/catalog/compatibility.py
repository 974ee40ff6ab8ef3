"""Whether one version can answer the callers of another: by its signature, and on inputs that the other answers."""

import asyncio
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from service.catalog.analyses import Analyses, served
from service.catalog.descriptions import breaking_changes, lost_state, lost_task
from service.catalog.model_manager import ModelManager
from service.core import logs
from service.core.errors import Conflict, ServiceError, quote
from service.core.names import LIVE
from service.models.registry import heaviest
from service.sandbox.launcher import Sandbox
from service.schemas.analysis import Analysis
from service.schemas.jobs.validate import KnownInputs, Part, SampleResults, TryInputs
from service.store.records import Content, ModelRecord
from service.store.staging import Staging
from service.store.store import Store, is_outage

_MOST_PROBLEMS_LISTED = 4


class Version(NamedTuple):
    record: ModelRecord
    number: int

    @classmethod
    def live(cls, record: ModelRecord) -> "Version":
        return cls(record, heaviest(record.aliases[LIVE]))

    @property
    def content(self) -> Content:
        return self.record.versions[self.number].content


class Compatibility:
    def __init__(self, store: Store, sandbox: Sandbox, analyses: Analyses, manager: ModelManager) -> None:
        self._store = store
        self._sandbox = sandbox
        self._analyses = analyses
        self._manager = manager

    async def known_inputs(self, version: Version, staging: Staging) -> KnownInputs | None:
        """Stages the version's samples, or else the input that validation generated and the version answered."""
        with _unless_broken():
            if digest := version.content.samples or (await self._analyses.get(version.content)).example:
                async with self._store.hold(lasting=False) as blobs:
                    file = await asyncio.to_thread(staging.copy, (await blobs.fetch([digest]))[digest])
                return KnownInputs(file=file, is_made_up=version.content.samples is None)
        return None

    async def require_successor(self, old: Version, new: Version, tried: Mapping[str, SampleResults]) -> None:
        """Raises Conflict if `new` would break the callers of `old`. `tried` has validation's results by digest."""
        if problems := await self._differences(old, new, with_state=False) or await self._failures(old, new, tried):
            listed = _listed([problem.replace(f"version {new.number} ", "it ", 1) for problem in problems])
            raise Conflict(
                "breaking_change",
                f"the upload would break the callers of {old.record.name}:{old.number}, which is live: {listed}; "
                "to make it live all the same, say activate=true (`ortserve push --activate`), "
                "or to keep it without traffic, activate=false (`--no-activate`)",
            )

    async def require_canary(self, before: ModelRecord, after: ModelRecord, alias: str) -> None:
        """Raises Conflict unless all the alias's versions can answer the callers of one of them."""
        numbers = _with_traffic(after.aliases[alias])
        had = _with_traffic(before.aliases.get(alias, {}))
        # Removing versions from the split is always allowed, so that any canary can be ended.
        if len(numbers) < 2 or set(numbers) <= set(had):
            return
        found = []
        for baseline in [number for number in had if number in numbers] or numbers:
            others = [Version(after, number) for number in numbers if number != baseline]
            if not (problems := await self._first_problems(Version(after, baseline), others)):
                return
            found.append(problems)
        raise Conflict(
            "breaking_change",
            f"the versions of {quote(alias)} would not answer the same requests: {_listed(found[0])}; "
            "give the other version an alias of its own, or move this one to it whole",
        )

    async def move_warnings(
        self, before: ModelRecord, after: ModelRecord, alias: str, tried: Mapping[str, SampleResults] | None
    ) -> list[str]:
        """Returns the `breakages` of a move that has been made."""
        warnings = await self.breakages(before, after, alias, tried)
        # Also log them, since a start-up model has no reply and Triton's load has an empty one.
        for warning in warnings:
            # What follows is the model's error, which may quote a sample's value.
            reason = re.sub(r"(?s)(?<= answers): .*", "", warning)
            logs.warning("an alias has moved, and its callers may break", model=after.name, alias=alias, reason=reason)
        return warnings

    async def breakages(
        self,
        before: ModelRecord,
        after: ModelRecord,
        alias: str,
        tried: Mapping[str, SampleResults] | None,
        is_preview: bool = False,
    ) -> list[str]:
        """Lists what an alias's move breaks for its callers. Without `tried`, nothing is run."""
        if alias not in before.aliases:
            return []
        old, numbers = Version(before, heaviest(before.aliases[alias])), list(after.aliases[alias])
        warnings: list[str] = []
        # An old version that cannot be read any more must not make the move look failed.
        with contextlib.suppress(ServiceError, OSError):
            for number in numbers:
                warnings += await self._differences(old, Version(after, number))
            # Canaries have been run, and rollbacks are urgent. A made-up input is worth a run only beforehand.
            is_promotion = len(numbers) == 1 and numbers[0] > old.number
            if is_promotion and not warnings and tried is not None and (is_preview or tried or old.content.samples):
                warnings = await self._failures(old, Version(after, numbers[0]), tried)
        return warnings

    async def _first_problems(self, baseline: Version, others: list[Version]) -> list[str]:
        for other in others:
            if problems := await self._differences(baseline, other) or await self._failures(baseline, other, {}):
                return [problem.partition("; ")[0] for problem in problems]
        return []

    async def _failures(self, old: Version, new: Version, tried: Mapping[str, SampleResults]) -> list[str]:
        """Lists inputs that only the old version answers. The old version runs only if the new one has failed."""
        if old.content.runnable == new.content.runnable:
            return []
        async with self._store.staging() as staging:
            if (known := await self.known_inputs(old, staging)) is None:
                return []
            if known.file.name == new.record.versions[new.number].answered_inputs:
                return []
            results = tried.get(known.file.name) or await self._run(new.content, known, staging)
            if results.is_clean:
                return []
            answered: list[Part] = []
            with _unless_broken():
                answered = (await self._run(old.content, known, staging)).answered
        if (failure := results.failure_among(answered)) is None:
            return []
        inputs = "a made-up input" if known.is_made_up else "samples"
        return [f"version {new.number} fails on {inputs} that version {old.number} answers: {failure}"]

    async def _differences(self, old: Version, new: Version, with_state: bool = True) -> list[str]:
        """Lists the breaking changes that show without a run."""
        was: Analysis | None = None
        with _unless_broken():
            was = await self._analyses.get(old.content)
        if was is None:
            return []
        now = await self._analyses.get(new.content)
        problems = breaking_changes(was.signature, now.signature, new.number)
        had, has = self._manager.settings(*old, was.signature), self._manager.settings(*new, now.signature)
        plan = self._manager.tasks.plan
        problems += lost_task(await plan(old.content, was, had), await plan(new.content, now, has), new.number)
        if with_state:
            problems += lost_state(had.state, has.state, new.number)
        return problems

    async def _run(self, content: Content, known: KnownInputs, staging: Staging) -> SampleResults:
        async with self._store.hold() as blobs:
            source = served(content, await blobs.fetch([content.runnable, *content.weights.values()]))
            return await self._sandbox.run(staging.folder, TryInputs(source, known))


@contextlib.contextmanager
def _unless_broken() -> Iterator[None]:
    """A version whose files are damaged, or that no longer loads, must not stand in the way of its replacement."""
    try:
        yield
    except ServiceError as error:
        if is_outage(error):
            raise


def _with_traffic(weights: Mapping[int, float]) -> list[int]:
    """Returns the versions that get traffic, the heaviest first."""
    return sorted((number for number in weights if weights[number]), key=lambda number: (-weights[number], number))


def _listed(problems: list[str]) -> str:
    more = len(problems) - _MOST_PROBLEMS_LISTED
    return ", ".join(problems[:_MOST_PROBLEMS_LISTED]) + (f", and {more} more" if more > 0 else "")
