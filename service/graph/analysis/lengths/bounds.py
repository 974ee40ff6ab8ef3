"""Interval arithmetic: how large an operator's result can get, and whether it can be NaN."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from service.core.tensors import Value, kind_of, limits_of, widened
from service.graph.analysis.rows.observed import Step
from service.schemas.analysis import LONGEST_PADDED

# The square of anything larger overflows.
_LARGEST_SQUARED = 1e18
# Bounds are floats, which round any larger integer.
_LARGEST_EXACT = 2**53
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

COPIES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"})
CASTS = frozenset({"Cast", "CastLike"})
# The signs of the left operand minus the right one for which each holds.
COMPARISONS = {"Equal": {0}, "Less": {-1}, "LessOrEqual": {-1, 0}, "Greater": {1}, "GreaterOrEqual": {0, 1}}
_SELECTIONS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Split", "Dropout", "ReduceMax", "ReduceMin"})
_NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})


class Scale(IntEnum):
    """What sets a value's size. A result takes the highest among its operands."""

    FIXED = 0
    NORMALIZED = 1
    REQUEST = 2


class Norm(NamedTuple):
    """Each element is at least |source|^power / terms; for a negative power, at most |source|^power * terms."""

    source: str
    power: float
    terms: float


@dataclass(frozen=True)
class Bounds:
    """The range of a value's elements. Both ends are NaN if the value may be NaN."""

    low: float
    high: float
    scale: Scale = Scale.FIXED
    norm: Norm | None = None
    # Whether the elements along the last axis add up to 1.
    sums_to_one: bool = False

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def may_be_nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


ANY, ZERO = Bounds(math.nan, math.nan), Bounds(0, 0)
_EITHER = Bounds(0, 1, Scale.REQUEST)


def of_tensor(value: Value) -> Bounds:
    if not isinstance(value, np.ndarray) or (value := widened(value)).dtype.kind not in "biuf":
        return ANY
    return Bounds(float(value.min()), float(value.max())) if value.size else Bounds(0, 0)


def of_type(dtype: np.dtype[Any]) -> Bounds:
    if kind_of(dtype) in "iu":
        return Bounds(*limits_of(dtype), Scale.REQUEST)
    return _EITHER if dtype.kind == "b" else ANY


def weights(step: Step) -> Bounds:
    """The result of a Softmax whose greatest score is finite."""
    return Bounds(0, 1, Scale.NORMALIZED, sums_to_one=step.axis(-1) == step.rank(0) - 1)


def compare(kind: str, left: Bounds, right: Bounds) -> Bounds:
    least, most = np.sign(left.low - right.high), np.sign(left.high - right.low)
    results = {sign in COMPARISONS[kind] for sign in (-1, 0, 1) if least <= sign <= most}
    return _hull(list(results)) if len(results) == 1 else _EITHER


def within_type(found: Bounds, dtype: np.dtype[Any]) -> Bounds:
    if kind_of(dtype) != "f":
        whole = of_type(dtype)
        if not (whole.low <= found.low and found.high <= whole.high and found.size < _LARGEST_EXACT):
            return whole
        # Once rounded, weights no longer add up to 1, and a norm no longer bounds its source.
        return Bounds(math.floor(found.low), math.ceil(found.high), found.scale)
    if math.isnan(found.low) or math.isnan(found.high):
        return ANY
    # float64 gets float32's limit too, so that a zero weight times any value is still zero.
    most = min(_LARGEST_FLOAT32, limits_of(dtype)[1])
    # A bound that underflows in this type becomes zero, so that it is not taken for a safe divisor.
    low, high = (0 if abs(end) < 1 and not dtype.type(end) else end for end in (found.low, found.high))
    return replace(found, low=low if low >= -most else -math.inf, high=high if high <= most else math.inf)


