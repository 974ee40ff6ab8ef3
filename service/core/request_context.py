"""What a request says beside its tensors, for the queue, for Python models and for the steps of an ensemble."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple


class RequestContext(NamedTuple):
    """A field is as the caller sent it, and is empty or 0 if it was not sent."""

    id: str = ""
    # 1 is the most urgent.
    priority: int = 0
    timeout_microseconds: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    # Set by the server: the slot of a Python model's sequence, which decides its instance.
    sequence_slot: int | None = None
    # Set by the server: the ensemble that keeps the sequence, if one does.
    sequence_ensemble: str = ""
    # Those that the protocol does not define.
    parameters: Mapping[str, str | int | float | bool] = MappingProxyType({})

    @property
    def is_plain(self) -> bool:
        """Whether it leaves the order and the time of its runs to the server."""
        return not (
            self.priority or self.timeout_microseconds or self.sequence_id or self.sequence_start or self.sequence_end
        )


NO_CONTEXT = RequestContext()

# The request that this task works for. A task that it starts, such as an ensemble's step, inherits it.
current_request = ContextVar[RequestContext]("current_request", default=NO_CONTEXT)
# Adds bytes to those that the request holds against `max_queued_mb`, until it ends. It may raise Unavailable.
hold_bytes = ContextVar[Callable[[int], None]]("hold_bytes", default=lambda size: None)
