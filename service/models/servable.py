"""A loaded version of a model, of any kind."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from service.core.counters import VersionMeter
from service.core.errors import ServiceError
from service.core.names import Ref
from service.core.request_context import RequestContext, current_request
from service.core.settings import Settings
from service.core.tensors import Feeds, Signature
from service.models.adapters import Adapters
from service.models.budget import Footprint
from service.runtime.devices import CPU
from service.scheduling.execution import Answer
from service.schemas.queue_policy import QueuePolicy
from service.schemas.triton_config import TritonConfig


class Stack(NamedTuple):
    """Plain requests whose tensors have the same shapes, and are joined on their first axis."""

    requests: Sequence[RequestContext]
    # Of each request.
    rows: int

    @property
    def total_rows(self) -> int:
        return self.rows * len(self.requests)

    def split(self, tensors: Feeds) -> list[Feeds]:
        rows, named = self.rows, tensors.items()
        return [{name: each[at : at + rows] for name, each in named} for at in range(0, self.total_rows, rows)]


class Servable(ABC):
    """Answers all that it accepts, even once it is replaced. What it holds is freed with the last reference to it.

    Feeds must fit `signature`, and times are by time.perf_counter. Used on the event loop only.
    """

    # Replaced whenever the version's record changes.
    triton_config = TritonConfig()

    def __init__(self, signature: Signature, settings: Settings, meter: VersionMeter) -> None:
        self.signature, self.settings, self.meter = signature, settings, meter
        # When a caller last asked for this version by its number, or a sequence used it.
        self.last_pinned = -math.inf
        self._last_used = time.perf_counter()
        # For the calls of other models.
        self.adapters = Adapters(signature)

    @abstractmethod
    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        """Queues the request and returns its answer. Raises a ServiceError, or CallerGone.

        It counts its queue and its runs in `meter`. Whoever calls it counts the request and its status.
        """

    async def predict_stack(
        self, stack: Stack, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer | list[Answer | ServiceError] | None:
        """Like `predict` for each request. Returns one stacked answer if their results allow it, and else a list.

        Gives None, with no effect, if each request needs `predict`. An error that it raises is that of them all.
        """
        return None

    @abstractmethod
    def require_room(self) -> None:
        """Raises Unavailable if any request would be refused now."""

    def deadline(self, started: float, timeout_ms: float | None) -> float:
        return started + (timeout_ms or self.settings.timeout_ms) / 1000

    def queue_policy(self) -> QueuePolicy:
        """The current request's place and time in the queue."""
        return self.triton_config.queue_policies.of(current_request.get())

    @property
    def keeps_sequences(self) -> bool:
        return bool(self.settings.state) or "sequence_batching" in self.triton_config.config

    @property
    def idle_seconds(self) -> float | None:
        """How long its sequences last without a turn, if its configuration says so."""
        return self.triton_config.idle_seconds

    def change_limits(self, settings: Settings) -> None:
        """Applies settings that differ only in the queue's limits. Any other change needs a new Servable."""
        self.settings = settings

    @property
    def merges(self) -> bool:
        """Whether requests may share a run."""
        return False

    @property
    def devices(self) -> tuple[str, ...]:
        return (CPU,)

    @property
    def footprint(self) -> Footprint:
        """What it counts as in the memory budget, without the versions that it depends on."""
        return {}

    @property
    def failure(self) -> str | None:
        """Why it cannot answer now, if it cannot."""
        return None

    @property
    def depends_on(self) -> tuple[Ref, ...]:
        """The models that it calls directly, each with a version's number or the alias `live`."""
        return ()

    @property
    def last_used(self) -> float:
        return self._last_used

    def note_use(self, when: float) -> None:
        self._last_used = when

    @property
    def inline_rows(self) -> int:
        """How many rows are worth stacking on the first axis for `predict_inline` now. 0 unless the model is quick."""
        return 0

    def predict_inline(self, feeds: Feeds, outputs: tuple[str, ...], sizes: list[int]) -> Answer | None:
        """Answers at once, for stacked requests of these row counts, or for one request if `sizes` is empty.

        Gives None if that fails or would take too long. Each request then needs `predict`, which gives its own error.
        """
        return None
