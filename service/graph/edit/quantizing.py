"""Stores the weights of dense layers, convolutions and embedding tables in 8 bits, with a scale for each channel."""

from typing import Literal, TypeAlias

from service.errors import listing
from service.graph.edit import splicing
from service.graph.edit.draft import Draft
from service.graph.edit.layers import find_layers, layers_with_computed_weights
from service.graph.edit.opsets import converted
from service.graph.edit.quantizer import Quantizer
from service.graph.edit.ranges import Ranges

Method: TypeAlias = Literal["static", "dynamic", "weights"]

# Where MatMulInteger and DynamicQuantizeLinear began, and where DequantizeLinear gained the axis that a Conv needs.
_LEAST_OPSET = {"static": 10, "dynamic": 11, "weights": 0}
_LEAST_FOR_STATIC_CONV = 13


def calibrated_values(draft: Draft) -> list[str]:
    """The values whose ranges `static` needs."""
    layers = [layer for layer in find_layers(draft.graph) if layer.node.graph is draft.graph and not layer.is_table]
    values = (value for layer in layers for value in (layer.node.inputs[0], layer.rounded_result))
    return list(dict.fromkeys(value.name for value in values if value is not None and value.name))


def quantize(draft: Draft, method: Method, ranges: Ranges | None = None) -> int:
    """The number of layers that were quantized. One that the method does not suit has only its weights in 8 bits."""
    layers = find_layers(draft.graph)
    has_conv = any(layer.node.op_type == "Conv" for layer in layers)
    opset = _LEAST_FOR_STATIC_CONV if method == "static" and has_conv else _LEAST_OPSET[method]
    if layers and draft.opset < opset:
        draft.adopt(converted(draft.model, opset, draft.weights_folder, draft.warnings))
        draft.warnings.append(f"the opset was raised to {opset}, which {method} quantization needs")
        layers = find_layers(draft.graph)
    if skipped := [node.name for node in layers_with_computed_weights(draft.graph)]:
        draft.warnings.append(
            f"the layers {listing(skipped)} were not quantized, since their weights are computed; run `optimize` first"
        )
    quantizer = Quantizer(draft, ranges or {})
    for layer in layers:
        is_calibrated = method == "static" and layer.node.graph is draft.graph and quantizer.knows(layer.node.inputs[0])
        if layer.is_table:
            quantizer.table(layer)
        elif is_calibrated and layer.is_dense:
            quantizer.static_dense(layer)
        elif is_calibrated and layer.node.op_type == "Conv":
            quantizer.static_conv(layer)
        elif method == "dynamic" and layer.is_dense:
            quantizer.dynamic(layer)
        else:
            quantizer.weights_only(layer)
    for value in (*dict.fromkeys(layer.weight for layer in layers), *quantizer.restored):
        splicing.drop_if_unused(value)
    if called := sorted({function.name for function in draft.model.functions.values()}):
        draft.warnings.append(f"the layers inside the functions {listing(called)} were not quantized")
    draft.adopt(draft.model)
    return len(layers)
