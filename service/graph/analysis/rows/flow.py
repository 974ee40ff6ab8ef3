"""Walks a probed graph and shows, node by node, that each row's results come from that row alone."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from service.core.tensors import Tensor, Value
from service.graph.analysis.bodies.flat import Flat, Loop
from service.graph.analysis.bodies.steering import steered_by
from service.graph.analysis.rows import counts, numbers
from service.graph.analysis.rows.axes import RULES
from service.graph.analysis.rows.observed import NotProven, Observations, Step
from service.graph.analysis.rows.remedies import KEEP_ROWS_FIRST, TRUST_OPERATOR, remedy_for
from service.graph.walk import bodies, label, main_opset, reads

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# The one input of each operator through which the row count may pass, since it decides only a shape.
_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3, "Slice": 2}
# These can repeat a fixed value once for each row.
_REPEATERS = frozenset({"Expand", "Tile", "ConstantOfShape"})


@dataclass(frozen=True)
class Layout:
    """Where a value holds its rows: `axis` runs through them, `inner` positions at a time, and may start over.

    A batch of N rows reshaped to [N * 8, ...] has inner 8; as [8 * N, ...] with the rows innermost, inner 1.
    """

    axis: int
    inner: int = 1

    def take_row(self, value: Value, row: int, rows: int) -> Value:
        if isinstance(value, list):
            return value[row : row + 1]
        return self.by_row(value, rows)[row]

    def by_row(self, value: Tensor, rows: int) -> Tensor:
        """Splits the value along a new first axis, so that each entry is shaped as it would be for that row alone."""
        before, after = value.shape[: self.axis], value.shape[self.axis + 1 :]
        size = value.shape[self.axis] // rows
        folded = value.reshape(*before, size // self.inner, rows, self.inner, *after)
        return np.moveaxis(folded, self.axis + 1, 0).reshape(rows, *before, size, *after)


def follow_rows(
    flat: Flat, row_axes: Mapping[str, int], shared_inputs: Iterable[str], observations: Observations
) -> tuple[dict[str, Layout], set[str]]:
    """Returns each value's layout, and the values that hold row numbers. Raises NotProven where rows may mix."""
    changing = {*shared_inputs, *flat.counters, *flat.carried}
    flow = _Flow({name: Layout(axis) for name, axis in row_axes.items()}, {}, {}, changing)
    opset, controls = main_opset(flat.model), flat.controls
    for node in flat.nodes:
        step = Step(node, opset, observations, flow.layouts, flow.set_by_request)
        if (loop := flat.loop_of(node)) is None:
            flow.visit(step)
        else:
            flow.leave(step, loop)
        for name in filter(controls.__contains__, node.output):
            if name in flow.layouts or name in flow.degrees:
                raise steered_by(controls[name], "the number of rows")
            if name in flat.branches and observations.contents[1][name].all() != flat.branches[name].taken:
                raise steered_by(controls[name], "the sizes of the inputs")
    # Only a model with several inputs can take a recurrent state, so only its outputs may have rows on any axis.
    any_axis = len(row_axes) > 1
    for output in flat.outputs:
        layout, name = flow.layouts.get(output), repr(output[-80:])
        if layout is None or (layout.axis and not any_axis) or observations.shape(output)[layout.axis] != 1:
            where = "no axis of the output {} is" if any_axis else "the first axis of the output {} is not"
            raise NotProven(f"{where.format(name)} the rows", KEEP_ROWS_FIRST)
        if output in flow.strides:
            raise NotProven(f"a row's position in the batch reaches the output {name}")
    return flow.layouts, set(flow.strides)


