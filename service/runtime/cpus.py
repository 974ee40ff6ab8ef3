"""How many CPUs this process may really use. onnxruntime's own count ignores affinity and quotas."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from service.runtime.cgroups import cgroup_folders, read_system_file


def usable_cpus(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: a thread more than the quota gets the whole run throttled.
    return max(1, min([allowed, *(math.floor(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_version_1 in cgroup_folders(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        numbers = " ".join(read_system_file(folder / file) for file in files).split()
        if len(numbers) == 2 and numbers[0].isdigit():
            yield int(numbers[0]) / int(numbers[1])
