"""Decides whether requests of different lengths may share a run. docs/proofs.md gives the checks."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from service.core.tensors import NUMPY_DTYPES, Feeds, Signature, Tensor, Value, kind_of
from service.graph.analysis.lengths.crossing import KEEPING
from service.graph.analysis.lengths.flow import follow_lengths
from service.graph.analysis.lengths.intervals import Intervals
from service.graph.analysis.lengths.masking import Masking
from service.graph.analysis.lengths.weights import weight_extremes
from service.graph.analysis.merging import Proven
from service.graph.analysis.rounding import Rounding
from service.graph.analysis.rounding_runs import Sharing
from service.graph.analysis.row_proof import RowProof
from service.graph.analysis.rows.observed import NotProven, Observations
from service.graph.files import Model
from service.graph.probes import stack_rows
from service.graph.walk import attribute, operator
from service.runtime.agreement import agree, first_disagreement
from service.runtime.padding import is_paddable, length_of, pad, unpad
from service.runtime.session import SessionError
from service.schemas.analysis import Analysis, Padding

# A prime, so that a quotient of it is seldom exact.
_LENGTH = 5
# A request's mask, with 1 for on, and the length that it is padded to.
_CASES = (("1", 2), ("11", 9), ("1111111", 8), ("1011001", 12), ("000111", 15), ("11100", 7), ("0001", 6))
# Not every model takes so many positions.
_LONG_CASE = ("1" * 29, 48)
# Quantizing can turn a last bit into a whole step. This crosses the sizes at which kernels split a sum into blocks.
_QUANTIZED_CASE = ("1" * 120, 270)
# Rounding is probed at these lengths, padded by a few positions.
_LENGTHS_FOR_ROUNDING, _FEW = (1, 29, 301), 6
# Tried in turn as the bound on float inputs, under which the mask must outweigh every score.
_LARGEST_FLOATS = (1024, 64, 8)
_MOST_CANDIDATES = 8
# Several requests are tried, since in any one of them attention may happen to ignore the added positions.
_DRAWS = 4
# With the padding after it, this mask shows every case: on and off, before and after each other.
_PROBED_MASK = "11011"
_PAST_INPUTS = (4, 5)
_NO_MASK = (
    "no input acts as a mask that keeps padding out of the answer; "
    "export the model with a mask as an input, and apply it wherever positions are combined"
)


class _Effect(Enum):
    """When added positions change the answer."""

    NONE = auto()
    ONLY_WHEN_ON = auto()
    ALWAYS = auto()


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


def prove_paddable(analysis: Analysis, proven: Proven, weights_folder: Path) -> Padding:
    """Returns how a mergeable model's requests may be padded. Raises NotProven if padding may not be safe."""
    if cache_input := _cache_input(proven.proof.model, analysis.signature):
        raise NotProven(
            f"the input {cache_input[-80:]!r} is a cache of keys and values, to which new positions are appended; "
            "export the model with `use_cache=False`"
        )
    axes = _one_length_axis_each(analysis)
    extremes = cache(lambda: weight_extremes(proven.proof.model, weights_folder))
    failures = []
    for candidate, is_likely in _plausible(proven.proof, analysis.signature, axes):
        trial = _Trial(proven.proof, candidate)
        try:
            found, ceiling = trial.follow(extremes())
        except NotProven as not_proven:
            failures += [(trial.progress, str(not_proven))] if is_likely else []
            continue
        if analysis.equal_sizes is None:
            raise NotProven("merging is not proven for all lengths")
        outputs = {name: found[name] for name in proven.proof.prober.outputs if found.get(name)}
        trial.require_same_answers(outputs)
        limits = trial.largest(proven.rounding, found, ceiling)
        return trial.padding.model_copy(update={"outputs": outputs, "largest": limits})
    # The attempt that got furthest most likely had the right mask.
    raise NotProven(max(failures)[1] if failures else _NO_MASK)


def describe_padding(padding: Padding) -> str:
    if padding.mask is None:
        return "no position reads a later one, so padding stays out of the answer"
    where = {"any": "", "first": ", if each row's first position is on", "all": ", if a request's own mask is all on"}
    return f"{padding.off} in {padding.mask[-80:]!r} keeps padding out of the answer{where[padding.must_be_on]}"


