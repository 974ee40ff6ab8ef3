"""What a transport and a protocol hand to `Inference`: a call, and the prediction that it carries."""

import asyncio
import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Self, TypeVar

from service.codecs.sequence import SequenceStep
from service.core.counters import VersionMeter
from service.core.request_context import NO_CONTEXT, RequestContext
from service.core.tensors import Feeds, Signature
from service.inference.in_flight import PIECE_BYTES
from service.inference.timings import Timings
from service.inference.turn_order import Sender
from service.scheduling import rows
from service.scheduling.execution import Answer
from service.scheduling.timeline import Phase, Run, Timeline
from service.schemas.tasks import TaskName

_Reply = TypeVar("_Reply")
# In a log line or a span, a caller's path or id is cut to so many characters.
LONGEST_FIELD = 300


class Call(ABC, Generic[_Reply]):
    """One request, from its arrival to its reply. Each transport has a subclass."""

    # By time.perf_counter.
    started: float
    # These are set when its version is chosen, so that even a failure is counted in the right place.
    model = ""
    version = 0
    meter: VersionMeter | None = None
    # The bytes that this call holds of the in-flight limit.
    held = 0
    is_turn = False
    # The HTTP status of its reply.
    status = 200
    # Where its time went. A call of an inline batch usually has only that batch's run.
    timeline: Timeline | None = None
    inline_run: Run | None = None
    _timings: Timings | None = None
    # Set if it had to wait for the server's start, before `started`. That wait does not count against its deadline.
    _waited_since: float | None = None
    # Made up once it is logged, if its caller sent no id. The reply carries it.
    given_id: str | None = None
    # Set if it is traced.
    trace_id: int | None = None

    @property
    def arrived(self) -> float:
        return self._waited_since or self.started

    @property
    def path(self) -> str:
        """Its HTTP path or gRPC method."""
        return ""

    @property
    def routing_key(self) -> bytes | None:
        """Calls with the same key get the same version of a weighted alias. An empty one counts as none."""
        return self.header(b"x-routing-key") or None

    @property
    def log_fields(self) -> dict[str, object]:
        """The model and version for a log line, once they are chosen."""
        return {"model": self.model, "version": self.version} if self.version else {}

    def header(self, name: bytes) -> bytes | None:
        """Returns an HTTP header or gRPC's metadata, by its name in lower case."""
        return None

    def enter(self, phase: Phase) -> Timeline:
        """Records that its time goes into this phase from now on."""
        if self.timeline is None:
            self.timeline = Timeline()
        self.timeline.enter(phase)
        return self.timeline

    def waited_for_start(self, since: float) -> None:
        self._waited_since = since
        self.enter("parse").marks.insert(0, (since, "load"))

    def timings(self) -> Timings:
        """Call it once the reply is ready. The header, the log and the span then all get the same figures."""
        if self._timings is None:
            self._timings = Timings.of(self.arrived, time.perf_counter(), self.timeline, self.inline_run)
        return self._timings

    def fields(self) -> dict[str, str | int]:
        """What identifies it in the log of requests and in its span."""
        sent_id = (self.header(b"x-request-id") or b"")[:LONGEST_FIELD].decode(errors="backslashreplace")
        fields: dict[str, str | int] = {
            "request_id": sent_id or self.given_id or "",
            "model": self.model,
            "version": self.version,
        }
        return {key: value for key, value in fields.items() if value}

    def span_attributes(self) -> dict[str, str | int]:
        """Those that OpenTelemetry's conventions define for its protocol."""
        return {}

    def added_headers(self, with_timing: bool) -> list[tuple[str, str]]:
        """For its reply: the id that it was given, if any, and its timings."""
        headers = [("x-request-id", self.given_id)] if self.given_id else []
        return [*headers, ("server-timing", self.timings().server_timing(self.version))] if with_timing else headers

    @abstractmethod
    def is_gone(self) -> bool:
        """Whether the caller has disconnected or cancelled."""

    @abstractmethod
    def sender(self) -> Sender:
        """Describes the caller. It is needed only where sequences may be involved."""

    @abstractmethod
    def adopt(self, task: asyncio.Task[None]) -> None:
        """Keeps the task that works on this call alive. Cancelling it ends the call."""

    @abstractmethod
    def refusal(self, error: Exception) -> _Reply:
        """Logs the error, sets `status`, and returns the error's reply."""

    @abstractmethod
    def complete(self, reply: _Reply) -> None:
        """Sends the reply. It is called exactly once."""