@dataclass
class _Flow:
    layouts: dict[str, Layout]
    # Only for values that are computed from the row count.
    degrees: counts.Degrees
    # Only for values that are computed from a row's number.
    strides: numbers.Strides
    set_by_request: set[str]

    def visit(self, step: Step) -> None:
        node, used = step.node, reads(step.node)
        has_rows = any(name in self.layouts for name in used)
        has_count = any(name in self.degrees for name in used)
        if not has_rows and not self.set_by_request.isdisjoint(used):
            self.set_by_request.update(node.output)
        if not (has_rows or has_count):
            return
        if any(bodies(node)):
            raise NotProven(f"the body of {label(node)} reads the rows, and probes cannot see into it")
        for position, name in enumerate(node.output):
            if name:
                self._follow(replace(step, output=position), name, has_rows)

    def leave(self, step: Step, loop: Loop) -> None:
        """By induction, all iterations are like the one that was followed, if it leaves each state as it found it."""
        if any(name in self.degrees or name in self.strides for name in loop.values):
            raise counts.leak(step)
        for state in loop.states:
            forms = {(self.layouts.get(name), step.observations.shape(name)) for name in (state.before, state.after)}
            if len(forms) > 1:
                raise changing_state(step)
            if state.final:
                self._pass_on(step, state.final, self.layouts.get(state.after))
        for stacked in loop.stacked:
            layout, axis = self.layouts.get(stacked.each), stacked.axis % len(step.observations.shape(stacked.final))
            if layout is not None and stacked.is_new_axis:
                layout = Layout(layout.axis + (axis <= layout.axis), layout.inner)
            elif layout is not None and axis == layout.axis:
                raise NotProven(f"{label(step.node)} works along the rows")
            self._pass_on(step, stacked.final, layout)

    def _pass_on(self, step: Step, final: str, layout: Layout | None) -> None:
        if layout is None:
            self.set_by_request.add(final)
        elif _growing_axis(replace(step, output=list(step.node.output).index(final))) == layout.axis:
            self.layouts[final] = layout
        else:
            raise NotProven(f"{label(step.node)} works along the rows")

    def _follow(self, step: Step, name: str, has_rows: bool) -> None:
        if step.operator in ("Shape", "Size"):
            if has_rows:
                self._note_count(name, counts.degrees_of_shape(step, self.layouts[step.node.input[0]].axis))
        elif has_rows:
            axis = _growing_axis(step)
            self._require_counts_in_shapes_only(step, axis)
            takes_own_rows = self._takes_own_rows(step)
            self.layouts[name] = self._carried_layout(step, axis, first_input=int(takes_own_rows))
            if not takes_own_rows and any(used in self.strides for used in reads(step.node)):
                self.strides[name] = numbers.strides_of_output(step, self.strides)
        elif numbers.numbers_the_rows(step, self.degrees):
            self.layouts[name], self.strides[name] = Layout(0), np.ones(1)
        elif step.operator in _REPEATERS:
            axis = _growing_axis(step)
            self._require_counts_in_shapes_only(step, axis)
            self.layouts[name] = Layout(axis, step.output_shape[axis])
        else:
            self._note_count(name, counts.degrees_of_output(step, self.degrees))

    def _takes_own_rows(self, step: Step) -> bool:
        data, indices = [*step.node.input, ""][:2]
        if data not in self.layouts or data in self.strides or indices not in self.strides:
            return False
        return numbers.takes_own_rows(step, self.layouts[data].axis, self.layouts[data].inner, self.strides[indices])

    def _note_count(self, name: str, degrees: np.ndarray) -> None:
        if (degrees != 0).any():
            self.degrees[name] = degrees

    def _require_counts_in_shapes_only(self, step: Step, axis: int) -> None:
        shape_input = _SHAPE_INPUT.get(step.operator)
        # A Slice may take any window of the other axes. `sizes` follows what that does to their lengths.
        if shape_input is not None and step.has(shape_input) and step.operator != "Slice":
            step.operand(shape_input)
        for index, name in enumerate(step.node.input):
            if name not in self.degrees:
                continue
            degrees = self.degrees[name].ravel()
            if index != shape_input or not np.isin(degrees, (0, 1)).all():
                raise counts.leak(step)
            # A shape's entries line up with the last axes; a Slice's ends, with the axes that it names.
            axes = counts.slices(step) if step.operator == "Slice" else range(step.output_rank)
            if [at for at, degree in zip(list(axes)[-len(degrees) :], degrees, strict=True) if degree] != [axis]:
                raise counts.leak(step)

    def _carried_layout(self, step: Step, axis: int, first_input: int) -> Layout:
        rule = RULES.get(step.operator)
        if rule is None and step.operator not in RESHAPES:
            remedy = remedy_for(step) or TRUST_OPERATOR
            raise NotProven(f"nothing shows that {label(step.node)} keeps rows apart", remedy)
        found: set[Layout | None] = set()
        for index, name in enumerate(reads(step.node) if step.operator == "CastLike" else step.node.input):
            if index < first_input or (layout := self.layouts.get(name)) is None:
                continue
            if rule is None:
                found.add(_reshaped(step, layout, axis) if index == 0 else None)
            else:
                lands_on_axis = rule(step, index, layout.axis) == axis
                found.add(Layout(axis, layout.inner) if lands_on_axis else None)
        layout = found.pop()
        if found or layout is None or step.output_shape[axis] % layout.inner:
            raise NotProven(f"{label(step.node)} works along the rows", remedy_for(step))
        return layout


def changing_state(step: Step) -> NotProven:
    return NotProven(
        f"a state of {label(step.node)} changes its shape or the axis of its rows between iterations",
        "if it collects results, make them a scan output",
    )


def _growing_axis(step: Step) -> int:
    """The one axis of the output that grows in proportion to the rows."""
    name, single = step.node.output[step.output], step.output_shape
    for axis, size in enumerate(single):
        if size and all(
            step.observations.shape(name, rows) == (*single[:axis], size * rows, *single[axis + 1 :])
            for rows in step.observations.shapes
        ):
            return axis
    cause = f"the result of {label(step.node)} does not grow in proportion to the rows, so rows meet in it"
    raise NotProven(cause, remedy_for(step))


def _reshaped(step: Step, layout: Layout, axis: int) -> Layout | None:
    """Returns the layout after a reshape, which keeps the distance in memory from one row to the next."""
    stride = layout.inner * math.prod(step.shape(0)[layout.axis + 1 :])
    after = math.prod(step.output_shape[axis + 1 :])
    return Layout(axis, stride // after) if stride and after and stride % after == 0 else None
