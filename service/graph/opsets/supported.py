"""Which opsets onnxruntime supports, and what in a model goes beyond them. Cheap enough to run on every model."""

from functools import cache
from itertools import chain

import onnx
from onnx.defs import OpSchema

from service.graph.files import Model
from service.graph.walk import all_nodes, operator

OLDEST_OPSET = 7
NEWEST_OPSET = 28
NEWEST_IR_VERSION = 14
NEWEST_DEFINED_OPSET: int = onnx.defs.onnx_opset_version()
# These only gained types in the newest opset, and onnxruntime has their kernels up to the one before.
LATE_OPERATORS = frozenset({"QuantizeLinear", "DequantizeLinear", "OptionalGetElement", "OptionalHasElement"})
RECURRENT_OPERATORS = ("GRU", "LSTM", "RNN")


@cache
def schema_of(op_type: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def standard_imports(model: Model) -> list[onnx.OperatorSetIdProto]:
    """Returns the imports of the standard domain: the model's first, then those of its functions."""
    entries = chain(model.opset_import, *(function.opset_import for function in model.functions))
    return [entry for entry in entries if entry.domain in ("", "ai.onnx")]


def opset_of(model: Model) -> int:
    return max((entry.version for entry in standard_imports(model)), default=0)


def operators(model: Model) -> set[str]:
    return {operator(node) for node in all_nodes(model)}


def lacks_kernels(model: Model) -> bool:
    return opset_of(model) >= NEWEST_OPSET and not LATE_OPERATORS.isdisjoint(operators(model))


def has_batch_first_recurrence(model: Model) -> bool:
    recurrent = (node for node in all_nodes(model) if operator(node) in RECURRENT_OPERATORS)
    return any(held.name == "layout" and held.i == 1 for node in recurrent for held in node.attribute)


def changed_operators(model: Model, opset: int) -> set[str]:
    """Returns the model's operators that the older `opset` defines differently, or not at all."""
    newest = opset_of(model)
    return {name for name in operators(model) if _since(name, opset) != _since(name, newest)}


def earlier_opsets(model: Model) -> dict[str, int]:
    """For each of its operators that ONNX has redefined, the last opset before that."""
    opset = opset_of(model)
    changes = {name: since for name in operators(model) if (since := _since(name, opset))}
    return {name: since - 1 for name, since in changes.items() if _since(name, since - 1)}


def relabel(model: Model, opset: int = NEWEST_OPSET) -> None:
    """Lowers the declared opset and IR version in place. This is safe only if no operator has changed."""
    model.ir_version = min(model.ir_version, NEWEST_IR_VERSION)
    for entry in standard_imports(model):
        entry.version = min(entry.version, opset)


def has_unknown_fields(model: Model) -> bool:
    known = Model()
    known.CopyFrom(model)
    known.DiscardUnknownFields()
    return known.ByteSize() != model.ByteSize()


def _since(op_type: str, opset: int) -> int | None:
    return schema.since_version if (schema := schema_of(op_type, opset)) else None