class AwaitedCall(Call[_Reply]):
    """A call whose reply is awaited, for a transport that has a task for each request anyway."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self._reply: asyncio.Future[_Reply] = asyncio.get_running_loop().create_future()
        self._task: asyncio.Task[None] | None = None

    async def reply(self) -> _Reply:
        """Cancelling this wait cancels the work."""
        try:
            return await self._reply
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        if self._task is not None:
            # Deferred, since a task that is cancelled before its first step would never complete the call.
            asyncio.get_running_loop().call_soon(self._task.cancel)

    def adopt(self, task: asyncio.Task[None]) -> None:
        self._task = task

    def complete(self, reply: _Reply) -> None:
        self._task = None
        if not self._reply.done():
            self._reply.set_result(reply)


class Prediction(ABC, Generic[_Reply]):
    """A parsed request that has not been checked against a model yet. Each protocol has a subclass."""

    call: Call[_Reply]
    model: str | None
    timeout_ms: float | None
    sequence: SequenceStep | None
    # Predictions with the same key ask one model for the same outputs in the same form. None is for one whose
    # conversion or encoding may be slow, or that is a sequence's turn.
    batch_key: Hashable | None = None
    body_bytes: int
    # The tasks that can answer it, if it is for its version's task and not for the model itself. It has no `batch_key`.
    tasks: tuple[TaskName, ...] = ()
    # Whether `feeds` is slow enough to need a thread.
    is_large = False
    # A larger answer is encoded on a thread.
    quick_answer_bytes = PIECE_BYTES

    @property
    def context(self) -> RequestContext:
        """An inline batch never asks for it."""
        if (step := self.sequence) is None:
            return NO_CONTEXT
        return RequestContext(sequence_id=step.id, sequence_start=step.start, sequence_end=step.end)

    @property
    @abstractmethod
    def has_inputs(self) -> bool: ...

    @abstractmethod
    def output_names(self, signature: Signature) -> tuple[str, ...]: ...

    @abstractmethod
    def feeds(self, signature: Signature) -> Feeds: ...

    @abstractmethod
    def discard_inputs(self) -> None:
        """Frees the parsed form, which is many times the size of the tensors."""

    @abstractmethod
    def encode(self, signature: Signature, names: tuple[str, ...], answer: Answer, turn: int | None) -> _Reply: ...

    def copy_for(self, call: Call[Any]) -> Self:
        """Returns the same request, to be converted for that call's version. The two share their parsed inputs."""
        other = copy.copy(self)
        other.call = call
        return other

    @classmethod
    def stacked_feeds(cls, batch: Sequence[Self], signature: Signature) -> tuple[Feeds, list[int]]:
        """Returns the feeds joined on the first axis, and each one's row count. Raises if they do not stack."""
        each = [prediction.feeds(signature) for prediction in batch]
        axes = dict.fromkeys(signature.row_inputs, 0)
        if len({rows.group_key(feeds, axes, ()) for feeds in each}) > 1 or {len(feeds) for feeds in each} != {
            len(axes)
        }:
            raise rows.RowsMismatch
        if not all(sizes := [rows.count_rows(feeds, axes) or 0 for feeds in each]):
            raise rows.RowsMismatch
        return rows.stack(each, axes), sizes

    @classmethod
    def encode_each(
        cls, batch: Sequence[Self], signature: Signature, names: tuple[str, ...], answer: Answer, sizes: list[int]
    ) -> list[_Reply]:
        """Splits the answer to `stacked_feeds` into one reply for each prediction."""
        parts = rows.unstack(answer.outputs, [0] * len(names), sizes)
        return [
            prediction.encode(signature, names, Answer(part, answer.devices), None)
            for prediction, part in zip(batch, parts, strict=True)
        ]
