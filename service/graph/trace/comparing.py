"""A comparison: two models, or one on two devices, on the same inputs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from service.codecs.inputs import feeds_from_arrays
from service.core.errors import Invalid, listing
from service.core.tensors import Dimension, Feeds, Shape, Signature, Spec, Value, kind_of
from service.graph.sources import read_samples
from service.graph.trace.engine import Engine, Values, running
from service.graph.trace.feeding import Feeder, check_symbols, decode, given_turns
from service.graph.trace.summaries import dtype_name, shown
from service.graph.trace.tracing import Node
from service.runtime.agreement import MERGED_TOLERANCE, difference, first_mismatch
from service.schemas.comparison import Difference
from service.schemas.jobs.job import Caps
from service.schemas.jobs.run import Run
from service.schemas.runs import CompareReply, CompareRequest, Divergence, Ran

# Exporters number their values like this, so two graphs may share such a name by chance.
_NUMBERED = re.compile(r"[A-Za-z:]*[._]?[0-9]+")
# A trace holds every value of a turn.
_SAMPLE_ROWS = 16


class Comparing:
    def __init__(self, run: Run, request: CompareRequest, caps: Caps, scratch: Path) -> None:
        self._request = request
        self._a, self._b = a, b = [
            Engine(subject, side, request.seed, scratch)
            for subject, side in zip(run.subjects, (request.a, request.b), strict=True)
        ]
        check_symbols(request.symbols, a.signature, b.signature)
        self._warnings = list(run.warnings)
        self._inputs = self._pair("inputs", a.signature.inputs, b.signature.inputs)
        self._outputs = self._pair("outputs", a.signature.outputs, b.signature.outputs)
        paired = {*self._inputs, *self._inputs.values()}
        only_in_b = (replace(spec, has_default=True) for spec in b.signature.inputs if spec.name not in paired)
        either = Signature((*a.signature.inputs, *only_in_b), a.signature.outputs)
        if request.samples and any(each is not None for each in (request.inputs, request.turns, request.inputs_file)):
            raise Invalid("invalid_request", "the request has `samples` and other inputs; keep one of them")
        self._samples_of: str | None = None
        self._given = self._sample_turns(either, caps) or given_turns(
            request, either, a.state, max(caps.samples_bytes, caps.trace_bytes)
        )
        self._warnings += _unshared_sizes("a", a, b, self._inputs)
        self._warnings += _unshared_sizes("b", b, a, {theirs: ours for ours, theirs in self._inputs.items()})
        if a.draws_random_numbers or b.draws_random_numbers:
            self._warnings.append("random numbers are drawn, which differ between devices and between graphs")

    def perform(self) -> CompareReply:
        a, b = self._a, self._b
        feeder_a, feeder_b = Feeder(a, self._request, self._fitting_both()), Feeder(b, self._request)
        totals: dict[str, Difference] = {}
        divergence = None
        for turn, given in enumerate(self._given):
            when = f" in turn {turn}" if len(self._given) > 1 else ""
            with running(f"`a`{when}"):
                feeds_a = feeder_a.feeds({name: given[name] for name in a.signature.input_by_name if name in given})
                feeder_a.advance(answer_a := a.answer(feeds_a))
            shared = given | {name: value for name, value in feeds_a.items() if name not in a.state}
            with running(f"`b`{when}"):
                feeder_b.advance(answer_b := b.answer(feeds_b := feeder_b.feeds(self._for_b(shared))))
            found = {
                name: _difference(answer_a[name], answer_b[other], *self._tolerances([name]))
                for name, other in self._outputs.items()
            }
            totals = {name: _added(totals.get(name), each) for name, each in found.items()}
            if divergence is None and (differing := {name for name, each in found.items() if each.differs}):
                with running(f"tracing{when}"):
                    traces = a.trace(feeds_a), b.trace(feeds_b)
                # If the unoptimized nodes agree, onnxruntime's optimizer is the cause, which shows in the outputs.
                divergence = self._diverging(turn, differing, *traces) or self._diverging(
                    turn, differing, answer_a, answer_b
                )
        lacking = Difference.unpaired("`b` has no such output")
        outputs = {name: totals.get(name, lacking) for name in a.signature.output_names}
        rtol, atol = self._tolerances(self._outputs)
        return CompareReply(
            ok=not any(each.differs for each in outputs.values()),
            a=_ran(a),
            b=_ran(b),
            rtol=rtol,
            atol=atol,
            outputs=outputs,
            first_divergence=divergence,
            turns=len(self._given),
            samples_of=self._samples_of,
            generated=list(feeder_a.generated | feeder_b.generated),
            warnings=self._warnings,
        )

    def _sample_turns(self, either: Signature, caps: Caps) -> list[Feeds]:
        """The samples under `a`'s names, a few rows in each turn. Empty if there are none to use."""
        a, b = self._a, self._b
        owner = a if a.subject.samples else b
        if not self._request.samples or owner.subject.samples is None:
            return []
        self._samples_of = f"{owner.subject.name}:{owner.subject.version}"
        try:
            samples = feeds_from_arrays(read_samples(owner.subject.samples, caps.samples_bytes), owner.signature)
            is_row_by_row = a.signature.fixed_at_one_row or b.signature.fixed_at_one_row
            pieces = _in_pieces(samples, owner.signature, 1 if is_row_by_row else None if a.state else _SAMPLE_ROWS)
            names = {} if owner is a else {theirs: ours for ours, theirs in self._inputs.items()}
            renamed = ({names.get(name, name): array for name, array in piece.items()} for piece in pieces)
            return [decode(piece, True, either, a.state) for piece in renamed]
        except Invalid as error:
            raise error.within(f"the samples of {self._samples_of} do not fit `a`:") from None

    def _pair(self, role: str, ours: Sequence[Spec], theirs: Sequence[Spec]) -> dict[str, str]:
        """Maps `a`'s inputs or outputs to `b`'s by name, and the rest by position if their counts match."""
        names_a, names_b = ([spec.name for spec in specs] for specs in (ours, theirs))
        pairs = {name: name for name in names_a if name in names_b}
        left, right = ([s.name for s in specs if s.name not in pairs and not s.has_default] for specs in (ours, theirs))
        if left and len(left) == len(right):
            self._warnings.append(
                f"the {role} {listing(left)} of `a` are paired with {listing(right)} of `b`, by position"
            )
            return pairs | dict(zip(left, right, strict=True))
        for side, names in (("a", left), ("b", right)):
            self._warnings += [f"only `{side}` has the {role} {listing(names)}"] if names else []
        return pairs

    def _fitting_both(self) -> Signature:
        """`a`'s signature, with the sizes that `b` fixes or that were set under its names."""
        specs = []
        for spec in self._a.signature.inputs:
            other = self._b.signature.input_by_name.get(self._inputs.get(spec.name, ""))
            specs.append(spec if other is None else replace(spec, shape=self._shape_for_both(spec.shape, other.shape)))
        return Signature(tuple(specs), self._a.signature.outputs)

    def _shape_for_both(self, ours: Shape | None, theirs: Shape | None) -> Shape | None:
        def is_set(size: Dimension) -> bool:
            return isinstance(size, int) or size in self._request.symbols

        if ours is None or theirs is None or len(ours) != len(theirs):
            return theirs if ours is None else ours
        return tuple(b if is_set(b) and not is_set(a) else a for a, b in zip(ours, theirs, strict=True))

    def _for_b(self, feeds: Feeds) -> Feeds:
        specs = self._b.signature.input_by_name
        renamed = {self._inputs.get(name, name): value for name, value in feeds.items()}
        renamed = {name: value for name, value in renamed.items() if name in specs}
        arrays = {
            name: value for name, value in renamed.items() if isinstance(value, np.ndarray) and specs[name].is_tensor
        }
        try:
            return renamed | decode(arrays, True, self._b.signature, self._b.state)
        except Invalid as error:
            raise error.within("the inputs of `a` do not fit `b`:") from None

    def _tolerances(self, outputs: Iterable[str]) -> tuple[float, float]:
        each = (max(self._a.tolerances[name], self._b.tolerances[self._outputs[name]]) for name in outputs)
        return self._request.or_default(max(each, default=MERGED_TOLERANCE))

    def _diverging(self, turn: int, outputs: set[str], ours: Values, theirs: Values) -> Divergence | None:
        rtol, atol = self._tolerances(outputs)
        producers = {name: node for node in reversed(self._b.graph.nodes) for name in node.outputs}
        namesakes = {node.name: node for node in self._b.graph.nodes}
        for node in self._a.graph.behind(outputs):
            for index, name in enumerate(node.outputs):
                other = self._outputs.get(name) or _counterpart(node, index, producers, namesakes)
                if (
                    name in ours
                    and other in theirs
                    and (found := _difference(ours[name], theirs[other], rtol, atol)).differs
                ):
                    first = None if found.reason else first_mismatch(ours[name], theirs[other], rtol, atol)
                    position, in_a, in_b = shown(first) if first else (None, None, None)
                    in_b_node = producers[other].name if other in producers else ""
                    where = {"node": node.name, "op_type": node.op_type, "output": name, "node_in_b": in_b_node}
                    return Divergence(**dict(found), **where, turn=turn, position=position, a=in_a, b=in_b)
        return None


