"""Plans how a layer's input is rounded for each token, from tokens that the model has computed.

A few channels of a transformer's activations are many times the rest, and would use up every token's 8 bits. As in
SmoothQuant, each channel is divided by a factor, and its row of the weights is multiplied by the same.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from service.core.tensors import Tensor
from service.graph.draft import splicing
from service.graph.draft.builder import Builder
from service.graph.draft.splicing import is_standard

_LARGEST_WEIGHT = 127
_LARGEST_CODE = 255
# After a Relu or a Gelu, few codes are needed below zero.
_ZERO_POINTS = (128, 64, 32, 16)
# A channel that was silent on the tokens may not be on a request, so it counts as this share of the mean channel.
_QUIETEST_CHANNEL = 0.25
_WIDEST_FACTOR = 2.0**24
# Smoothing can cost a pass over the input, so it must leave less than this share of the squared error.
_WORTH_SMOOTHING = 0.6


class Rounding(NamedTuple):
    # The code that stands for 0.
    zero_point: int = 128
    # What each channel of the input is divided by.
    factors: Tensor | None = None

    @property
    def steps_above_zero(self) -> int:
        return _LARGEST_CODE - self.zero_point


def column_scales(weight: Tensor) -> Tensor:
    """The scale of each column at which its signed codes cannot saturate.

    Without VNNI, x86 adds two neighbouring products in 16 bits, so two neighbouring codes may add up to 128 at most:
    255 * 128 < 2^15. That is nearly as exact as 8 bits, where 7 bits are not, and unsigned weights are half as fast.
    """
    halves = weight / np.float32(2)
    peaks = np.maximum(np.abs(halves).max(0), np.abs(halves[:-1] + halves[1:]).max(0, initial=0))
    # A little is kept spare, since both codes of a pair may be rounded up.
    scales: Tensor = peaks / np.float32((_LARGEST_WEIGHT - 0.01) / 2)
    return np.maximum(scales, np.finfo(np.float32).tiny)


def plan_rounding(tokens: Tensor | None, weights: list[Tensor]) -> Rounding:
    """The rounding with the least error, for the [inputs, outputs] weights of the layers that read these tokens."""
    if tokens is None or not (tokens := tokens[np.isfinite(tokens).all(1)].astype(np.float64)).any():
        return Rounding()
    energy = sum(np.square(weight, dtype=np.float64).sum(1) for weight in weights)
    if not np.any(energy):
        return Rounding()
    plain, plain_error = _best(tokens, weights, np.asarray(energy), None)
    smoothed, error = _best(tokens, weights, np.asarray(energy), _factors(tokens, np.sqrt(energy)))
    return smoothed if error < _WORTH_SMOOTHING * plain_error else plain


def _factors(tokens: Tensor, row_norms: Tensor) -> Tensor:
    """Factors that leave each channel as large in the tokens as in the weights."""
    row_norms = np.maximum(row_norms, row_norms.max() / _WIDEST_FACTOR)
    effects = np.sqrt(np.square(tokens).mean(0)) * row_norms
    factors = np.sqrt(np.maximum(effects, _QUIETEST_CHANNEL * effects.mean())) / row_norms
    # None is under 1, so no input overflows. They are coarse, so a host's last bits seldom change the saved file.
    octaves = np.rint(4 * np.log2(np.minimum(factors / factors.min(), _WIDEST_FACTOR))) / 4
    return np.asarray(np.exp2(octaves), np.float32)


def _best(tokens: Tensor, weights: list[Tensor], energy: Tensor, factors: Tensor | None) -> tuple[Rounding, float]:
    """Chooses the zero point, and estimates the squared error of the products, from both sides' rounding."""
    by = np.ones(len(energy), np.float32) if factors is None else factors
    tokens = tokens / by
    highs, lows = tokens.max(1), tokens.min(1)
    steps = {zero: np.square(np.maximum(highs / (_LARGEST_CODE - zero), lows / -zero)).mean() for zero in _ZERO_POINTS}
    zero_point = min(steps, key=lambda zero: steps[zero])
    with np.errstate(all="ignore"):
        columns = sum(np.square(column_scales(weight * by[:, None]), dtype=np.float64).sum() for weight in weights)
    error = steps[zero_point] * (energy * np.square(by)).sum() + columns * np.square(tokens).sum(1).mean()
    return Rounding(zero_point, factors), float(error)


def fold_factors(value: ir.Value, factors: Tensor, add: Builder) -> bool:
    """Divides the value's channels by changing the constants that make it, such as a LayerNorm's, if there are any."""
    if (constants := _scaling_constants(value, len(factors))) is None:
        return False
    for node, index in constants:
        old = node.inputs[index]
        assert old is not None
        node.replace_input_with(index, add.weight("smoothed", np.asarray(splicing.fixed_array(old)) / factors))
        splicing.drop_if_unused(old)
    return True


def _scaling_constants(value: ir.Value, channels: int) -> list[tuple[ir.Node, int]] | None:
    """The operands that must be divided for the value to be, or None if that is not enough."""
    node = value.producer()
    if node is None or value.is_graph_output():
        return None
    tensors = [splicing.fixed_tensor(each) for each in node.inputs]
    fixed = [index for index, tensor in enumerate(tensors) if tensor and tensor.shape.numpy() == (channels,)]
    others = [each for index, each in enumerate(node.inputs) if each is not None and index not in fixed]
    if len(others) != 1:
        return None
    constants = [(node, index) for index in fixed]
    is_normalization = is_standard(node, "LayerNormalization", "RMSNormalization") and 0 not in fixed
    if is_standard(node, "Mul") or (is_normalization and value is node.outputs[0]):
        # The gain of another type would make a value of that type.
        return constants if all(each is None or each.dtype == ir.DataType.FLOAT for each in node.inputs) else None
    if is_standard(node, "Add") and len(others[0].uses()) == 1:
        earlier = _scaling_constants(others[0], channels)
        return earlier and [*earlier, *constants]
    return None
