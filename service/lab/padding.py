"""Decides whether requests of different lengths may share a run. docs/architecture.md gives the checks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from service.graph.files import Model
from service.graph.lengths.flow import follow_lengths
from service.graph.lengths.masking import SHALLOWEST_MASK, Masking, weight_extremes
from service.graph.rows.observed import Doubt, Observations, expose
from service.lab.merging import largest
from service.lab.probes import Prober, stack_rows
from service.runtime.agreement import COARSE_TOLERANCE, MERGED_TOLERANCE, agree, first_disagreement
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import SessionError
from service.tensors import NUMPY_DTYPES, Feeds, Signature, Value
from service.verdict import Padding, Verdict

# A prime, so that a quotient of it is seldom exact.
_LENGTH = 5
# A request's mask, with 1 for on, and the length that it is padded to.
_CASES = (("1", 2), ("11", 9), ("1111111", 8), ("1011001", 12), ("000111", 15), ("11100", 7), ("0001", 6))
# Not every model takes so many positions.
_LONG_CASE = ("1" * 29, 48)
# Float inputs can make scores far larger than a table of embeddings does.
_SHALLOWEST_MASK_OF_FLOATS = 1e9
_MOST_CANDIDATES = 8


def length_axes(signature: Signature) -> dict[str, list[int]]:
    """The free axes of each required input that has some, other than its rows."""
    found = {
        spec.name: [
            axis
            for axis, size in enumerate(spec.shape or ())
            if not isinstance(size, int) and (axis or not spec.has_free_rows)
        ]
        for spec in signature.required
    }
    return {name: axes for name, axes in found.items() if axes}


def prove_paddable(model: Model, verdict: Verdict, prober: Prober, weights_folder: Path, threads: int) -> Padding:
    """For a mergeable model. Raises Doubt with the reason why padding may not be safe."""
    axes = _one_length_axis_each(verdict)
    tolerance = COARSE_TOLERANCE if verdict.computes_in_float16 else MERGED_TOLERANCE
    if not (candidates := list(_candidates(verdict.signature, axes))[:_MOST_CANDIDATES]):
        raise Doubt("no input has the form of a mask")
    rows = prober.distinct_rows()
    for candidate in candidates:
        trial = _Trial(prober, candidate, rows, tolerance)
        if trial.acts_as_mask():
            found = trial.follow(model, weights_folder, threads)
            padding = candidate.model_copy(update={"outputs": {n: found[n] for n in prober.outputs if found.get(n)}})
            trial.require_same_answers(padding.outputs)
            return padding
    raise Doubt("no input acts as a mask that keeps padding out of the answer")


def _one_length_axis_each(verdict: Verdict) -> dict[str, int]:
    signature = verdict.signature
    assert verdict.row_axes is not None
    if any(verdict.row_axes.inputs.values()) or verdict.row_axes.outputs:
        raise Doubt("the rows are not on the first axis of every input and output")
    free = length_axes(signature)
    for name, axes in free.items():
        is_number = NUMPY_DTYPES[signature.input_by_name[name].dtype].kind in "biuf"
        if len(axes) > 1 or name not in signature.row_inputs or not is_number:
            raise Doubt(f"the input {name[-80:]!r} is not rows of numbers with one free length")
    return {name: axes[0] for name, axes in free.items()}


def _candidates(signature: Signature, axes: dict[str, int]) -> Iterator[Padding]:
    """Any input with one number for each position may be the mask, either way round."""
    for on, off in ((1, 0), (0, 1)):
        for name, axis in axes.items():
            shape = signature.input_by_name[name].shape or ()
            if all(size == 1 for at, size in enumerate(shape) if at not in (0, axis)):
                yield Padding(inputs=axes, mask=name, on=on, off=off)


class _Trial:
    """Probes of one candidate for the mask."""

    def __init__(self, prober: Prober, padding: Padding, rows: Sequence[Feeds], tolerance: float) -> None:
        self._prober = prober
        self._padding = padding
        self._row, self._unlike, self._other = rows
        self._tolerance = tolerance
        self._random = np.random.default_rng(0)

    def acts_as_mask(self) -> bool:
        """Whether further positions change the answer when they are on, and not when they are off."""
        request = self._drawn(self._row, "1" * _LENGTH)
        try:
            alone = self._prober.run(request)
            off, on = (self._prober.run(self._padded(request, 2 * _LENGTH, self._unlike, flag)) for flag in "01")
        except SessionError:
            return False
        return self._starts_with(off, alone) and not self._starts_with(on, alone)

    def follow(self, model: Model, weights_folder: Path, threads: int) -> dict[str, tuple[int, ...]]:
        """The length axes of the graph's values, none of which the padding may change."""
        padding, request = self._padding, self._drawn(self._row, "11011")
        exposed = expose(model, request)
        session = open_as_written(exposed.serialized, weights_folder, threads)
        names = exposed.varying + exposed.fixed
        observations, probes = Observations(), {}
        for times in (1, 2, 3):
            feeds = self._padded(request, times * _LENGTH, self._other)
            probes[times] = dict(zip(names, session.run(names, feeds), strict=True))
            observations.add(times, probes[times], exposed.weight_shapes)
        floats = {name for name in self._prober.signature.row_inputs if request[name].dtype.kind == "f"}
        depth = _SHALLOWEST_MASK_OF_FLOATS if floats - {padding.mask} else SHALLOWEST_MASK
        masking = Masking(probes[2], _LENGTH, depth, weight_extremes(model, weights_folder, probes[2]))
        masking.start(list(request), (padding.mask, padding.inputs[padding.mask]), floats)
        found = follow_lengths(model, padding.inputs, list(request), observations, masking)
        for name, axes in found.items():
            alone = probes[1][name]
            if not agree(alone, _trimmed(probes[3][name], axes, _LENGTH), self._tolerance, largest(alone)):
                raise Doubt(f"the value {name[-80:]!r} changes with the padding")
        return found

    def require_same_answers(self, output_axes: Mapping[str, tuple[int, ...]]) -> None:
        """The outputs as they will be served: with onnxruntime's fusions, and beside other rows."""
        names = self._prober.outputs
        for flags, length in (*_CASES, *([_LONG_CASE] if self._takes(_LONG_CASE[1]) else [])):
            request = self._drawn(self._row, flags)
            alone = self._prober.run(request)
            fillers = (None, self._unlike)
            batch = [self._padded(request, length, filler) for filler in fillers]
            together = self._prober.run(stack_rows(batch, self._prober.signature.row_inputs))
            for row in range(len(fillers)):
                found = [
                    _trimmed(output[row : row + 1], output_axes.get(name, ()), len(flags))
                    for name, output in zip(names, together, strict=True)
                ]
                if name := first_disagreement(names, alone, found, self._tolerance):
                    raise Doubt(f"the output {name[-80:]!r} changes when the mask {flags} is padded to {length}")

    def _takes(self, length: int) -> bool:
        try:
            self._prober.run(self._drawn(self._row, "1" * length))
        except SessionError:
            return False
        return True

    def _drawn(self, source: Feeds, flags: str) -> Feeds:
        """A row with this mask, and with positions of `source` in its other inputs."""
        padding, feeds = self._padding, dict(source)
        for name, axis in padding.inputs.items():
            if not (available := source[name].shape[axis]):
                raise Doubt("the samples are empty")
            feeds[name] = source[name].take(self._random.integers(available, size=len(flags)), axis)
        feeds[padding.mask].flat = [padding.on if flag == "1" else padding.off for flag in flags]
        return feeds

    def _padded(self, request: Feeds, length: int, filler: Feeds | None, flag: str = "0") -> Feeds:
        """Without a filler it is padded with zeros, as in serving."""
        padding = self._padding
        missing = length - request[padding.mask].size
        if not missing:
            return request
        tail = self._drawn(filler or self._row, flag * missing)
        if filler is None:
            tail |= {name: np.zeros_like(tail[name]) for name in padding.inputs if name != padding.mask}
        return request | {name: np.concatenate([request[name], tail[name]], at) for name, at in padding.inputs.items()}

    def _starts_with(self, longer: Sequence[Value], alone: Sequence[Value]) -> bool:
        cut = [
            found[tuple(map(slice, expected.shape))] if np.ndim(expected) == np.ndim(found) > 1 else found
            for expected, found in zip(alone, longer, strict=True)
        ]
        return first_disagreement(self._prober.outputs, alone, cut, self._tolerance) is None


def _trimmed(value: Value, axes: Sequence[int], length: int) -> Value:
    if not axes:
        return value
    return value[tuple(slice(length if axis in axes else None) for axis in range(value.ndim))]
