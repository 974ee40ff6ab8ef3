"""The open sequences of this process: their order of turns, their versions, their limits and their expiry."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from service.codecs.sequence import SequenceStep
from service.core import logs
from service.core.errors import CallerGone, Conflict, Invalid, ServiceError, Unavailable, quote
from service.core.names import Ref
from service.core.tensors import Feeds
from service.core.waiting import until
from service.inference.call import Call
from service.inference.router import Router
from service.inference.slots import Slots
from service.inference.turn import Turn, require_state_fits, state_bytes
from service.inference.turn_order import Place, TurnOrder, delay_error
from service.models.servable import Servable

# Waiting turns are not in the version's queue, so they need a limit of their own.
_MOST_TURNS_AT_ONCE = 256
# Triton's default time to expiry. Here it applies only while another sequence waits for the slot.
_SLOT_IDLE_SECONDS = 1


class Limits(NamedTuple):
    sequences: int
    idle_seconds: float
    state_bytes: int
    workers: int


class EnsembleStep(NamedTuple):
    ensemble: str
    ref: Ref


class _Id(NamedTuple):
    model: str
    key: bytes
    id: str
    # Set if the sequence is part of an ensemble's, and so apart from those of the model's own callers.
    step: EnsembleStep | None = None


@dataclass(slots=True)
class _Kept:
    """A sequence between two turns. It holds its version, even past that version's deletion."""

    order: TurnOrder
    version: int
    servable: Servable
    next_turn: int
    state: Feeds
    size: int


@dataclass(slots=True)
class _Entry:
    """A sequence id that is in use. `kept` is None until its first turn has succeeded."""

    identity: _Id
    kept: _Kept | None = None
    # Replaced by every `start`, even one that fails, so that no later turn continues an older sequence.
    order: TurnOrder = field(default_factory=TurnOrder)
    # Wakes its waiters in the order in which they came.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    expiry: asyncio.TimerHandle | None = None
    # When its last turn ended, by time.perf_counter.
    idle_since: float = 0
    # For a Python model.
    slot: "tuple[Slots[_Entry], int] | None" = None
    # For an ensemble: the sequences of its steps, which end with it.
    steps: set[_Id] = field(default_factory=set)

    def release_slot(self) -> None:
        if self.slot is not None:
            self.slot[0].release(self.slot[1])
            self.slot = None


