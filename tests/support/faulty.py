"""Stand-ins for faults that need a broken GPU. The answers still come from a real CPU session.

`python -m tests.support.faulty serve ...` is ortserve with two such cards. A card fails when its input holds
one of the values in TRIGGERS, and as the variables FAULTY_AT_LOAD and FAULTY_MOST_ROWS say.
Its tuned paths are the real ones on the CPU provider; FAULTY_STALE lists those whose inputs stop arriving.
"""

import ctypes
import os
from functools import partial

import numpy as np

from service import app
from service.cli.main import main
from service.runtime.bound import BoundSession
from service.runtime.bound_proof import prove
from service.runtime.faults import translate
from service.runtime.launchers import GraphLauncher, NodeLauncher
from service.runtime.onnxruntime_sessions import OrtRuntime
from service.runtime.session import Gpu, Hardware
from service.runtime.staging import CpuStaging

HOST_NAME = "secret-host"


def cuda_failure(number, meaning):
    """In the form of onnxruntime's CudaCall."""
    return f"CUDA failure {number}: {meaning} ; GPU=0 ; hostname={HOST_NAME} ; file=a.cc ; line=1 ; expr=f();"


OUT_OF_MEMORY, DRIVER_ERROR, LOST, FIRST_CARD_LOST, STICKY, KERNEL_ERROR, CRASH = range(9001, 9008)
TRIGGERS = {
    OUT_OF_MEMORY: "Available memory of 0 is smaller than requested bytes of 256",
    DRIVER_ERROR: cuda_failure(1, "invalid argument"),
    LOST: cuda_failure(46, "CUDA-capable device(s) is/are busy or unavailable"),
    FIRST_CARD_LOST: cuda_failure(46, "CUDA-capable device(s) is/are busy or unavailable"),
    STICKY: cuda_failure(700, "an illegal memory access was encountered"),
    KERNEL_ERROR: "this kernel does not support the shape",
}
_NO_CUDA_KERNEL = {"TreeEnsembleRegressor", "TreeEnsembleClassifier", "ZipMap"}


def _failure(text):
    return translate(RuntimeError(text), on_gpu=True)


class FaultyGpuSession:
    def __init__(self, cpu, gpu):
        self._cpu = cpu
        self.device = f"cuda:{gpu}"
        self.operators_by_device = {}
        for operator in cpu.operators_by_device["cpu"]:
            device = "cpu" if operator in _NO_CUDA_KERNEL else self.device
            self.operators_by_device.setdefault(device, []).append(operator)

    def run(self, outputs, feeds, cancellation=None):
        first = next(iter(feeds.values()))
        if (first == CRASH).any():
            ctypes.string_at(0)
        at_load = os.environ.get("FAULTY_AT_LOAD")
        if at_load == "run":
            raise _failure("cuDNN is unavailable for CUDA Execution Provider")
        if at_load == "sticky":
            raise _failure(TRIGGERS[STICKY])
        if len(first) > int(os.environ.get("FAULTY_MOST_ROWS", 10**9)):
            raise _failure(TRIGGERS[OUT_OF_MEMORY])
        for value, text in TRIGGERS.items():
            if (first == value).any() and (value != FIRST_CARD_LOST or self.device == "cuda:0"):
                raise _failure(text)
        if "Gather" in self.operators_by_device.get(self.device, ()):
            # As CUDA's Gather does, it answers for an index out of range.
            feeds = {
                name: np.clip(value, -1, 2)[..., :3] if name == "text" else np.clip(value, -1, 2)
                for name, value in feeds.items()
            }
        results = self._cpu.run(outputs, feeds, cancellation)
        return [result + np.float32(0.1) for result in results] if at_load == "disagree" else results


class StaleStaging(CpuStaging):
    """Each block on the device takes only so many copies, and then keeps an earlier caller's data."""

    def __init__(self, copies):
        self._copies = copies
        self._left = {}

    def on_device(self, size):
        block = super().on_device(size)
        self._left[block] = self._copies
        return block

    def copy(self, target, source):
        if target in self._left:
            self._left[target] -= 1
        if self._left.get(target, 0) >= 0:
            super().copy(target, source)


class FaultyRuntime(OrtRuntime):
    hardware = Hardware(2, tuple(Gpu(index, "Stand-in", f"GPU-{index}", 1024, "9.0") for index in range(2)))

    def open_gpu(self, model, gpu, memory_mb, tf32):
        if os.environ.get("FAULTY_AT_LOAD") == "open":
            raise _failure(cuda_failure(2, "out of memory"))
        return FaultyGpuSession(self.open_cpu(model, 1), gpu)

    def open_tuned(self, model, gpu, memory_mb, tf32, tuning):
        path, launcher = ("graphs", GraphLauncher) if tuning.with_graphs else ("bound", NodeLauncher)
        staging = StaleStaging(copies=2) if path in os.environ.get("FAULTY_STALE", "") else CpuStaging()
        plain = self.open_gpu(model, gpu, memory_mb, tf32)
        session = BoundSession(plain, launcher(self.open_cpu(model, 1).native, staging), tuning.rows, tuning.tolerance)
        prove(session, tuning)
        return session


if __name__ == "__main__":
    app.serve = partial(app.serve, runtime=FaultyRuntime())
    main()
