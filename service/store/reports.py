"""Each process's counts for a rollout. Only that process writes them, so they need no lock. Every function blocks."""

import contextlib

from pydantic import BaseModel

from service.core.errors import Unavailable
from service.core.tally import Tally
from service.store import layout
from service.store.backend import Backend
from service.store.ledger import Ledger
from service.store.records import parsed


class Report(BaseModel):
    # By the step's position. The counts are totals, so a write that is lost or repeated does no harm.
    tallies: dict[int, Tally] = {}


def read_others(backend: Backend, name: str, rollout: int, process: str) -> list[Report]:
    """Returns the reports of all other processes, also of those that have ended. A damaged one is left out."""
    folder, own = layout.model_folder(name), layout.report(name, rollout, process)
    keys = [key for key in backend.keys(own.rpartition("/")[0]) if layout.reported(key) == (folder, rollout)]
    return [report for key in keys if key != own and (report := parsed(Report, backend.read(key)))]


def trim(backend: Backend, ledger: Ledger) -> None:
    """Deletes the reports of all but each model's latest rollout."""
    # Listed before the records are read, so that no report is newer than its record.
    found = {key: whose for key in backend.keys(layout.ROLLOUTS) if (whose := layout.reported(key))}
    for folder in {folder for folder, _ in found.values()}:
        with contextlib.suppress(Unavailable):
            record = ledger.read_folder(folder)
            latest = record.rollout.id if record and record.rollout else None
            for key, (owner, rollout) in found.items():
                if owner == folder and rollout != latest:
                    backend.delete(key)