class Sequences:
    """Used on the event loop only."""

    def __init__(self, router: Router, limits: Limits) -> None:
        self._router = router
        self._limits = limits
        self._entries: dict[_Id, _Entry] = {}
        self._slots = WeakKeyDictionary[Servable, Slots[_Entry]]()
        self._open = 0
        self._bytes = 0

    @asynccontextmanager
    async def turn(
        self,
        call: Call[Any],
        model: str | None,
        step: SequenceStep,
        timeout_ms: float | None,
        part_of: EnsembleStep | None = None,
    ) -> AsyncIterator[Turn]:
        """Waits for earlier turns. The state advances only if the block succeeds and the caller is still there."""
        if self._limits.workers > 1:
            raise Conflict(
                "sequences_unavailable",
                "state lives in one process, and this server has several workers; "
                "serve sequences with --workers 1, or send the state among the inputs",
            )
        ref, sender, call.is_turn = self._router.ref(model), call.sender(), True
        with self._entry(_Id(ref.name, sender.key, step.id, part_of), step) as entry:
            if part_of is not None:
                self._entries[_Id(part_of.ensemble, sender.key, step.id)].steps.add(entry.identity)
            if entry.kept is not None:
                call.model, call.version, call.meter = ref.name, entry.kept.version, entry.kept.servable.meter
            order, has_room = entry.order, entry.callers <= _MOST_TURNS_AT_ONCE
            place = order.join(sender) if has_room else order.join_as_lost(sender)
            async with _until_answered(order, place, call, step):
                if not has_room:
                    raise Unavailable(
                        "queue_full", f"the sequence has {_MOST_TURNS_AT_ONCE} turns unanswered; wait for their replies"
                    )
                await _acquire(entry, call, timeout_ms)
                try:
                    if step.start:
                        turn = await self._first_turn(call, model, step, timeout_ms, entry)
                    elif entry.kept is not None and entry.kept.order is order:
                        turn = self._next_turn(call, ref, step, entry.kept, place, entry.slot and entry.slot[1])
                    elif place.follows_a_loss:
                        raise _broken(step, "begin it again with `start`")
                    else:
                        _require_state(call, servable := await self._router.acquire(call, model, timeout_ms))
                        raise self._not_found(ref, step, servable)
                    yield turn
                    if sender.is_gone():
                        raise CallerGone
                    self._commit(entry, order, call.version, None if step.end else turn)
                finally:
                    entry.lock.release()

    async def lose(self, call: Call[Any], model: str | None, step: SequenceStep) -> None:
        """Records the loss of a turn that was refused before it reached `turn`. Returns when its error may be sent."""
        try:
            name = self._router.ref(model).name
        except ServiceError:
            return
        sender, call.is_turn = call.sender(), True
        with self._entry(_Id(name, sender.key, step.id), step) as entry:
            order = entry.order
            place = order.join_as_lost(sender)
            call.enter("queue")
            try:
                await delay_error(sender, call.started)
            finally:
                order.leave(place)

    @contextmanager
    def _entry(self, identity: _Id, step: SequenceStep) -> Iterator[_Entry]:
        entry = self._entries.get(identity) or self._entries.setdefault(identity, _Entry(identity))
        if entry.expiry is not None:
            entry.expiry.cancel()
        if step.start:
            entry.order = TurnOrder()
        entry.callers += 1
        try:
            yield entry
        finally:
            entry.callers -= 1
            if not entry.callers and (entry.kept is None or entry.kept.order is not entry.order):
                self._drop(entry)
            elif not entry.callers:
                assert entry.kept is not None
                seconds = entry.kept.servable.idle_seconds or self._limits.idle_seconds
                entry.expiry = asyncio.get_running_loop().call_later(seconds, self._expire, entry)
                entry.idle_since = time.perf_counter()

    def _commit(self, entry: _Entry, order: TurnOrder, version: int, turn: Turn | None) -> None:
        if turn is None or turn.state is None:
            self._keep(entry, None)
        else:
            kept = _Kept(order, version, turn.servable, turn.number + 1, turn.state, state_bytes(turn.state))
            self._require_room(entry, kept.size)
            self._keep(entry, kept)

    async def _first_turn(
        self, call: Call[Any], model: str | None, step: SequenceStep, timeout_ms: float | None, entry: _Entry
    ) -> Turn:
        # Choose the version afresh: the call may carry that of the previous sequence with this id.
        call.version = 0
        self._drop_steps(entry)
        servable = await self._router.acquire(call, model, timeout_ms)
        _require_state(call, servable)
        if step.turn not in (None, 0, 1):
            raise Conflict(
                "turn_out_of_order",
                f"a sequence cannot start at turn {step.turn}; count from 0 or 1, and set `start` on that turn only",
            )
        if not step.end:
            self._require_room(entry, 0)
        servable.last_pinned = call.started
        slot = None
        if servable.triton_config.kind == "python":
            slot = await until(servable.deadline(call.started, timeout_ms), self._take_slot(entry, servable))
        return Turn(servable, step, step.turn or 0, None, self._limits.state_bytes, slot)

    async def _take_slot(self, entry: _Entry, servable: Servable) -> int:
        slots = self._slots.get(servable) or self._slots.setdefault(servable, Slots(servable))
        if entry.slot is None or entry.slot[0] is not slots:
            entry.release_slot()
            # It begins only if the slot must be waited for.
            evicting = asyncio.create_task(self._evict_idle(slots, servable))
            try:
                entry.slot = slots, await slots.take(entry)
            finally:
                evicting.cancel()
        return entry.slot[1]

    async def _evict_idle(self, slots: Slots[_Entry], servable: Servable) -> None:
        """Keeps abandoned sequences from holding every slot for all of `sequence_idle_s`."""
        while not servable.idle_seconds:
            idle = (each for each in slots.holders.values() if not each.callers)
            entry = min(idle, key=lambda each: each.idle_since, default=None)
            if entry is not None and time.perf_counter() - entry.idle_since > _SLOT_IDLE_SECONDS:
                self._expire(entry)
            await asyncio.sleep(_SLOT_IDLE_SECONDS / 4)

    def _next_turn(
        self, call: Call[Any], ref: Ref, step: SequenceStep, kept: _Kept, place: Place, slot: int | None
    ) -> Turn:
        if slot is None:
            kept.servable = self._router.renew(call, ref.name, kept.version, kept.servable)
        else:
            # The state is in this servable's processes, so a reloaded one could not go on with it.
            kept.servable.note_use(call.started)
            kept.servable.last_pinned = call.started
        # A turn with the expected number is the lost turn, sent again.
        if step.turn != kept.next_turn and place.follows_a_loss:
            raise _broken(step, f"wait for all of its replies, then send the lost one, turn {kept.next_turn}, again")
        if type(ref.selector) is int and ref.selector != kept.version:
            raise Conflict(
                "sequence_on_other_version",
                f"the sequence {quote(step.id)} began on version {kept.version}, and stays on it; "
                f"name {ref.name}:{kept.version} or just {ref.name}, or start it again",
            )
        if step.turn not in (None, kept.next_turn):
            raise Conflict(
                "turn_out_of_order",
                f"the sequence {quote(step.id)} has had turn {kept.next_turn - 1}, and this is turn {step.turn}; "
                f"send turn {kept.next_turn}, or start it again",
            )
        return Turn(kept.servable, step, kept.next_turn, kept.state, self._limits.state_bytes, slot)

    def _require_room(self, entry: _Entry, size: int) -> None:
        limits = self._limits
        require_state_fits(size, limits.state_bytes)
        if entry.kept is None and self._open >= limits.sequences:
            raise Unavailable(
                "too_many_sequences",
                f"{self._open} sequences are open, the most allowed; end some, try again later, or raise max_sequences",
            )
        if self._bytes + size - (entry.kept.size if entry.kept else 0) > limits.state_bytes:
            raise Unavailable(
                "state_full",
                "the open sequences leave no room for this state; end some, try again later, or raise max_state_mb",
            )

    def _keep(self, entry: _Entry, kept: _Kept | None) -> None:
        for each, sign in ((entry.kept, -1), (kept, 1)):
            if each is not None:
                self._open += sign
                self._bytes += sign * each.size
                each.servable.meter.sequences += sign
                each.servable.meter.state_bytes += sign * each.size
        entry.kept = kept

    def _expire(self, entry: _Entry) -> None:
        assert entry.kept is not None
        entry.kept.servable.meter.expired_sequences += 1
        logs.info(
            "sequence expired", model=entry.identity.model, version=entry.kept.version, sequence=entry.identity.id
        )
        self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.identity]
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.release_slot()
        self._keep(entry, None)
        self._drop_steps(entry)

    def _drop_steps(self, entry: _Entry) -> None:
        while entry.steps:
            if (step := self._entries.get(entry.steps.pop())) is not None and not step.callers:
                self._drop(step)

    def _not_found(self, ref: Ref, step: SequenceStep, servable: Servable) -> Conflict:
        seconds = servable.idle_seconds or self._limits.idle_seconds
        return Conflict(
            "sequence_not_found",
            f"this process holds no sequence {quote(step.id)} of {quote(ref.name)}: its `start` failed or never came, "
            f"or it has ended, expired after {seconds:g} s without a turn, or began in another "
            "process or with another key; begin it again with `start`, and route all turns of an id to one server",
        )


