"""onnxruntime runs GRU, LSTM and RNN only with time on the first axis, so `layout = 1` becomes Transposes."""

import onnx_ir as ir

from service.graph.edit import splicing
from service.graph.edit.structure import name_giver, nodes
from service.graph.reach import RECURRENT_OPERATORS

# X, initial_h and initial_c.
_INPUTS_WITH_ROWS = (0, 5, 6)
_SWAP = [1, 0, 2]
# From [time, direction, batch, hidden] to [batch, time, direction, hidden].
_ALL_STEPS = [2, 0, 1, 3]


def put_time_first(graph: ir.Graph) -> None:
    fresh = name_giver(graph)
    for node in nodes(graph):
        layout = node.attributes.get("layout")
        if not splicing.is_standard(node, *RECURRENT_OPERATORS) or layout is None or layout.value != 1:
            continue
        del node.attributes["layout"]
        for index in _INPUTS_WITH_ROWS:
            if (value := splicing.operand(node, index)) is not None:
                swap = splicing.new_node(fresh(f"{value.name}_Transpose"), "Transpose", [value], perm=_SWAP)
                node.replace_input_with(index, splicing.insert_before(node, swap))
        for index, value in enumerate(node.outputs):
            if value.name:
                order = _SWAP if index else _ALL_STEPS
                back = splicing.new_node(fresh(f"{value.name}_Transpose"), "Transpose", [None], perm=order)
                splicing.pass_through(value, back, fresh)
                value.shape = None
