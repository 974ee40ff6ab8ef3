"""Runs one model on one device, either as it is served or unoptimized with every value exposed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from service.core.config import mebibytes
from service.core.errors import Conflict, Invalid, Unavailable
from service.core.state import check_state
from service.core.tensors import Feeds, Signature, Value
from service.graph import declared, traits
from service.graph.devices import find_device
from service.graph.files import Model
from service.graph.gpu.job import copier_of
from service.graph.opsets.downgrade import for_runtime
from service.graph.probes import probe_threads, split_rows
from service.graph.sources import read_linked, weights_folder
from service.graph.trace.reference import Reference
from service.graph.trace.subgraph_nans import SubgraphNanCheck
from service.graph.trace.tracing import Traceable, exposed
from service.runtime.agreement import tolerances
from service.runtime.devices import CPU, HOST
from service.runtime.gpu.copies import computes_on_its_device
from service.runtime.inspection import InspectedSession
from service.runtime.session import Fault, SessionError, SessionSpec
from service.schemas.jobs.run import Subject
from service.schemas.runs import REFERENCE, Placed

Values = dict[str, Value]


class Engine:
    """Loads a subject on its device. Its runs raise SessionError."""

    def __init__(self, subject: Subject, placed: Placed, seed: int, scratch: Path, watches_bodies: bool = False):
        self.subject = subject
        self.state = subject.state if placed.state is None else placed.state
        device = HOST if placed.device == REFERENCE else find_device(placed.device, subject.provider, subject.gpu)
        self.device = REFERENCE if placed.device == REFERENCE else device.label
        self._seed, self._scratch, self._weights_folder = seed, scratch, weights_folder(scratch, subject)
        self._spec = SessionSpec(
            b"",
            device,
            probe_threads(),
            self._weights_folder,
            memory_bytes=subject.gpu_memory_mb and mebibytes(subject.gpu_memory_mb),
            reduced_precision=subject.reduced_precision and device != HOST,
        )
        self.graph = Traceable(read_linked(subject).model, self._weights_folder)
        self.draws_random_numbers = traits.draws_random_numbers(self.graph.model)
        self._watches_bodies = watches_bodies
        self.nan_check: SubgraphNanCheck | None = None
        self.signature = self._signature()
        check_state(self.state, self.signature)

    @cached_property
    def tolerances(self) -> dict[str, float]:
        names, in_float16 = self.signature.output_names, traits.behind_float16(self.graph.model)
        on_gpu = self._spec.device != HOST
        return tolerances(names, in_float16, on_gpu=on_gpu, reduced_precision=self._spec.reduced_precision)

    def answer(self, feeds: Feeds, traced: Values | None = None) -> Values:
        """Returns the outputs. A random model's come from its trace, since each session draws its own numbers."""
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
            return self._open(self._runnable.SerializeToString(), as_written=True, profile_prefix=folder / "profile")

    def rows(self, feeds: Feeds) -> list[Feeds]:
        """Splits the inputs into single rows if the model is fixed at one row, as a prediction would."""
        return split_rows(feeds, self.signature) if self.signature.fixed_at_one_row and not self.state else [feeds]

    def _open(self, model: bytes, as_written: bool, profile_prefix: Path | None = None) -> InspectedSession:
        spec = replace(self._spec, model=model, as_written=as_written, profile_prefix=profile_prefix)
        return InspectedSession(spec, self._seed, copier_of(model, self._weights_folder, self._scratch))

    def _by_row(self, run: Callable[[Feeds], Values], feeds: Feeds) -> Values:
        first, *others = results = [run(row) for row in self.rows(feeds)]
        return {name: _joined([each[name] for each in results]) for name in first} if others else first

    @cached_property
    def _runnable(self) -> Model:
        return self.graph.model if self.device == REFERENCE else for_runtime(self.graph.model, self._weights_folder)

    @cached_property
    def _served(self) -> InspectedSession:
        with _loading():
            session = self._open(self._runnable.SerializeToString(), as_written=False)
        if self.device != CPU and not computes_on_its_device(session):
            raise Conflict(
                "gpu_unavailable",
                f"no operator of the model computes on {self.device}; "
                "use the CPU, or for a tree ensemble, tensorize_trees",
            )
        return session

    @cached_property
    def _tracer(self) -> Callable[[Feeds], Values]:
        model = self._runnable
        if self._watches_bodies:
            self.nan_check = SubgraphNanCheck(model)
            model = self.nan_check.model
        with _loading():
            if self.device == REFERENCE:
                return Reference(model, self._weights_folder).values
            content, names = exposed(model)
            session = self._open(content, as_written=True)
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


def running(what: str) -> AbstractContextManager[None]:
    return _failing_as("run_failed", f"{what} failed", "check the inputs against that node")


def _loading() -> AbstractContextManager[None]:
    return _failing_as("invalid_model", "the model does not load", "correct it, or use another device")


@contextmanager
def _failing_as(code: str, cause: str, remedy: str) -> Iterator[None]:
    """Turns a SessionError into the error that the caller gets, which is this one if the model is at fault."""
    try:
        yield
    except SessionError as error:
        if error.fault is Fault.OUT_OF_MEMORY:
            raise MemoryError from None
        if error.fault is not Fault.MODEL:
            raise Unavailable("device_unavailable", f"the GPU failed ({error}); try again, or use the CPU") from None
        raise Invalid(code, f"{cause} ({error}); {remedy}") from None


def _joined(rows: Sequence[Value]) -> Value:
    """Joins the results of single rows along the first axis, adding that axis where they lack it."""
    if all(isinstance(row, list) and row and isinstance(row[0], dict) for row in rows):
        return [scores for row in rows for scores in row]
    shapes = {row.shape if isinstance(row, np.ndarray) else None for row in rows}
    if len(shapes) > 1 or (shape := shapes.pop()) is None:
        return list(rows)
    return np.concatenate(rows) if shape[:1] == (1,) else np.stack(rows)
