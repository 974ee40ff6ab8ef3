"""Nodes with which a graph checks its own run. Each check counts errors, and the total is an extra output."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from service.graph.builder import ProtoBuilder
from service.graph.gpu.facts import INDEX_TYPES, Fact
from service.graph.walk import attribute, operator
from service.schemas.gpu_copy import CHECK_PREFIX


class Range(Enum):
    """The values that an axis of N elements allows."""

    # From -N, which counts from the end, to N - 1.
    INDEX = auto()
    # From 0 to N - 1, and from 0 to N.
    POSITION = auto()
    LENGTH = auto()


class Lookup(NamedTuple):
    """How a node indexes a tensor. Out of range, a GPU gives zeros or stray memory where the CPU refuses."""

    # The positions of the indices and of the data among the node's inputs.
    indices: int
    data: int
    axis: int
    range: Range = Range.INDEX
    # Whether the indices' last axis has an entry for `axis` and for each of some axes after it.
    has_depth: bool = False


EMBEDDING = "com.microsoft.EmbedLayerNormalization"
_FIRST_OPSET_WITH_RANGE = 11
_SCATTERS = {"ScatterElements": "GatherElements", "ScatterND": "GatherND"}


def lookups_of(node: onnx.NodeProto) -> list[Lookup]:
    return [each for each in _possible_lookups(node) if any(node.input[each.indices : each.indices + 1])]


def _possible_lookups(node: onnx.NodeProto) -> list[Lookup]:
    match operator(node):
        case "Gather" | "GatherElements" | "Scatter" | "ScatterElements":
            return [Lookup(1, 0, attribute(node, "axis", 0))]
        case "com.microsoft.GatherBlockQuantized":
            return [Lookup(1, 0, attribute(node, "gather_axis", 0))]
        case "GatherND" | "ScatterND":
            return [Lookup(1, 0, attribute(node, "batch_dims", 0), has_depth=True)]
        case "RoiAlign":
            return [Lookup(2, 0, 0, Range.POSITION)]
        case "RotaryEmbedding":
            return [Lookup(3, 1, 0, Range.POSITION)]
        case "GRU" | "LSTM" | "RNN":
            return [Lookup(4, 0, attribute(node, "layout", 0), Range.LENGTH)]
        case "ReverseSequence":
            return [Lookup(1, 0, attribute(node, "time_axis", 0), Range.LENGTH)]
    # Its tables of words, segments and positions.
    pairs = ((0, 2), (1, 4), (8, 3)) if operator(node) == EMBEDDING else ()
    return [Lookup(indices, data, 0, Range.POSITION) for indices, data in pairs]


def overwrites(node: onnx.NodeProto) -> bool:
    """Whether it is a scatter that overwrites. Of two equal indices the last wins on the CPU, but either on a GPU."""
    return operator(node) in _SCATTERS and attribute(node, "reduction", b"none") == b"none"


class Checks(ProtoBuilder):
    """Adds nodes at the end of one graph, which must be sorted again afterwards."""

    def __init__(self, graph: onnx.GraphProto, numbers: Iterator[int], opset: int) -> None:
        super().__init__(graph, CHECK_PREFIX, numbers)
        # Float scalars. If any is above 0 after a run, the run must be repeated on the CPU.
        self.counts: list[str] = []
        # The values that have been checked for NaN and infinities.
        self.finite: set[str] = set()
        # The added nodes that only compute sizes for the others.
        self.shape_nodes: set[str] = set()
        self._opset = opset

    def total(self, counts: Sequence[str]) -> str:
        """Adds up float scalars with Add, for which providers have more kernels than for Sum."""
        result = counts[0] if counts else self.constant(0)
        for count in counts[1:]:
            result = self("Add", result, count)
        return result

    def count_bad(self, node: onnx.NodeProto, lookup: Lookup, inputs: Sequence[Fact], on_host: bool) -> str:
        """How many of the node's indices are out of range. Unless `on_host`, the node reads 0 in their place."""
        indices, dtype = node.input[lookup.indices], inputs[lookup.indices].dtype
        size = self._sizes(node, lookup, inputs[lookup.indices], inputs[lookup.data], on_host)
        below = self("Sub", self.constant(-1), size) if lookup.range is Range.INDEX else self.constant(-1)
        if lookup.range is Range.LENGTH:
            size = self("Add", size, self.constant(1))
        # In floats, which every opset and provider compares. Rounding keeps their order, so it hides no bad index.
        values = self._as_float(indices)
        is_good = self("And", self("Less", values, size), self("Greater", values, below))
        if not on_host:
            if dtype not in INDEX_TYPES:
                indices, dtype = self("Cast", indices, to=TensorProto.INT64), TensorProto.INT64
            node.input[lookup.indices] = self("Mul", indices, self("Cast", is_good, to=dtype))
        return self._count_false(is_good)

    def count_lost_updates(self, node: onnx.NodeProto) -> str:
        """How many of a scatter's updates cannot be read back from its output."""
        axis = {"axis": attribute(node, "axis", 0)} if node.op_type != "ScatterND" else {}
        found = self(_SCATTERS[node.op_type], node.output[0], node.input[1], **axis)
        return self._count_false(self("Equal", found, node.input[2]))

    def count_non_finite(self, name: str) -> str:
        size = self("Abs", self._as_float(name))
        return self._count_false(self("Less", size, self.constant(np.finfo(np.float32).max)))

    def count_zeros(self, name: str) -> str:
        return self._count_false(self("Greater", self("Abs", self._as_float(name)), self.constant(0)))

    def widen(self, node: onnx.NodeProto, inputs: Sequence[Fact], outputs: Sequence[Fact]) -> None:
        """Makes the node compute in float32 what it takes and gives in float16."""
        for at, fact in enumerate(inputs):
            if fact.dtype == TensorProto.FLOAT16:
                node.input[at] = self._as_float(node.input[at])
        for at, fact in enumerate(outputs):
            if fact.dtype == TensorProto.FLOAT16:
                name, node.output[at] = node.output[at], self.name()
                self("Cast", node.output[at], output=name, to=TensorProto.FLOAT16)

    def with_elements(self, name: str) -> str:
        """The same value, through a Reshape that fails on the host if it is empty."""
        shape = self("Shape", name)
        return self._unless(name, shape, self("Equal", shape, self.constant(0, np.int64)))

    def no_longer_than(self, name: str, table: str) -> str:
        """The same matrix, through a Reshape that fails on the host if it has more columns than the table has rows."""
        shape = self("Shape", name)
        most = self("Mul", self._as_float(self._size(table, 0)), self.constant([np.inf, 1]))
        return self._unless(name, shape, self("Greater", self._as_float(shape), most))

    def _unless(self, name: str, shape: str, is_bad: str) -> str:
        return self("Reshape", name, self("Add", shape, self("Cast", is_bad, to=TensorProto.INT64)))

    def _sizes(self, node: onnx.NodeProto, lookup: Lookup, indices: Fact, data: Fact, on_host: bool) -> str:
        """Returns the sizes of the indexed axes. For one axis it is a scalar, so that scalar indices stay scalar."""
        name, count = node.input[lookup.data], indices.size(-1) if lookup.has_depth else 1
        known = [data.size(lookup.axis + offset) for offset in range(count)] if count else [None]
        if None not in known:
            return self.constant(known if lookup.has_depth else known[0])
        on_device = not on_host and self._opset >= _FIRST_OPSET_WITH_RANGE
        if not lookup.has_depth and on_device:
            return self("ReduceSum", self._size_on_device(name, lookup.axis), keepdims=0)
        if not lookup.has_depth:
            return self._as_float(self._size(name, lookup.axis))
        if on_device and data.dims:
            sizes = self("Concat", *(self._size_on_device(name, axis) for axis in range(len(data.dims))), axis=0)
        else:
            sizes = self._as_float(self("Shape", name))
        start = self.constant([lookup.axis], np.int64)
        depth = self("Gather", self("Shape", node.input[lookup.indices]), self.constant([-1], np.int64))
        return self("Slice", sizes, start, self._on_shapes(self("Add", start, self._on_shapes(depth))))

    def _size(self, name: str, axis: int) -> str:
        return self._on_shapes(self("Gather", self("Shape", name), self.constant(axis, np.int64)))

    def _size_on_device(self, name: str, axis: int) -> str:
        """Returns the size as a float on the device, made by a Range because a copy would prevent graph capture."""
        size, one = self._size(name, axis), self.constant(1, np.int64)
        return self._as_float(self("Range", size, self._on_shapes(self("Add", size, one)), one))

    def _on_shapes(self, name: str) -> str:
        self.shape_nodes.add(name)
        return name

    def _as_float(self, name: str) -> str:
        return self("Cast", name, to=TensorProto.FLOAT)

    def _count_false(self, name: str) -> str:
        return self("ReduceSum", self._as_float(self("Not", name)), keepdims=0)
