"""How busy each card is right now, from NVML."""

from dataclasses import dataclass

import pynvml

from service.runtime.session import Gpu


@dataclass(frozen=True)
class Usage:
    memory_used_mb: int
    utilization: float


def read_usage(gpu: Gpu) -> Usage | None:
    """None where NVML cannot say, as on a MIG slice."""
    try:
        pynvml.nvmlInit()
        try:
            # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            used = pynvml.nvmlDeviceGetMemoryInfo(handle).used // 2**20
            return Usage(used, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
