"""How much memory this process may use and does use, and handing freed memory back."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_C_LIBRARY = ctypes.CDLL(None)


def usable_memory(root: Path = Path("/")) -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits(root)])


def resident_bytes() -> int:
    """0 where the system does not say."""
    fields = _read(Path("/proc/self/statm")).split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between used ones, which is most of what a session leaves."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.malloc_trim(0)


def _limits(root: Path) -> Iterator[int]:
    """The limit of each cgroup that holds this process, in either cgroup version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            limit = _read(folder / ("memory.limit_in_bytes" if controllers else "memory.max")).strip()
            if limit.isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
