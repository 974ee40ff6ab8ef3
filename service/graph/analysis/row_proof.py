"""The proof that rows stay apart, at one combination of shapes or at all. docs/proofs.md gives the checks."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from service.core.tensors import Feeds, Signature, Value
from service.graph import traits
from service.graph.analysis.bodies.flat import Flat
from service.graph.analysis.bodies.flattening import flatten, flatten_until_failure
from service.graph.analysis.row_axes import from_first_axis, to_first_axis
from service.graph.analysis.rows.flow import Layout, follow_rows
from service.graph.analysis.rows.magnitudes import with_raw_scores
from service.graph.analysis.rows.observed import NotProven, Observations, Step, expose
from service.graph.analysis.rows.remedies import FREE_THE_BATCH
from service.graph.analysis.sizes.flow import FreeSizes, follow_sizes
from service.graph.analysis.sizes.known import Known
from service.graph.analysis.sizes.shapes import cannot_run
from service.graph.files import Model
from service.graph.probes import Prober, probe_threads, resized, stack_rows
from service.graph.walk import main_opset
from service.runtime.agreement import agree, first_disagreement, tolerances
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import Fault, SessionError
from service.schemas.analysis import Shapes

# Which of the three distinct rows each probe holds. The compared ones change places and neighbours.
_BATCHES = ((0, 1, 2), (2, 0))
# Row 1 is never compared: its values are so large that its own rounding would exceed the tolerance.
_COMPARED_ROWS = (0, 2)


class FailsTogether(NotProven):
    """Rows that run alone fail as a batch, as happens when the wrong axis is taken for the batch axis."""


@dataclass(frozen=True)
class Probed:
    """What the proof found at one combination of shapes."""

    layouts: dict[str, Layout]
    # The values among them that hold row numbers.
    numbered: set[str]
    observations: Observations
    # The values whose shapes may depend on the values of an input without rows, or on an iteration.
    resizable: Sequence[str] = ()


class RowProof:
    """Proves that rows do not affect each other. The prober's inputs have rows first; the model's, on `axes`."""

    def __init__(self, flat: Flat, prober: Prober, rows: list[Feeds], axes: dict[str, int], folder: Path) -> None:
        self.flat, self.model, self.prober, self.rows, self.axes = flat, flat.model, prober, rows, axes
        self.exposed = expose(flat.model, [*rows[0], *flat.observed])
        twins, self.raw_scores = with_raw_scores(flat.model)
        self._session = open_as_written(self.exposed.serialized + twins, folder, probe_threads())
        names = (*self.exposed.varying, *self.raw_scores, *prober.outputs)
        self.tolerances = tolerances(names, traits.rounded_to_float16(flat.model))

    @classmethod
    def of(cls, model: Model, prober: Prober, rows: list[Feeds], axes: dict[str, int], folder: Path) -> "RowProof":
        """Returns the proof for the branches that these three rows take."""
        _run_together(prober, feeds := stack_rows(rows, prober.signature.row_inputs))
        return cls(flatten(model, from_first_axis(feeds, axes), folder), prober, rows, axes, folder)

    def values(self, names: Sequence[str], feeds: Feeds) -> dict[str, Value]:
        """Runs the unoptimized graph and returns the named values."""
        found = self._session.run(names, from_first_axis(feeds, self.axes)) if names else []
        return dict(zip(names, found, strict=True))

    def follow(self, rows: Sequence[Feeds]) -> Probed:
        """Follows three rows of these shapes through the graph. Raises NotProven where rows may affect each other."""
        exposed, row_inputs = self.exposed, self.prober.signature.row_inputs
        fixed, observations = self.values(exposed.fixed, rows[0]), Observations()
        for batch in ((0,), *_BATCHES):
            feeds = stack_rows([rows[row] for row in batch], row_inputs)
            observations.add(len(batch), fixed | self.values(exposed.varying, feeds), exposed.weights)
        shared_inputs = set(rows[0]) - set(row_inputs)
        probed = Probed(*follow_rows(self.flat, self.axes, shared_inputs, observations), observations)
        if shared_inputs or self.flat.loops:
            # The values of inputs without rows can set sizes too, and so can the number of an iteration.
            shapes = self._follow_sizes(probed, {name: {} for name in rows[0]}).shapes
            resizable = [name for name, shape in shapes.items() if not all(size.per_row.is_constant for size in shape)]
            return replace(probed, resizable=resizable)
        return probed

    def require_own_values(self, rows: Sequence[Feeds], probed: Probed) -> bool:
        """Raises NotProven if a row's results change beside others. Returns whether loops agree to the last bit."""
        is_identical = True
        for batch in _BATCHES:
            is_identical &= self._compare_values(rows, batch, probed)
        return is_identical

    def _compare_values(self, rows: Sequence[Feeds], batch: Sequence[int], probed: Probed) -> bool:
        """Never holds the values of more rows than the batch has, since those of one can take a gigabyte."""
        prober, layouts = self.prober, probed.layouts
        names = [name for name in layouts if name not in probed.numbered]
        iterated = {name for loop in self.flat.loops.values() for name in loop.values}
        places = {row: (batch.index(row), len(batch)) for row in _COMPARED_ROWS}
        feeds = stack_rows([rows[row] for row in batch], prober.signature.row_inputs)
        together, served = self.values(names, feeds), _run_together(prober, feeds)
        merged: dict[tuple[int, str], Value] = {}
        for name in names:
            value = together.pop(name)
            merged |= {(row, name): copy(layouts[name].take_row(value, *place)) for row, place in places.items()}
        is_identical = True
        for row, place in places.items():
            for name, value in self.values(names, rows[row]).items():
                found = merged.pop((row, name))
                # Rounding follows the size of a whole intermediate value, not of each element.
                if not agree(value, found, self.tolerances[name], scaled=True):
                    raise _changed("the value", name)
                is_identical &= name not in iterated or agree(value, found, 0)
            # The outputs as they will be served, with onnxruntime's fusions, and to the promised tolerance.
            outputs = [layouts[n].take_row(each, *place) for n, each in zip(prober.outputs, served, strict=True)]
            if output := first_disagreement(prober.outputs, prober.run(rows[row]), outputs, self.tolerances):
                raise _changed("the output", output)
        return is_identical

    def rows_at(self, shapes: Shapes) -> list[Feeds]:
        """Returns the three rows, with these shapes for the required inputs."""
        by_name = dict(zip((spec.name for spec in self.prober.signature.required), shapes, strict=True))
        return [to_first_axis(resized(from_first_axis(row, self.axes), by_name), self.axes) for row in self.rows]

    def holds_for(self, rows: Sequence[Feeds]) -> bool:
        """Whether rows of these shapes take the same branches, and stay apart."""
        try:
            self.require_own_values(rows, self.follow(rows))
        except (NotProven, SessionError):
            return False
        return True

    def rules_out(self, node: onnx.NodeProto) -> bool:
        """Whether the graph gives this node inputs on which it fails, for all values and any number of rows."""
        probed = self.follow(self.rows)
        known = self._follow_sizes(probed, {name: {} for name in self.rows[0]})
        return cannot_run(Step(node, main_opset(self.model), probed.observations, probed.layouts, set()), known)

    def equal_sizes(self, probed: Probed, signature: Signature) -> list[list[tuple[str, int]]]:
        """Returns the groups of axes that must be equally long for the proof to hold at all sizes, or raises."""
        free = {
            (spec.name, axis): size or (spec.name, axis)
            for spec in signature.required
            for axis, size in enumerate(spec.shape or ())
            if not isinstance(size, int) and axis != self.axes.get(spec.name)
        }
        try:
            return self._groups(probed, free) if free else []
        except NotProven:
            # Exporters often give one size several names, or none.
            return self._groups(probed, {(name, axis): probed.observations.shape(name)[axis] for name, axis in free})

    def _groups(self, probed: Probed, keys: Mapping[tuple[str, int], Hashable]) -> list[list[tuple[str, int]]]:
        groups = defaultdict[Hashable, list[tuple[str, int]]](list)
        free: dict[str, dict[int, Hashable]] = {name: {} for name in self.rows[0]}
        for (name, axis), key in keys.items():
            # Samples may give one name two sizes.
            free[name][axis] = (key, probed.observations.shape(name)[axis])
            groups[free[name][axis]].append((name, axis))
        self._follow_sizes(probed, free)
        return list(groups.values())

    def _follow_sizes(self, probed: Probed, free: FreeSizes) -> Known:
        return follow_sizes(self.flat, free, probed.layouts, probed.numbered, probed.observations)


def always_fails(model: Model, prober: Prober, rows: list[Feeds], axes: dict[str, int], folder: Path) -> bool:
    """Whether the model provably answers no request with rows of these shapes, so that merging can change nothing."""
    if (found := flatten_until_failure(model, from_first_axis(rows[0], axes), folder)) is None:
        return False
    flat, node = found
    return RowProof(flat, prober, rows, axes, folder).rules_out(node)


def _run_together(prober: Prober, feeds: Feeds) -> list[Value]:
    try:
        return prober.run(feeds)
    except SessionError as error:
        if error.fault is not Fault.MODEL:
            raise
        raise FailsTogether(f"rows that run alone fail together: {error}", FREE_THE_BATCH) from None


def _changed(role: str, name: str) -> NotProven:
    return NotProven(f"{role} {name[-80:]!r} of a row changes with its neighbours")
