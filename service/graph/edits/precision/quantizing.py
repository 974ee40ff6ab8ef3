"""Stores the weights of dense layers, convolutions and embedding tables in 8 bits, with a scale for each channel.

onnxruntime.quantization is not used, for what it did in onnxruntime 1.32. Its static method gave MiniLM a relative
error of 0.71, or 0.18 with the layers' results left unrounded, where this gives 0.14. For a tied embedding, and for a
Gemm with alpha and beta, it made models that fail to run. Its dynamic method is as exact as this one, but leaves such
a Gemm, one with transA, and a weight in a Constant in float32. That method is also only one short function here.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from service.core.errors import listing
from service.core.tensors import Tensor
from service.graph.draft import splicing
from service.graph.draft.builder import Builder
from service.graph.draft.draft import Draft
from service.graph.draft.structure import drop_nodes
from service.graph.edits.precision.layers import Layer, find_layers, layers_with_computed_weights
from service.graph.edits.precision.per_token import PerToken, takes_tokens
from service.graph.edits.precision.ranges import Ranges
from service.graph.opsets.convert import converted

Method: TypeAlias = Literal["per_token", "static", "dynamic", "weights"]

# Where MatMulInteger, DynamicQuantizeLinear and negative axes began, and DequantizeLinear gained a Conv's axis.
_LEAST_OPSET = {"per_token": 11, "static": 10, "dynamic": 11, "weights": 0}
_LEAST_FOR_STATIC_CONV = 13

# `static` and `dynamic` have unsigned weights: signed ones of a full 8 bits saturate on x86 without VNNI.
_MIDDLE = 128


def calibrated_values(draft: Draft) -> list[str]:
    """The values whose ranges `static` needs."""
    layers = [layer for layer in find_layers(draft.graph) if layer.node.graph is draft.graph and not layer.is_table]
    values = (value for layer in layers for value in (layer.node.inputs[0], layer.rounded_result))
    return list(dict.fromkeys(value.name for value in values if value is not None and value.name))


def token_widths(draft: Draft) -> dict[str, int]:
    """The values whose tokens `per_token` wants to see, with their number of channels."""
    layers = (layer for layer in find_layers(draft.graph) if layer.node.graph is draft.graph and takes_tokens(layer))
    return {layer.source.name or "": len(layer.matrix) for layer in layers}


def quantize(draft: Draft, method: Method, ranges: Ranges, tokens: Mapping[str, Tensor]) -> int:
    """Quantizes the draft and returns the number of layers. Where the method does not apply, only weights shrink."""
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
    quantizer = Quantizer(draft, ranges)
    by_token = [layer for layer in layers if method == "per_token" and takes_tokens(layer)]
    per_token = PerToken(by_token, tokens, draft.names.fresh, draft.opset)
    for layer in layers:
        is_calibrated = method == "static" and layer.node.graph is draft.graph and quantizer.knows(layer.node.inputs[0])
        if layer.is_table:
            quantizer.table(layer)
        elif method == "per_token" and takes_tokens(layer):
            quantizer.per_token(layer, per_token)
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


class _Rounded(NamedTuple):
    """A value in 8 bits: it is `(codes - zero) * step`."""

    codes: ir.Value
    step: ir.Value
    zero: ir.Value


class Quantizer:
    """Rewrites one layer at a time to read 8-bit weights."""

    def __init__(self, draft: Draft, ranges: Ranges) -> None:
        self._fresh = draft.names.fresh
        self._ranges = ranges
        # The dequantized copies of results, for readers that are not quantized layers.
        self.restored: list[ir.Value] = []
        self._stored: dict[tuple[ir.Value, int, bool, bool], tuple[ir.Value, Tensor]] = {}
        self._rounded: dict[ir.Value | None, _Rounded] = {}
        self._rounded_at_run_time: dict[tuple[ir.Value, ir.Graph | None], ir.Node] = {}

    def knows(self, value: ir.Value | None) -> bool:
        return value in self._rounded or (value is not None and value.name in self._ranges)

    def weights_only(self, layer: Layer) -> None:
        """Uses Cast and Mul, which onnxruntime folds at load. It would run DequantizeLinear for every request."""
        add, (codes, scales) = self._builder(layer), self._codes(layer)
        floats = add("Cast", codes, to=int(ir.DataType.FLOAT))
        layer.node.replace_input_with(1, add("Mul", floats, add.weight("scale", scales)))

    def table(self, layer: Layer) -> None:
        """Only the rows that are looked up become floats."""
        add, (codes, scales) = self._builder(layer), self._codes(layer)
        indices = layer.node.inputs[1]
        row_scales = add("Gather", add.weight("scale", scales), indices)
        layer.node.replace_input_with(0, codes)
        self._follow(layer, "Mul", row_scales)
        self._follow(layer, "Cast", to=int(ir.DataType.FLOAT))
        layer.node.outputs[0].type = codes.type

    def per_token(self, layer: Layer, products: PerToken) -> None:
        add = self._builder(layer)
        self._replace(layer, products.product(layer, add), add)

    def static_dense(self, layer: Layer) -> None:
        """Multiplies in integers: float sums vary with the batch, and later rounding would magnify that."""
        self._multiply_integers(layer, self._round(layer, layer.node.inputs[0]))

    def static_conv(self, layer: Layer) -> None:
        """Quantizes a Conv in the form that onnxruntime fuses into one QLinearConv."""
        node, add = layer.node, self._builder(layer)
        source = self._round(layer, node.inputs[0])
        node.replace_input_with(0, add("DequantizeLinear", *source))
        codes, scales = self._codes(layer, unsigned=True)
        zeros = np.full(scales.size, _MIDDLE, np.uint8)
        grid = add.weight("scale", scales.ravel()), add.weight("zero", zeros)
        node.replace_input_with(1, add("DequantizeLinear", codes, *grid, axis=layer.axis))
        self._round_bias(layer, scales.ravel() * np.asarray(splicing.fixed_array(source.step)))
        if (result := layer.rounded_result) is not None and self.knows(result):
            readers = list(result.uses())
            rounded = self._round(layer, result)
            restored = add("DequantizeLinear", *rounded)
            self._rounded[restored] = rounded
            self.restored.append(restored)
            for reader, index in readers:
                reader.replace_input_with(index, restored)

    def dynamic(self, layer: Layer) -> None:
        node, source = layer.node, layer.node.inputs[0]
        assert source is not None
        assert node.graph is not None
        if (source, node.graph) not in self._rounded_at_run_time:
            names = [self._fresh(f"{source.name}_{part}") for part in ("quantized", "scale", "zero")]
            made = self._builder(layer).node(names[0], "DynamicQuantizeLinear", [source], names)
            self._rounded_at_run_time[source, node.graph] = made
        self._multiply_integers(layer, _Rounded(*self._rounded_at_run_time[source, node.graph].outputs))

    def _multiply_integers(self, layer: Layer, source: _Rounded) -> None:
        node, add = layer.node, self._builder(layer)
        codes, scales = self._codes(layer, unsigned=True, transposed=layer.axis == 0)
        middle = add.weight("zero", np.array(_MIDDLE, np.uint8))
        sums = add("MatMulInteger", source.codes, codes, source.zero, middle)
        scales = scales.ravel() * np.float32(node.attributes.get_float("alpha", 1.0))
        factors = add("Mul", source.step, add.weight("scale", scales))
        self._replace(layer, [add("Cast", sums, to=int(ir.DataType.FLOAT)), factors], add)

    def _replace(self, layer: Layer, terms: list[ir.Value], add: Builder) -> None:
        """Replaces a dense layer by the product of two terms, plus its bias."""
        node, bias, op_type = layer.node, splicing.operand(layer.node, 2), "Mul"
        assert node.graph is not None
        if bias is not None:
            if (beta := node.attributes.get_float("beta", 1.0)) != 1:
                bias = add("Mul", bias, add.weight("beta", np.array(beta, np.float32)))
            op_type, terms = "Add", [add("Mul", *terms), bias]
        last = self._follow(layer, op_type, terms[1])
        last.replace_input_with(0, terms[0])
        drop_nodes(node.graph, [node])
        last.name = node.name

    def _codes(self, layer: Layer, unsigned: bool = False, transposed: bool = False) -> tuple[ir.Value, Tensor]:
        """The weight in 8 bits, stored once for all the layers that share it, and scales that broadcast over it."""
        key = layer.weight, layer.axis, unsigned, transposed
        if key not in self._stored:
            weight = np.asarray(splicing.fixed_array(layer.weight))
            others = tuple(axis for axis in range(weight.ndim) if axis != layer.axis)
            scales = np.abs(weight).max(others, keepdims=True) / np.float32(127)
            scales[scales < np.finfo(np.float32).tiny] = 1
            codes = np.rint(weight / scales)
            codes = (codes + _MIDDLE).astype(np.uint8) if unsigned else codes.astype(np.int8)
            assert layer.weight.graph is not None
            add = Builder(layer.weight.graph, self._fresh, f"{layer.weight.name}_")
            stored = add.weight("quantized", codes.T.copy() if transposed else codes)
            self._stored[key] = stored, scales
        return self._stored[key]

    def _round(self, layer: Layer, value: ir.Value | None) -> _Rounded:
        """The value on 256 levels that span its range and hold zero exactly."""
        assert value is not None
        if value not in self._rounded:
            add, (low, high) = self._builder(layer), self._ranges[value.name or ""]
            low, high = min(low, 0), max(high, 0)
            size = float(np.float32((high - low) / 255)) or 1.0
            step = add.weight("step", np.array(size, np.float32))
            zero = add.weight("offset", np.array(min(round(-low / size), 255), np.uint8))
            self._rounded[value] = _Rounded(add("QuantizeLinear", value, step, zero), step, zero)
        return self._rounded[value]

    def _round_bias(self, layer: Layer, scales: Tensor) -> None:
        """onnxruntime runs a layer in integers only if its bias is in the units of the sums."""
        bias, add = splicing.operand(layer.node, 2), self._builder(layer)
        if bias is None or (array := splicing.fixed_array(bias)) is None or array.shape != scales.shape:
            return
        with np.errstate(all="ignore"):
            codes = np.rint(array / scales)
        if (np.abs(codes) < 2**30).all():
            stored = add.weight("bias", codes.astype(np.int32)), add.weight("bias_scale", scales)
            layer.node.replace_input_with(2, add("DequantizeLinear", *stored, axis=0))
            splicing.drop_if_unused(bias)

    def _builder(self, layer: Layer) -> Builder:
        return Builder(layer.node, self._fresh, f"{layer.node.name}_")

    def _follow(self, layer: Layer, op_type: str, *others: ir.Value, **attributes: Any) -> ir.Node:
        result = layer.node.outputs[0]
        return Builder(layer.node, self._fresh, f"{result.name}_").after(result, op_type, *others, **attributes)
