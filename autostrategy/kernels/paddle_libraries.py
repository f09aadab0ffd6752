"""The shared libraries that Paddle ships on x86 Linux, loaded without importing Paddle."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from pathlib import Path

OPENMP = "libiomp5.so"


@functools.cache
def load(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent / "libs"
    try:
        ctypes.CDLL(str(folder / OPENMP))  # the others need it, and may not find it
        return ctypes.CDLL(str(folder / name))
    except OSError:
        return None
