"""Cutting requests into rows and putting rows together."""

from collections.abc import Hashable, Sequence
from itertools import chain

import numpy as np

from service.tensors import Feeds, Value

# Above this, comparing an input that has no rows costs more than merging gains.
_LARGEST_SHARED_INPUT = 2**16


class RowsMismatch(Exception):
    """An output does not have one entry for each row."""


def count_rows(feeds: Feeds, row_inputs: Sequence[str]) -> int | None:
    """None if the inputs disagree, as they may when one is meant to be broadcast."""
    rows = len(feeds[row_inputs[0]])
    for name in row_inputs[1:]:
        if len(feeds[name]) != rows:
            return None
    return rows


def group_key(feeds: Feeds, row_inputs: Sequence[str], shared_inputs: Sequence[str]) -> Hashable | None:
    """Equal for requests that can be stacked. Dtypes need no part in it: they are the model's."""
    key: list[Hashable] = [feeds[name].shape[1:] for name in row_inputs]
    for name in shared_inputs:
        value = feeds[name]
        if value.nbytes > _LARGEST_SHARED_INPUT:
            return None
        key.append((value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()))
    return tuple(key)


def cut(feeds: Feeds, row_inputs: Sequence[str], start: int, stop: int) -> Feeds:
    return feeds | {name: feeds[name][start:stop] for name in row_inputs}


def stack(requests: Sequence[Feeds], row_inputs: Sequence[str]) -> Feeds:
    return requests[0] | {name: np.concatenate([feeds[name] for feeds in requests]) for name in row_inputs}


def unstack(outputs: Sequence[Value], sizes: Sequence[int]) -> list[list[Value]]:
    total = sum(sizes)
    for output in outputs:
        has_rows = output.ndim if type(output) is np.ndarray else type(output) is list
        if not has_rows or len(output) != total:
            raise RowsMismatch
    parts, start = [], 0
    for size in sizes:
        parts.append([output[start : start + size] for output in outputs])
        start += size
    return parts


def join(parts: Sequence[Sequence[Value]]) -> list[Value]:
    """The outputs of consecutive pieces of one request, as one."""
    try:
        return [
            list(chain.from_iterable(pieces)) if type(pieces[0]) is list else np.concatenate(pieces)
            for pieces in zip(*parts, strict=True)
        ]
    except ValueError:
        raise RowsMismatch from None
