"""Cutting requests into rows and putting rows together. Inputs come with the axis that holds their rows."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain

import numpy as np

from service.core.tensors import Feeds, Tensor, Value

# Above this, comparing an input that has no rows costs more than merging gains.
_LARGEST_SHARED_INPUT = 2**16


class RowsMismatch(Exception):
    """An output does not have one entry for each row."""


def count_rows(feeds: Feeds, row_inputs: Mapping[str, int]) -> int | None:
    """Returns the row count, or None if the inputs disagree, as they may when one is meant to be broadcast."""
    rows = None
    for name, axis in row_inputs.items():
        size: int = feeds[name].shape[axis]
        if rows is not None and size != rows:
            return None
        rows = size
    return rows


def of_one_row(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])


def group_key(feeds: Feeds, row_inputs: Mapping[str, int], shared_inputs: Sequence[str]) -> Hashable | None:
    """Returns a key that is equal for requests that can be stacked, or None if this one must run alone."""
    key: list[Hashable] = []
    for name, axis in row_inputs.items():
        shape = feeds[name].shape
        key.append(shape[:axis] + shape[axis + 1 :] if axis else shape[1:])
    for name in shared_inputs:
        value = feeds[name]
        if value.nbytes > _LARGEST_SHARED_INPUT:
            return None
        key.append((value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()))
    return tuple(key)


def cut(feeds: Feeds, row_inputs: Mapping[str, int], start: int, stop: int) -> Feeds:
    return feeds | {name: _rows(feeds[name], axis, start, stop) for name, axis in row_inputs.items()}


def stack(requests: Sequence[Feeds], row_inputs: Mapping[str, int]) -> Feeds:
    return requests[0] | {
        name: np.concatenate([feeds[name] for feeds in requests], axis) for name, axis in row_inputs.items()
    }


def require_rows(outputs: Sequence[Value], axes: Sequence[int], total: int) -> None:
    for output, axis in zip(outputs, axes, strict=True):
        shape = output.shape if type(output) is np.ndarray else (len(output),) if type(output) is list else ()
        if len(shape) <= axis or shape[axis] != total:
            raise RowsMismatch


def unstack(outputs: Sequence[Value], axes: Sequence[int], sizes: Sequence[int]) -> list[list[Value]]:
    require_rows(outputs, axes, sum(sizes))
    parts, start, are_first = [], 0, not any(axes)
    for size in sizes:
        if are_first:
            parts.append([output[start : start + size] for output in outputs])
        else:
            parts.append([_rows(output, axis, start, start + size) for output, axis in zip(outputs, axes, strict=True)])
        start += size
    return parts


def join(parts: Sequence[Sequence[Value]], axes: Sequence[int]) -> list[Value]:
    """The outputs of consecutive pieces of one request, as one."""
    try:
        return [
            list(chain.from_iterable(pieces)) if type(pieces[0]) is list else np.concatenate(pieces, axis)
            for pieces, axis in zip(zip(*parts, strict=True), axes, strict=True)
        ]
    except ValueError:
        raise RowsMismatch from None


def _rows(value: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return np.ascontiguousarray(value[(*[slice(None)] * axis, slice(start, stop))]) if axis else value[start:stop]