def of_output(step: Step, given: list[Bounds], is_along_length: bool) -> Bounds:
    kind, first = step.operator.removeprefix("com.microsoft."), given[0]
    if kind == "Dropout" and step.output:
        return ANY
    if kind in COPIES | CASTS | _SELECTIONS:
        is_in_place = kind in CASTS or kind in ("Identity", "Dropout")
        return first if is_in_place else Bounds(first.low, first.high, norm=first.norm if kind == "Expand" else None)
    if kind == "Where" and first.low == first.high:
        index = 1 if first.low else 2
        taken = given[index]
        return taken if step.shape(index) == step.output_shape else Bounds(taken.low, taken.high, taken.scale)
    if kind in ("Where", "Concat"):
        return _hull([end for each in given[kind == "Where" :] for end in (each.low, each.high)])
    if any(math.isnan(each.low) for each in given):
        return ANY
    if kind in _RULES:
        with np.errstate(all="ignore"):
            return _RULES[kind](step, given)
    if kind.startswith("Reduce") or kind == "CumSum":
        count = math.prod(step.shape(0)) / max(1, math.prod(step.output_shape))
        count = max(step.shape(0)) if kind == "CumSum" else count
        return _reduced(step, first, count * LONGEST_PADDED if is_along_length else count)
    if kind == "Softmax" and first.is_finite:
        return weights(step)
    if not all(each.is_finite for each in given):
        return ANY
    if step.operator in PRODUCTS:
        return _product(step, given, LONGEST_PADDED if is_along_length else 1)
    if kind in _NORMALIZATIONS and first.size < _LARGEST_SQUARED and step.attribute("epsilon", 1) > 0:
        most = math.sqrt(math.prod(step.shape(0)[step.axis(-1) :])) * given[1].size + sum(b.size for b in given[2:])
        return ANY if step.output else Bounds(-most, most, Scale.NORMALIZED)
    if kind in ("RNN", "GRU", "LSTM") and not step.attribute("activations") and first.size < _LARGEST_SQUARED:
        most = max([1, *(each.size for each in given[5:6])])
        return Bounds(-most, most, Scale.NORMALIZED) if step.output < 2 else ANY
    return ANY


def _hull(ends: Sequence[float]) -> Bounds:
    return ANY if any(map(math.isnan, ends)) else Bounds(float(min(ends)), float(max(ends)))


def _magnitude(value: Bounds) -> tuple[float, float]:
    return max(0, value.low, -value.high), value.size


def _add(step: Step, given: list[Bounds]) -> Bounds:
    if any(each.low == -math.inf for each in given) and any(each.high == math.inf for each in given):
        return ANY
    norms = [each.norm for each in given if each.norm and each.norm.power > 0]
    norm = norms[0] if norms and all(each.low >= 0 for each in given) else None
    return Bounds(sum(each.low for each in given), sum(each.high for each in given), norm=norm)


def _subtract(step: Step, given: list[Bounds]) -> Bounds:
    return _add(step, [Bounds(given[0].low, given[0].high), Bounds(-given[1].high, -given[1].low)])


def _times(left: Bounds, right: Bounds) -> Bounds:
    if any(not one.is_finite and not _magnitude(other)[0] for one, other in ((left, right), (right, left))):
        return ANY
    return _hull([one * other for one in (left.low, left.high) for other in (right.low, right.high)])


def _multiply(step: Step, given: list[Bounds]) -> Bounds:
    names = step.node.input
    if names[0] == names[1]:
        return _square(step, given[0])
    for name, value, factor in zip(names, given, given[::-1], strict=True):
        if factor.norm and factor.norm[:2] == (name, -1) and value.is_finite and factor.is_finite:
            return Bounds(-factor.norm.terms, factor.norm.terms, Scale.NORMALIZED)
    return _times(*given)


def _inverse(value: Bounds) -> Bounds:
    if not _magnitude(value)[0]:
        return ANY
    return Bounds(1 / value.high, 1 / value.low, norm=value.norm and value.norm._replace(power=-value.norm.power))


def _divide(step: Step, given: list[Bounds]) -> Bounds:
    dividend, inverse = given[0], _inverse(given[1])
    if (dividend.low, dividend.high) == (1, 1) or not inverse.is_finite:
        return inverse
    if inverse.norm and inverse.norm[:2] == (step.node.input[0], -1) and dividend.is_finite:
        return Bounds(-inverse.norm.terms, inverse.norm.terms, Scale.NORMALIZED)
    return _times(dividend, inverse)


