"""Finds nodes, values and bodies by the names that edits use."""

import onnx_ir as ir

from service.core.errors import listing, nearest, quote
from service.graph.draft.structure import bodies, graphs, is_dangling, nodes, own_values
from service.schemas.edits import refused

# Past this, looking for a similar name would take longer than the edit.
_MOST_NAMES_COMPARED = 5000


class Names:
    """Gives every node a name of its own. A value's name may recur, but only in bodies that cannot see each other.

    Edits keep this current as they go, so that each costs what it touches and not the whole graph.
    """

    def __init__(self, graph: ir.Graph, unnamed: set[str]) -> None:
        self._top = graph
        # The names that were made up for nodes which have none in the file.
        self._unnamed = unnamed
        self._nodes: dict[str, ir.Node] = {}
        self._values: dict[str, list[ir.Value]] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}
        # A dangling value belongs to no graph, so its scope is kept here.
        self._homes: dict[ir.Value, ir.Graph] = {}
        self._reserved: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._add_graph(graph)

    def node(self, name: str) -> ir.Node:
        if name not in self._nodes:
            producers = [value.producer() for value in self._values.get(name, [])]
            if producers and producers[0] is not None:
                raise refused(
                    f"{quote(name)} is a value, not a node; the node that gives it is {quote(producers[0].name)}"
                )
            raise refused(f"there is no node {quote(name)}; {_remedy(name, list(self._nodes))}")
        return self._nodes[name]

    def has_node(self, name: str) -> bool:
        return name in self._nodes

    def values(self, name: str) -> list[ir.Value]:
        """Returns the values of this name in all scopes. A dangling value exists only while something uses it."""
        found = self._values.get(name, [])
        found[:] = [value for value in found if not is_dangling(value) or value.is_graph_output() or value.uses()]
        return list(found)

    def visible(self, name: str, graph: ir.Graph) -> ir.Value | None:
        scopes = self.scopes(graph)
        found = [value for value in self.values(name) if self.home(value) in scopes]
        return min(found, key=lambda value: scopes.index(self.home(value)), default=None)

    def existing(self, name: str) -> ir.Value:
        """Returns the main graph's value of this name, or raises."""
        if (value := self.visible(name, self._top)) is not None:
            return value
        raise self.no_such_value(name)

    def no_such_value(self, name: str) -> Exception:
        if inner := self.values(name):
            return refused(
                f"{quote(name)} exists only inside the body {quote(self.path(self.home(inner[0])))}; "
                "use a value of the main graph"
            )
        if name in self._nodes:
            outputs = listing(value.name for value in self._nodes[name].outputs)
            return refused(f"{quote(name)} is a node, not a value; its outputs are {outputs}")
        return refused(f"there is no value {quote(name)}; {_remedy(name, list(self._values))}")

    def reference(self, name: str, graph: ir.Graph) -> ir.Value:
        """The value that a node of this graph would read: a dangling one, if a later edit has yet to define it."""
        return self.visible(name, graph) or self.dangling(name, graph)

    def dangling(self, name: str, graph: ir.Graph) -> ir.Value:
        value = ir.Value(name=name)
        self._homes[value] = graph
        self._values.setdefault(name, []).append(value)
        return value

    def define(self, value: ir.Value, graph: ir.Graph) -> None:
        """Registers a new value, and connects it to the readers of any dangling value of the same name."""
        name = value.name or ""
        for waiting in self.require_free(name, graph):
            if value.type is None:
                value.type, value.shape = waiting.type, waiting.shape
            value.doc_string = value.doc_string or waiting.doc_string
            value.metadata_props.update(waiting.metadata_props)
            waiting.replace_all_uses_with(value, replace_graph_outputs=True)
        self._values.setdefault(name, []).append(value)

    def require_free(self, name: str, graph: ir.Graph) -> list[ir.Value]:
        """Raises if the name is taken in this scope. Returns the dangling values that a definition would resolve."""
        waiting = []
        for other in self.values(name):
            home = self.home(other)
            is_inside = graph in self.scopes(home)
            if is_dangling(other) and is_inside and (home is graph or not other.is_graph_output()):
                waiting.append(other)
            elif is_inside or home in self.scopes(graph):
                raise refused(f"the value {quote(name)} exists already; choose another name, or free this one first")
        return waiting

    def add_node(self, node: ir.Node) -> None:
        """Names and registers a node. Its outputs still need `define`, and its bodies `add_body`."""
        wanted = node.name or f"{node.op_type}_{next((value.name for value in node.outputs if value.name), '')}"
        name = self.fresh(wanted) if wanted in self._nodes else wanted
        if not node.name:
            self._unnamed.add(name)
        node.name = name
        self._nodes[name] = node

    def add_body(self, node: ir.Node, body: ir.Graph) -> None:
        self._owners[body] = node
        self._add_graph(body)

    def forget_node(self, node: ir.Node) -> None:
        for body in bodies(node):
            self.forget_body(body)
        self._unnamed.discard(node.name or "")
        del self._nodes[node.name or ""]
        for value in node.outputs:
            self.forget_value(value)

    def forget_body(self, body: ir.Graph) -> None:
        for node in body:
            self.forget_node(node)
        for value in (*body.inputs, *body.initializers.values(), *body.outputs):
            self.forget_value(value)

    def forget_value(self, value: ir.Value) -> None:
        found = self._values.get(value.name or "", [])
        found[:] = [other for other in found if other is not value]

    def rename(self, value: ir.Value, name: str) -> None:
        self.forget_value(value)
        value.name = name
        self._values.setdefault(name, []).append(value)

    def fresh(self, wanted: str) -> str:
        """A name that no node or value has, and that is not given out again."""
        name = wanted
        while name in self._reserved or name in self._nodes or self._values.get(name):
            self._suffixes[wanted] = self._suffixes.get(wanted, 1) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._reserved.add(name)
        return name

    def home(self, value: ir.Value) -> ir.Graph:
        return value.graph if value.graph is not None else self._homes[value]

    def scopes(self, graph: ir.Graph) -> list[ir.Graph]:
        """The graph, and each one around it."""
        found = [graph]
        while (owner := self._owners.get(found[-1])) is not None and owner.graph is not None:
            found.append(owner.graph)
        return found

    def owner(self, body: ir.Graph) -> ir.Node:
        return self._owners[body]

    def path(self, body: ir.Graph) -> str:
        owner = self._owners[body]
        return f"{owner.name}/{next((key for key, held in owner.attributes.items() if held.value is body), '')}"

    def body(self, path: str) -> ir.Graph:
        owner, _, attribute = path.rpartition("/")
        held = self._nodes[owner].attributes.get(attribute) if owner in self._nodes else None
        if held is None or held.type != ir.AttributeType.GRAPH:
            known = [self.path(body) for body in graphs(self._top)[1:]]
            remedy = (
                f"write NODE/ATTRIBUTE, one of: {listing(known)}" if known else "the model has none, so omit `graph`"
            )
            raise refused(f"there is no body {quote(path)}; {remedy}")
        return held.as_graph()

    def _add_graph(self, graph: ir.Graph) -> None:
        found = nodes(graph)
        for node in found:
            self._owners.update(dict.fromkeys(bodies(node), node))
        for each in graphs(graph):
            for value in own_values(each):
                self._values.setdefault(value.name or "", []).append(value)
            for value in (*each.outputs, *(value for node in each for value in node.inputs if value is not None)):
                if is_dangling(value) and value not in self._homes:
                    self._homes[value] = each
                    self._values.setdefault(value.name or "", []).append(value)
        # Names that the file gives go first, so that a made-up one never displaces them.
        for node in found:
            if node.name and node.name not in self._nodes:
                self._nodes[node.name] = node
        for node in found:
            if self._nodes.get(node.name or "") is not node:
                self.add_node(node)


def _remedy(name: str, known: list[str]) -> str:
    match = nearest(name, known) if len(known) <= _MOST_NAMES_COMPARED else None
    return f"did you mean {quote(match)}?" if match else "GET /models/{ref}/graph lists the names"
