"""Pads requests and trims values. The proof of padding and the scheduler both use these functions."""

from collections.abc import Sequence

import numpy as np

from service.core.tensors import Feeds, Tensor, Value, widened
from service.schemas.analysis import LONGEST_PADDED, Padding


def length_of(feeds: Feeds, padding: Padding) -> int:
    name = padding.mask or next(iter(padding.inputs))
    length: int = feeds[name].shape[padding.inputs[name]]
    return length


def is_paddable(feeds: Feeds, padding: Padding) -> bool:
    """Whether the proof of padding covers this request. The request must have at least one row."""
    length = length_of(feeds, padding)
    if not 0 < length <= LONGEST_PADDED or any(
        feeds[name].shape[axis] != length for name, axis in padding.inputs.items()
    ):
        return False
    if padding.mask is not None and not _is_covered(feeds[padding.mask].reshape(-1, length), padding):
        return False
    sizes = ((widened(feeds[name]), most) for name, most in padding.largest.items())
    return all(-most <= value.min(initial=0) and value.max(initial=0) <= most for value, most in sizes)


def _is_covered(mask: Tensor, padding: Padding) -> bool:
    if (is_on := mask == padding.on).all():
        return True
    if padding.must_be_on == "all" or not (is_on | (mask == padding.off)).all():
        return False
    return bool((is_on[:, 0] if padding.must_be_on == "first" else is_on.any(axis=1)).all())


def pad(feeds: Feeds, padding: Padding, length: int) -> Feeds:
    """Extends the request on the right to `length`, with `off` in the mask and zeros in the other inputs."""
    if (own := length_of(feeds, padding)) == length:
        return feeds
    padded = dict(feeds)
    for name, axis in padding.inputs.items():
        value = feeds[name]
        shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
        padded[name] = np.full(shape, padding.off if name == padding.mask else 0, value.dtype)
        padded[name][(*[slice(None)] * axis, slice(own))] = value
    return padded


def unpad(value: Value, axes: Sequence[int], length: int) -> Value:
    """Keeps the first `length` positions on each of `axes`."""
    if not axes:
        return value
    return np.ascontiguousarray(value[tuple(slice(length if axis in axes else None) for axis in range(value.ndim))])
