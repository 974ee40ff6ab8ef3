"""Which version of a weighted alias answers each call."""

import math
import random
from collections.abc import Mapping, Sequence
from hashlib import blake2b


def choose_versions(model: str, weights: Mapping[int, float], keys: Sequence[bytes | None]) -> list[int]:
    """Returns a version for each routing key. A call without one gets a random version."""
    drawn = random.choices([*weights], [*weights.values()], k=len(keys))
    if not any(keys):
        return drawn
    return [_rendezvous(model, weights, key) if key else version for key, version in zip(keys, drawn, strict=True)]


def _rendezvous(model: str, weights: Mapping[int, float], key: bytes) -> int:
    """Weighted rendezvous hashing: when a version's weight rises, keys move only to that version.

    Replicas of different releases must agree, so the hash can never change.
    """
    best, best_score = 0, -1.0
    for version, weight in weights.items():
        digest = blake2b(b"%b:%d:%b" % (model.encode(), version, key), digest_size=6).digest()
        if (score := weight / -math.log((int.from_bytes(digest) + 0.5) / 2**48)) > best_score:
            best, best_score = version, score
    return best
