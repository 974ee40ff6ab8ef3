"""Refuses requests for a full queue before they are parsed, so that an overload leaves the cores to the model."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from service.core.errors import Unavailable
from service.inference.call import Call
from service.inference.router import Router

# How long after a refusal requests are still checked before they are parsed.
_WATCH_SECONDS = 1
# Refusals beyond this count wait for the end of the round. Callers that retry at once would otherwise fill a core.
_ROUND_SECONDS, _PROMPT_REFUSALS = 0.1, 20


class Shedding:
    def __init__(self, router: Router) -> None:
        self._router = router
        # By time.perf_counter. After it, `require_room` refuses nothing.
        self.until = 0.0
        # The refs that met a full queue, as their callers wrote them.
        self._refs: set[str | None] = set()
        self._refusals = 0
        self._delayed: list[Callable[[], None]] = []

    def begin(self, model: str | None) -> None:
        """Notes that this ref's queue has refused a request."""
        now = time.perf_counter()
        if now > self.until:
            self._refs.clear()
        self._refs.add(model)
        self.until = now + _WATCH_SECONDS

    def require_room(self, call: Call[Any], model: str | None, may_be_turn: bool = True) -> None:
        """Raises Unavailable if the ref's queue was full lately, and still is."""
        if call.started >= self.until or model not in self._refs:
            return
        servable = self._router.loaded(call, self._router.ref(model))
        try:
            # A turn stays on its sequence's version, which may not be the one that the ref names now.
            if servable is not None and not (may_be_turn and servable.keeps_sequences):
                servable.require_room()
        except Unavailable:
            self.until = call.started + _WATCH_SECONDS
            raise
        # The model was only a guess, and its alias may move before the body has arrived.
        call.model, call.version, call.meter = "", 0, None

    def throttle(self, send_refusal: Callable[[], None]) -> None:
        if not self._refusals:
            asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._end_round)
        self._refusals += 1
        if self._refusals > _PROMPT_REFUSALS:
            self._delayed.append(send_refusal)
        else:
            send_refusal()

    def _end_round(self) -> None:
        delayed, self._delayed, self._refusals = self._delayed, [], 0
        for send_refusal in delayed:
            send_refusal()
