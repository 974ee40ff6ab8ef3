"""Keeps each sequence with one instance of a Python model, whose process holds its state."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from service.core.errors import Conflict
from service.models.python.job import PythonJob
from service.sandbox.python.wire import Item


class SequenceBatches:
    """A sequence's slot, which it gets before it comes here, says its instance and its place in that one's batches."""

    def __init__(self, config: Mapping[str, Any], instances: int, most_sequences: int) -> None:
        batching = config["sequence_batching"]
        self._instances, self._most_rows = instances, max(1, config.get("max_batch_size", 0))
        controls = [(each["name"], one) for each in batching.get("control_input", ()) for one in each["control"]]
        self._false = {
            name: values[0] for name, one in controls for key, values in one.items() if key.endswith("_false_true")
        }
        # Such a model may keep its state by the place in the batch.
        self._has_fixed_places = "oldest" not in batching and any(
            one.get("kind") == "CONTROL_SEQUENCE_READY" for _, one in controls
        )
        # The open sequences that their instance's current process has seen start, least recently used first.
        self._started: dict[tuple[int, int | str], None] = {}
        self._most_sequences = most_sequences

    def is_lost(self, job: PythonJob) -> bool:
        return not job.request.sequence_start and _key(job) not in self._started

    def of_instance(self, instance: int, jobs: Iterable[PythonJob]) -> list[PythonJob]:
        return [job for job in jobs if _slot(job) % self._instances == instance]

    def next_batch(self, instance: int, jobs: Iterable[PythonJob]) -> list[PythonJob | Item]:
        """The instance's first job, and the jobs of its other sequences that can share the run."""
        own = self.of_instance(instance, jobs)
        chosen: dict[int, PythonJob] = {}
        for job in own:
            if job.group == own[0].group and len(chosen) < self._most_rows:
                chosen.setdefault(_slot(job) // self._instances, job)
        if not chosen or not self._has_fixed_places:
            return list(chosen.values())
        return [chosen.get(place) or self._filler(own[0]) for place in range(max(chosen) + 1)]

    def note_turn(self, job: PythonJob, has_answered: bool) -> None:
        self._started.pop(_key(job), None)
        if not (job.request.sequence_end if has_answered else job.request.sequence_start):
            self._started[_key(job)] = None
        # Nothing reports a sequence that has expired, but those are the least recently used.
        if len(self._started) > self._most_sequences:
            del self._started[next(iter(self._started))]

    def forget(self, instance: int) -> None:
        self._started = {key: None for key in self._started if key[0] % self._instances != instance}

    def _filler(self, like: PythonJob) -> Item:
        """A request for a slot that has none, whose controls are all false."""
        tensors = {
            name: np.full_like(array, self._false.get(name, "" if array.dtype.hasobject else 0))
            for name, array in like.feeds.items()
        }
        return Item({"outputs": []}, tensors)


def sequence_lost() -> Conflict:
    return Conflict("sequence_broken", "the sequence's state was in a process that has been replaced; start it again")


def _slot(job: PythonJob) -> int:
    return job.request.sequence_slot or 0


def _key(job: PythonJob) -> tuple[int, int | str]:
    return _slot(job), job.request.sequence_id
