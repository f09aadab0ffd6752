"""How a kernel is divided among threads. The parts depend on sizes and the thread count alone, never on timing."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autostrategy.kernels.jit import pool
from autostrategy.kernels.jit.parts import LINE, Split

# A part that touches fewer elements is over before another thread has fetched them.
_GRAIN = 1 << 15


def set_threads(count: int) -> None:
    """Let each kernel use up to `count` threads, the caller's included. Call it while no kernel runs."""
    if count < 1:
        raise ValueError(f"kernels need at least 1 thread, not {count}")
    pool.current.close()
    pool.start(count)


def get_threads() -> int:
    return pool.current.threads


def split(size: int, work: int, multiple: int = 1) -> Split:
    """`work` is the whole job's cost in elements touched."""
    return Split(max(min(pool.current.threads, size // multiple, work // _GRAIN), 1), size, multiple)


def by_rows(kernel: Callable[..., None], arrays: Sequence[np.ndarray], *shared: Any) -> None:
    """Run `kernel(*arrays, *shared)` on slices of the arrays' first axis."""
    rows = split(len(arrays[0]), arrays[0].size + arrays[-1].size, LINE if arrays[0].ndim == 1 else 1)
    kernel(*arrays, *shared, sliced=len(arrays), rows=rows)


def spread(task: Callable[[int, int], None], parts: Split) -> None:
    """Run `task(start, stop)` for each part. It is for Python around a library's call, as a kernel divides itself."""
    if parts.parts == 1:
        return task(0, parts.size)
    errors: list[BaseException] = []
    ended: list[int] = []

    def run(job: int, index: int) -> int:
        try:
            task(parts.start(index), parts.start(index + 1))
            ended.append(index)
        except BaseException as error:
            errors.append(error)
        return 0

    entry = pool.ENTRY(run)
    pool.current.share(struct.pack("Pq", ctypes.cast(entry, ctypes.c_void_p).value, parts.parts), parts.parts)
    if len(ended) < parts.parts:  # ctypes swallows a Ctrl-C that arrives as it enters `run`
        raise errors.pop() if errors else KeyboardInterrupt