def _plausible(proof: RowProof, signature: Signature, axes: dict[str, int]) -> Iterator[tuple[Padding, bool]]:
    """Yields the ways to pad that probes do not rule out, and whether they also speak for it."""
    harmless = []
    for candidate in islice(_candidates(signature, axes), _MOST_CANDIDATES):
        effect = _Trial(proof, candidate).effect_of_padding()
        if effect is _Effect.ONLY_WHEN_ON:
            yield candidate, True
        elif effect is _Effect.NONE:
            harmless.append(candidate)
    # In a causal model, later positions never count. It may have no mask, and probes cannot tell which input is one.
    if any(operator(node) in (*KEEPING, "Attention") for node in proof.model.graph.node):
        unmasked = Padding(inputs=axes)
        if is_causal := _Trial(proof, unmasked).effect_of_padding() is _Effect.NONE:
            yield unmasked, True
        # That probe also fails on a causal model if its mask happens to start with a position that is off.
        yield from ((candidate, is_causal) for candidate in harmless)


def _cache_input(model: Model, signature: Signature) -> str | None:
    """Finds an input with heads that a Concat extends along its length, or that Attention takes as its past."""
    free = length_axes(signature)
    ranks = {name: len(signature.input_by_name[name].shape or ()) for name in free}
    origins = {name: name for name in free if ranks[name] > 3}
    for node in model.graph.node:
        kind = operator(node)
        for at, name in enumerate(node.input):
            if (origin := origins.get(name)) is None:
                continue
            is_joined = kind == "Concat" and attribute(node, "axis") % ranks[origin] in free[origin]
            if (is_joined and at < len(node.input) - 1) or (kind == "Attention" and at in _PAST_INPUTS):
                return origin
            # transformers first appends the cache to an empty one.
            if is_joined or kind in ("Identity", "Cast"):
                origins[node.output[0]] = origin
    return None


def _one_length_axis_each(analysis: Analysis) -> dict[str, int]:
    signature = analysis.signature
    assert analysis.row_axes is not None
    if any(analysis.row_axes.inputs.values()) or analysis.row_axes.outputs:
        raise NotProven("the rows are not on the first axis of every input and output; put the batch first at export")
    free = length_axes(signature)
    for name, axes in free.items():
        is_number = NUMPY_DTYPES[signature.input_by_name[name].dtype].kind in "biuf"
        if len(axes) > 1 or name not in signature.row_inputs or not is_number:
            remedy = "; fix its other sizes at export" if len(axes) > 1 else ""
            raise NotProven(f"the input {name[-80:]!r} is not rows of numbers with one free length{remedy}")
    return {name: axes[0] for name, axes in free.items()}


def _candidates(signature: Signature, axes: dict[str, int]) -> Iterator[Padding]:
    """Yields each input with one number for each position as a possible mask, with 1 for on and with 0 for on."""
    for on, off in ((1, 0), (0, 1)):
        for name, axis in axes.items():
            shape = signature.input_by_name[name].shape or ()
            if all(size == 1 for at, size in enumerate(shape) if at not in (0, axis)):
                yield Padding(inputs=axes, mask=name, on=on, off=off)


