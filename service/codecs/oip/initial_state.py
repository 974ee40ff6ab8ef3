"""The `data_file` of a sequence's initial state, which holds raw data as in a request."""

import math
from collections.abc import Sequence

from service.codecs.oip.datatypes import DATATYPES
from service.codecs.oip.tensors import InferInput, decode_input
from service.core.errors import ServiceError
from service.core.tensors import NUMPY_DTYPES, Spec, Tensor


def initial_tensor(content: bytes, dtype: str, dims: Sequence[int]) -> Tensor:
    """Raises ValueError if the file does not hold such a tensor. Like Triton, it ignores numbers past the end."""
    if dtype != "string":
        content = content[: math.prod(dims) * NUMPY_DTYPES[dtype].itemsize]
    try:
        return decode_input(InferInput("", DATATYPES[dtype], list(dims), content), Spec("", dtype, None))
    except ServiceError as error:
        raise ValueError(error.message) from None
