"""The parts of a kernel's call, and their scratch memory."""

import threading
from typing import NamedTuple

import numpy as np

LINE = 16  # floats in a cache line

_local = threading.local()


class Split(NamedTuple):
    """`range(size)` in nearly equal parts, which start at multiples of `multiple`."""

    parts: int
    size: int
    multiple: int = 1

    def start(self, index: int) -> int:
        return self.size if index == self.parts else self.size * index // self.parts // self.multiple * self.multiple


def scratch(size: int) -> int:
    """The address of `size` floats that belong to the calling thread and start on a cache line."""
    if getattr(_local, "size", -1) < size:
        _local.size, _local.floats = size, np.empty(size + 2 * LINE, np.float32)
        _local.address = _local.floats.ctypes.data // (4 * LINE) * (4 * LINE) + 4 * LINE
    return _local.address
