"""The one entry point of predictions: every request of every protocol ends in `submit` or `refuse`."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from service.codecs.limits import output_bytes, output_too_large
from service.codecs.sequence import SequenceStep
from service.core.counters import VersionMeter
from service.core.errors import Invalid, Unavailable, shut_down
from service.core.request_context import current_request, hold_bytes
from service.core.tensors import Feeds, Signature
from service.core.waiting import until
from service.inference.call import Call, Prediction
from service.inference.in_flight import PIECE_BYTES, InFlightBytes
from service.inference.inline import InlineBatch, answer_inline
from service.inference.inner_turns import StepTurns, caller_key
from service.inference.rollouts.step import Step, Steps
from service.inference.router import Router
from service.inference.sequences import Sequences
from service.inference.shedding import Shedding
from service.models.kept_requests import KeptRequests
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.models.tasks.kinds import task_of
from service.runtime.agreement import has_nan
from service.scheduling.execution import Answer
from service.scheduling.timeline import current_timeline

# Gets calls that have just been answered, all by one version and with one status. It must not block or raise.
Hook: TypeAlias = Callable[[Sequence[Call[Any]]], None]
# Like a hook, but called just before the replies are sent. It also gets the time at which the oldest call arrived.
EarlyHook: TypeAlias = Callable[[Sequence[Call[Any]], float], None]
# The replies of so many inline batches wait for the last of them.
_BATCHES_AT_ONCE = 8


class Inference:
    """Used on the event loop only."""

    def __init__(
        self,
        router: Router,
        sequences: Sequences,
        in_flight: InFlightBytes,
        unattributed: VersionMeter,
        output_limit: int,
        steps: Steps,
        kept: KeptRequests,
    ) -> None:
        self.in_flight = in_flight
        self.shedding = Shedding(router)
        self.hooks: list[Hook] = []
        self.early_hooks: list[EarlyHook] = []
        self._router = router
        self._sequences = sequences
        self._unattributed = unattributed
        self._output_limit = output_limit
        self._steps = steps
        self._kept = kept
        self._waiting = defaultdict[Hashable, list[Prediction[Any]]](list)

    def submit(self, predictions: Sequence[Prediction[Any]], at_once: bool = False) -> None:
        """Completes each one's call, with an answer or a refusal.

        Unless `at_once`, they wait for the others of this iteration of the event loop. Where their model is quick, they
        are converted, run and encoded as one inline batch. Any other gets a task, and goes through its version's queue.
        """
        if not (at_once or self._waiting):
            asyncio.get_running_loop().call_soon(self._flush)
        for prediction in predictions:
            if prediction.batch_key is None:
                self._start(prediction)
            else:
                self._waiting[prediction.batch_key].append(prediction)
        if at_once:
            self._flush()

    def refuse(self, call: Call[Any], error: Exception, turn: tuple[str | None, SequenceStep] | None = None) -> None:
        """Completes a call that could not be read. `turn` is its model and step, if it was a sequence's turn."""
        if turn is None:
            self._fail(call, error)
        else:
            call.adopt(asyncio.create_task(self._settle(call, self._lose_turn(call, error, *turn))))

    def _flush(self) -> None:
        groups, self._waiting, batches = self._waiting, defaultdict(list), []
        for group in groups.values():
            for servable, share in self._router.split(group):
                if servable is None or not (rows := servable.inline_rows):
                    for prediction in share:
                        self._start(prediction, servable)
                    continue
                # This assumes one row for each request. If they have more and overfill the batch, they are queued.
                for start in range(0, len(share), rows):
                    batches.append(InlineBatch(servable, share[start : start + rows]))
                    if len(batches) == _BATCHES_AT_ONCE:
                        self._answer_inline(batches)
                        batches = []
        self._answer_inline(batches)

    def _answer_inline(self, batches: list[InlineBatch]) -> None:
        answer_inline(batches)
        for batch in batches:
            if batch.replies is not None:
                for call in batch.calls:
                    call.inline_run = batch.shared_run
                self._complete(batch.calls, batch.replies, batch.starts)
                batch.record(self._kept)
                if (step := self._steps.step_of(batch.predictions[0])) is not None:
                    step.answered(batch.predictions)
                continue
            # Each is handled alone, and so gets its own error.
            for prediction in batch.predictions:
                self._start(prediction, batch.servable)

    def _start(self, prediction: Prediction[Any], servable: Servable | None = None) -> None:
        prediction.call.enter("queue")
        prediction.call.adopt(asyncio.create_task(self._settle(prediction.call, self._answer(prediction, servable))))

    async def _settle(self, call: Call[Any], work: Coroutine[None, None, Any]) -> None:
        try:
            reply = await work
        except asyncio.CancelledError:
            self._fail(call, shut_down())
        except Exception as error:
            self._fail(call, error)
        else:
            self._complete([call], [reply])

    async def _answer(self, prediction: Prediction[Any], servable: Servable | None) -> Any:
        call, has_inputs = prediction.call, True
        current_request.set(prediction.context)
        try:
            if prediction.sequence is not None and not self._router.only_reads_sequence(prediction.model):
                reply = await self._take_turn(prediction, prediction.sequence)
            else:
                self.in_flight.hold(call, max(call.held, prediction.body_bytes))
                servable = servable or await self._router.acquire(call, prediction.model, prediction.timeout_ms)
                has_inputs = self._may_copy(call, self._steps.step_of(prediction))
                reply = await self._predict(servable, prediction, has_inputs)
        except Exception as error:
            if (step := self._steps.step_of(prediction)) is not None:
                step.failed(prediction, error, has_inputs)
            raise
        if (step := self._steps.step_of(prediction)) is not None:
            step.answered([prediction], has_inputs)
        return reply

    def _may_copy(self, call: Call[Any], step: Step | None) -> bool:
        """A request that may be copied keeps its parsed form, which must not take the room of other callers."""
        return step is not None and step.wants_inputs(call.version) and self.in_flight.is_all_but_idle(call.held)

    async def _predict(self, servable: Servable, prediction: Prediction[Any], keeps_inputs: bool) -> Any:
        current_timeline.set(prediction.call.enter("parse"))
        if not isinstance(servable, OnnxServable):
            self._prepare_inner_calls(prediction)
        target = task_of(servable, prediction.tasks) if prediction.tasks else servable
        call, signature = prediction.call, target.signature
        names, deadline = prediction.output_names(signature), servable.deadline(call.started, prediction.timeout_ms)
        try:
            if prediction.is_large:
                servable.require_room()
            feeds = await self._convert(prediction, signature, deadline, keeps_inputs)
            answer = await target.predict(feeds, names, deadline, call.is_gone)
        except Unavailable as error:
            if error.code == "queue_full":
                self.shedding.begin(prediction.model)
            raise
        except Invalid as error:
            if error.code == "missing_input" and servable.keeps_sequences:
                remedy = "send `sequence` for the server to keep the state"
                # The caller of an ensemble cannot send a step's state itself.
                if error.context and servable.depends_on:
                    raise Invalid(error.code, f"{error.cause}; {remedy}") from None
                raise error.with_remedy(remedy) from None
            raise
        reply = await self._encode(prediction, signature, names, answer, None)
        if servable.settings.keep_requests:
            self._kept.offer(call.model, target, feeds)
        return reply

    async def _take_turn(self, prediction: Prediction[Any], step: SequenceStep) -> Any:
        """Converts, runs and encodes inside the turn, so that the state advances only with a reply of 200."""
        call = prediction.call
        async with self._sequences.turn(call, prediction.model, step, prediction.timeout_ms) as turn:
            current_timeline.set(call.enter("parse"))
            if not isinstance(turn.servable, OnnxServable):
                self._prepare_inner_calls(prediction)
            signature, deadline = turn.signature, turn.servable.deadline(call.started, prediction.timeout_ms)
            names = prediction.output_names(signature)
            # A sequence may end with a turn that has no inputs.
            if step.end and not step.start and signature.required and not prediction.has_inputs:
                return prediction.encode(signature, (), Answer([], turn.servable.devices), turn.number)
            feeds = await self._convert(prediction, signature, deadline)
            async with StepTurns(call.model) if turn.servable.depends_on else nullcontext():
                answer = await turn.run(feeds, names, deadline, call.is_gone)
                return await self._encode(prediction, signature, names, answer, turn.number)

    def _prepare_inner_calls(self, prediction: Prediction[Any]) -> None:
        """An ensemble or a Python model calls other models with the caller's key, and within its share of bytes."""
        call = prediction.call
        caller_key.set(call.sender().key)
        hold_bytes.set(partial(self.in_flight.hold_more, call))
        if not call.held:
            self.in_flight.hold(call, prediction.body_bytes)

    async def _lose_turn(self, call: Call[Any], error: Exception, model: str | None, step: SequenceStep) -> None:
        self.in_flight.hold(call, 0)
        await self._sequences.lose(call, model, step)
        raise error

    async def _convert(
        self, prediction: Prediction[Any], signature: Signature, deadline: float, keeps_inputs: bool = False
    ) -> Feeds:
        if not prediction.is_large:
            return _take_feeds(prediction, signature, keeps_inputs)
        feeds = await until(deadline, asyncio.to_thread(_take_feeds, prediction, signature, keeps_inputs))
        # Strings, maps and sequences stay Python objects, and so stay as large as their parsed form.
        if not keeps_inputs and all(
            type(value) is np.ndarray and not value.dtype.hasobject for value in feeds.values()
        ):
            self.in_flight.hold(prediction.call, sum(value.nbytes for value in feeds.values()))
        return feeds

    async def _encode(
        self,
        prediction: Prediction[Any],
        signature: Signature,
        names: tuple[str, ...],
        answer: Answer,
        turn: int | None,
    ) -> Any:
        prediction.call.enter("encode").devices = answer.devices
        # The size is checked before encoding, since the encoded text is several times as large.
        size = sum(map(output_bytes, answer.outputs))
        if size > self._output_limit:
            raise output_too_large(self._output_limit)
        if size > PIECE_BYTES:
            self.in_flight.hold(prediction.call, prediction.call.held + size)
        if size > prediction.quick_answer_bytes:
            reply, is_nan = await asyncio.to_thread(_encoded, prediction, signature, names, answer, turn)
        else:
            reply, is_nan = _encoded(prediction, signature, names, answer, turn)
        (prediction.call.meter or self._unattributed).nan_answers += is_nan
        return reply

    def _fail(self, call: Call[Any], error: Exception) -> None:
        reply = call.refusal(self._router.with_usable_remedy(call, error))
        # The traceback holds the request's tensors and its model, in a cycle.
        error.__traceback__ = None
        self.in_flight.hold(call, 0)
        # A turn's error has been delayed already, and at a shutdown no time is left.
        if isinstance(error, Unavailable) and error.code != "not_ready" and not call.is_turn:
            call.enter("queue")
            self.shedding.throttle(partial(self._complete, [call], [reply]))
        else:
            self._complete([call], [reply])

    def _complete(self, calls: Sequence[Call[Any]], replies: Sequence[Any], starts: Sequence[float] = ()) -> None:
        for early_hook in self.early_hooks:
            early_hook(calls, min(starts) if len(calls) > 1 else calls[0].arrived)
        for call, reply in zip(calls, replies, strict=True):
            if call.held:
                self.in_flight.hold(call, 0)
            call.complete(reply)
        meter = call.meter or self._unattributed
        meter.answered(call.status, starts or [call.started], time.perf_counter())
        for hook in self.hooks:
            hook(calls)


def _take_feeds(prediction: Prediction[Any], signature: Signature, keeps_inputs: bool) -> Feeds:
    feeds = prediction.feeds(signature)
    if not keeps_inputs:
        prediction.discard_inputs()
    return feeds


def _encoded(
    prediction: Prediction[Any], signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None
) -> tuple[Any, bool]:
    """Returns the reply, and whether it has a NaN."""
    return prediction.encode(signature, names, answer, turn), has_nan(answer.outputs)
