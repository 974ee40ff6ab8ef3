"""One model on one device: its answer as it is served, and its values as it is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from service.errors import Conflict, Invalid, Unavailable, listing
from service.graph import declared, traits
from service.graph.files import Model
from service.graph.reference import Reference
from service.graph.tracing import Traceable, exposed
from service.graph.watching import Watching
from service.lab.lowering import for_runtime
from service.lab.probes import probe_threads
from service.lab.sources import read_linked, weights_folder
from service.lab.tasks import Subject
from service.runs import REFERENCE, Placed
from service.runtime import cuda
from service.runtime.agreement import COARSE_TOLERANCE, GPU_TOLERANCE, MERGED_TOLERANCE
from service.runtime.inspection import Card, InspectedSession, Setup
from service.runtime.session import CPU, Fault, SessionError, computes_on_its_device
from service.state import check_state
from service.tensors import Feeds, Signature, Value

Values = dict[str, Value]


class Engine:
    """Its runs raise SessionError."""

    def __init__(self, subject: Subject, placed: Placed, seed: int, scratch: Path, watches_bodies: bool = False):
        self.subject = subject
        self.state = subject.state if placed.state is None else placed.state
        card = _card(subject, placed.device)
        self.device = placed.device if card is None else f"cuda:{card.id}"
        self._setup = Setup(weights_folder(scratch, subject), probe_threads(), card, seed)
        self.graph = Traceable(read_linked(subject).model, self._setup.weights_folder)
        self.draws_random_numbers = traits.draws_random_numbers(self.graph.model)
        self._watches_bodies = watches_bodies
        self.watching: Watching | None = None
        self.signature = self._signature()
        check_state(self.state, self.signature)

    @property
    def tolerance(self) -> float:
        card = self._setup.card
        if traits.computes_in_float16(self.graph.model) or (card is not None and card.tf32):
            return COARSE_TOLERANCE
        return MERGED_TOLERANCE if card is None else GPU_TOLERANCE

    def answer(self, feeds: Feeds, traced: Values | None = None) -> Values:
        """Each session draws its own numbers, so a random model answers from the one that traces and never probes."""
        if not self.draws_random_numbers:
            return self.served(feeds)
        values = traced or self.trace(feeds)
        return {name: values[name] for name in self.signature.output_names}

    def served(self, feeds: Feeds) -> Values:
        names = self.signature.output_names
        if self.device == REFERENCE:
            values = self.trace(feeds)
            return {name: values[name] for name in names}
        return self._by_row(lambda row: dict(zip(names, self._served.run(names, row), strict=True)), feeds)

    def trace(self, feeds: Feeds) -> Values:
        """Every value that a node of the main graph gives."""
        return self._by_row(self._tracer, feeds)

    def profiler(self, folder: Path) -> InspectedSession:
        if self.device == REFERENCE:
            raise Invalid("invalid_request", "the reference evaluator is not profiled; use the device cpu or gpu")
        with _loading():
            return InspectedSession(self._runnable.SerializeToString(), self._setup, True, folder)

    def rows(self, feeds: Feeds) -> list[Feeds]:
        """As predictions do, a model that is fixed at one row answers several one by one."""
        if self.state or not self.signature.fixed_at_one_row:
            return [feeds]
        names = [spec.name for spec in self.signature.required]
        if len(counts := {len(feeds[name]) for name in names}) > 1:
            return [feeds]
        return [feeds | {name: feeds[name][at : at + 1] for name in names} for at in range(counts.pop())]

    def _by_row(self, run: Callable[[Feeds], Values], feeds: Feeds) -> Values:
        first, *others = results = [run(row) for row in self.rows(feeds)]
        return {name: _joined([each[name] for each in results]) for name in first} if others else first

    @cached_property
    def _runnable(self) -> Model:
        return (
            self.graph.model if self.device == REFERENCE else for_runtime(self.graph.model, self._setup.weights_folder)
        )

    @cached_property
    def _served(self) -> InspectedSession:
        with _loading():
            session = InspectedSession(self._runnable.SerializeToString(), self._setup, as_written=False)
        if self.device != CPU and not computes_on_its_device(session):
            raise Conflict(
                "gpu_unavailable",
                "no operator of the model computes on CUDA; use the CPU, or for a tree ensemble, tensorize_trees",
            )
        return session

    @cached_property
    def _tracer(self) -> Callable[[Feeds], Values]:
        model = self._runnable
        if self._watches_bodies:
            self.watching = Watching(model)
            model = self.watching.model
        with _loading():
            if self.device == REFERENCE:
                return Reference(model, self._setup.weights_folder).values
            content, names = exposed(model)
            session = InspectedSession(content, self._setup, as_written=True)
        return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))

    def _signature(self) -> Signature:
        if self.device == REFERENCE:
            return self.graph.signature
        return declared.with_declared_shapes(self._served.signature(), self.graph.model)


def with_sizes(signature: Signature, sizes: dict[str, int]) -> Signature:
    inputs = (
        replace(spec, shape=spec.shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in spec.shape))
        for spec in signature.inputs
    )
    return Signature(tuple(inputs), signature.outputs)


@contextmanager
def running(what: str) -> Iterator[None]:
    """Turns a failed run into the refusal that its caller gets."""
    try:
        yield
    except SessionError as error:
        _blame_machine(error)
        raise Invalid("run_failed", f"{what} failed ({error}); check the inputs against that node") from None


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except SessionError as error:
        _blame_machine(error)
        raise Invalid(
            "invalid_model", f"the model does not load ({error}); correct it, or use another device"
        ) from None


def _blame_machine(error: SessionError) -> None:
    if error.fault is Fault.OUT_OF_MEMORY:
        raise MemoryError from None
    if error.fault is not Fault.MODEL:
        raise Unavailable("device_unavailable", f"the GPU failed ({error}); try again, or use the CPU") from None


def _card(subject: Subject, device: str) -> Card | None:
    if device in (CPU, REFERENCE):
        return None
    hardware = cuda.discover()
    if hardware.cuda_problem is not None:
        raise Conflict("gpu_unavailable", f"the device is {device}, but {hardware.cuda_problem}")
    number = subject.gpu if device == "gpu" else int(device.removeprefix("cuda:"))
    if number >= len(hardware.gpus):
        known = listing(gpu.device for gpu in hardware.gpus)
        raise Conflict("no_such_gpu", f"there is no GPU {number}; use one of: {known}")
    return Card(number, subject.gpu_memory_mb, subject.tf32)


def _joined(rows: Sequence[Value]) -> Value:
    """The first axis is the row's, and is added where a value has none."""
    shapes = {row.shape if isinstance(row, np.ndarray) else None for row in rows}
    if len(shapes) > 1 or (shape := shapes.pop()) is None:
        return list(rows)
    return np.concatenate(rows) if shape[:1] == (1,) else np.stack(rows)
