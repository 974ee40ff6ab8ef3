"""Brings requests of different lengths to one length, and cuts their outputs back."""

from collections.abc import Mapping, Sequence

import numpy as np

from service.serving.rows import RowsMismatch
from service.tensors import Feeds, Value, widened
from service.verdict import Padding

# Larger inputs could make real scores as low as masked ones, which would give the padding weight.
_LARGEST_FLOAT = 1e3


def length_of(feeds: Feeds, padding: Padding) -> int:
    length: int = feeds[padding.mask].shape[padding.inputs[padding.mask]]
    return length


def is_like_the_probes(feeds: Feeds, padding: Padding, row_inputs: Mapping[str, int]) -> bool:
    """Whether admission's proof speaks for this request, which has at least one row."""
    length, mask = length_of(feeds, padding), feeds[padding.mask]
    if not length or any(feeds[name].shape[axis] != length for name, axis in padding.inputs.items()):
        return False
    is_on = (mask == padding.on).reshape(-1, length)
    # With no position on, attention spreads evenly over all of them, and so over the padding too.
    if not is_on.all() and not (is_on.any(axis=1).all() and ((mask == padding.on) | (mask == padding.off)).all()):
        return False
    return all(
        np.abs(feeds[name]).max(initial=0) <= _LARGEST_FLOAT for name in row_inputs if feeds[name].dtype.kind == "f"
    )


def pad(feeds: Feeds, padding: Padding, length: int) -> Feeds:
    if (own := length_of(feeds, padding)) == length:
        return feeds
    padded = dict(feeds)
    for name, axis in padding.inputs.items():
        value = feeds[name]
        shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
        padded[name] = np.full(shape, padding.off if name == padding.mask else 0, value.dtype)
        padded[name][(*[slice(None)] * axis, slice(own))] = value
    return padded


def trim(outputs: Sequence[Value], names: Sequence[str], padding: Padding, padded: int, length: int) -> list[Value]:
    """Raises RowsMismatch if the request must run again without the padding."""
    trimmed = list(outputs)
    for index, name in enumerate(names):
        if axes := padding.outputs.get(name):
            output = outputs[index]
            if any(output.shape[axis] != padded for axis in axes):
                raise RowsMismatch
            window = tuple(slice(length if axis in axes else None) for axis in range(output.ndim))
            trimmed[index] = np.ascontiguousarray(output[window])
    # A mask cannot hide padding that has overflowed: zero times infinity is NaN.
    if length < padded and any(map(_has_nan, trimmed)):
        raise RowsMismatch
    return trimmed


def _has_nan(output: Value) -> bool:
    if type(output) is list:
        return any(score != score for row in output if type(row) is dict for score in row.values())
    if type(output) is not np.ndarray or (output := widened(output)).dtype.kind != "f":
        return False
    return bool(np.isnan(output).any())
