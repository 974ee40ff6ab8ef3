"""Arrays to and from the messages of a Python model's process."""

import asyncio
import math
from collections.abc import Mapping

import numpy as np

from service.codecs.limits import check_declared_shape, output_bytes, output_too_large
from service.codecs.strings import string_of
from service.core.errors import Invalid, quote
from service.core.tensors import BytesSpec, Tensor
from service.models.python.connection import MALFORMED
from service.sandbox.python.wire import STRING, Packed, pack, type_name, unpack

# More strings than these are converted on a thread.
_MOST_INLINE_STRINGS = 4096
_ANY_BYTES = BytesSpec("", "string", None)


async def packed(arrays: Mapping[str, Tensor]) -> list[Packed]:
    def convert() -> list[Packed]:
        return [pack(name, array) for name, array in arrays.items()]

    strings = 0
    for name, array in arrays.items():
        if (data_type := type_name(array.dtype)) is None:
            raise Invalid("unsupported_dtype", f"{quote(name)} is {array.dtype}, which a Python model cannot take")
        strings += array.size if data_type == STRING else 0
    return await asyncio.to_thread(convert) if strings > _MOST_INLINE_STRINGS else convert()


async def unpacked(tensors: list[Packed], most_bytes: float) -> dict[str, Tensor]:
    """Raises a ServiceError if they are too large or malformed."""

    def convert() -> dict[str, Tensor]:
        arrays = {each.name: _array(each) for each in tensors}
        if sum(map(output_bytes, arrays.values())) > most_bytes:
            raise output_too_large(most_bytes)
        return arrays

    try:
        strings = 0
        for name, data_type, shape, _ in tensors:
            check_declared_shape(shape, f"the tensor {quote(name)}")
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("not a shape")
            strings += math.prod(shape) if data_type == STRING else 0
        return await asyncio.to_thread(convert) if strings > _MOST_INLINE_STRINGS else convert()
    except MALFORMED:
        raise Invalid("run_failed", "the model's process sent a malformed tensor; check its model.py") from None


def _array(tensor: Packed) -> Tensor:
    array = unpack(tensor)
    if tensor.data_type == STRING:
        return np.array([string_of(each, _ANY_BYTES) for each in array.flat], object).reshape(array.shape)
    # onnxruntime would compute with a byte such as 2.
    return array.view(np.uint8).astype(bool) if tensor.data_type == "TYPE_BOOL" else array
