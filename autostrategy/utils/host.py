"""What this process may use of the machine."""

import os
import platform
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

THREADS = "AUTOSTRATEGY_THREADS"
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores(quota: Path = CPU_QUOTA) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no container, or "max"
        allowed, period = map(int, quota.read_text().split())
        count = min(count, allowed // period)
    return max(count, 1)


def is_switched_off(variable: str, environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get(variable, "").lower() in ("0", "false", "off", "no")


def memory(limit: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    nbytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        nbytes = min(nbytes, int(limit.read_text()))
    return nbytes


def kept_waiting() -> float:
    """Of the time in which this thread wanted a core, the share in which others had it."""
    with suppress(OSError, ValueError, ZeroDivisionError):
        running, waiting, _ = map(int, Path("/proc/thread-self/schedstat").read_text().split())
        return waiting / (running + waiting)
    return 0.0


def is_overloaded() -> bool:
    """Whether clearly more threads want a core than the host has. One that waits awake then takes another's time."""
    return _is_overloaded(int(time.monotonic()))


@lru_cache(maxsize=1)
def _is_overloaded(second: int) -> bool:
    # Both numbers are the whole host's, in a container too. The margin is for a job's own background threads.
    with suppress(OSError):
        return os.getloadavg()[0] > 1.5 * (os.cpu_count() or 1)
    return False


def processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.machine()