class _Trial:
    """Probes of one way to pad."""

    def __init__(self, proof: RowProof, padding: Padding) -> None:
        self._proof, self._prober = proof, proof.prober
        self.padding = padding
        self._row, self._unlike, self._other = proof.rows
        self._tolerance = proof.tolerances
        self._random = np.random.default_rng(0)
        # How many values `follow` got through.
        self.progress = 0

    def effect_of_padding(self) -> _Effect:
        for _ in range(_DRAWS):
            request = self._drawn(self._row, "1" * _LENGTH)
            try:
                alone = self._prober.run(request)
                off, on = (self._prober.run(self._filled(request, 2 * _LENGTH, self._unlike, flag)) for flag in "01")
            except SessionError:
                return _Effect.ALWAYS
            if not self._starts_with(off, alone):
                return _Effect.ALWAYS
            if not self._starts_with(on, alone):
                return _Effect.ALWAYS if self.padding.mask is None else _Effect.ONLY_WHEN_ON
        return _Effect.NONE

    def follow(self, extremes: Mapping[str, Tensor]) -> tuple[dict[str, tuple[int, ...]], float]:
        """Proves that padding changes no value. Returns each value's length axes, and the limit on float inputs."""
        proof, padding, probes = self._proof, self.padding, self._probes(_PROBED_MASK)
        observations = Observations()
        for times, values in probes.items():
            observations.add(times, values, proof.exposed.weights)
        has_floats = any(kind_of(value.dtype) == "f" for name, value in self._row.items() if name != padding.mask)
        mask = tuple(flag == "1" or padding.mask is None for flag in _PROBED_MASK + "0" * _LENGTH)
        for ceiling in _LARGEST_FLOATS:
            found: dict[str, tuple[int, ...]] = dict.fromkeys(self._row, ())
            found |= {name: (axis,) for name, axis in padding.inputs.items()}
            masking = Masking(Intervals(probes[2], extremes), mask, found)
            masking.start(padding.mask, ceiling)
            try:
                follow_lengths(proof.model, _LENGTH, observations, masking)
                break
            except NotProven:
                if not has_floats or ceiling == _LARGEST_FLOATS[-1]:
                    raise
            finally:
                self.progress = len(found)
        self.padding = padding.model_copy(update={"must_be_on": masking.must_be_on})
        if not self._covers(_PROBED_MASK):
            probes = self._probes("1" * _LENGTH)
        for name, axes in found.items():
            if not agree(probes[1][name], unpad(probes[3][name], axes, _LENGTH), self._tolerance[name], scaled=True):
                raise NotProven(f"the value {name[-80:]!r} changes with the padding")
        return found, ceiling

    def _probes(self, flags: str) -> dict[int, dict[str, Value]]:
        """Every value for a request with this mask, padded to one, two and three times its length."""
        proof, request = self._proof, self._drawn(self._row, flags)
        names = proof.exposed.varying + proof.exposed.fixed
        return {times: proof.values(names, self._filled(request, times * _LENGTH, self._other)) for times in (1, 2, 3)}

    def _covers(self, flags: str) -> bool:
        return is_paddable(self._drawn(self._row, flags), self.padding)

    def largest(self, rounding: Rounding, axes: Mapping[str, tuple[int, ...]], ceiling: float) -> dict[str, float]:
        padding = self.padding
        sharing = Sharing(
            lambda row: pad(row, padding, length_of(row, padding) + _FEW),
            lambda name, value, row: unpad(value, axes.get(name, ()), length_of(row, padding)),
        )
        rows = (self._drawn(self._row, "1" * n) for n in _LENGTHS_FOR_ROUNDING if self._takes(n + _FEW))
        return rounding.of_padding(rows, padding.mask or "", sharing, ceiling)

    def require_same_answers(self, output_axes: Mapping[str, tuple[int, ...]]) -> None:
        """Checks the outputs as they will be served: with onnxruntime's fusions, and in a batch with other rows."""
        names = self._prober.outputs
        is_quantized = any(node.op_type == "QuantizeLinear" for node in self._proof.model.graph.node)
        longer = (_LONG_CASE, _QUANTIZED_CASE) if is_quantized else (_LONG_CASE,)
        for flags, length in (*_CASES, *(case for case in longer if self._takes(case[1]))):
            request = self._drawn(self._row, flags if self._covers(flags) else "1" * len(flags))
            alone = self._prober.run(request)
            batch = [pad(request, self.padding, length), self._filled(request, length, self._unlike)]
            together = self._prober.run(stack_rows(batch, self._prober.signature.row_inputs))
            for row in range(len(batch)):
                found = [
                    unpad(output[row : row + 1], output_axes.get(name, ()), len(flags))
                    for name, output in zip(names, together, strict=True)
                ]
                if name := first_disagreement(names, alone, found, self._tolerance):
                    raise NotProven(f"the output {name[-80:]!r} changes when {len(flags)} positions become {length}")

    def _takes(self, length: int) -> bool:
        return self._prober.answers(self._drawn(self._row, "1" * length))

    def _drawn(self, source: Feeds, flags: str) -> Feeds:
        """A row with this mask, and with positions of `source` in its other inputs."""
        padding, feeds = self.padding, dict(source)
        for name, axis in padding.inputs.items():
            if not (available := source[name].shape[axis]):
                raise NotProven("the samples are empty; upload `samples` with at least one position")
            feeds[name] = source[name].take(self._random.integers(available, size=len(flags)), axis)
        if padding.mask is not None:
            feeds[padding.mask].flat = [padding.on if flag == "1" else padding.off for flag in flags]
        return feeds

    def _filled(self, request: Feeds, length: int, filler: Feeds, flag: str = "0") -> Feeds:
        """Extends the request with positions of `filler`, since zeros could hide a leak past the mask."""
        padding = self.padding
        tail = self._drawn(filler, flag * (length - length_of(request, padding)))
        return request | {name: np.concatenate([request[name], tail[name]], at) for name, at in padding.inputs.items()}

    def _starts_with(self, longer: Sequence[Value], alone: Sequence[Value]) -> bool:
        cut = [
            found[tuple(map(slice, expected.shape))] if np.ndim(expected) == np.ndim(found) > 1 else found
            for expected, found in zip(alone, longer, strict=True)
        ]
        return first_disagreement(self._prober.outputs, alone, cut, self._tolerance) is None
