"""Random graphs, and node removal written again on plain lists, with nothing from the product."""

import onnx
from onnx import helper

FLOAT = onnx.TensorProto.FLOAT
_OPERATORS = {"Neg": (1, 1), "Add": (2, 1), "Sum": (3, 1)}


class PlainGraph:
    """A node is a list of its name, its operator, its inputs and its outputs."""

    def __init__(self, random):
        self.inputs = [f"x{index}" for index in range(random.randint(1, 3))]
        self.weights = [f"w{index}" for index in range(random.randint(0, 2))]
        self.nodes, made = [], []
        for index in random.sample(range(100), random.randint(1, 32)):
            operator = random.choice(list(_OPERATORS))
            reads = random.choices([*self.inputs, *self.weights, *made[-6:]], k=_OPERATORS[operator][0])
            made.append(f"v{random.randrange(10)}{index:02}")
            self.nodes.append([f"n{index}", operator, reads, made[-1:]])
        self.outputs = random.sample(made, random.randint(1, min(3, len(made))))

    def remove(self, name, bypass):
        (node,) = (node for node in self.nodes if node[0] == name)
        self.nodes.remove(node)
        if not bypass:
            return
        source, result = node[2][0], node[3][0]
        if result not in self.outputs:
            self._substitute(result, source)
        elif source in self._produced() and source not in self.outputs:
            self._substitute(source, result)
        else:
            self.nodes.append(["", "Identity", [source], [result]])

    def values(self):
        """A value stays while it has a producer or a use, or is an input, an output or a weight."""
        return self._defined() | self._used()

    def dangling(self):
        return self._used() - self._defined()

    def as_written(self):
        return self._model(self.nodes, self.weights, [])

    def as_saved(self):
        """Each node right after what it reads, output by output, and then the rest by their results' names."""
        ordered, producers = [], self._produced()

        def place(value):
            if value in producers and producers[value] not in ordered:
                for read in producers[value][2]:
                    place(read)
                ordered.append(producers[value])

        for value in (*self.outputs, *sorted(producers)):
            place(value)
        inner = [node[3][0] for node in ordered if node[3][0] not in self.outputs]
        return self._model(ordered, sorted(self.weights), inner)

    def _produced(self):
        return {node[3][0]: node for node in self.nodes}

    def _defined(self):
        return {*self.inputs, *self.weights, *self._produced()}

    def _used(self):
        return {*self.outputs, *(read for node in self.nodes for read in node[2])}

    def _substitute(self, old, new):
        for node in self.nodes:
            node[2:] = [[new if value == old else value for value in side] for side in node[2:]]

    def _model(self, nodes, weights, annotated):
        def declared(names):
            return [helper.make_tensor_value_info(name, FLOAT, [2]) for name in names]

        graph = helper.make_graph(
            [helper.make_node(operator, reads, results, name or None) for name, operator, reads, results in nodes],
            "g",
            declared(self.inputs),
            declared(self.outputs),
            [helper.make_tensor(name, FLOAT, [2], bytes(8), raw=True) for name in weights],
            value_info=declared(annotated),
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