def _square(step: Step, value: Bounds) -> Bounds:
    least, most = _magnitude(value)
    return Bounds(least * least, most * most, norm=Norm(step.node.input[0], 2, 1))


def _root(step: Step, given: list[Bounds]) -> Bounds:
    value = given[0]
    norm = value.norm and Norm(value.norm.source, value.norm.power / 2, math.sqrt(value.norm.terms))
    return Bounds(math.sqrt(value.low), math.sqrt(value.high), norm=norm) if value.low >= 0 else ANY


def _power(step: Step, given: list[Bounds]) -> Bounds:
    base, exponent = given
    if exponent.low == exponent.high == 2:
        return _square(step, base)
    is_whole = exponent.low == exponent.high >= 0 and float(exponent.low).is_integer()
    if not (is_whole or base.low > 0 or (base.low == 0 and exponent.low > 0)):
        return ANY
    bases = (base.low, base.high, min(max(0, base.low), base.high))
    return _hull([np.float_power(each, power) for each in bases for power in (exponent.low, exponent.high)])


def _extreme(pick: Callable[[list[float]], float]) -> Callable[[Step, list[Bounds]], Bounds]:
    def rule(step: Step, given: list[Bounds]) -> Bounds:
        norm = next((each.norm for each in given if each.norm and each.norm.power > 0 and pick is max), None)
        return Bounds(pick([each.low for each in given]), pick([each.high for each in given]), norm=norm)

    return rule


def _clip(step: Step, given: list[Bounds]) -> Bounds:
    value = given[0]
    for index, name, pick in ((1, "min", max), (2, "max", min)):
        if step.has(index) or (limit := step.attribute(name)) is not None:
            value = _extreme(pick)(step, [value, given[index] if step.has(index) else Bounds(limit, limit)])
    return value


def _reduced(step: Step, value: Bounds, count: float) -> Bounds:
    kind, norm = step.operator, value.norm if value.norm and value.norm.power > 0 else None
    if value.low == -math.inf:
        return ANY
    if not step.attribute("keepdims", 1):
        norm = None
    if kind == "ReduceMean":
        high = value.high if value.size * count < _LARGEST_FLOAT32 else math.inf
        low = value.low if value.low >= 0 or high < math.inf else math.nan
        return Bounds(low, high, norm=norm and norm._replace(terms=norm.terms * count))
    if kind in ("ReduceSum", "CumSum"):
        return Bounds(min(0, value.low * count), max(0, value.high * count), norm=norm if kind != "CumSum" else None)
    if kind in ("ReduceL1", "ReduceL2", "ReduceSumSquare") and value.size < _LARGEST_SQUARED:
        power = 2 if kind == "ReduceSumSquare" else 1
        norm = Norm(step.node.input[0], power, 1) if step.attribute("keepdims", 1) else None
        return Bounds(0, value.size**power * count, norm=norm)
    return ANY


def _product(step: Step, given: list[Bounds], repeats: float) -> Bounds:
    if step.operator == "MatMul" and given[0].sums_to_one:
        return Bounds(given[1].low, given[1].high)
    if step.operator == "Einsum":
        count = math.prod(max(1, *step.shape(index)) for index in range(len(given)))
        most = math.prod(each.size for each in given) * count
    elif step.operator.endswith("MatMulNBits"):
        most = given[0].size * 2 ** step.attribute("bits", 4) * given[2].size * step.shape(0)[-1]
        most += sum(each.size for each in given[5:])
    else:
        count = step.shape(0)[-1] if step.operator == "MatMul" else max(step.shape(0))
        most = given[0].size * given[1].size * count * abs(step.attribute("alpha", 1))
        most += sum(each.size for each in given[2:]) * abs(step.attribute("beta", 1))
    # Partial sums of both signs can overflow, and then add up to NaN.
    most *= repeats
    return Bounds(-most, most) if most < _LARGEST_FLOAT32 else ANY


def _rising(function: Callable[[float], Any]) -> Callable[[Step, list[Bounds]], Bounds]:
    return lambda step, given: _hull([function(given[0].low), function(given[0].high)])


