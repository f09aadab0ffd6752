"""Elementwise reductions of raw memory, for every dtype that a tensor can have."""

from __future__ import annotations

import numpy as np

from autostrategy.backend import process_groups

_HALVES_AT_ONCE = 1 << 16
_OPS = {"sum": np.add, "max": np.maximum}


def elements(memory: np.ndarray, dtype: str) -> np.ndarray:
    """Bytes as elements. NumPy has no bfloat16, so its bits stand in for it."""
    return memory.view(np.uint16 if dtype == "bfloat16" else dtype)


def reduce_into(target: np.ndarray, parts: list[np.ndarray], dtype: str, op: str) -> None:
    """Reduce two or more `parts` in order; either of the first two may be `target`. Halves are combined in float32."""
    combine = _OPS[op]
    # Overflow is how loss scaling finds its limit, and no reason for a warning.
    with np.errstate(all="ignore"):
        if dtype not in ("float16", "bfloat16"):
            combine(parts[0], parts[1], out=target)
            for part in parts[2:]:
                combine(target, part, out=target)
            return
        # In blocks, so that the float32 copies stay in the cache.
        for start in range(0, target.size, _HALVES_AT_ONCE):
            block = slice(start, start + _HALVES_AT_ONCE)
            total = _cast(parts[0][block], "float32")
            for part in parts[1:]:
                combine(total, _cast(part[block], "float32"), out=total)
            target[block] = _cast(total, dtype)


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Paddle reads uint16 as bfloat16, and converts float16 several times as fast as NumPy."""
    return elements(process_groups.as_bytes(process_groups.as_tensor(values).cast(dtype)), dtype)
