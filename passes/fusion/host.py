"""Settings of the process that make every kernel faster. They are ops, so a dry run shows them and sets nothing."""

import ctypes
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar

from autostrategy import kernels, limits
from autostrategy.backend import host as backend_host
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Primitive
from autostrategy.utils import host
from autostrategy.utils.host import THREADS

from .base import Fusion
from .kernel import LARGEST_KEPT

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def thread_count(quota: Path = host.CPU_QUOTA) -> int:
    """This rank's share of the cores that the process may use."""
    if asked := os.environ.get(THREADS):
        if not asked.isdecimal() or float(asked) < 1:
            raise StrategyError(f"{THREADS} is {asked!r}; set it to a number of threads, 1 or more, or unset it")
        limits.THREADS.check(float(asked), THREADS, "lower it, or unset it")
        return int(asked)
    return max(host.cores(quota) // int(os.environ.get("PADDLE_LOCAL_SIZE") or 1), 1)


@cache
def _use_cores() -> int:
    kernels.threads.set_threads(count := thread_count())
    return count


@cache
def _keep_memory() -> None:
    """Left alone, glibc hands large blocks back to the system, and every update faults their pages in again."""
    if any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class _Setting(Fusion):
    phase = "fuse"
    setting: ClassVar[Primitive]

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        if context.device != "cpu":
            return graph
        rewriter = context.rewriter(graph)
        for chunk in range(graph.schedule.chunks):
            rewriter.at(stage=chunk)
            rewriter.emit(self.setting)
        rewriter.ops += graph.ops
        return rewriter.finish()


@register_pass("use_all_cores")
class UseAllCores(_Setting):
    setting = Primitive("use_all_cores", lambda ctx, op: backend_host.use_threads(_use_cores()), effect=True)


@register_pass("reuse_memory")
class ReuseMemory(_Setting):
    setting = Primitive("reuse_memory", lambda ctx, op: _keep_memory(), effect=True, keeps_memory=True)
