"""The range, moments and histogram of a tensor that is read in chunks."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from service.core.tensors import Tensor
from service.graph.trace.summaries import element
from service.schemas.weights import MOST_BINS, Histogram, Statistics


def statistics(chunks: Callable[[], Iterable[Tensor]]) -> Statistics:
    """Reads the chunks twice, since the bins depend on the range."""
    found, extremes = Statistics(), []
    for chunk in chunks():
        finite = _finite(chunk)
        nans = int(np.count_nonzero(np.isnan(chunk))) if finite.size < chunk.size else 0
        found.nans += nans
        found.infinities += chunk.size - finite.size - nans
        found.zeros += int(np.count_nonzero(chunk == 0))
        extremes += [finite.min(), finite.max()] if finite.size else []
    if not extremes:
        return found
    found.min, found.max = element(min(extremes)), element(max(extremes))
    low, high = min(extremes).item(), max(extremes).item()
    edges = _float_edges(low, high) if isinstance(low, float) else _integer_edges(low, high)
    # Sums are taken on a scale of -1 to 1, where no square overflows.
    middle, radius = low / 2 + high / 2, high / 2 - low / 2 or 1.0
    counts, total, squares = np.zeros(len(edges) - 1, np.int64), 0.0, 0.0
    for chunk in map(_finite, chunks()):
        counts += _counts(chunk, edges)
        scaled = (chunk.astype(np.float64) - middle) / radius
        total, squares = total + scaled.sum(), squares + np.square(scaled).sum()
    mean = total / counts.sum()
    found.mean = float(middle + radius * mean)
    found.std = radius * math.sqrt(max(squares / counts.sum() - mean**2, 0))
    found.histogram = Histogram(edges=edges, counts=counts.tolist())
    return found


def _finite(chunk: Tensor) -> Tensor:
    if chunk.dtype.kind != "f":
        return chunk.view(np.uint8) if chunk.dtype.kind == "b" else chunk
    is_finite = np.isfinite(chunk)
    return chunk if is_finite.all() else chunk[is_finite]


def _float_edges(low: float, high: float) -> list[float]:
    # The difference of two float64s may overflow, and two close ones have few others between them.
    shares = np.linspace(0, 1, MOST_BINS + 1)
    inner = np.unique(low * (1 - shares) + high * shares)
    return [low, *inner[(low < inner) & (inner < high)].tolist(), high]


def _integer_edges(low: int, high: int) -> list[float]:
    """Each bin holds equally many integers."""
    width = (high - low) // MOST_BINS + 1
    return list(range(low, high + width + 1, width))


def _counts(chunk: Tensor, edges: list[float]) -> Tensor:
    if chunk.dtype.kind == "f":
        return np.histogram(chunk.astype(np.float64), edges)[0]
    # The subtraction wraps around, and so is exact for any two 64-bit integers.
    distances = chunk.astype(np.uint64) - np.uint64(edges[0] % 2**64)
    return np.bincount((distances // np.uint64(edges[1] - edges[0])).astype(np.intp), minlength=len(edges) - 1)
