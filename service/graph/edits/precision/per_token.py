"""Multiplies by weights in integers, with a scale for each token: each vector along the input's last axis.

No step looks at another token, and integer sums are exact, so a token's result does not depend on its batch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from service.core.tensors import Tensor
from service.graph.draft.builder import Builder
from service.graph.edits.precision.layers import Layer
from service.graph.edits.precision.smoothing import Rounding, column_scales, fold_factors, plan_rounding

# The sum of more products could overflow int32.
_MOST_CHANNELS = 2**17
# The least scale of a token, as for one of zeros. 255 divided by this is still finite.
_LEAST_PEAK = 1e-35
_AXES_AS_INPUT_FROM = 18


class _Tokens(NamedTuple):
    """A value in 8 bits: it is `(codes - zero) * step * peak`, with a peak for each token."""

    codes: ir.Value
    zero: ir.Value
    step: ir.Value
    peak: ir.Value


def takes_tokens(layer: Layer) -> bool:
    return layer.is_dense and len(layer.matrix) <= _MOST_CHANNELS


class PerToken:
    """Builds the products of the given layers. Those that read one value, as Q, K and V do, share its rounding."""

    def __init__(
        self, layers: Sequence[Layer], seen: Mapping[str, Tensor], fresh: Callable[[str], str], opset: int
    ) -> None:
        self._fresh, self._opset = fresh, opset
        readers: dict[tuple[ir.Value, ir.Graph | None], list[Layer]] = defaultdict(list)
        uses: dict[ir.Value, int] = defaultdict(int)
        for layer in layers:
            readers[layer.source, layer.node.graph].append(layer)
            uses[layer.weight] += 1
        self._inputs: dict[ir.Node, tuple[_Tokens, Rounding]] = {}
        self._stored: dict[tuple[ir.Value, int], tuple[ir.Value, Tensor]] = {}
        for (source, _), group in readers.items():
            group.sort(key=lambda layer: layer.node.name or "")
            # Each smoothing would need its own copy of a shared weight.
            tokens = None if any(uses[layer.weight] > 1 for layer in group) else seen.get(source.name or "")
            rounding = plan_rounding(tokens, [layer.matrix for layer in group])
            rounded = self._round(source, group, rounding)
            self._inputs.update({layer.node: (rounded, rounding) for layer in group})

    def product(self, layer: Layer, add: Builder) -> list[ir.Value]:
        """Returns two values, whose product is that of the layer's input and weight."""
        tokens, rounding = self._inputs[layer.node]
        codes, scales = self._codes(layer, rounding)
        sums = add("Cast", add("MatMulInteger", tokens.codes, codes, tokens.zero), to=int(ir.DataType.FLOAT))
        scales = scales * np.float32(layer.node.attributes.get_float("alpha", 1.0))
        # onnxruntime fuses these into MatMulIntegerToFloat. The peaks stay outside it: there they would scale a
        # fused bias too, and a lone token's would be applied in another order, which rounds differently.
        return [add("Mul", sums, add("Mul", tokens.step, add.weight("scale", scales))), tokens.peak]

    def _round(self, source: ir.Value, group: list[Layer], rounding: Rounding) -> _Tokens:
        nodes, graph = {layer.node for layer in group}, group[0].node.graph
        assert graph is not None
        add = Builder(next(node for node in graph if node in nodes), self._fresh, f"{source.name}_")
        if rounding.factors is not None:
            is_private = all(use.node in nodes and use.idx == 0 for use in source.uses())
            if not (is_private and fold_factors(source, rounding.factors, add)):
                source = add("Mul", source, add.weight("smoothing", 1 / rounding.factors))
        steps, zero = np.float32(rounding.steps_above_zero), add.weight("zero", np.array(rounding.zero_point, np.uint8))
        peak = self._peak(source, rounding, add)
        codes = add("QuantizeLinear", add("Mul", source, add("Div", steps, peak)), np.float32(1), zero)
        # A plain constant would be folded into the weights' scales, and the fusion needs the product of two.
        step = add("DequantizeLinear", np.uint8(rounding.zero_point + 1), 1 / steps, zero)
        return _Tokens(codes, zero, step, peak)

    def _peak(self, source: ir.Value, rounding: Rounding, add: Builder) -> ir.Value:
        """For each token, what its highest code stands for. It is not finite if the token is not."""
        axes = np.array([-1])

        def reduced(op_type: str) -> ir.Value:
            return add(op_type, source, axes) if self._opset >= _AXES_AS_INPUT_FROM else add(op_type, source, axes=[-1])

        below = add("Mul", reduced("ReduceMin"), np.float32(-rounding.steps_above_zero / rounding.zero_point))
        # ReduceMax and ReduceMin skip a NaN, and QuantizeLinear makes a number of it. This is NaN, or else not above 0.
        nan = add("Min", reduced("ReduceMean"), np.float32(0))
        return add("Max", reduced("ReduceMax"), below, nan, np.float32(_LEAST_PEAK))

    def _codes(self, layer: Layer, rounding: Rounding) -> tuple[ir.Value, Tensor]:
        key = layer.weight, layer.axis
        if key not in self._stored:
            weight = layer.matrix if rounding.factors is None else layer.matrix * rounding.factors[:, None]
            scales = column_scales(weight)
            assert layer.weight.graph is not None
            add = Builder(layer.weight.graph, self._fresh, f"{layer.weight.name}_")
            self._stored[key] = add.weight("quantized", np.rint(weight / scales).astype(np.int8, order="C")), scales
        return self._stored[key]
