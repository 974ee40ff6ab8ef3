"""The one comparator of answers, and its tolerances. Floats agree within rounding, and everything else exactly."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from service.core.tensors import Tensor, Value, kind_of, widened
from service.schemas.comparison import Difference

# Each is both a relative and an absolute tolerance, against the request's answer alone on the CPU.
MERGED_TOLERANCE = 1e-4
GPU_TOLERANCE = 1e-3
# For an edit that should keep the answers, but may reorder the arithmetic.
REWRITE_TOLERANCE = 1e-3
# For values that were computed in float16, and for a user who asked for TF32.
COARSE_TOLERANCE = 1e-2

_FLOAT32 = np.dtype(np.float32)
_SCORES_NAME = re.compile("logit|score|prob", re.IGNORECASE)

# One tolerance for all outputs, or one for each by name.
Tolerance = float | Mapping[str, float]


class Mismatch(NamedTuple):
    """One element that differs. Its position starts with its place in the sequences around the tensor."""

    position: list[int]
    expected: Any
    found: Any


class Change(NamedTuple):
    """How another version's answer to a request differs."""

    disagrees: bool
    changes_label: bool
    has_new_nan: bool
    # Over the elements that are finite in both. Integers count only in an answer without floats.
    max_abs_diff: float


class _Unlike(Exception):
    """The two values cannot be paired element by element."""


def tolerances(
    names: Iterable[str],
    in_float16: Container[str],
    *,
    on_gpu: bool = False,
    reduced_precision: bool = False,
    is_rewritten: bool = False,
) -> dict[str, float]:
    """The tolerance of each named value, which is the loosest that applies. Only a GPU reduces its precision."""
    least = REWRITE_TOLERANCE if is_rewritten else MERGED_TOLERANCE
    if on_gpu:
        least = max(least, COARSE_TOLERANCE if reduced_precision else GPU_TOLERANCE)
    return {name: COARSE_TOLERANCE if name in in_float16 else least for name in names}


def agree(expected: Value, found: Value, tolerance: float, scaled: bool = False) -> bool:
    """Whether the values have the same form and types, and equal elements within the tolerance.

    With `scaled`, the absolute tolerance grows with a tensor's largest element, as rounding does where terms cancel.
    """
    atol = tolerance
    if scaled and isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        atol *= float(np.abs(expected).max(initial=1, where=np.isfinite(expected)))
    try:
        # Most are equal, and isclose takes ten times as long to find that out.
        return all(
            np.array_equal(left, right) or _close(left, right, tolerance, atol).all()
            for _, left, right in _tensors(expected, found, is_strict=True)
        )
    except _Unlike:
        return False


def first_disagreement(
    names: Sequence[str], expected: Sequence[Value], found: Sequence[Value], tolerance: Tolerance, scaled: bool = False
) -> str | None:
    """The name of the first output that differs. A label may differ where its row's best scores tie."""
    for name, left, right in zip(names, expected, found, strict=True):
        allowed = tolerance[name] if isinstance(tolerance, Mapping) else tolerance
        if not agree(left, right, allowed, scaled) and not _only_ties_differ(left, right, expected, allowed):
            return name
    return None


def difference(pairs: Iterable[tuple[Value, Value]], rtol: float, atol: float) -> Difference:
    """Measures how far apart the (expected, found) pairs of several runs lie. Their number types may differ."""
    total = Difference(max_abs_diff=0, mismatches=0, elements=0)
    try:
        for _, expected, found in (tensors for pair in pairs for tensors in _tensors(*pair)):
            total.elements += expected.size
            total.mismatches += expected.size - int(np.count_nonzero(_close(expected, found, rtol, atol)))
            total.is_float = expected.dtype.kind == "f"
            total.max_abs_diff = None if _is_text(expected) else max(total.max_abs_diff or 0, _gap(expected, found))
    except _Unlike as error:
        return Difference.unpaired(str(error))
    return total


def first_mismatch(expected: Value, found: Value, rtol: float, atol: float) -> Mismatch | None:
    """The first element that `difference` counts as a mismatch. The values must be ones that it could pair."""
    for place, left, right in _tensors(expected, found):
        if not (is_close := _close(left, right, rtol, atol)).all():
            at = np.unravel_index(np.argmin(is_close), left.shape)
            return Mismatch([*place, *map(int, at)], left[at], right[at])
    return None


def change(expected: Mapping[str, Value], found: Mapping[str, Value], tolerance: Mapping[str, float]) -> Change:
    """Compares two versions' outputs by name. Their number types may differ, and `found` may have more outputs."""
    disagrees = changes_label = has_new_nan = False
    gaps: dict[bool, float] = {}
    for name, value in expected.items():
        allowed = tolerance[name]
        has_new_nan |= has_nan([found.get(name)]) and not has_nan([value])
        try:
            pairs = [pair for _, *pair in _tensors(value, found.get(name))]
        except _Unlike:
            disagrees = True
            changes_label |= _has_labels(value)
            continue
        for left, right in pairs:
            is_float = left.dtype.kind == "f"
            if np.array_equal(left, right):
                gaps.setdefault(is_float, 0)
                continue
            if not _is_text(left):
                gaps[is_float] = max(gaps.get(is_float, 0), _finite_gap(left, right))
            if _close(left, right, allowed, allowed).all():
                continue
            if is_float:
                disagrees = True
                has_new_nan |= bool((np.isnan(right) & ~np.isnan(left)).any())
                are_scores = _has_labels(value) or _are_scores(name, left)
                changes_label |= are_scores and _best_differs(left, right, allowed)
            elif not _only_ties_differ(left, right, [*expected.values()], allowed):
                disagrees = changes_label = True
    return Change(disagrees, changes_label, has_new_nan, gaps.get(True, gaps.get(False, 0)))


