"""The gradients of a bias and of an embedding."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.casts import summing
from autostrategy.kernels.jit.declare import In2, Labels, Offsets, Out1, Out2, Part, kernel
from autostrategy.kernels.jit.vector import LANES, at, load, splat, store
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import rows, shaped


def column_sum(out: np.ndarray, g: np.ndarray, beta: float = 0.0) -> None:
    """out = beta * out + the sum of `g` over all axes but its last. With beta 0, `out` is not read."""
    (g,) = rows(g)
    with summing(shaped(out, g.shape[1]), bool(beta)) as sums:
        _column_sum(sums, g, beta, split(len(sums), g.size, LANES))


def add_rows(table: np.ndarray, ids: np.ndarray, g: np.ndarray, skipped: int = -1) -> None:
    """table[id] += the row of `g`, for each of `ids` but `skipped`."""
    ids, (count, width) = ids.astype(np.int64, copy=False).ravel(), table.shape
    if (((ids < 0) | (ids >= count)) & (ids != skipped)).any():
        raise ValueError(f"embedding: ids must lie in 0..{count - 1}")
    _add_rows(shaped(table, count, width), ids, np.argsort(ids, kind="stable"), shaped(g, len(ids), width), skipped)


@kernel
def _add_rows(table: Out2, ids: Labels, order: Offsets, g: In2, skipped: int) -> None:
    """The rows of one id are summed before they meet the table, which may be narrow."""
    (count, n), first = g.shape, 0
    for stop in range(1, count + 1):
        own = ids[order[first]]
        if stop < count and ids[order[stop]] == own:
            continue
        for j in range(0, n if own != skipped else 0, LANES):
            total = load(at(table, own * n), j, n)
            for i in range(first, stop):
                total += load(at(g, order[i] * n), j, n)
            store(at(table, own * n), j, n, total)
        first = stop


@kernel
def _column_sum(out: Out1, g: In2, beta: float, part: Part) -> None:
    (count, width), (start, stop, _) = g.shape, part
    for j in range(start, stop, LANES):
        store(out, j, stop, beta * load(out, j, stop) if beta else splat(0))
    for first in range(0, count, 8):
        for j in range(start, stop, LANES):
            total = splat(0)
            for i in range(first, min(first + 8, count)):
                total += load(at(g, i * width), j, stop)
            store(out, j, stop, load(out, j, stop) + total)
