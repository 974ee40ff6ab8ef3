"""Draws inputs of a given magnitude, for the search in `rounding.py`, and finds the sums that grow with them."""

import math
from collections.abc import Sequence

import numpy as np

from service.core.tensors import Feeds, Tensor, Value, kind_of, limits_of, widened
from service.graph.analysis.row_proof import Probed, RowProof
from service.graph.analysis.rows.magnitudes import last_to_grow, quantities
from service.runtime.agreement import MERGED_TOLERANCE
from service.runtime.session import SessionError

HUGE = 2.0**40
_MOST_FEATURES = 2**12
# A feature's weight is measured with a step of this size, and counts as at least its inverse cubed.
_STEP = 2.0**10


class Magnitudes:
    """`quantities` are the inputs whose size matters, and `scaled` those of them that accept large numbers."""

    def __init__(self, proof: RowProof, probed: Probed) -> None:
        self._proof, self._prober = proof, proof.prober
        self._random = np.random.default_rng(0)
        row = proof.rows[0]
        floats = {name for name, dtype in probed.observations.dtypes.items() if kind_of(dtype) == "f"}
        numbers = [name for name in row if kind_of(row[name].dtype) in "iuf"]
        self.quantities = quantities(proof.model, numbers, floats)
        self.scaled = [name for name in self.quantities if self._may_be_scaled(name)]
        raw = [twin for twin, name in proof.raw_scores.items() if name in probed.layouts]
        self.sums = self._find_sums([*(n for n in probed.layouts if n in floats), *raw]) if self.scaled else []
        # For each input with features, the size at which each feature adds 1 to a sum. Magnitudes use these units.
        self._units: dict[str, Tensor] = {}

    def measure_units(self) -> None:
        """Gives units to the inputs that are tables of features. It takes two runs for each feature."""
        self._units = {name: self._find_units(name) for name in self.scaled if self._has_weighed_features(name)}

    def rows(self, like: Feeds, count: int, large: Sequence[str], magnitude: float) -> list[Feeds]:
        """Draws rows whose `large` inputs have this magnitude, and whose other scaled inputs are ones."""

        def numbers(name: str, kind: int) -> Tensor:
            found = self._numbers(like[name], magnitude, kind) if name in large else np.ones_like(like[name])
            return times(found, self._units[name]) if name in self._units else found

        # Rows that share a run have the same values in the inputs without rows.
        shared = like | {name: numbers(name, 1) for name in self.scaled}
        own = [name for name in self.scaled if name in self._proof.axes]
        return [shared | {name: numbers(name, at) for name in own} for at in range(count)]

    def largest(self, name: str, most: float, samples: Sequence[Feeds]) -> list[float]:
        features = self._count_features(name)
        found = np.full(features, most if name in self.scaled else 1.0) * self._units.get(name, 1)
        for row in samples if name in self.scaled else [*samples, self._proof.rows[0]]:
            sizes = np.abs(widened(row[name]).astype(float)).reshape(-1, features)
            found = np.maximum(found, sizes.max(axis=0, initial=0, where=np.isfinite(sizes)))
        return [float(found[0])] if (found == found[0]).all() else found.tolist()

    def _may_be_scaled(self, name: str) -> bool:
        """Whether the model accepts large numbers in this input, which it does not in a mask or a category."""
        row = self._proof.rows[0]
        if kind_of(row[name].dtype) != "f" and all(
            np.isin(widened(each[name]), (0, 1)).all() for each in self._proof.rows
        ):
            return False
        return self._prober.answers(row | {name: self._numbers(row[name], 2.0**10, 0)})

    def _find_sums(self, names: list[str]) -> list[str]:
        """The values whose rounding grows with the inputs, where that can show in a small result."""
        proof, row = self._proof, self._proof.rows[0]
        large = row | {name: self._numbers(row[name], HUGE, 0) for name in self.scaled}
        small = large | {name: times(large[name], 1 / 2**7) for name in self.scaled}
        try:
            before, after = ({n: _peak(v) for n, v in proof.values(names, each).items()} for each in (small, large))
        except SessionError:
            before, after = dict.fromkeys(names, 0.0), dict.fromkeys(names, math.inf)
        growing = {name for name in names if not after[name] <= 8 * before[name]}
        sums = last_to_grow(proof.model, growing) | (growing & proof.raw_scores.keys())
        return [name for name in names if name in sums and proof.tolerances[name] == MERGED_TOLERANCE]

    def _count_features(self, name: str) -> int:
        """The size of the input's last axis, if that is fixed; else 1."""
        shape = self._prober.signature.input_by_name[name].shape or (None,)
        is_last_in_model = self._proof.axes.get(name) != len(shape) - 1
        return shape[-1] if isinstance(shape[-1], int) and 0 < shape[-1] <= _MOST_FEATURES and is_last_in_model else 1

    def _has_weighed_features(self, name: str) -> bool:
        like = self._proof.rows[0][name]
        is_table = like.dtype in (np.float32, np.float64) and like.size == self._count_features(name) > 1
        return is_table and bool(self.sums)

    def _find_units(self, name: str) -> Tensor:
        """Measures a unit for each feature, since one limit would not fit both a price and a ratio."""
        row, like = self._proof.rows[0], self._proof.rows[0][name]
        # Values of the input's size are skipped: they are likely copies to which no weights were applied yet.
        names = [n for n, v in self._proof.values(self.sums, row).items() if np.size(v) != like.size] or self.sums

        def sums(feature: int, step: float) -> Tensor:
            value = np.zeros_like(like)
            value.flat[feature] = step
            return np.concatenate([np.ravel(v) for v in self._proof.values(names, row | {name: value}).values()])

        try:
            with np.errstate(all="ignore"):
                start = sums(0, 0)
                changes = [[np.abs(sums(at, s) - start).max() for s in (_STEP, -_STEP)] for at in range(like.size)]
        except (SessionError, ValueError):
            return np.ones(like.size)
        weights = np.nan_to_num(np.max(changes, axis=1).astype(float) / _STEP, nan=1, posinf=1)
        return np.asarray(np.exp2(-np.round(np.log2(np.maximum(weights, _STEP**-3)))))

    def _numbers(self, like: Tensor, magnitude: float, kind: int) -> Tensor:
        """Draws random numbers. By `kind`, they have either sign, are positive, or all lie near the magnitude."""
        least, most = _limits(like)
        high = min(magnitude, most)
        low = (max(-high, least), 0, max(0, high - 4))[kind % 3]
        return np.asarray(self._random.uniform(low, high, like.shape)).astype(like.dtype)


def _limits(like: Tensor) -> tuple[float, float]:
    least, most = limits_of(like.dtype)
    # Halved, since an int64's own limit rounds past itself as a float.
    return (least / 2, most / 2) if like.dtype.itemsize == 8 else (least, most)


def times(value: Tensor, factor: float | Tensor) -> Tensor:
    return np.asarray(np.clip(widened(value) * np.asarray(factor, float), *_limits(value))).astype(value.dtype)


def _peak(value: Value) -> float:
    """Returns the largest magnitude in a float tensor, or NaN if it has overflowed."""
    if not isinstance(value, np.ndarray) or kind_of(value.dtype) != "f":
        return 0
    peak = float(np.abs(widened(value)).max(initial=0))
    return peak if math.isfinite(peak) else math.nan
