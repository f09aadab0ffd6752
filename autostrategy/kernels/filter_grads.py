"""How threads share the gradient of a convolution's filters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autostrategy.kernels.casts import summing
from autostrategy.kernels.jit.declare import Out1, Out2, Part, inline
from autostrategy.kernels.jit.vector import LANES, Pointer, at
from autostrategy.kernels.threads import split
from autostrategy.kernels.update import add_into
from autostrategy.kernels.views import FLOAT32, flat


def summed(
    kernel: Callable[..., None], dw: np.ndarray, beta: float, by_filters: bool, rows: int, work: int, *given: object
) -> None:
    """Threads take some filters each, and all read the whole image, or else some rows, and have sums of their own.

    The kernel gets the first thread's sums, those of the others, and its part last.
    """
    parts = split(len(dw), work, LANES) if by_filters else split(rows, work)
    others = np.empty((0 if by_filters else parts.parts - 1, dw.size), FLOAT32)
    with summing(dw, bool(beta)) as sums:
        kernel(*flat(sums), others, *given, beta, rows, by_filters, parts)
        for other in others:
            add_into(sums, other)


@inline
def own_sums(
    dw: Out1, others: Out2, beta: float, filters: int, rows: int, by_filters: bool, part: Part
) -> tuple[Pointer, Any, tuple[int, int], tuple[int, int]]:
    """Where this thread sums, what it keeps of them, its filters and its rows."""
    if by_filters:
        return at(dw, 0), beta, (part[0], part[1]), (0, rows)
    if part[2]:
        return at(others, (part[2] - 1) * len(dw)), np.float32(0), (0, filters), (part[0], part[1])
    return at(dw, 0), beta, (0, filters), (part[0], part[1])
