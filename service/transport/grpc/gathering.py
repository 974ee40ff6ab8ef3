"""Gathers unary calls into inline batches.

grpc accepts one call in each iteration of the event loop, however many are waiting. Submitted as they came, each would
be a batch of its own, which costs a small model more than grpc does.
"""

import asyncio
from typing import Any

from service.inference.call import Prediction
from service.inference.inference import Inference
from service.transport.grpc.rpc import Rpc

# A call that was waiting in grpc reaches its handler within this many iterations after the message of the one before.
_ITERATIONS = 8
_LONGEST_WAIT_SECONDS = 0.003


class Gathering:
    """Holds predictions only while further calls are being read, so a lone call waits for no timer."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._held: list[Prediction[Any]] = []
        # The call that began last, until its message has come. A stalled one thus delays at most one batch.
        self._awaited: Rpc | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._iterations_left = 0

    async def read(self, rpc: Rpc) -> bytes:
        self._awaited = rpc
        try:
            return await rpc.only_message()
        finally:
            if self._awaited is rpc:
                self._awaited = None

    def add(self, prediction: Prediction[Any]) -> None:
        if prediction.batch_key is None:
            self._inference.submit([prediction])
            return
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_WAIT_SECONDS, self._expire)
        self._held.append(prediction)
        if not self._iterations_left:
            asyncio.get_running_loop().call_soon(self._look)
        self._iterations_left = _ITERATIONS

    def _look(self) -> None:
        self._iterations_left -= 1
        if self._awaited is not None:
            self._iterations_left = 0
        elif self._iterations_left:
            asyncio.get_running_loop().call_soon(self._look)
        else:
            self._submit()

    def _expire(self) -> None:
        self._awaited = None
        self._submit()

    def _submit(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        self._inference.submit(held, at_once=True)
