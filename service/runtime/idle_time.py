"""How long the cores that this process may use have been idle, and a thread that runs only in that time."""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from service.runtime.cgroups import read_system_file

# The id of the idle thread's CPU clock, once that thread has started.
_clocks: list[int] = []


def idle_seconds() -> float | None:
    """The sum over the cores since the system started, or None where the system does not tell."""
    if sys.platform != "linux":
        return None
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = (line.split() for line in read_system_file(Path("/proc/stat")).splitlines() if line.startswith("cpu"))
    # The fifth is time in which a core was idle while a task waited for the disk.
    ticks = sum(int(fields[4]) + int(fields[5]) for fields in lines if fields[0] in cores)
    return ticks / os.sysconf("SC_CLK_TCK") or None


def idle_thread_seconds() -> float:
    """The CPU time that `idle_thread` has used, in which a core would otherwise have been idle."""
    return sum(map(time.clock_gettime, _clocks))


def _lower_priority() -> None:
    # Only a privileged process could raise it again, so the thread is kept for this.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            _clocks.append(time.pthread_getcpuclockid(threading.get_ident()))


idle_thread = ThreadPoolExecutor(1, "idle", _lower_priority)
