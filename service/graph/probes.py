"""Finds inputs that a model answers: the uploader's samples, or made-up ones."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from service.core.tensors import NUMPY_DTYPES, Feeds, Signature, Spec, Tensor, Value, kind_of
from service.graph.analysis.row_axes import RowsFirstSession, other_row_axes, rows_first, to_first_axis
from service.runtime.cpus import usable_cpus
from service.runtime.session import Fault, Session, SessionError

# Indices and masks accept few values, so ranges are tried in turn; all ones would hide too much.
_INTEGER_RANGES = ((0, 100), (0, 10), (0, 3), (0, 2), (1, 8), (1, 2), (0, 1))
# Sizes for free dimensions: the second axis of an image, and any other. 7 shares no factor with the
# probes' row counts, so that a reshape cannot mix rows and still fit.
_FREE_SIZES = ((7, 7), (32, 32), (3, 32), (1, 32), (3, 224), (1, 28), (3, 640), (4, 64), (16_000, 16_000), (1, 1))
_LARGEST_PROBE = 2**24
_MOST_ROWS = 256
_WORDS = ("alpha", "b", "", "Gamma delta", "7", "épsilon")
# Each thread's stack counts against the memory cap.
_MOST_THREADS = 8
# A made-up trip count or stop condition can keep a Loop going for ever.
LOOP_PROBE_SECONDS = 5


def probe_threads() -> int:
    return min(usable_cpus(), _MOST_THREADS)


def stack_rows(rows: Sequence[Feeds], row_inputs: Sequence[str]) -> Feeds:
    return rows[0] | {name: np.concatenate([row[name] for row in rows]) for name in row_inputs}


def _inputs_with_rows(signature: Signature) -> Sequence[str]:
    return [spec.name for spec in signature.required] if signature.fixed_at_one_row else signature.row_inputs


def split_rows(feeds: Feeds, signature: Signature, most_rows: int = 1) -> list[Feeds]:
    """Cuts the inputs into runs of as many rows as the model takes, unless their numbers of rows differ."""
    names, step = _inputs_with_rows(signature), 1 if signature.fixed_at_one_row else most_rows
    rows = {len(feeds[name]) for name in names}
    if len(rows) != 1 or 0 in rows:
        return [feeds]
    return [feeds | {name: feeds[name][at : at + step] for name in names} for at in range(0, rows.pop(), step)]


def resized(feeds: Feeds, shapes: Mapping[str, Sequence[int]]) -> Feeds:
    """Returns the inputs in these shapes, truncated or repeated along each axis."""
    found = dict(feeds)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            found[name] = found[name].take(np.arange(size), axis, mode="wrap")
    return found


class NoProbes(Exception):
    """No input could be found that the model answers."""


def lacked_memory(error: NoProbes | SessionError) -> bool:
    """Whether a proof ran out of memory on inputs that the model answers, so that other inputs would not help."""
    return isinstance(error, SessionError) and error.fault is Fault.OUT_OF_MEMORY


class Prober:
    def __init__(
        self, session: Session, signature: Signature, samples: Feeds | None, seed: Sequence[int] = (0,)
    ) -> None:
        self.session = session
        self.warnings: list[str] = []
        self._signature = self.signature = signature
        self._samples = samples
        self.outputs = [spec.name for spec in signature.outputs if spec.is_supported]
        self._random = np.random.default_rng(seed)
        self.example: Feeds = {}
        self._ranges: dict[str, tuple[int, int]] = {}

    def run(self, feeds: Feeds) -> list[Value]:
        return self.session.run(self.outputs, feeds)

    def answers(self, feeds: Feeds) -> bool:
        return self._failure(feeds) is None

    def along(self, axes: Mapping[str, int]) -> "Prober":
        """Returns a prober that treats these axes as the batch axes, and takes inputs with their rows first."""
        samples = self._samples and to_first_axis(self._samples, axes)
        return Prober(RowsFirstSession(self.session, axes), rows_first(self._signature, axes), samples)

    def on(self, session: Session) -> "Prober":
        """Returns a prober with the same samples, for another model with the same inputs and outputs."""
        return Prober(session, self._signature, self._samples)

    def find_example(self) -> Feeds:
        """Finds inputs that the model answers: one row, or all samples if only that works. Raises NoProbes."""
        if not self.outputs or not all(spec.is_tensor and spec.is_supported for spec in self._signature.required):
            raise NoProbes("only tensors can be made up")
        if self._samples is not None:
            for feeds in (self._sample_row(0), self._samples):
                if (failure := self._failure(feeds)) is None:
                    self.example = feeds
                    return feeds
            self.warnings.append(f"the model fails on its samples ({failure}), so they were not used")
            self._samples = None
        self.example = self._make_up_example()
        return self.example

    def distinct_rows(self) -> list[Feeds]:
        """Three rows that run alone, the middle one as unlike the others as the model accepts."""
        first = {spec.name: self.example[spec.name] for spec in self._signature.required}
        if any(len(first[name]) != 1 for name in self._signature.row_inputs):
            raise NoProbes("the model does not answer a single row of its samples")
        unlike = self._first_answered(first, self._neighbours(first, 1, wild=True))
        return [first, unlike, self._first_answered(first, self._neighbours(first, 2, wild=False))]

    def sample_rows(self) -> list[Feeds]:
        count = (
            min((len(self._samples[name]) for name in self._signature.row_inputs), default=0) if self._samples else 0
        )
        required = {spec.name for spec in self._signature.required}
        rows = (self._sample_row(row) for row in range(min(count, _MOST_ROWS)))
        return [{name: value for name, value in feeds.items() if name in required} for feeds in rows]

    def variations(self, count: int) -> list[Feeds]:
        """The made-up example, and others of its shapes that the model also answers."""
        specs = self._signature.required
        drawn = (
            {spec.name: self._values(spec, self.example[spec.name].shape, self._ranges[spec.name]) for spec in specs}
            for _ in range(count - 1 if specs else 0)
        )
        return [self.example, *(feeds for feeds in drawn if self._failure(feeds) is None)]

    def _failure(self, feeds: Feeds) -> str | None:
        try:
            self.run(feeds)
        except SessionError as error:
            return str(error)
        return None

    def _sample_row(self, row: int) -> Feeds:
        assert self._samples is not None
        names = _inputs_with_rows(self._signature)
        picked = {name: self._samples[name][row % max(1, len(self._samples[name])) :][:1] for name in names}
        return self._samples | picked

    def _make_up_example(self) -> Feeds:
        required = self._signature.required
        has_integers = any(kind_of(NUMPY_DTYPES[spec.dtype]) in "iu" for spec in required)
        failure: str | None = "its inputs are too large to make up"
        first_failure = None
        for shapes in self._shapes():
            for bounds in _INTEGER_RANGES if has_integers else _INTEGER_RANGES[:1]:
                feeds = {spec.name: self._values(spec, shapes[spec.name], bounds) for spec in required}
                if (failure := self._failure(feeds)) is None:
                    self._ranges = dict.fromkeys(feeds, bounds)
                    return self._widened(feeds)
            first_failure = first_failure or failure
        raise NoProbes(first_failure or failure)

    def _shapes(self) -> Iterator[dict[str, tuple[int, ...]]]:
        tried = []
        for axes, sizes in product([{}, *other_row_axes(self._signature)], _FREE_SIZES):
            shapes = {s.name: _probe_shape(s, *sizes, axes.get(s.name, 0)) for s in self._signature.required}
            if shapes not in tried and sum(map(math.prod, shapes.values())) <= _LARGEST_PROBE:
                tried.append(shapes)
                yield shapes

    def _widened(self, feeds: Feeds) -> Feeds:
        """Redraws each integer input from the widest range that it accepts, since token ids are wider than a mask."""
        for spec in self._signature.required:
            if kind_of(NUMPY_DTYPES[spec.dtype]) not in "iu":
                continue
            shape = feeds[spec.name].shape
            for bounds in _INTEGER_RANGES[: _INTEGER_RANGES.index(self._ranges[spec.name]) + 1]:
                # Both ends are tried by themselves, since a random draw may miss the one that fails.
                ends = [np.full(shape, end).astype(spec.dtype) for end in (bounds[0], bounds[1] - 1)]
                trials = [*ends, self._values(spec, shape, bounds)]
                if all(self._failure(feeds | {spec.name: trial}) is None for trial in trials):
                    feeds, self._ranges[spec.name] = feeds | {spec.name: trials[-1]}, bounds
                    break
        return feeds

    def _values(self, spec: Spec, shape: tuple[int, ...], bounds: tuple[int, int]) -> Tensor:
        dtype = NUMPY_DTYPES[spec.dtype]
        if kind_of(dtype) == "f":
            drawn = np.asarray(self._random.standard_normal(shape))
            # This type holds only positive powers of two.
            return np.asarray(abs(drawn) if spec.dtype == "float8_e8m0fnu" else drawn).astype(dtype)
        if dtype.kind == "O":
            return np.array(self._random.choice(_WORDS, shape).tolist(), dtype).reshape(shape)
        # A mask of large numbers may run, but only into overflow, where any two answers look alike.
        is_mask = dtype.kind == "b" or ("mask" in spec.name.lower() and bounds[1] > 2)
        return np.asarray(self._random.integers(*((0, 2) if is_mask else bounds), shape)).astype(dtype)

    def _neighbours(self, first: Feeds, row: int, wild: bool) -> Iterator[Feeds]:
        """Other values for the row inputs, the most different first."""
        specs = [self._signature.input_by_name[name] for name in self._signature.row_inputs]
        for _ in range(3):
            if self._samples is not None:
                values = {spec.name: self._sample_row(row)[spec.name] for spec in specs}
            else:
                values = {s.name: self._values(s, first[s.name].shape, self._ranges[s.name]) for s in specs}
            if wild:
                with np.errstate(all="ignore"):
                    yield {name: _wild(v) if kind_of(v.dtype) == "f" else v for name, v in values.items()}
            yield values

    def _first_answered(self, first: Feeds, candidates: Iterator[Feeds]) -> Feeds:
        for candidate in candidates:
            with contextlib.suppress(SessionError):
                self.run(first | candidate)
                return first | candidate
        raise NoProbes("the model answers too few of the inputs that were tried")


def _wild(values: Tensor) -> Tensor:
    # The cast is needed because arithmetic widens some narrow types.
    return np.asarray(values * 30 + 10).astype(values.dtype)


def _probe_shape(spec: Spec, channels: int, other: int, row_axis: int) -> tuple[int, ...]:
    if spec.shape is None:
        return (1, other)
    free = [channels if len(spec.shape) > 3 else other, *[other] * len(spec.shape)]
    free.insert(row_axis, 1)
    return tuple(size if isinstance(size, int) else free[axis] for axis, size in enumerate(spec.shape))
