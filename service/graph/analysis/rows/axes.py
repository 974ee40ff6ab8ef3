"""For each operator, where an axis of an input ends up in the output.

A rule answers None when the operator works along that axis, so that its positions affect each other or
are treated differently. An operator without a rule is never trusted with rows.
"""

from collections.abc import Callable, Iterable

from service.graph.analysis.rows.counts import sliced_axes, slices
from service.graph.analysis.rows.observed import Step
from service.graph.analysis.rows.tokens import COUNT_TOKENS, counts_across_columns

# Takes the step, the position of an input and one of that input's axes.
Rule = Callable[[Step, int, int], int | None]

# How exporters write "to the end".
OPEN_END = 2**31 - 1
# No run has more rows than this, which is how TensorFlow's converter writes "all rows".
MOST_ROWS = 10**9


def _broadcast(step: Step, index: int, axis: int) -> int | None:
    return axis + step.output_rank - step.rank(index)


def _elementwise(step: Step, index: int, axis: int) -> int | None:
    return axis if index == 0 else None


def _only(inputs: Iterable[int], rule: Rule) -> Rule:
    return lambda step, index, axis: rule(step, index, axis) if index in inputs else None


def _batch_first(*inputs: int) -> Rule:
    # Given a single axis, these operators read it as features.
    return lambda step, index, axis: 0 if index in inputs and axis == 0 and step.rank(index) > 1 else None


def _along(default: int) -> Rule:
    return lambda step, index, axis: axis if index == 0 and axis != step.axis(default) else None


def _from_axis_on(step: Step, index: int, axis: int) -> int | None:
    return axis if index == 0 and axis < step.axis(-1) else None


def _matrices(step: Step, index: int, axis: int) -> int | None:
    return axis if index == 0 and axis < step.rank(0) - 2 else None


def _softmax(step: Step, index: int, axis: int) -> int | None:
    # Before opset 13 it flattened everything from its axis on.
    is_apart = axis < step.axis(1) if step.opset < 13 else axis != step.axis(-1)
    return axis if is_apart else None


def _after_reducing(step: Step, axis: int, reduced: Iterable[int]) -> int | None:
    axes = {item % step.rank(0) for item in reduced}
    if axis in axes:
        return None
    return axis if step.attribute("keepdims", 1) else axis - sum(item < axis for item in axes)


def _reduce(step: Step, index: int, axis: int) -> int | None:
    if axes := step.integers("axes", 1):
        return _after_reducing(step, axis, axes)
    return axis if step.attribute("noop_with_empty_axes", 0) else None


def _arg_extreme(step: Step, index: int, axis: int) -> int | None:
    return _after_reducing(step, axis, [step.axis(0)])


def _standardize(step: Step, index: int, axis: int) -> int | None:
    return _after_reducing(step, axis, step.attribute("axes", [0, 2, 3]))


def _cumulative(step: Step, index: int, axis: int) -> int | None:
    return axis if axis != int(step.operand(1).item()) % step.rank(0) else None


def _fourier(step: Step, index: int, axis: int) -> int | None:
    along = int(step.operand(2).item()) if step.has(2) else step.attribute("axis", 1 if step.opset < 20 else -2)
    return axis if index == 0 and axis not in (along % step.rank(0), step.rank(0) - 1) else None


def _batch_normalization(step: Step, index: int, axis: int) -> int | None:
    is_training = step.attribute("training_mode", 0) or len(step.node.output) > 1
    return axis if index == 0 and axis == 0 and not is_training else None


def _max_pool(step: Step, index: int, axis: int) -> int | None:
    # Its second output counts positions over the whole batch.
    return 0 if axis == 0 and step.output == 0 else None


def _matmul(left: int, right: int) -> Rule:
    def rule(step: Step, index: int, axis: int) -> int | None:
        left_rank, right_rank = step.rank(left), step.rank(right)
        if index == left and axis < left_rank - 1:
            return axis if right_rank == 1 else _broadcast(step, index, axis)
        if index == right and right_rank > 1 and axis != right_rank - 2:
            return min(axis, right_rank - 2) if left_rank == 1 else _broadcast(step, index, axis)
        return None

    return rule


def _by_weights(step: Step, index: int, axis: int) -> int | None:
    return axis if index == 0 and axis < step.rank(0) - 1 else None


def _fused_matmul(step: Step, index: int, axis: int) -> int | None:
    """A fused product may transpose its last two axes, or with transBatch all of them."""
    if step.attribute("transBatchA", 0) or step.attribute("transBatchB", 0):
        return None
    if axis < step.rank(index) - 2 and step.rank(1 - index) > 1:
        return _broadcast(step, index, axis)
    return None if step.attribute("transA", 0) or index else _matmul(0, 1)(step, index, axis)


def _gemm(step: Step, index: int, axis: int) -> int | None:
    if index == 0:
        return 0 if axis == bool(step.attribute("transA", 0)) else None
    if index == 1:
        return 1 if axis != bool(step.attribute("transB", 0)) else None
    return _broadcast(step, index, axis)


