"""Walks all trees together, a level at a time. Memory grows only with the number of nodes."""

import onnx_ir as ir

from service.graph.edit.trees.decisions import Decisions
from service.graph.edit.trees.ensemble import Trees
from service.graph.edit.trees.writer import NodeTest, Writer
from service.tensors import Tensor


def weight_bytes(trees: Trees) -> int:
    return trees.node_count * (12 + trees.branches.threshold.itemsize)


def row_bytes(trees: Trees) -> int:
    return len(trees.roots) * 32


def find_leaves(write: Writer, trees: Trees, decisions: Decisions, goes_right: NodeTest) -> ir.Value:
    """The leaf of each row in each tree. A row that reaches one early stays there."""

    def step(nodes: ir.Value | Tensor) -> ir.Value:
        right, left = write.look_up(decisions.right, nodes), write.look_up(decisions.left, nodes)
        return write("Where", goes_right(nodes), right, left)

    nodes = step(trees.roots)
    for _ in range(trees.depth - 1):
        nodes = step(nodes)
    return nodes
