"""Measures how far two answers lie apart."""

from collections.abc import Iterable, Iterator

import numpy as np

from service.comparison import Difference
from service.tensors import Tensor, Value, widened


class _Unlike(Exception):
    """The two values cannot be paired element by element."""


def difference(pairs: Iterable[tuple[Value, Value]], rtol: float, atol: float) -> Difference:
    """Over several runs, each a pair of the expected value and the one that was found."""
    total = Difference(max_abs_diff=0, mismatches=0, elements=0)
    try:
        for expected, found in (arrays for pair in pairs for arrays in _arrays(*pair)):
            total.elements += expected.size
            total.is_float = expected.dtype.kind == "f"
            if expected.dtype.kind in "OUS":
                total.max_abs_diff = None
                total.mismatches += int(np.count_nonzero(expected != found))
                continue
            gaps = _gaps(expected, found)
            total.max_abs_diff = max(total.max_abs_diff or 0, float(gaps.max(initial=0)))
            with np.errstate(all="ignore"):
                close = np.isclose(found, expected, rtol, atol, equal_nan=True) if total.is_float else expected == found
            total.mismatches += expected.size - int(np.count_nonzero(close))
    except _Unlike as error:
        return Difference(max_abs_diff=None, mismatches=0, elements=0, reason=str(error))
    return total


def _gaps(expected: Tensor, found: Tensor) -> Tensor:
    left, right = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(left - right)
    is_same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(is_same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _arrays(expected: Value, found: Value) -> Iterator[tuple[Tensor, Tensor]]:
    if type(expected) is not type(found):
        raise _Unlike(f"one side is {_kind(expected)} and the other {_kind(found)}")
    if isinstance(expected, dict):
        if expected.keys() != found.keys():
            raise _Unlike("the maps have different keys")
        yield np.array(list(expected.values())), np.array([found[key] for key in expected])
    elif isinstance(expected, list):
        if len(expected) != len(found):
            raise _Unlike(f"the sequences have {len(expected)} and {len(found)} items")
        for items in zip(expected, found, strict=True):
            yield from _arrays(*items)
    elif expected is not None:
        if expected.shape != found.shape:
            raise _Unlike(f"the shapes are {list(expected.shape)} and {list(found.shape)}")
        if (expected.dtype.kind in "OUS") != (found.dtype.kind in "OUS"):
            raise _Unlike("one side holds strings and the other numbers")
        yield widened(expected), widened(found)


def _kind(value: Value) -> str:
    return {type(None): "absent", list: "a sequence", dict: "a map"}.get(type(value), "a tensor")