def has_nan(values: Iterable[Value]) -> bool:
    for value in values:
        if type(value) is np.ndarray:
            if value.dtype is not _FLOAT32 and (value := widened(value)).dtype.kind != "f":
                continue
            # argmax finds the first NaN, in a fifth of the time that isnan and any take on a small array.
            if value.size and math.isnan(value.item(value.argmax())):
                return True
        elif type(value) is dict:
            if any(each != each for each in value.values()):
                return True
        elif type(value) is list and has_nan(value):
            return True
    return False


def _has_labels(value: Value) -> bool:
    """Whether it is a tensor of labels, or maps from labels to scores."""
    if isinstance(value, list):
        return bool(value) and _has_labels(value[0])
    return isinstance(value, dict) or (isinstance(value, np.ndarray) and kind_of(value.dtype) != "f")


def _are_scores(name: str, tensor: Tensor) -> bool:
    """Whether the last axis has a score for each class. The largest element of an embedding is no label."""
    if not tensor.ndim or tensor.shape[-1] < 2:
        return False
    if tensor.ndim > 1 and _SCORES_NAME.search(name):
        return True
    return bool((tensor >= 0).all() and np.allclose(tensor.sum(axis=-1), 1, atol=COARSE_TOLERANCE))


def _best_differs(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    """Whether any row's best class is another, and not one that tied with it."""
    chosen = np.take_along_axis(expected, found.argmax(axis=-1, keepdims=True), -1)
    return not _close(expected.max(axis=-1, keepdims=True), chosen, tolerance, tolerance).all()


def _finite_gap(expected: Tensor, found: Tensor) -> float:
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(expected, found, dtype=np.float64))
    return float(gaps.max(initial=0, where=np.isfinite(gaps)))


def _tensors(
    expected: Value, found: Value, place: tuple[int, ...] = (), is_strict: bool = False
) -> Iterator[tuple[tuple[int, ...], Tensor, Tensor]]:
    """Pairs the tensors of two values, or raises _Unlike. If strict, dtypes and the order of keys must match too."""
    if type(expected) is not type(found):
        raise _Unlike(f"one side is {_kind(expected)} and the other {_kind(found)}")
    if isinstance(expected, list):
        if len(expected) != len(found):
            raise _Unlike(f"the sequences have {len(expected)} and {len(found)} items")
        for index, (left, right) in enumerate(zip(expected, found, strict=True)):
            yield from _tensors(left, right, (*place, index), is_strict)
    elif isinstance(expected, dict):
        if list(expected) != list(found) and (is_strict or expected.keys() != found.keys()):
            raise _Unlike("the maps have different keys")
        left, right = (np.array([side[key] for key in expected]) for side in (expected, found))
        yield from _tensors(left, right, place, is_strict)
    elif expected is not None:
        expected, found = np.asarray(expected), np.asarray(found)
        if expected.shape != found.shape:
            raise _Unlike(f"the shapes are {list(expected.shape)} and {list(found.shape)}")
        if _is_text(expected) != _is_text(found):
            raise _Unlike("one side holds strings and the other numbers")
        if is_strict and expected.dtype != found.dtype:
            raise _Unlike("the dtypes differ")
        yield place, widened(expected), widened(found)


def _close(expected: Tensor, found: Tensor, rtol: float, atol: float) -> Tensor:
    if expected.dtype.kind != "f":
        return np.asarray(expected == found)
    with np.errstate(all="ignore"):
        return np.asarray(np.isclose(found, expected, rtol, atol, equal_nan=True))


def _gap(expected: Tensor, found: Tensor) -> float:
    left, right = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(left - right)
    is_same = (left == right) | (np.isnan(left) & np.isnan(right))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0, where=~is_same))


def _is_text(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "OUS"


def _kind(value: Value) -> str:
    return {type(None): "absent", list: "a sequence", dict: "a map"}.get(type(value), "a tensor")


def _only_ties_differ(labels: Value, others: Value, outputs: Sequence[Value], tolerance: float) -> bool:
    if not (isinstance(labels, np.ndarray) and isinstance(others, np.ndarray)):
        return False
    if kind_of(labels.dtype) == "f" or labels.shape != others.shape:
        return False
    for scores in outputs:
        if isinstance(scores, list) and scores and isinstance(scores[0], dict):
            scores = np.array([list(row.values()) for row in scores])
        if not isinstance(scores, np.ndarray) or kind_of(scores.dtype) != "f" or not scores.ndim:
            continue
        if scores.shape[-1] > 1 and scores.size == labels.size * scores.shape[-1]:
            best = np.sort(widened(scores).reshape(labels.size, -1)[(labels != others).ravel()], axis=1)
            if np.allclose(best[:, -2], best[:, -1], rtol=tolerance, atol=tolerance):
                return True
    return False
