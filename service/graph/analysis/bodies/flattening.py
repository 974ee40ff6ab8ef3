"""Builds the flat graph of a model, with the branches that some inputs take. The model's names must be unique."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from service.core.tensors import Feeds, Value
from service.graph.analysis.bodies.flat import Flat
from service.graph.analysis.bodies.inlining import Inliner, Nodes
from service.graph.analysis.rows.observed import NotProven
from service.graph.analysis.rows.tokens import with_token_counts
from service.graph.files import Model
from service.graph.probes import probe_threads
from service.graph.walk import has_bodies, label, needed_nodes, operator, reads
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import Fault, SessionError


def flatten(model: Model, feeds: Feeds, weights_folder: Path) -> Flat:
    """`feeds` has several rows. Raises SessionError if the model fails on them."""
    outputs = [value.name for value in model.graph.output]
    if not has_bodies(model):
        return Flat(model, with_token_counts(needed_nodes(model.graph), outputs), outputs)
    flattener = _Flattener(model, feeds, weights_folder, peels=False)
    flattener.take_branches()
    if flattener.changes_states():
        flattener = _Flattener(model, feeds, weights_folder, peels=True)
        flattener.take_branches()
    return flattener.flat(flattener.nodes, outputs)


def flatten_until_failure(model: Model, feeds: Feeds, weights_folder: Path) -> tuple[Flat, onnx.NodeProto] | None:
    """Returns the graph that leads to the first node that fails on these inputs, and that node.

    Returns None if no node fails, or if a loop begins before it, since a body need not run at all.
    """
    flattener = _Flattener(model, feeds, weights_folder, peels=False)
    try:
        flattener.take_branches()
    except SessionError as error:
        if error.fault is not Fault.MODEL:
            raise
    inliner, nodes = flattener.inliner, flattener.needed(flattener.nodes, [value.name for value in model.graph.output])
    counters = {loop.counter for loop in inliner.loops.values()}
    stops = (at for at, node in enumerate(nodes) if inliner.is_undecided(node) or node.output[0] in counters)
    nodes = nodes[: next(stops, None)]
    at = bisect_left(range(len(nodes)), True, key=lambda last: flattener.fails(nodes[: last + 1]))
    return (flattener.flat(nodes[:at], [], reads(nodes[at])), nodes[at]) if at < len(nodes) else None


class _Flattener:
    def __init__(self, model: Model, feeds: Feeds, weights_folder: Path, peels: bool) -> None:
        self._model, self._feeds, self._weights_folder = model, feeds, weights_folder
        self.inliner = Inliner(model, feeds, peels)
        self.nodes = self.inliner.contents(model.graph)

    def take_branches(self) -> None:
        """Replaces each If with the branch that the inputs take, one level of nesting at a time."""
        inliner = self.inliner
        while names := [node.input[0] for node in self.nodes if inliner.is_undecided(node)]:
            try:
                found = self._run(self.nodes, names)
            except SessionError:
                # What precedes the first may still run, and its branch may hold the node that fails.
                found = self._run(self.nodes, names[:1])
            nodes = []
            for node in self.nodes:
                is_decided = inliner.is_undecided(node) and node.input[0] in found
                nodes += inliner.branch(node, bool(np.all(found[node.input[0]]))) if is_decided else [node]
            self.nodes = nodes

    def changes_states(self) -> bool:
        """Whether a first iteration gives some state another shape."""
        pairs = [state[:2] for loop in self.inliner.loops.values() for state in loop.states]
        found = self._run(self.nodes, [name for pair in pairs for name in pair]) if pairs else {}
        return any(len({getattr(found[name], "shape", None) for name in pair}) > 1 for pair in pairs)

    def fails(self, nodes: Nodes) -> bool:
        try:
            self._run(nodes, [name for node in nodes for name in node.output if name])
        except SessionError as error:
            if error.fault is not Fault.MODEL:
                raise
            return True
        return False

    def needed(self, nodes: Nodes, outputs: Iterable[str]) -> Nodes:
        """The nodes behind these outputs, behind the choice of branches, and behind the loops among them."""
        loops, wanted, found = self.inliner.loops, {*outputs, *self.inliner.branches}, []
        for node in reversed(nodes):
            if not wanted.isdisjoint(node.output):
                found.append(node)
                wanted.update(reads(node), *(loops[name].values for name in node.output if name in loops))
        return found[::-1]

    def flat(self, nodes: Nodes, outputs: list[str], observed: Sequence[str] = ()) -> Flat:
        nodes = self.needed(nodes, [*outputs, *observed])
        made = {name for node in nodes for name in node.output}
        branches = {name: branch for name, branch in self.inliner.branches.items() if name in made}
        loops = {name: loop for name, loop in self.inliner.loops.items() if name in made}
        added = list(dict.fromkeys([*observed, *branches, *(name for loop in loops.values() for name in loop.values)]))
        readers = (node for node in nodes if operator(node) != "ConcatFromSequence" or node.output[0] not in loops)
        used = {name for node in readers for name in reads(node)}.union(outputs, added)
        if lists := used.intersection(self.inliner.lists):
            raise NotProven(f"the sequence that {label(loops[min(lists)].node)} gives is not only joined to a tensor")
        for name, loop in loops.items():
            loops[name] = loop._replace(stacked=[stacked for stacked in loop.stacked if stacked.final in used])
        model = self._model_of(nodes, [*outputs, *added])
        return Flat(model, with_token_counts(nodes, [*outputs, *added]), outputs, branches, loops, added)

    def _run(self, nodes: Nodes, outputs: list[str]) -> dict[str, Value]:
        names = list(dict.fromkeys(outputs))
        model = self._model_of(needed_nodes(_graph_of(nodes, names)), names)
        session = open_as_written(model.SerializeToString(), self._weights_folder, probe_threads())
        return dict(zip(names, session.run(names, self._feeds), strict=True))

    def _model_of(self, nodes: Nodes, outputs: list[str]) -> Model:
        source = self._model
        model = Model(ir_version=source.ir_version, opset_import=source.opset_import, graph=_graph_of(nodes, outputs))
        graph = model.graph
        graph.input.extend(source.graph.input)
        used = {name for node in nodes for name in reads(node)}.union(outputs, (each.name for each in graph.input))
        for each in self.inliner.graphs:
            graph.initializer.extend(tensor for tensor in each.initializer if tensor.name in used)
            graph.sparse_initializer.extend(sparse for sparse in each.sparse_initializer if sparse.values.name in used)
        return model


def _graph_of(nodes: Nodes, outputs: Iterable[str]) -> onnx.GraphProto:
    declared = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)]
    return onnx.GraphProto(name="flat", node=nodes, output=declared)