def _einsum(step: Step, index: int, axis: int) -> int | None:
    terms, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    given = _einsum_labels(terms.split(",")[index], step.rank(index))
    produced = _einsum_labels(result, step.output_rank)
    if not arrow or given.count(given[axis]) > 1 or given[axis] not in produced:
        return None
    return produced.index(given[axis])


def _einsum_labels(term: str, rank: int) -> list[str | int]:
    """The axes of an ellipsis are numbered from its end, where they align."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _transpose(step: Step, index: int, axis: int) -> int | None:
    return list(step.attribute("perm") or reversed(range(step.rank(0)))).index(axis)


def _concat(step: Step, index: int, axis: int) -> int | None:
    return axis if axis != step.axis(0) or len(step.node.input) == 1 else None


def _split(step: Step, index: int, axis: int) -> int | None:
    is_whole = len(step.node.output) == 1 and not step.has(1) and step.attribute("split") is None
    return axis if index == 0 and (axis != step.axis(0) or is_whole) else None


def _quantized_concat(step: Step, index: int, axis: int) -> int | None:
    # The output's scale and zero point come first, and each part is followed by its own.
    return axis if index % 3 == 2 and axis != step.attribute("axis") % step.output_rank else None


def _slice(step: Step, index: int, axis: int) -> int | None:
    if axis not in sliced_axes(step):
        return axis
    window = slices(step)[axis]
    # An end that differs between the probes is a multiple of the row count.
    position = list(slices(step)).index(axis)
    probes = step.observations.contents.values()
    grows = step.has(2) and any(probe[step.node.input[2]][position] != window.stop for probe in probes)
    size = step.shape(0)[axis]
    beyond = min(OPEN_END, size * MOST_ROWS)
    reaches_end = window.stop >= (size if grows else beyond)
    return axis if (window.start == 0 or window.start <= -beyond) and window.step == 1 and reaches_end else None


def _pad(step: Step, index: int, axis: int) -> int | None:
    pads = step.integers("pads", 1) or []
    axes = [item % step.rank(0) for item in step.integers("axes", 3) or range(step.rank(0))]
    is_padded = axis in axes and any(pads[axes.index(axis) :: len(axes)])
    return None if is_padded else axis


def _resize(step: Step, index: int, axis: int) -> int | None:
    crops = step.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    axes = [item % step.rank(0) for item in step.attribute("axes") or range(step.rank(0))]
    for operand in (1,) if step.opset < 11 else (2, 3):
        if step.has(operand):
            found = step.operand(operand)
            # A scale of 1.1 leaves a few rows as they are, and moves many.
            if found.dtype.kind == "f" and found.size and axis in axes and found[axes.index(axis)] != 1:
                return None
    if step.attribute("axes") and axis in axes and step.has(3):
        return None
    is_kept = axis == 0 and step.rank(0) > 2 and step.output_shape[0] == step.shape(0)[0]
    return 0 if is_kept and not crops else None


def _gather(step: Step, index: int, axis: int) -> int | None:
    along = step.axis(0)
    if index == 1:
        return along + axis
    return None if axis == along else axis if axis < along else axis + step.rank(1) - 1


def _gather_elements(step: Step, index: int, axis: int) -> int | None:
    # Off the indexed axis, an index's position picks the data, so both must hold the same rows.
    if axis == step.axis(0):
        return axis if index == 1 else None
    return axis if _hold_same_rows(step, axis, 0, 1) else None


def _scatter_elements(step: Step, index: int, axis: int) -> int | None:
    return axis if axis != step.axis(0) and _hold_same_rows(step, axis, 0, 1, 2) else None


def _hold_same_rows(step: Step, axis: int, *inputs: int) -> bool:
    return all(step.carries_rows(i) and step.shape(i)[axis] == step.shape(0)[axis] for i in inputs)


def _gather_nd(step: Step, index: int, axis: int) -> int | None:
    shared = step.attribute("batch_dims", 0)
    if axis < shared:
        return axis if _hold_same_rows(step, axis, 0, 1) else None
    if index == 1:
        return axis if axis < step.rank(1) - 1 else None
    return _broadcast(step, 0, axis) if axis >= shared + step.shape(1)[-1] else None


def _scatter_nd(step: Step, index: int, axis: int) -> int | None:
    landed = axis + step.output_rank - step.rank(index)
    is_whole_slice = landed >= step.shape(1)[-1] and step.carries_rows(0) and step.carries_rows(2)
    return landed if index != 1 and is_whole_slice else None


def _one_hot(step: Step, index: int, axis: int) -> int | None:
    return axis + (axis >= int(step.attribute("axis", -1)) % step.output_rank)


def _feature_extractor(step: Step, index: int, axis: int) -> int | None:
    if index == 0:
        return _by_weights(step, index, axis)
    # scikit-learn looks labels up this way: the indices, flattened, become the last axis.
    return step.output_rank - 1 if axis == 0 and set(step.shape(1)) == {1} else None


def _recurrence(step: Step, index: int, axis: int) -> int | None:
    is_batch_first = step.attribute("layout", 0)
    # The sequence, the lengths, and the two initial states.
    batch_axes = dict.fromkeys((0, 5, 6), 0 if is_batch_first else 1) | {4: 0}
    if batch_axes.get(index) != axis:
        return None
    return 0 if is_batch_first else 2 if step.output == 0 else 1


def _reverse_sequence(step: Step, index: int, axis: int) -> int | None:
    batch_axis = step.axis(1, "batch_axis")
    return batch_axis if axis == (batch_axis if index == 0 else 0) else None


def _attention(step: Step, index: int, axis: int) -> int | None:
    # The mask, input 3, broadcasts from the right, and so has a batch axis only at rank 4.
    return 0 if axis == 0 and (index != 3 or step.rank(3) == 4) else None


def _normalize_strings(step: Step, index: int, axis: int) -> int | None:
    # It drops each string that is a stop word, and it takes a matrix only if that has one row.
    return axis if axis == step.rank(0) - 1 and not step.attribute("stopwords") else None


def _count_tokens(step: Step, index: int, axis: int) -> int | None:
    return 0 if axis == 0 and (set(step.shape(0)[1:]) <= {1} or not counts_across_columns(step)) else None


def _for(rule: Rule, names: str, domain: str = "") -> dict[str, Rule]:
    return {domain + name: rule for name in names.split()}


_ML = "ai.onnx.ml."
_MICROSOFT = "com.microsoft."

RULES: dict[str, Rule] = {
    **_for(
        _elementwise,
        """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh
        DequantizeLinear Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
        Log Mish Neg Not QuantizeLinear Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Tile""",
    ),
    **_for(
        _broadcast,
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual
        Max Mean Min Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor""",
    ),
    **_for(
        _batch_first(0),
        """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN QLinearConv SpaceToDepth STFT
        TfIdfVectorizer""",
    ),
    **_for(
        _only([0], _reduce),
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
    ),
    **_for(_softmax, "Softmax LogSoftmax Hardmax"),
    **_for(_arg_extreme, "ArgMax ArgMin"),
    **_for(_only([0], _cumulative), "CumSum CumProd"),
    **_for(_along(-1), "TopK LpNormalization"),
    **_for(_from_axis_on, "LayerNormalization RMSNormalization SimplifiedLayerNormalization"),
    **_for(_matrices, "Trilu Det"),
    **_for(_matmul(0, 1), "MatMul MatMulInteger"),
    **_for(_only([0], _resize), "Resize Upsample"),
    **_for(_recurrence, "RNN GRU LSTM"),
    "Attention": _attention,
    "BatchNormalization": _batch_normalization,
    "Concat": _concat,
    COUNT_TOKENS: _count_tokens,
    "DeformConv": _batch_first(0, 2, 4),
    "DFT": _fourier,
    "Einsum": _einsum,
    "Expand": _only([0], _broadcast),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _batch_first(0, 1),
    "MaxPool": _max_pool,
    "MeanVarianceNormalization": _standardize,
    "OneHot": _only([0], _one_hot),
    "Pad": _only([0], _pad),
    "QLinearMatMul": _matmul(0, 3),
    "ReverseSequence": _reverse_sequence,
    "RotaryEmbedding": lambda step, index, axis: 0 if axis == 0 and (index in (0, 3) or not step.has(3)) else None,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _only([0], _slice),
    "Split": _split,
    "StringNormalizer": _normalize_strings,
    "Transpose": _transpose,
    **_for(_elementwise, "Binarizer CategoryMapper LabelEncoder OneHotEncoder", _ML),
    **_for(
        _batch_first(0),
        """Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor TreeEnsemble
        TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        _ML,
    ),
    _ML + "ArrayFeatureExtractor": _feature_extractor,
    _ML + "FeatureVectorizer": _batch_first(*range(1024)),
    **_for(
        _elementwise,
        "BiasGelu DequantizeLinear FastGelu Gelu QLinearLeakyRelu QLinearSigmoid QuantizeLinear QuickGelu",
        _MICROSOFT,
    ),
    **_for(_only([0, 3], _broadcast), "QLinearAdd QLinearMul", _MICROSOFT),
    **_for(_batch_first(0), "QLinearAveragePool QLinearGlobalAveragePool", _MICROSOFT),
    **_for(_batch_first(0, 1), "SkipLayerNormalization SkipSimplifiedLayerNormalization", _MICROSOFT),
    _MICROSOFT + "Attention": _batch_first(0, 3, 5),
    _MICROSOFT + "EmbedLayerNormalization": _batch_first(0, 1, 7, 8),
    _MICROSOFT + "FusedConv": _batch_first(0, 3),
    _MICROSOFT + "FusedGemm": _gemm,
    _MICROSOFT + "FusedMatMul": _fused_matmul,
    _MICROSOFT + "MatMulNBits": _by_weights,
    _MICROSOFT + "MultiHeadAttention": _batch_first(0, 1, 2, 4, 5),
    _MICROSOFT + "QLinearConcat": _quantized_concat,
    _MICROSOFT + "QLinearSoftmax": _from_axis_on,
    _MICROSOFT + "QGemm": _only([0], _gemm),
}