def _unshared_sizes(side: str, ours: Engine, theirs: Engine, pairs: dict[str, str]) -> list[str]:
    """Warns of inputs with a free size that the other side fixes, since a comparison reaches only that one size."""

    def is_freer(name: str) -> bool:
        free, fixed = ours.signature.input_by_name[name].shape, theirs.signature.input_by_name[pairs[name]].shape
        sizes = zip(free or (), fixed or (), strict=False)
        return any(isinstance(other, int) and not isinstance(size, int) for size, other in sizes)

    names = list(filter(is_freer, pairs))
    return [f"only `{side}` takes other sizes of {listing(names)}, so those were not compared"] if names else []


def _in_pieces(samples: Feeds, signature: Signature, rows: int | None) -> list[Feeds]:
    """Cuts the samples into requests of so many rows. They stay whole without a number, or if they have no rows."""
    names = [spec.name for spec in signature.required] if signature.fixed_at_one_row else signature.row_inputs
    counts = {len(samples[name]) for name in names}
    if rows is None or len(counts) != 1:
        return [samples]
    starts = range(0, counts.pop() or 1, rows)
    return [samples | {name: samples[name][start : start + rows] for name in names} for start in starts]


def _counterpart(node: Node, index: int, producers: dict[str, Node], namesakes: dict[str, Node]) -> str:
    """Finds `b`'s matching value: the one of the same name, or else the same output of the node of that name."""
    name = node.outputs[index]
    if name in producers and (producers[name].op_type == node.op_type or not _NUMBERED.fullmatch(name)):
        return name
    other = namesakes.get(node.name)
    return other.outputs[index] if other and other.op_type == node.op_type and index < len(other.outputs) else ""


def _difference(ours: Value, theirs: Value, rtol: float, atol: float) -> Difference:
    are_tensors = isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)
    # Floats of two widths are compared as numbers, as after a conversion to float16.
    if are_tensors and len({kind_of(value.dtype).replace("u", "i") for value in (ours, theirs)}) > 1:
        return Difference.unpaired(f"the dtypes are {dtype_name(ours)} and {dtype_name(theirs)}")
    return difference([(ours, theirs)], rtol, atol)


def _added(total: Difference | None, found: Difference) -> Difference:
    if total is None or total.reason is not None or found.reason is not None:
        return total if total is not None and total.reason is not None else found
    total.mismatches += found.mismatches
    total.elements += found.elements
    total.max_abs_diff = None if found.max_abs_diff is None else max(total.max_abs_diff or 0, found.max_abs_diff)
    return total


def _ran(engine: Engine) -> Ran:
    return Ran(model=engine.subject.name, version=engine.subject.version, device=engine.device)
