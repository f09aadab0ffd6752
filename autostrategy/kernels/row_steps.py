"""Steps over one row, such as those of a softmax, that several kernels share."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.elementary import exp
from autostrategy.kernels.jit.declare import inline
from autostrategy.kernels.jit.vector import (
    LANES,
    Pointer,
    if_less,
    is_narrow,
    lane_max,
    lane_sum,
    load,
    load_or,
    splat,
    store,
)


@inline
def copy_row(out: Pointer, row: Pointer, n: int) -> None:
    for j in range(0, n, LANES):
        store(out, j, n, load(row, j, n))


@inline
def largest(row: Pointer, n: int) -> float:
    """NaN is passed over here, and reaches the result through the exponential."""
    top = splat(-np.inf)
    for j in range(0, n, LANES):
        value = load_or(row, j, n, -np.inf)
        top = if_less(top, value, value, top)
    return lane_max(top)


@inline
def exponentiate(out: Pointer, row: Pointer, n: int, shift: float) -> float:
    """Write exp(row - shift) and return its sum."""
    total = splat(0)
    for j in range(0, n, LANES):
        value = exp(load_or(row, j, n, -np.inf) - shift)
        store(out, j, n, value)
        total += value
    return lane_sum(total)


@inline
def rescale(out: Pointer, row: Pointer, n: int, factor: float) -> None:
    for j in range(0, n, LANES):
        store(out, j, n, load(row, j, n) * factor)


@inline
def normalize(out: Pointer, row: Pointer, n: int, shift: float) -> float:
    """Write the row's softmax, given a `shift` near its maximum, and return the sum of exp(row - shift)."""
    total = exponentiate(out, row, n, shift)
    if is_narrow(out):  # afresh, so that it is rounded once; `out` is then not `row`
        for j in range(0, n, LANES):
            store(out, j, n, exp(load_or(row, j, n, -np.inf) - shift) * (np.float32(1) / total))
    else:
        rescale(out, out, n, np.float32(1) / total)
    return total


@inline
def row_sum(row: Pointer, n: int) -> float:
    sums = splat(0)
    for j in range(0, n, LANES):
        sums += load(row, j, n)
    return lane_sum(sums)


@inline
def mean_square(row: Pointer, n: int, centre: float) -> float:
    sums = splat(0)
    for j in range(0, n, LANES):
        offset = load_or(row, j, n, centre) - centre
        sums += offset * offset
    return lane_sum(sums) / np.float32(n)


@inline
def dot(a: Pointer, b: Pointer, n: int) -> float:
    total = splat(0)
    for j in range(0, n, LANES):
        total += load(a, j, n) * load(b, j, n)
    return lane_sum(total)


@inline
def pull_back(dx: Pointer, y: Pointer, dy: Pointer, n: int) -> None:
    """The gradient of y = softmax(x)."""
    mean = dot(y, dy, n)
    for j in range(0, n, LANES):
        store(dx, j, n, (load(dy, j, n) - mean) * load(y, j, n))