@asynccontextmanager
async def _until_answered(order: TurnOrder, place: Place, call: Call[Any], step: SequenceStep) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        # A missing sequence is not a lost turn: the turns behind this one get the same error.
        place.is_lost = not (isinstance(error, ServiceError) and error.code in ("sequence_not_found", "no_state"))
        # Numbered turns need no delay, since a gap shows in their numbers.
        if place.is_lost and isinstance(error, Exception) and step.turn is None:
            call.enter("queue")
            await delay_error(place.sender, call.started)
        raise
    finally:
        order.leave(place)


def _broken(step: SequenceStep, remedy: str) -> Conflict:
    return Conflict(
        "sequence_broken",
        f"an earlier turn of the sequence {quote(step.id)} was lost, and this one was already on its way; {remedy}",
    )


async def _acquire(entry: _Entry, call: Call[Any], timeout_ms: float | None) -> None:
    if entry.kept is not None:
        timeout_ms = timeout_ms or entry.kept.servable.settings.timeout_ms
    await until(timeout_ms and call.started + timeout_ms / 1000, entry.lock.acquire())


def _require_state(call: Call[Any], servable: Servable) -> None:
    if not servable.keeps_sequences:
        raise Invalid(
            "no_state",
            f"{call.model}:{call.version} has no `state` setting, so it keeps nothing between calls; "
            'leave out `sequence`, or PATCH the model with a mapping such as {"state": {"h0": "hn"}}',
        )
