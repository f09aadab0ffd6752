"""How a kernel is divided among threads. The parts depend on sizes and the thread count alone, never on timing."""

from __future__ import annotations

import atexit
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autostrategy.kernels.jit.pool import ENTRY, Pool

# A part that touches fewer elements is over before another thread has fetched them.
_GRAIN = 1 << 15
LINE = 16  # floats in a cache line

_count = 1
_pool = Pool(0)
_local = threading.local()


def set_threads(count: int) -> None:
    """Let each kernel use up to `count` threads, the caller's included. Call it while no kernel runs."""
    if count < 1:
        raise ValueError(f"kernels need at least 1 thread, not {count}")
    _pool.close()
    _start(count)


def _start(count: int) -> None:
    global _count, _pool
    _count, _pool = count, Pool(count - 1)


def get_threads() -> int:
    return _count


class Split(NamedTuple):
    """`range(size)` in nearly equal parts, which start at multiples of `multiple`."""

    parts: int
    size: int
    multiple: int = 1

    def start(self, index: int) -> int:
        return self.size if index == self.parts else self.size * index // self.parts // self.multiple * self.multiple


def split(size: int, work: int, multiple: int = 1) -> Split:
    """`work` is the whole job's cost in elements touched."""
    return Split(max(min(_count, size // multiple, work // _GRAIN), 1), size, multiple)


def share(job: bytes, parts: int) -> int:
    return _pool.share(job, parts)


def by_rows(kernel: Callable[..., None], arrays: Sequence[np.ndarray], *shared: Any) -> None:
    """Run `kernel(*arrays, *shared)` on slices of the arrays' first axis."""
    rows = split(len(arrays[0]), arrays[0].size + arrays[-1].size, LINE if arrays[0].ndim == 1 else 1)
    kernel(*arrays, *shared, sliced=len(arrays), rows=rows)


def spread(task: Callable[[int, int], None], parts: Split) -> None:
    """Run `task(start, stop)` for each part. It is for Python around a library's call, as a kernel divides itself."""
    errors: list[BaseException] = []

    def run(job: int, index: int) -> int:
        try:
            task(parts.start(index), parts.start(index + 1))
        except BaseException as error:
            errors.append(error)
        return 0

    if parts.parts == 1:
        return task(0, parts.size)
    entry = ENTRY(run)
    share(struct.pack("Pq", ctypes.cast(entry, ctypes.c_void_p).value, parts.parts), parts.parts)
    if errors:
        raise errors.pop()


def scratch(size: int) -> int:
    """The address of `size` floats that belong to the calling thread and start on a cache line."""
    if getattr(_local, "size", -1) < size:
        _local.size, _local.floats = size, np.empty(size + 2 * LINE, np.float32)
        _local.address = _local.floats.ctypes.data // (4 * LINE) * (4 * LINE) + 4 * LINE
    return _local.address


atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):  # a forked child inherits the pool but not its threads
    os.register_at_fork(after_in_child=lambda: _start(_count))
