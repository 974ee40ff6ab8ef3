"""The turns of sequences that a model sends to another, as an ensemble's step or as a Python model's own request."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar

from service.codecs.sequence import SequenceStep
from service.core.request_context import current_request
from service.inference.call import AwaitedCall
from service.inference.sequences import Sequences
from service.inference.turn import Turn
from service.inference.turn_order import Sender
from service.models.calls import Callee

# That of the outer request, so that callers with different keys cannot reach each other's sequences through a model.
caller_key = ContextVar("caller_key", default=b"")


class _InnerCall(AwaitedCall[None]):
    def __init__(self, is_gone: Callable[[], bool]) -> None:
        super().__init__()
        self._is_gone = is_gone

    def is_gone(self) -> bool:
        return self._is_gone()

    def sender(self) -> Sender:
        return Sender(caller_key.get(), self.started, self._is_gone)

    def refusal(self, error: Exception) -> None:
        return None


def inner_turn(
    sequences: Sequences, callee: Callee, deadline: float, is_gone: Callable[[], bool]
) -> AbstractAsyncContextManager[Turn]:
    """The current request's turn. A sequence begins on the callee's version, and then stays on its own."""
    request, call = current_request.get(), _InnerCall(is_gone)
    step = SequenceStep(str(request.sequence_id), request.sequence_start, request.sequence_end, None)
    model = f"{callee.name}:{callee.version}" if step.start else callee.name
    return sequences.turn(call, model, step, 1000 * (deadline - call.started))
