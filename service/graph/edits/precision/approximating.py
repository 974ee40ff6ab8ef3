"""The edits that trade exactness for size or speed, each with its measured error."""

from collections.abc import Mapping
from pathlib import Path

from service.core.errors import Invalid
from service.core.tensors import Tensor
from service.graph.draft.draft import Draft
from service.graph.draft.splicing import weights_as_inputs
from service.graph.draft.structure import nodes
from service.graph.edits.precision.baseline import MOST_EMBEDDING_ERROR, Baseline
from service.graph.edits.precision.float16 import to_float16
from service.graph.edits.precision.layers import find_layers
from service.graph.edits.precision.per_token import takes_tokens
from service.graph.edits.precision.quantizing import Method, calibrated_values, quantize, token_widths
from service.graph.edits.precision.ranges import computed_floats
from service.graph.edits.trial import why_unmerged
from service.schemas.edits import Quantize, ToFloat16, refused

# Half of float16's largest number, since requests will go further than the samples do.
_LARGEST_IN_FLOAT16 = 2**15
# `auto` gives a method up past this relative error of an embedding. `static` does worse on inputs that it has not seen.
_RUINOUS = {"per_token": MOST_EMBEDDING_ERROR, "static": 0.05}
# Rounding costs a few passes over a layer's input and result, which only a weight of this size makes up for.
_LEAST_WEIGHT_PER_TOKEN = 2**16
# A convolution applies each weight at many positions, so a small one outweighs a large dense layer.
_POSITIONS = 32
# Ranges from fewer rows fit those rows well and clip many others, so the measured error would be too low.
_FEWEST_ROWS = 16


def approximate(
    draft: Draft,
    edit: ToFloat16 | Quantize,
    samples: Mapping[str, Tensor] | None,
    scratch: Path,
    is_activated: bool = False,
) -> Draft:
    """Returns an approximated copy of a settled draft. An edit that is activated has a default tolerance."""
    baseline = Baseline(draft, edit, samples, scratch, has_default_tolerance=is_activated and edit.tolerance is None)
    if isinstance(edit, ToFloat16):
        return _in_float16(draft, baseline, edit.tolerance)
    if edit.method != "auto":
        is_moot = edit.method == "static" and not calibrated_values(draft)
        return _quantized(draft, baseline, "weights" if is_moot else edit.method, edit.tolerance)
    # `dynamic` is never chosen, since it would end the merging of requests.
    methods: list[Method] = ["per_token"] if _gains_per_token(draft) else []
    notes = []
    if calibrated_values(draft) and baseline.sample_rows >= _FEWEST_ROWS:
        methods.append("static")
    for method in methods if baseline.is_measured else ():
        try:
            result = _quantized(draft, baseline, method, edit.tolerance, _RUINOUS[method])
            if not why_unmerged(result, samples, scratch) or why_unmerged(draft, samples, scratch):
                break
            reason = "its rounding lets a row's answer depend on its neighbours"
        except Invalid as error:
            reason = error.cause
        notes.append(f"{method} quantization was tried first and given up: {reason}")
    else:
        result = _quantized(draft, baseline, "weights", edit.tolerance)
        if calibrated_values(draft) and "static" not in methods:
            remedy = f"give {_FEWEST_ROWS} or more rows of samples"
            notes.append(f"only the weights are in 8 bits; to compute in integers too, {remedy}")
    result.warnings.extend(notes)
    return result


def _gains_per_token(draft: Draft) -> bool:
    """Whether large dense layers do most of the work. It is not timed, so that every host saves the same file."""
    balance = 0
    for layer in find_layers(draft.graph):
        size = 0 if layer.is_table else layer.matrix.size
        if takes_tokens(layer) and size >= _LEAST_WEIGHT_PER_TOKEN:
            balance += size
        else:
            balance -= size * (_POSITIONS if layer.node.op_type == "Conv" else 1)
    return balance > 0


def _in_float16(draft: Draft, baseline: Baseline, tolerance: float | None) -> Draft:
    # The CPU computes most float16 nodes in float32, so an overflow would not show in the answers until on a GPU.
    ranges = baseline.ranges(computed_floats(draft))
    too_large = {name for name, (low, high) in ranges.items() if max(-low, high) > _LARGEST_IN_FLOAT16}
    result = draft.copy()
    result.settle()
    if not (count := to_float16(result, too_large)):
        draft.warnings.append("to_float16 changed nothing: no float32 node can be float16")
        return draft
    step = f"to_float16 ({count} of {len(nodes(draft.graph))} nodes)"
    result.warnings.append(baseline.judge(result, step, tolerance, "leave this edit out"))
    return result


def _quantized(
    draft: Draft, baseline: Baseline, method: Method, tolerance: float | None, ruinous: float | None = None
) -> Draft:
    if method == "static" and not baseline.has_samples:
        raise refused(
            "static quantization is calibrated on samples, and the version has none that it answers; "
            "send samples with the edit, or use the method `per_token` or `weights`"
        )
    result = draft.copy()
    result.settle()
    ranges = baseline.ranges(calibrated_values(draft) if method == "static" else [])
    tokens = baseline.tokens(token_widths(draft) if method == "per_token" else {})
    if not (count := quantize(result, method, ranges, tokens)):
        remedy = weights_as_inputs(draft.graph) or "if the weights are computed from constants, run `optimize` first"
        draft.warnings.append(
            f"quantize changed nothing: no MatMul, Gemm, Conv or embedding table reads a fixed float32 weight; {remedy}"
        )
        return draft
    step = f"quantize (method {method}, {count} layer{'s' if count > 1 else ''})"
    remedy = "leave this edit out" if method == "weights" else "use the method `weights`"
    result.warnings.append(baseline.judge(result, step, tolerance, remedy, ruinous))
    if method == "static":
        result.warnings.append(
            f"calibrated on {baseline.sample_rows} rows of samples; values beyond the range of those are clipped"
        )
    if method == "per_token" and ruinous is not None:
        result.warnings.append("a model that computes in 8 bits stays on the CPU; for a GPU, use `to_float16` instead")
    if method == "dynamic":
        result.warnings.append("dynamic quantization scales by the whole batch, so requests cannot share a run")
    return result
