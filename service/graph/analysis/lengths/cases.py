"""The kinds of element that a mask can tell apart: by the mask at their positions, and by those positions' order."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from service.graph.analysis.lengths.bounds import Bounds

# Attention has two length axes. A value with more has only the bounds of all its elements.
MOST_AXES = 2


class Case(NamedTuple):
    # For each length axis, whether the mask is on at the element's position.
    on: tuple[bool, ...]
    # With two length axes, the sign of the second position minus the first.
    order: int = 0

    def select(self, slots: Sequence[int]) -> "Case":
        """The same element's case in a value that has these of its length axes, in this order."""
        order = self.order * (slots[1] - slots[0]) if len(slots) == 2 else 0
        return Case(tuple(self.on[slot] for slot in slots), order)


Cases = dict[Case, Bounds]


@cache
def examples(mask: tuple[bool, ...], axes: int) -> dict[Case, tuple[int, ...]]:
    """The positions of one element for each case that occurs under this mask."""
    return {
        Case(tuple(mask[position] for position in at), (at[1] > at[0]) - (at[1] < at[0]) if axes == 2 else 0): at
        for at in product(range(len(mask)), repeat=axes)
    }


def window(axes: Sequence[int], positions: Sequence[int]) -> tuple[slice, ...]:
    """Indexes the elements at these positions, and keeps the rank."""
    found = [slice(None)] * (max(axes, default=-1) + 1)
    for axis, position in zip(axes, positions, strict=True):
        found[axis] = slice(position, position + 1)
    return tuple(found)
