"""Memory on both sides of a device, and copies between them."""

import ctypes
import weakref
from typing import Any, Protocol

import numpy as np

from service.runtime.faults import translate
from service.tensors import Tensor

# cudaStreamPerThread. Sessions compute on non-blocking streams of their own, which a copy here does not wait for.
_OWN_STREAM = ctypes.c_void_p(2)
# cudaMemcpyDefault: the addresses tell the direction.
_ANY_DIRECTION = 4


class Block:
    """Its memory lasts as long as it does."""

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address = address
        self.size = size
        self._owner = owner

    def as_bytes(self) -> Tensor:
        """Of a block on the host. The array does not keep the block alive."""
        return np.frombuffer(memoryview((ctypes.c_char * self.size).from_address(self.address)), np.uint8)


class Staging(Protocol):
    # As onnxruntime names the device.
    kind: str
    index: int

    def on_host(self, size: int) -> Block: ...

    def on_device(self, size: int) -> Block: ...

    def copy(self, target: Block, source: Block) -> None:
        """Returns once the bytes have arrived."""


class CpuStaging:
    """For onnxruntime's CPU provider."""

    kind = "cpu"
    index = 0

    def on_host(self, size: int) -> Block:
        array = np.empty(size, np.uint8)
        return Block(array.ctypes.data, size, array)

    def on_device(self, size: int) -> Block:
        return self.on_host(size)

    def copy(self, target: Block, source: Block) -> None:
        ctypes.memmove(target.address, source.address, source.size)


class CudaStaging:
    """Calls CUDA's runtime library itself.

    onnxruntime's Python API has no pinned memory for this provider, and its `update_inplace` holds the interpreter's
    lock for the whole copy.
    """

    kind = "cuda"

    def __init__(self, library: Any, index: int) -> None:
        self.index = index
        self._library = library
        library.cudaGetErrorString.restype = ctypes.c_char_p

    def on_host(self, size: int) -> Block:
        return self._allocate("cudaMallocHost", "cudaFreeHost", size)

    def on_device(self, size: int) -> Block:
        # Not from the session's arena, whose free blocks a captured graph goes on writing to.
        return self._allocate("cudaMalloc", "cudaFree", size)

    def copy(self, target: Block, source: Block) -> None:
        addresses = ctypes.c_void_p(target.address), ctypes.c_void_p(source.address)
        self._call("cudaSetDevice", self.index)
        self._call("cudaMemcpyAsync", *addresses, ctypes.c_size_t(source.size), _ANY_DIRECTION, _OWN_STREAM)
        self._call("cudaStreamSynchronize", _OWN_STREAM)

    def _allocate(self, allocate: str, free: str, size: int) -> Block:
        address = ctypes.c_void_p()
        self._call("cudaSetDevice", self.index)
        self._call(allocate, ctypes.pointer(address), ctypes.c_size_t(size))
        block = Block(address.value or 0, size)
        # At exit, CUDA may be gone already.
        weakref.finalize(block, getattr(self._library, free), address).atexit = False
        return block

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            # Left unread, it would be blamed on this thread's next kernel.
            self._library.cudaGetLastError()
            meaning = self._library.cudaGetErrorString(status).decode()
            raise translate(RuntimeError(f"CUDA failure {status}: {meaning}"), on_gpu=True)
