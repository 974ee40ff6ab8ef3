"""The `Tensor` of `triton_python_backend_utils`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .errors import TritonModelException, Unsupported
from .wire import NUMPY_TYPES, STRING, type_name

# DLPack's device types for ordinary and for pinned memory.
_CPU, _PINNED = 1, 3
TYPE_NUMBERS = {name: number for number, name in enumerate(NUMPY_TYPES, 1)}


class Tensor:
    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TritonModelException("a Tensor's name must be a string that is not empty")
        if not isinstance(array, (np.ndarray, np.generic)):
            raise TypeError(f"the Tensor {name!r} needs a numpy array, and got a {type(array).__name__}")
        if type(array) is not np.ndarray or not (array.flags.c_contiguous and array.dtype.isnative):
            array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        if type_name(array.dtype) is None:
            raise TritonModelException(f"the Tensor {name!r} is {array.dtype}, for which Triton has no type")
        self._name, self._array = name, array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> np.ndarray[Any, Any]:
        return self._array  # type: ignore[no-any-return]

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return TYPE_NUMBERS[type_name(self._array.dtype) or ""]

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if type_name(self._array.dtype) == STRING:
            raise TritonModelException(f"the Tensor {self._name!r} holds strings, which DLPack cannot carry")
        # A capsule cannot say that it is read-only.
        return np.require(self._array, requirements="W").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        """`source` is a capsule, or anything with `__dlpack__`."""
        if not hasattr(source, "__dlpack__"):
            source = _Capsule(source)
        if source.__dlpack_device__()[0] not in (_CPU, _PINNED):
            raise Unsupported("Tensor.from_dlpack", "a tensor on a GPU here")
        try:
            return Tensor(name, np.from_dlpack(source))
        except (BufferError, RuntimeError) as error:
            raise TritonModelException(
                f"the Tensor {name!r} cannot be read ({error}), and GPU tensors are not supported: copy it to the CPU"
            ) from None


class _Capsule:
    """numpy reads a capsule only from an object that offers it."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


def received(arrays: dict[str, Any]) -> list[Tensor]:
    return [Tensor(name, array) for name, array in arrays.items()]


def arrays_of(tensors: list[Tensor]) -> dict[str, Any]:
    return {each._name: each._array for each in tensors}


def checked(tensors: Any, role: str) -> list[Tensor]:
    tensors = list(tensors)
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"`{role}` must hold only Tensor objects, and holds a {type(each).__name__}")
    return tensors  # type: ignore[no-any-return]
