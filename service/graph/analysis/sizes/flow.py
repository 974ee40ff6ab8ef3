"""Walks a graph whose rows stayed apart at one set of sizes, and shows that no other size brings them together."""

import math
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace

from service.graph.analysis.bodies.flat import Flat, Loop, Stacked
from service.graph.analysis.bodies.steering import steered_by
from service.graph.analysis.rows.axes import RULES
from service.graph.analysis.rows.flow import RESHAPES, Layout, changing_state
from service.graph.analysis.rows.observed import NotProven, Observations, Step
from service.graph.analysis.sizes.arithmetic import elements_of_output, lower_bound_of_output
from service.graph.analysis.sizes.known import Known, steered
from service.graph.analysis.sizes.shapes import shape_of_output
from service.graph.analysis.sizes.terms import ONE, ROWS, CountEscapes, Term, product
from service.graph.walk import bodies, label, main_opset, reads

# For each input, its free axes other than the rows. Those with the same key are equally long, and none is empty.
FreeSizes = Mapping[str, Mapping[int, Hashable]]


def follow_sizes(
    flat: Flat, free: FreeSizes, layouts: Mapping[str, Layout], numbered: Container[str], observations: Observations
) -> Known:
    """Raises NotProven at the first node where another size may mix rows. Takes the results of `follow_rows`."""
    opsets = {entry.domain: entry.version for entry in flat.model.opset_import}
    opset, controls = main_opset(flat.model), flat.controls
    least = dict.fromkeys(flat.carried, -math.inf) | dict.fromkeys(flat.counters, 0.0)
    known = Known(observations)
    flow = _Flow(known, layouts, numbered, opsets)
    for name, axes in free.items():
        flow.start(name, axes)
    for node in flat.nodes:
        step = Step(node, opset, observations, layouts, set())
        try:
            if (loop := flat.loop_of(node)) is not None:
                flow.leave(step, loop)
                continue
            for position, name in enumerate(node.output):
                if name:
                    flow.visit(replace(step, output=position), name)
                if name in least and name not in layouts:
                    flow.forget_contents(name, least[name])
                if name in controls and known.holds_count(name):
                    raise CountEscapes
                if name in flat.branches and known.varies(name):
                    raise steered_by(controls[name], "a size that can vary")
        except CountEscapes:
            raise NotProven(f"at other sizes, the number of rows may reach the values of {label(node)}") from None
    for output in flat.outputs:
        if known.shape(output)[layouts[output].axis] != ROWS:
            raise NotProven(f"at other sizes, the output {output[-80:]!r} may not have one entry for each row")
    return known


