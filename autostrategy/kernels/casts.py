"""Copies between float32, float16 and bfloat16."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from autostrategy.kernels.jit.declare import In1, Out1, kernel
from autostrategy.kernels.row_steps import copy_row
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import FLOAT32, flat


def cast(out: np.ndarray, x: np.ndarray) -> None:
    by_rows(_cast, flat(out, x))


def as_type(x: np.ndarray, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """`x` itself where it has that type already."""
    if x.dtype == dtype:
        return x
    cast(out := np.empty(x.shape, dtype), x)
    return out


@contextmanager
def summing(out: np.ndarray, is_read: bool = False) -> Iterator[np.ndarray]:
    """Room for sums in float32, which are rounded once into `out`. It starts as `out` does if that `is_read`."""
    if out.dtype == FLOAT32:
        yield out
        return
    yield (sums := as_type(out) if is_read else np.empty(out.shape, FLOAT32))
    cast(out, sums)


@kernel
def _cast(out: Out1, x: In1) -> None:
    copy_row(out, x, len(x))
