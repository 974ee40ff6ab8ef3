"""Triton's batch inputs and batch outputs, for a batch that is one request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from service.codecs.oip.datatypes import DTYPES
from service.core.errors import Invalid, quote
from service.core.tensors import Tensor

# An empty input can state any number of rows, and `BATCH_ITEM_SHAPE` has an entry for each.
_MOST_ROWS = 2**20


def batch_input(stated: Mapping[str, Any], source: Sequence[int]) -> Tensor:
    """Computes a `batch_input` from the shape of its source, which includes the batch axis."""
    dtype, count = DTYPES[stated["data_type"]], math.prod(source)
    match kind := stated.get("kind"):
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.array([0, count], dtype)
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(count, dtype)
        case "BATCH_ITEM_SHAPE" | "BATCH_ITEM_SHAPE_FLATTEN":
            rows, *item = source or (1,)
            if rows > _MOST_ROWS or max(item, default=0) >= 2**31:
                raise Invalid(
                    "invalid_shape", f"a ragged input has the shape {list(source)}; send up to {_MOST_ROWS} rows"
                )
            shapes = np.tile(np.array(item, dtype), (rows, 1))
            return shapes if kind == "BATCH_ITEM_SHAPE" else shapes.ravel()
    # For one request, the accumulated count is its own.
    return np.array([count], dtype)


def batch_output(name: str, array: Tensor, stated: Sequence[int], source: Sequence[int]) -> Tensor:
    """Gives an output its `stated` shape, where each free size is that of the source on the same axis."""
    shape = [source[axis] if size == -1 else size for axis, size in enumerate(stated)]
    if array.size < (count := math.prod(shape)):
        raise Invalid(
            "invalid_shape",
            f"the output {quote(name)} has {array.size} values, but its `batch_output` gives it the shape {shape}; "
            "check the inputs' shapes and the model's configuration",
        )
    return array.ravel()[:count].reshape(shape)
