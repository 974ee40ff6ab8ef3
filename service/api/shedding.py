"""Refuses requests for a full queue before they are parsed, so that an overload leaves the cores to the model."""

import asyncio
import time

from service.errors import Unavailable
from service.serving.predictor import Call, Predictor
from service.wire.glance import glance
from service.wire.npy import NPY, NPZ

# How long after a refusal requests are still glanced at.
_WATCH_SECONDS = 1
# In each round, refusals past this many are sent at its end. Callers that retry at once would otherwise fill a core.
_ROUND_SECONDS = 0.1
_PROMPT_REFUSALS = 20


class Shedding:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        # By time.perf_counter. After it, `require_room` is not worth a call.
        self.until = 0.0
        # The refs that met a full queue, as their callers wrote them.
        self._refs: set[str | None] = set()
        self._refusals = 0
        self._round_over = asyncio.Event()

    async def take_turn(self) -> None:
        """Comes before each refusal."""
        if not self._refusals:
            self._round_over.clear()
            asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._end_round)
        self._refusals += 1
        if self._refusals > _PROMPT_REFUSALS:
            await self._round_over.wait()

    def _end_round(self) -> None:
        self._refusals = 0
        self._round_over.set()

    def begin(self, model: str | None) -> None:
        now = time.perf_counter()
        if now > self.until:
            self._refs.clear()
        self._refs.add(model)
        self.until = now + _WATCH_SECONDS

    def require_room(self, call: Call, query: bytes, body: bytes | None = None, media_type: str = "") -> None:
        """`body` is None until it has arrived. When in doubt, the request goes on to be parsed."""
        text = b"" if body is None or media_type in (NPY, NPZ) else body
        names_model = b"model" in query or b'"model"' in text
        model = glance(query, text).get("model") if names_model else None
        if model not in self._refs or (model is None and (names_model or body is None)):
            return
        self.require_room_for(call, model, b"sequence" in query or b'"sequence"' in text)

    def require_room_for(self, call: Call, model: str | None, may_be_turn: bool = True) -> None:
        if call.started >= self.until or model not in self._refs:
            return
        trial = Call(call.started, call.meter)
        batcher = self._predictor.loaded(trial, model)
        # A sequence stays on its own version, whatever the ref means by now.
        if batcher is None or (batcher.settings.state and may_be_turn):
            return
        try:
            batcher.require_room()
        except Unavailable:
            call.model, call.version, call.meter = trial.model, trial.version, trial.meter
            self.until = call.started + _WATCH_SECONDS
            raise