@dataclass
class _Flow:
    known: Known
    layouts: Mapping[str, Layout]
    numbered: Container[str]
    opsets: Mapping[str, int]
    # Each layout's `inner`, as a term.
    inner: dict[str, Term] = field(default_factory=dict)
    # The free sizes in the stride of each value that holds row numbers.
    strides: dict[str, Term] = field(default_factory=dict)
    # The values with row numbers whose elements may have different strides, so that their order matters.
    uneven: set[str] = field(default_factory=set)

    def start(self, name: str, axes: Mapping[int, Hashable]) -> None:
        known = self.known
        sizes = [
            known.symbols.of(("input", axes[axis]), (), size, least=1) if axis in axes else Term(size)
            for axis, size in enumerate(known.observations.shape(name))
        ]
        if name in self.layouts:
            sizes[self.layouts[name].axis], self.inner[name] = ROWS, ONE
        else:
            known.least[name] = -float("inf")
        known.shapes[name] = tuple(sizes)

    def visit(self, step: Step, name: str) -> None:
        known, used = self.known, reads(step.node)
        if not any(known.varies(each) or not known.has_fixed_shape(each) for each in used):
            return
        if any(bodies(step.node)):
            raise NotProven(f"the body of {label(step.node)} depends on a free size")
        if step.operator not in ("Shape", "Size"):
            known.shapes[name] = self._shape(step, name, used)
        if name in self.layouts:
            self._follow_rows(step, name)
        elif (elements := elements_of_output(step, known)) is None:
            if any(map(known.holds_count, used)):
                raise CountEscapes
            known.least[name] = lower_bound_of_output(step, known)
        elif not all(term.is_constant for term in elements.flat):
            known.elements[name], known.least[name] = elements, min(term.least for term in elements.flat)
        if name not in self.layouts and any(size.degree for size in known.shape(name)):
            raise CountEscapes

    def forget_contents(self, name: str, least: float = -math.inf) -> None:
        """For a value without rows that changes between iterations."""
        if self.known.holds_count(name):
            raise CountEscapes
        self.known.elements.pop(name, None)
        self.known.least[name] = least

    def leave(self, step: Step, loop: Loop) -> None:
        known = self.known
        if loop.stacked or loop.is_peeled:
            self._require_an_iteration(loop)
        for state in loop.states:
            if len({(known.shape(name), self.inner.get(name)) for name in (state.before, state.after)}) > 1:
                raise changing_state(step)
            self._pass_on(state.after, state.final, known.shape(state.after))
        for stacked in loop.stacked:
            self._require_alike_in_all_iterations(step, loop, stacked)
            sizes, probed = list(known.shape(stacked.each)), known.observations.shape(stacked.final)
            axis = stacked.axis % len(probed)
            each = ONE if stacked.is_new_axis else sizes.pop(axis)
            trips = self._trip_count(loop) if each.is_constant else None
            least = 0 if loop.may_branch and not stacked.is_new_axis else each.least
            total = known.symbols.of((stacked.final, "trips"), (), probed[axis], least)
            sizes.insert(axis, total if trips is None else each * trips)
            if tuple(size.probed for size in sizes) != probed:
                raise NotProven(f"the sizes of {label(step.node)} cannot be followed")
            self._pass_on(stacked.each, stacked.final, tuple(sizes))

    def _pass_on(self, result: str, final: str, shape: tuple[Term, ...]) -> None:
        if self.known.holds_count(result):
            raise CountEscapes
        if not final:
            return
        self.known.shapes[final] = shape
        if result in self.layouts:
            self.inner[final] = self.inner[result]
        else:
            self.forget_contents(final)

    def _require_alike_in_all_iterations(self, step: Step, loop: Loop, stacked: Stacked) -> None:
        """onnxruntime stacks results of equal size whatever their shapes, so each must hold its rows alike."""
        shape = self.known.shape(stacked.each)
        free = [size for size in shape if not size.per_row.is_constant]
        has_one_shape = not loop.may_branch and len(free) < 2 and not any(size.degree for size in free)
        if shape[:1] != (ROWS,) and not has_one_shape:
            raise NotProven(
                f"the iterations of {label(step.node)} may give their rows in different places",
                "give each scan output its rows on the first axis",
            )

    def _require_an_iteration(self, loop: Loop) -> None:
        """Without one, an output has neither the rows nor, always, the rank that was probed."""
        limit = self._only_element(loop.limit)
        if self._only_element(loop.starts) != ONE or limit is None or limit.least < 1:
            raise NotProven(
                f"{label(loop.node)} may not run at all, which would leave an output without rows",
                "make it run at least once, as a trip count of Max(count, 1) does",
            )

    def _trip_count(self, loop: Loop) -> Term | None:
        """Returns None if the loop can end before its limit."""
        ends_early = loop.goes_on and (loop.may_branch or self._only_element(loop.goes_on) != ONE)
        return self._only_element(loop.limit) if loop.limit and not ends_early else None

    def _only_element(self, control: str) -> Term | None:
        """A control that is left out allows an iteration, as 1 does."""
        if not control:
            return ONE
        contents = self.known.contents(control)
        return None if contents is None else next(iter(contents.flat), None)

    def _shape(self, step: Step, name: str, used: list[str]) -> tuple[Term, ...]:
        known = self.known
        has_free_size = any(not size.per_row.is_constant for each in used for size in known.shape(each))
        if name not in self.layouts or has_free_size or any(map(known.varies, used)):
            return shape_of_output(step, known, self.opsets)
        # No size is free here, so the probes have shown every possible shape.
        at = self.layouts[name].axis
        return tuple(Term(size) * (ROWS if axis == at else ONE) for axis, size in enumerate(step.output_shape))

    def _follow_rows(self, step: Step, name: str) -> None:
        known, axis = self.known, self.layouts[name].axis
        shape = known.shape(name)
        if [size.degree for size in shape] != [at == axis for at in range(len(shape))]:
            raise _may_meet(step)
        given = {index: each for index, each in enumerate(step.node.input) if each in self.layouts}
        given = {index: each for index, each in given.items() if each in reads(step.node)}
        if name in self.numbered:
            self._follow_numbers(step, name)
        elif any(each in self.numbered for each in given.values()):
            self._require_own_rows(step, given.pop(0), given[1])
        if not given:
            self.inner[name] = shape[axis].per_row
        elif step.operator in RESHAPES:
            self.inner[name] = self._reshaped(step, given[0], name)
        else:
            forms = {(self.inner[each], self._size(each)) for each in given.values()}
            self.inner[name], size = forms.pop()
            if forms or (size != shape[axis] and step.operator != "Tile"):
                raise _may_meet(step)
            self._require_no_other_entries(step, axis)

    def _size(self, name: str) -> Term:
        return self.known.shape(name)[self.layouts[name].axis]

    def _reshaped(self, step: Step, given: str, name: str) -> Term:
        """Returns `inner` after a reshape, which keeps the distance between rows and how often the rows repeat."""
        before, after = self.known.shape(given), self.known.shape(name)
        source, axis = self.layouts[given].axis, self.layouts[name].axis
        size = after[axis].per_row
        inner = (self.inner[given] * product(before[source + 1 :])).over(product(after[axis + 1 :]))
        if inner is None and (rounds := product(before[: source + 1]).per_row.over(self.inner[given])) is not None:
            within = rounds.over(product(after[:axis]))
            inner = within and size.over(within)
        if inner is None or size.over(inner) is None:
            raise NotProven(f"at other sizes, {label(step.node)} may cut across rows")
        return inner

    def _require_no_other_entries(self, step: Step, axis: int) -> None:
        """Raises if an input that broadcasts over the rows in the probe may have several entries at another size."""
        rule = RULES[step.operator]
        for index, name in enumerate(step.node.input):
            # This operator flattens its indices.
            is_flattened = index == 1 and step.operator.endswith("ArrayFeatureExtractor") and name in self.layouts
            if name and (name not in self.layouts or is_flattened):
                for at, size in enumerate(self.known.shape(name)):
                    if size.probed == 1 and not size.per_row.is_constant and rule(step, index, at) in (None, axis):
                        raise _may_meet(step)

    def _follow_numbers(self, step: Step, name: str) -> None:
        known, used = self.known, reads(step.node)
        numbered = [each for each in used if each in self.numbered]
        strides = {self.strides[each] for each in numbered} or {ONE}
        moves_uneven = not self.uneven.isdisjoint(numbered) and step.operator not in ("Cast", "Identity")
        if len(strides) > 1 or moves_uneven:
            raise _may_meet(step)
        self.strides[name] = strides.pop()
        if step.operator == "Range":
            known.require_fixed(step, 0, 2)
            if known.shape(name) != (ROWS,):
                raise steered(step)
        elif step.operator in ("Add", "Mul"):
            other = used[used[0] in self.numbered]
            # A negative offset would reach into the row before.
            if known.lower_bound(other) < 0:
                raise NotProven(f"at other sizes, {label(step.node)} may number another row's elements")
            if step.operator == "Mul":
                if len(factors := set(known.operand(step, used.index(other)))) != 1:
                    raise steered(step)
                self.strides[name] *= Term(1, factors.pop().symbols)
        elif step.operator == "Concat" or not self.uneven.isdisjoint(numbered):
            if step.operator == "Concat" and not all(known.shape(each)[step.axis(0)].is_constant for each in used):
                raise steered(step)
            self.uneven.add(name)

    def _require_own_rows(self, step: Step, data: str, indices: str) -> None:
        size = self._size(data).per_row
        # The probes have shown that the constant factors agree.
        if size != self.inner[data] or size.symbols != self.strides[indices].symbols:
            raise NotProven(f"at other sizes, {label(step.node)} may take another row's elements")


def _may_meet(step: Step) -> NotProven:
    return NotProven(f"at other sizes, rows may meet in {label(step.node)}")
