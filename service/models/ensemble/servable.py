"""A loaded version of an ensemble."""

import copy
import time
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache, partial

from service.core.counters import VersionMeter
from service.core.errors import DeadlinePassed, Invalid, ServiceError, Unavailable, quote
from service.core.names import Ref
from service.core.request_context import hold_bytes
from service.core.settings import Settings
from service.core.tensors import Feeds, Signature
from service.models.calls import Callee, Held, ModelCalls, Reply
from service.models.ensemble.check import check_ensemble
from service.models.ensemble.flow import Flow
from service.models.ensemble.graph import Graph, Step, step_refs, with_nested
from service.models.ensemble.lockstep import MOST_UNCOUNTED_BYTES, Lockstep, Progress
from service.models.ensemble.ports import Member
from service.models.interface import signature_of
from service.models.servable import Servable
from service.runtime.devices import CPU
from service.scheduling.execution import Answer
from service.scheduling.timeline import current_timeline
from service.schemas.triton_config import TritonConfig

_MOST_REMEMBERED_FLOWS = 64


class Ensemble(Servable):
    """Each request takes its steps' current versions, and holds them to its end. Between requests it holds none."""

    def __init__(
        self, name: str, triton_config: TritonConfig, settings: Settings, meter: VersionMeter, calls: ModelCalls
    ) -> None:
        super().__init__(signature_of(triton_config), settings, meter)
        self._name, self.triton_config, self._calls = name, triton_config, calls
        self._graph, self._refs = Graph(triton_config), step_refs(triton_config)
        needed = [{step.number for step in self._graph.needed_for([name])} for name in self.signature.output_names]
        self._always_run = [step for step in self._graph.steps if all(step.number in each for each in needed)]
        # The steps' models at the last check that passed, and the flows that were made for them.
        self._checked: list[tuple[Ref, Signature, TritonConfig]] = []
        self._flow: Callable[[tuple[str, ...]], Flow]
        # Set in a copy that is a step of another ensemble's request.
        self._held: Held | None = None
        self._lockstep = Lockstep(calls, triton_config.config.get("max_batch_size", 0))

    @property
    def depends_on(self) -> tuple[Ref, ...]:
        return self._refs

    @property
    def keeps_sequences(self) -> bool:
        """It has no state of its own, but keeps the turns in order on their way to the steps that have."""
        return any("sequence_batching" in each.config for each in self._configurations().values())

    @property
    def idle_seconds(self) -> float | None:
        return min(filter(None, (each.idle_seconds for each in self._configurations().values())), default=None)

    def _configurations(self) -> dict[Ref, TritonConfig]:
        """Those of its steps and theirs, loaded or not."""
        config_of = self._calls.triton_config
        return {ref: config_of(ref) for ref in with_nested(self._refs, lambda ref: step_refs(config_of(ref)))}

    def require_room(self) -> None:
        for step in self._always_run:
            # Ensembles that were changed to form a cycle must not recurse here.
            if (callee := self._calls.loaded(step.ref)) is not None and not callee.servable.depends_on:
                self._require_room_for(step, callee)

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        runs = timeline.runs if (timeline := current_timeline.get()) else []
        earlier_runs = len(runs)
        progress = await self._lockstep.run(feeds, outputs, deadline, is_gone, self._prepare)
        held, steps, values = progress or Progress(self._held or await self._hold(deadline), {}, None)
        if values is None:
            reply = await self._run_steps(held, steps, feeds, outputs, deadline, is_gone)
        else:
            reply = Reply(values, (CPU,))
        # As in Triton, each request is a batch of the ensemble, which took as long as its steps' runs together.
        now, is_batched = time.perf_counter(), self.triton_config.is_batched and feeds
        seconds = sum([min(run.ended, now) - run.started for run in runs[earlier_runs:]])
        self.meter.computed(1, 1, len(next(iter(feeds.values()))) if is_batched else 1, seconds)
        self.meter.queue_seconds.observe(0)
        found = list(map(reply.outputs.get, outputs))
        return Answer(found, reply.devices, reply.fallback, labels=partial(self._labels, held))

    async def _prepare(self, outputs: tuple[str, ...], deadline: float) -> tuple[Held, Flow]:
        held = await self._hold(deadline)
        return held, self._flow_with_room(held, outputs, ())

    def _flow_with_room(self, held: Held, outputs: tuple[str, ...], done: Container[int]) -> Flow:
        """Without this check, a full queue near the end would waste the work of all the steps before it."""
        if self._held is None:
            self._check(held)
        flow = self._flow(outputs)
        for step in flow.steps.values():
            if step.number not in done:
                self._require_room_for(step, held[step.ref])
        return flow

    async def _run_steps(
        self,
        held: Held,
        done: Mapping[int, Reply | ServiceError],
        feeds: Feeds,
        outputs: tuple[str, ...],
        deadline: float,
        is_gone: Callable[[], bool],
    ) -> Reply:
        """`done` has the results of the steps that have run in lockstep."""
        devices: set[str] = set()
        fallback = None

        async def run_step(step: Step, inputs: Feeds) -> Feeds:
            nonlocal fallback
            callee = held[step.ref]
            if type(callee.servable) is Ensemble:
                callee = Callee(callee.ref, callee.version, callee.servable._holding(held))
            try:
                reply = done.get(step.number) or await self._calls.call(
                    callee, inputs, tuple(step.outputs), deadline, is_gone
                )
            except ServiceError as error:
                # Its frames could keep a replaced version alive, in a cycle.
                error.__traceback__ = None
                raise self._named(step, error) from None
            if isinstance(reply, ServiceError):
                raise self._named(step, reply)
            # Small inputs can give large tensors, which may then wait in another model's queue.
            if (size := reply.size) > MOST_UNCOUNTED_BYTES:
                hold_bytes.get()(size)
            devices.update(reply.devices)
            fallback = fallback or reply.fallback
            return reply.outputs

        values = await self._flow_with_room(held, outputs, done).run(feeds, run_step)
        return Reply(values, tuple(sorted(devices)), fallback)

    async def _hold(self, deadline: float) -> Held:
        """Returns the current versions of its steps, and of those of the ensembles among them."""
        held: dict[Ref, Callee] = {}
        now = time.perf_counter()
        for ref in with_nested(self._refs, lambda ref: held[ref].servable.depends_on):
            try:
                held[ref] = callee = self._calls.loaded(ref) or await self._calls.acquire(ref, deadline)
            except ServiceError as error:
                context = f"the step {quote(ref.name)} of {quote(self._name)} is not ready:"
                if isinstance(error, Unavailable | DeadlinePassed):
                    raise error.within(context) from None
                raise error.within(context, kind=Unavailable, code="model_unavailable") from None
            callee.note_use(now)
        return held

    def _holding(self, held: Held) -> "Ensemble":
        """Returns a copy for one request, which uses the versions that the outer ensemble began with."""
        self._check(self._own_part(held))
        other = copy.copy(self)
        other._held = held
        return other

    def _own_part(self, held: Held) -> Held:
        return {ref: held[ref] for ref in with_nested(self._refs, lambda ref: held[ref].servable.depends_on)}

    def _check(self, held: Held) -> None:
        """Checks the configuration again if a step's model has changed, and so do the ensembles among its steps."""
        found = [(ref, callee.servable.signature, callee.servable.triton_config) for ref, callee in held.items()]
        if found != self._checked:
            members = {ref: Member(signature, triton_config) for ref, signature, triton_config in found}
            try:
                check_ensemble(self._name, self.triton_config, members)
            except Invalid as error:
                context = f"{quote(self._name)} no longer fits its steps:"
                raise error.within(context, kind=Unavailable, code="model_unavailable") from None
            for ref in self._refs:
                if isinstance(inner := held[ref].servable, Ensemble):
                    inner._check(inner._own_part(held))
            self._flow = lru_cache(_MOST_REMEMBERED_FLOWS)(partial(Flow, self._graph, self.signature, members))
        # Even if they are equal, since the same objects compare at once.
        self._checked = found

    def _labels(self, held: Held, output: str) -> Sequence[str]:
        """An output without labels of its own has those of the step that writes it."""
        if (own := self.triton_config.labels.get(output)) or output not in self._graph.writers:
            return own or ()
        step, name = self._graph.writers[output]
        servable = held[step.ref].servable
        if isinstance(servable, Ensemble):
            return servable._labels(held, name)
        return Member(servable.signature, servable.triton_config).labels(name)

    def _require_room_for(self, step: Step, callee: Callee) -> None:
        try:
            callee.servable.require_room()
        except Unavailable as error:
            raise self._named(step, error) from None

    def _named(self, step: Step, error: ServiceError) -> ServiceError:
        return error.within(f"in {step} of {quote(self._name)}:")
