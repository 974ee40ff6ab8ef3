"""Shares this process's counts through the store, and adds up those of all processes."""

import uuid
from collections import defaultdict
from dataclasses import dataclass, field

from service.core import logs
from service.core.errors import ServiceError
from service.core.tally import Tally
from service.models.registry import Registry
from service.store.records import ModelRecord
from service.store.reports import Report
from service.store.store import Store


@dataclass
class _Own:
    rollout: int
    report: Report = field(default_factory=Report)
    written: str = ""
    is_failing: bool = False


class Reporting:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._process = uuid.uuid4().hex
        self._own: dict[str, _Own] = {}
        # The models whose report may lack counts. It needs one more write after its rollout has ended.
        self.unfinished = set[str]()
        registry.observers.append(self._note_step)

    async def write(self, name: str) -> bool:
        """Stores the counts if they have changed, and returns whether they had."""
        if (state := self._registry.find(name)) is None or state.tally is None:
            self.unfinished.discard(name)
        if (own := self._own.get(name)) is None or all(each == Tally() for each in own.report.tallies.values()):
            return False
        if (content := own.report.model_dump_json()) == own.written:
            return False
        try:
            await self._store.write_report(name, own.rollout, self._process, content.encode())
        except ServiceError as error:
            # This process can still judge by its own counts, and a full store has a reserve for a rollback.
            if not own.is_failing:
                logs.warning("a rollout's counts cannot be shared with others", model=name, reason=error.message)
            own.is_failing = True
        else:
            own.written, own.is_failing = content, False
        return True

    async def totals(self, name: str, rollout: int) -> tuple[defaultdict[int, Tally], int]:
        """Returns the tally of each step over all processes, and how many reports they came from."""
        reports = await self._store.read_reports(name, rollout, self._process)
        if (own := self._own.get(name)) is not None and own.rollout == rollout:
            reports.append(own.report)
        totals = defaultdict[int, Tally](Tally)
        for report in reports:
            for index, tally in report.tallies.items():
                totals[index].add(tally)
        return totals, len(reports)

    def _note_step(self, record: ModelRecord) -> None:
        """Puts the tally that the request path is filling in into this process's report."""
        name, rollout = record.name, record.rollout
        if (state := self._registry.find(name)) is None or rollout is None:
            self._own.pop(name, None)
        elif state.tally is not None:
            if name not in self._own or self._own[name].rollout != rollout.id:
                self._own[name] = _Own(rollout.id)
            self._own[name].report.tallies[rollout.index] = state.tally
            self.unfinished.add(name)
