"""How much memory this process may use and does use, and handing freed memory back."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from service.runtime.cgroups import cgroup_folders, read_system_file

_C_LIBRARY = ctypes.CDLL(None)


def usable_memory(root: Path = Path("/")) -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits(root)])


def resident_bytes() -> int:
    """0 where the system does not say."""
    fields = read_system_file(Path("/proc/self/statm")).split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between used ones, which is most of what a session leaves."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.malloc_trim(0)


def _limits(root: Path) -> Iterator[int]:
    for folder, is_version_1 in cgroup_folders(root, "memory"):
        limit = read_system_file(folder / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).strip()
        if limit.isdigit():
            yield int(limit)
