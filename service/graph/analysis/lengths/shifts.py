"""A shift to the right: a Concat puts entries before the positions, and a Slice cuts the result to the length again.

`torch.diff` with `prepend` is exported this way. Each position then holds its own entry or an earlier one.
"""

from collections.abc import Container, Mapping

from service.graph.analysis.rows.axes import OPEN_END
from service.graph.analysis.rows.counts import slices
from service.graph.analysis.rows.observed import Step


def prefixed_axis(step: Step, axes: Mapping[str, tuple[int, ...]]) -> int | None:
    """The axis on which a Concat puts a fixed number of entries before the positions, if it does."""
    if step.operator != "Concat":
        return None
    *prefix, last = step.node.input
    is_prefixed = axes.get(last) == (step.axis(0),) and not any(map(axes.get, prefix))
    return step.axis(0) if is_prefixed and step.output_shape != step.shape(len(prefix)) else None


def cuts_to_length(step: Step, axis: int, length: int, sizes: Container[str], linear_sizes: Container[str]) -> bool:
    """Whether a Slice takes as many entries as there are positions, from a fixed start, at every length."""
    if step.operator != "Slice" or len(step.node.input) < 3 or list(slices(step)) != [axis]:
        return False
    _, start, end, *others = step.node.input
    taken, extra = slices(step)[axis], step.shape(0)[axis] - length
    if any(name in sizes for name in (start, *others)) or taken.step != 1 or not 0 <= taken.start <= extra:
        return False
    if end not in sizes:
        return bool(taken.stop >= OPEN_END if taken.start == extra else taken.stop == taken.start - extra)
    probes = step.observations.contents.items()
    return end in linear_sizes and all(each[end].item() == taken.start + times * length for times, each in probes)
