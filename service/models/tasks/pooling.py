"""The vectors of a text's tokens as one embedding, by sentence-transformers' rules."""

import math

import numpy as np

from service.core.tensors import Tensor


def pool(tokens: Tensor, modes: tuple[str, ...], skipped: int) -> Tensor:
    """Pools [length, width] by each mode, and joins the results. The first `skipped` tokens are a prompt's."""
    own = tokens[skipped:].astype(np.float32, copy=False)
    if not len(own):
        return np.zeros(len(modes) * tokens.shape[1], np.float32)
    return np.concatenate([_pool(own, mode, skipped) for mode in modes])


def _pool(tokens: Tensor, mode: str, skipped: int) -> Tensor:
    if mode in ("cls", "lasttoken"):
        pooled: Tensor = tokens[0 if mode == "cls" else -1]
    elif mode == "max":
        pooled = tokens.max(axis=0)
    elif mode == "weightedmean":
        weights = np.arange(skipped + 1, skipped + len(tokens) + 1, dtype=np.float32)[:, None]
        pooled = (tokens * weights).sum(axis=0) / weights.sum()
    else:
        pooled = tokens.sum(axis=0) / (len(tokens) if mode == "mean" else len(tokens) ** 0.5)
    return pooled


def normalized(embedding: Tensor) -> Tensor:
    unit: Tensor = embedding / max(math.sqrt(embedding.dot(embedding)), 1e-12)
    return unit
