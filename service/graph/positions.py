"""Tables that are looked up by position, as a transformer's are. Too long an input overruns them."""

from functools import cache

from service.graph.files import Model
from service.graph.indices import GATHERS, MOVERS, fixed_dimensions, indexed_size
from service.graph.walk import label, needed_nodes, nested_nodes, operator, reads


def length_limit(model: Model) -> tuple[int | None, list[str]]:
    """The smallest such table, and the Gather nodes whose positions are shifted, so that no limit guards them."""
    sizes: set[str] = set()
    positions: set[str] = set()
    shifted: set[str] = set()
    limits: list[int] = []
    unguarded: list[str] = []
    dimensions = cache(lambda: fixed_dimensions(model))
    for node in nested_nodes(needed_nodes(model.graph)):
        kind, used = operator(node), reads(node)
        if kind in GATHERS and (node.input[1] in positions or node.input[1] in shifted):
            # A table that grows with the input, such as its mask, is never overrun.
            if (size := indexed_size(node, dimensions().get(node.input[0]))) is None:
                continue
            if node.input[1] in positions:
                limits.append(size)
            else:
                unguarded.append(label(node))
        elif kind in ("Shape", "Size"):
            sizes.update(node.output)
        elif kind == "Range" and not sizes.isdisjoint(used):
            (shifted if node.input[0] in sizes else positions).update(node.output)
        elif kind in MOVERS and node.input[0] in positions:
            positions.update(node.output)
        elif kind in (*MOVERS, "Add", "Sub", "Mul") and any(name in positions or name in shifted for name in used):
            shifted.update(node.output)
        elif not sizes.isdisjoint(used):
            sizes.update(node.output)
    return min(limits, default=None), unguarded
