"""The turns of sequences that a model sends to another, as an ensemble's step or as a Python model's own request."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar

from service.codecs.sequence import SequenceStep
from service.core.names import Ref
from service.core.request_context import current_request
from service.inference.call import AwaitedCall
from service.inference.sequences import EnsembleStep, Sequences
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


class StepTurns(AsyncExitStack):
    """Keeps the turns of an ensemble's steps open until its own ends, so that their states advance only with it."""

    def __init__(self, ensemble: str) -> None:
        super().__init__()
        self._turns: dict[Ref, Turn] = {}
        self._locks = defaultdict[Ref, asyncio.Lock](asyncio.Lock)
        current_request.set(current_request.get()._replace(sequence_ensemble=ensemble))
        _step_turns.set(self)

    @asynccontextmanager
    async def turn(self, ref: Ref, opening: AbstractAsyncContextManager[Turn]) -> AsyncIterator[Turn]:
        """As in Triton, steps with the same model take turns in one sequence, and each `start` begins it again."""
        async with self._locks[ref]:
            if ref not in self._turns:
                self._turns[ref] = await self.enter_async_context(opening)
            elif current_request.get().sequence_start:
                self._turns[ref].state = None
            yield self._turns[ref]


_step_turns = ContextVar[StepTurns]("step_turns")


def inner_turn(
    sequences: Sequences, callee: Callee, deadline: float, is_gone: Callable[[], bool]
) -> AbstractAsyncContextManager[Turn]:
    """The current request's turn. A sequence begins on the callee's version, and then stays on its own."""
    request, call = current_request.get(), _InnerCall(is_gone)
    step = SequenceStep(str(request.sequence_id), request.sequence_start, request.sequence_end, None)
    model = f"{callee.ref.name}:{callee.version}" if step.start else callee.ref.name
    part_of = EnsembleStep(request.sequence_ensemble, callee.ref) if request.sequence_ensemble else None
    opening = sequences.turn(call, model, step, 1000 * (deadline - call.started), part_of)
    return _step_turns.get().turn(callee.ref, opening) if part_of else opening
