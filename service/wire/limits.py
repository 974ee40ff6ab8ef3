"""Limits on the shapes that a request may declare."""

import math
from collections.abc import Sequence

from service.errors import TooLarge

MAX_RANK = 32
# An empty tensor costs no bytes to send, yet its other dimensions can still cost memory in a run.
MAX_EMPTY_EXTENT = 2**24


def check_declared_shape(shape: Sequence[int], subject: str) -> None:
    if len(shape) > MAX_RANK:
        raise TooLarge("shape_too_large", f"{subject} has over {MAX_RANK} dimensions; send fewer")
    if 0 in shape and math.prod(size for size in shape if size) > MAX_EMPTY_EXTENT:
        raise TooLarge(
            "shape_too_large",
            f"{subject} is empty but its other dimensions multiply to over {MAX_EMPTY_EXTENT}; send a smaller shape",
        )
