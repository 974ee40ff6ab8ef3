"""Measures what callers would notice in an output: the direction of its vectors, and its labels."""

from collections.abc import Sequence

import numpy as np

from service.core.tensors import Feeds, Tensor, Value, kind_of
from service.schemas.comparison import Cosine, Difference, Labels, OutputComparison


def with_likeness(
    difference: Difference, pairs: Sequence[tuple[Value, Value]], requests: Sequence[Feeds]
) -> OutputComparison:
    """Adds the cosines and the changed labels to the difference between each request's (before, after) answers."""
    found = OutputComparison(**dict(difference))
    if difference.reason is not None or not difference.elements:
        return found
    if not difference.is_float:
        found.labels = Labels(changed=difference.mismatches, total=difference.elements)
        return found
    cosines, changes = [], []
    for pair, feeds in zip(pairs, requests, strict=True):
        before, after = map(_vectors, pair)
        if before is not None and after is not None and (is_real := _unmasked(pair[0], feeds, len(before))).any():
            cosines.append(_cosines(before[is_real], after[is_real]))
            changes.append((before.argmax(1) != after.argmax(1))[is_real])
    if cosines:
        every, changed = np.concatenate(cosines), np.concatenate(changes)
        found.cosine = Cosine(min=float(every.min()), mean=float(every.mean()))
        found.labels = Labels(changed=int(changed.sum()), total=len(changed))
    return found


def _vectors(value: Value) -> Tensor | None:
    """A matrix of the vectors along a tensor's last axis, or of the scores in a ZipMap's maps."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        value = np.array([[row[key] for key in sorted(row)] for row in value])
    if not isinstance(value, np.ndarray) or value.ndim < 2 or value.shape[-1] < 2 or not value.size:
        return None
    return value.astype(np.float64).reshape(-1, value.shape[-1]) if kind_of(value.dtype) in "fiu" else None


def _unmasked(output: Value, feeds: Feeds, count: int) -> Tensor:
    """Which vectors are not padding. Nobody reads those, and they can move far more than the others."""
    for name, mask in feeds.items():
        is_mask = "mask" in name.lower() and isinstance(mask, np.ndarray) and mask.dtype.kind in "iu"
        if is_mask and mask.ndim == 2 and mask.shape == getattr(output, "shape", ())[:-1]:
            return np.asarray(mask != 0).ravel()
    return np.ones(count, bool)


def _cosines(before: Tensor, after: Tensor) -> Tensor:
    """Equal vectors have 1. Others have 0 if one of them has no direction, being zero or not finite."""
    with np.errstate(all="ignore"):
        left, right = (side / np.abs(side).max(1, keepdims=True) for side in (before, after))
        cosines = (left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)
    is_equal = ((before == after) | (np.isnan(before) & np.isnan(after))).all(1)
    return np.where(is_equal, 1.0, np.clip(np.nan_to_num(cosines), -1, 1))