def _between(low: float, high: float) -> Callable[[Step, list[Bounds]], Bounds]:
    return lambda step, given: Bounds(low, high) if given[0].is_finite else ANY


def _gated(step: Step, given: list[Bounds]) -> Bounds:
    """Bounds an activation that multiplies its input, after any bias, by a factor from 0 to 1."""
    total = _add(step, given)
    return Bounds(min(0, total.low), max(0, total.high)) if total.is_finite else ANY


def _dequantize(step: Step, given: list[Bounds]) -> Bounds:
    return _times(_subtract(step, [given[0], given[2] if step.has(2) else Bounds(0, 0)]), given[1])


def _quantize(step: Step, given: list[Bounds]) -> Bounds:
    """It saturates. Unlike an integer of a request, the result is as normalized as its input."""
    whole = of_type(step.observations.dtypes[step.node.output[0]])
    return Bounds(whole.low, whole.high)


def _integer_product(step: Step, given: list[Bounds]) -> Bounds:
    left, right, left_zero, right_zero = (*given, ZERO, ZERO)[:4]
    most = _subtract(step, [left, left_zero]).size * _subtract(step, [right, right_zero]).size * step.shape(0)[-1]
    return Bounds(-most, most)


def _rotary(step: Step, given: list[Bounds]) -> Bounds:
    most = given[0].size * (given[1].size + given[2].size)
    return Bounds(-most, most) if math.isfinite(most) else ANY


def _comparison(step: Step, given: list[Bounds]) -> Bounds:
    # Only these bounds are exact: others are rounded, or rest on a probe.
    is_whole = step.observations.dtypes[step.node.input[0]].kind in "biu"
    is_exact = is_whole and all(each.scale is Scale.FIXED and each.size < _LARGEST_EXACT for each in given)
    return compare(step.operator, *given) if is_exact else _EITHER


PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul", "com.microsoft.MatMulNBits"})
_RULES: dict[str, Callable[[Step, list[Bounds]], Bounds]] = {
    **dict.fromkeys(("Add", "Sum"), _add),
    **dict.fromkeys(("Sin", "Cos", "Tanh", "Erf", "Sign", "Softsign", "LpNormalization"), _between(-1, 1)),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Hardmax"), _between(0, 1)),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Swish", "HardSwish", "Mish"), _gated),
    **dict.fromkeys(COMPARISONS, _comparison),
    "Abs": lambda step, given: Bounds(*_magnitude(given[0]), norm=Norm(step.node.input[0], 1, 1)),
    "And": _extreme(min),
    "Ceil": _rising(np.ceil),
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Elu": lambda step, given: _hull([0, -step.attribute("alpha", 1), given[0].high]),
    "Exp": _rising(np.exp),
    "Floor": _rising(np.floor),
    "IsNaN": lambda step, given: ZERO,
    "LeakyRelu": lambda step, given: _times(given[0], _hull([1, step.attribute("alpha", 0.01)])),
    "Log": _rising(np.log),
    "MatMulInteger": _integer_product,
    "Max": _extreme(max),
    "Min": _extreme(min),
    "Mul": _multiply,
    "Neg": lambda step, given: Bounds(-given[0].high, -given[0].low),
    "Not": lambda step, given: Bounds(1 - given[0].high, 1 - given[0].low),
    "Or": _extreme(max),
    "Pow": _power,
    "PRelu": lambda step, given: _times(given[0], _hull([1, given[1].low, given[1].high])),
    "QuantizeLinear": _quantize,
    "Range": lambda step, given: _hull([given[0].low, given[0].high, given[1].low, given[1].high]),
    "Reciprocal": lambda step, given: _inverse(given[0]),
    "Relu": _rising(lambda end: max(0, end)),
    "RotaryEmbedding": _rotary,
    "Round": _rising(np.round),
    "Softplus": lambda step, given: Bounds(0, max(0, given[0].high) + 1),
    "Sqrt": _root,
    "Sub": _subtract,
    "Trilu": lambda step, given: _hull([0, given[0].low, given[0].high]),
}
