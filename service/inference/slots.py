"""Ties each sequence of a Python model to one instance, whose code keeps the sequence's state."""

import asyncio
import itertools
from typing import Generic, TypeVar

from service.models.servable import Servable

_Holder = TypeVar("_Holder")


class Slots(Generic[_Holder]):
    """Slot N is on instance N modulo the number of instances. Used on the event loop only.

    With Triton's `direct` strategy a slot belongs to one sequence at a time, so a model need not tell sequences apart.
    With `oldest` it must do so by their ids, and the slots are shared.
    """

    def __init__(self, servable: Servable) -> None:
        config = servable.triton_config.config
        instances = sum(group.get("count", 1) for group in config.get("instance_group", ())) or 1
        self._count: int = instances * config.get("max_batch_size", 1)
        self._are_shared = "oldest" in config["sequence_batching"]
        self._next_shared = itertools.count()
        self._free = asyncio.Semaphore(self._count)
        self.holders: dict[int, _Holder] = {}

    async def take(self, holder: _Holder) -> int:
        """Waits for a free slot, in the order of arrival."""
        if self._are_shared:
            return next(self._next_shared) % self._count
        await self._free.acquire()
        slot = next(each for each in itertools.count() if each not in self.holders)
        self.holders[slot] = holder
        return slot

    def release(self, slot: int) -> None:
        if not self._are_shared:
            del self.holders[slot]
            self._free.release()
