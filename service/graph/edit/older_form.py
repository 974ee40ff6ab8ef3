"""A copy of a model that says the same in what onnxruntime knows."""

from pathlib import Path

import onnx_ir as ir

from service.graph import reach
from service.graph.edit import bridge
from service.graph.edit.opsets import convert_copy
from service.graph.edit.order import put_in_order
from service.graph.edit.time_first import put_time_first
from service.graph.files import Model


def older_form(model: Model, opset: int, weights_folder: Path) -> Model:
    """Raises Unconvertible, or Invalid for a broken graph."""

    def copy() -> ir.Model:
        message = Model()
        message.CopyFrom(model)
        for entry in reach.standard_imports(message):
            entry.domain = ""
        loaded = bridge.to_ir(message, weights_folder)
        put_in_order(loaded.graph)
        return loaded

    result = convert_copy(copy, opset, []) if opset < reach.opset_of(model) else copy()
    for holder in (result.graph, *(function.graph for function in result.functions.values())):
        put_time_first(holder)
    result.ir_version = min(result.ir_version, reach.NEWEST_IR_VERSION)
    return bridge.to_proto(result)
