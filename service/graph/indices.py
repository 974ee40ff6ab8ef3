"""Which inputs reach a Gather's indices. Out of range, the CPU raises where CUDA gives zeros."""

from functools import cache

import onnx

from service.graph.files import Model
from service.graph.traits import request_inputs
from service.graph.walk import attribute, bodies, label, needed_nodes, nested_nodes, operator, reads

GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
# These hand on some of their first input's values, unchanged.
MOVERS = GATHERS | {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "ai.onnx.ml.ArrayFeatureExtractor"),
}
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
# These give sizes or positions, whatever a request's values are.
_POSITIONS = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"})


def index_limits(model: Model) -> tuple[dict[str, int], list[str]]:
    """The smallest axis that each input indexes, and the Gather nodes that no such limit guards."""
    copied_from = {name: {name} for name in request_inputs(model)}
    computed: set[str] = set()
    limits: dict[str, int] = {}
    unguarded: list[str] = []
    known_dimensions = cache(lambda: fixed_dimensions(model))
    nodes = list(nested_nodes(needed_nodes(model.graph)))
    computed.update(value.name for node in nodes for body in bodies(node) for value in body.input)

    tables = _Tables(model)

    for node in nodes:
        kind = operator(node)
        tables.follow(node)
        if kind in GATHERS and (node.input[1] in copied_from or node.input[1] in computed):
            size = indexed_size(node, known_dimensions().get(node.input[0]))
            if size is None or node.input[1] in computed:
                if size is None or not tables.stays_within(node.input[1], size):
                    unguarded.append(label(node))
            else:
                for name in copied_from[node.input[1]]:
                    limits[name] = min(size, limits.get(name, size))
        tracked = [name for name in reads(node) if name in copied_from or name in computed]
        if not tracked or kind in _POSITIONS:
            continue
        moved = tracked if kind == "Concat" else node.input[:1] if kind in MOVERS else []
        if moved and all(name in copied_from for name in moved):
            sources = set().union(*(copied_from[name] for name in moved))
            copied_from.update(dict.fromkeys(node.output, sources))
        else:
            # TopK's second output is positions too.
            computed.update(node.output[:1] if kind == "TopK" else node.output)
    return limits, unguarded


class _Tables:
    """Values that a request only picks from fixed tables, as a walk through a tree does."""

    def __init__(self, model: Model) -> None:
        overridable = {value.name for value in model.graph.input}
        self._weights = {
            tensor.name: tensor
            for tensor in model.graph.initializer
            if tensor.data_type in _INDEX_TYPES and not tensor.external_data and tensor.name not in overridable
        }
        self._sources = {name: {name} for name in self._weights}
        self._least_size = cache(self._measure)

    def follow(self, node: onnx.NodeProto) -> None:
        kind = operator(node)
        # A Cast could wrap a number around.
        picked = node.input[1:] if kind == "Where" else node.input[:1] if kind in MOVERS and kind != "Cast" else []
        if picked and all(name in self._sources for name in picked):
            self._sources.update(dict.fromkeys(node.output, set().union(*(self._sources[name] for name in picked))))

    def stays_within(self, name: str, size: int) -> bool:
        return name in self._sources and all(self._least_size(table) <= size for table in self._sources[name])

    def _measure(self, table: str) -> int:
        indices = onnx.numpy_helper.to_array(self._weights[table])
        return max(int(indices.max(initial=0)) + 1, -int(indices.min(initial=0)))


def indexed_size(node: onnx.NodeProto, dimensions: list[int] | None) -> int | None:
    axis = attribute(node, "axis", 0)
    if operator(node) == "GatherND" or not dimensions or not -len(dimensions) <= axis < len(dimensions):
        return None
    size: int = dimensions[axis]
    return size if size > 0 else None


def fixed_dimensions(model: Model) -> dict[str, list[int]]:
    """Zero stands for a size that is not fixed."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    found = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.value_info, *graph.input, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            found[value.name] = [size.dim_value for size in value.type.tensor_type.shape.dim]
    return found
