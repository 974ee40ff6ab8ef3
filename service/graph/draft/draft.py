"""A model while it is edited."""

from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir

from service.graph.draft import annotations, bridge
from service.graph.draft.names import Names
from service.graph.draft.operators import DEFAULT_VERSIONS, require_attached
from service.graph.draft.order import put_in_order
from service.graph.draft.staleness import Snapshot
from service.graph.draft.structure import all_nodes, nodes
from service.graph.files import Model
from service.graph.walk import nested_nodes


class Draft:
    """Between edits the graph may be invalid, out of order and wrongly annotated, until `settle` is called."""

    def __init__(self, model: Model, weights_folder: Path) -> None:
        self.weights_folder = weights_folder
        self.warnings: list[str] = []
        if model.training_info:
            self.warnings.append("the model's training information was dropped")
        # The present name of each input and output that was renamed, by the name that it had at first.
        self.renamed: dict[str, str] = {}
        # Values whose annotations the user has only just written, in a fragment.
        self.declared: set[ir.Value] = set()
        self._unnamed: set[str] = set()
        self.adopt(bridge.to_ir(model, weights_folder))

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    @property
    def opset(self) -> int:
        return self.model.opset_imports.setdefault("", DEFAULT_VERSIONS[""])

    def adopt(self, model: ir.Model) -> None:
        """Replaces the draft's model with this one, which must be valid and correctly annotated."""
        self.model = model
        put_in_order(model.graph)
        self.reindex()
        self._snapshot = Snapshot(model.graph)
        self._is_inferred = False

    def reindex(self) -> None:
        """Rebuilds `names`. Call it after changing the graph without going through `names`."""
        self.names = Names(self.graph, self._unnamed)

    def settle(self) -> None:
        """Checks the graph, puts it in order, and brings names, types and shapes up to date."""
        self.reindex()
        require_attached(self.model)
        put_in_order(self.graph)
        stale = self._snapshot.stale_values(self.graph)
        if stale or not self._is_inferred:
            annotations.refresh(self.model, self._snapshot, stale, self.declared, self.weights_folder)
            self._snapshot = Snapshot(self.graph)
            self._is_inferred = True
        self.declared.clear()

    def name_afresh(self) -> dict[str, str]:
        """Gives unnamed nodes the names that they will have once the draft is saved, and maps the old ones to those."""
        unnamed = {node: node.name or "" for node in nodes(self.graph) if node.name in self._unnamed}
        for node in unnamed:
            node.name = None
        self._unnamed.clear()
        self.reindex()
        return {former: node.name or "" for node, former in unnamed.items()}

    def copy(self) -> Self:
        """Copies a settled draft, for trying an edit that may be thrown away."""
        other = type(self)(bridge.to_proto(self.model), self.weights_folder)
        other.warnings, other.renamed = list(self.warnings), dict(self.renamed)
        other._unnamed.update(self._unnamed)
        return other

    def export(self) -> Model:
        """Settles the draft and returns it as a message. Equal graphs give equal messages."""
        self.settle()
        proto = bridge.to_proto(self.model)
        for node in nested_nodes(proto.graph.node):
            # A generated name depends on earlier states of the graph, so equal graphs would differ in it.
            if node.name in self._unnamed:
                node.ClearField("name")
        used = {"", *(node.domain for node in all_nodes(self.model))}
        used.update(function.domain for function in proto.functions)
        imports = sorted(entry for entry in self.model.opset_imports.items() if entry[0] in used)
        proto.ClearField("opset_import")
        proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in imports or [("", DEFAULT_VERSIONS[""])])
        proto.functions.sort(key=lambda function: (function.domain, function.name, function.overload))
        return proto
