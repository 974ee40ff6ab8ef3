"""Finds the first element in which two values differ."""

from typing import Any, NamedTuple

import numpy as np

from service.lab.run.summaries import element, tensors_of
from service.tensors import Value

_LONGEST_TEXT = 2000


class Mismatch(NamedTuple):
    position: list[int]
    expected: Any
    found: Any


def first_mismatch(expected: Value, found: Value, rtol: float, atol: float) -> Mismatch | None:
    """Of values that have one form, under the rule of `difference`."""
    for (place, left), (_, right) in zip(tensors_of(expected), tensors_of(_like(found, expected)), strict=True):
        with np.errstate(all="ignore"):
            is_same = np.isclose(right, left, rtol, atol, equal_nan=True) if left.dtype.kind == "f" else left == right
        if not np.all(is_same):
            at = np.unravel_index(np.argmin(is_same), left.shape)
            return Mismatch(
                [*place, *map(int, at)], element(left[at], _LONGEST_TEXT), element(right[at], _LONGEST_TEXT)
            )
    return None


def _like(value: Value, other: Value) -> Value:
    """With the keys of its maps in the other's order."""
    if isinstance(value, list):
        return [_like(*items) for items in zip(value, other, strict=True)]
    return {key: value[key] for key in other} if isinstance(value, dict) else value
