"""Resizing the planes of [batch, channels, height, width] images by any method that takes the two axes in turn."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autostrategy.kernels.jit.declare import In1, In2, Offsets, Out2, Work, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, at, element, load, splat, store
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import planes


class Taps(NamedTuple):
    """A sparse matrix. Place i of the result is the sum of the `weights` times the `sources` from `starts[i]` on."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    size: int  # of the axis before

    @classmethod
    def of(cls, matrix: np.ndarray) -> Taps:
        places, sources = (np.ascontiguousarray(each) for each in np.nonzero(matrix))
        starts = np.searchsorted(places, np.arange(len(matrix) + 1))
        return cls(starts, sources, matrix[places, sources].astype(np.float32), matrix.shape[1])


def resize(out: np.ndarray, x: np.ndarray, down: Taps, across: Taps) -> None:
    """With the transposes of both matrices, it is the gradient."""
    if (x.shape[2:], out.shape[2:]) != ((down.size, across.size), (len(down.starts) - 1, len(across.starts) - 1)):
        raise ValueError(f"these taps do not resize {x.shape} to {out.shape}")
    room = max(x.shape[2] * out.shape[3], out.shape[2] * x.shape[3])
    by_rows(_resize, planes(out, x), room, *down, *across)


@inline
def _down(out: Pointer, x: Pointer, width: int, starts: Offsets, sources: Offsets, weights: In1) -> None:
    for i in range(len(starts) - 1):
        for j in range(0, width, LANES):
            total = splat(0)
            for tap in range(starts[i], starts[i + 1]):
                total += weights[tap] * load(at(x, sources[tap] * width), j, width)
            store(at(out, i * width), j, width, total)


@inline
def _across(out: Pointer, x: Pointer, height: int, width: int, starts: Offsets, sources: Offsets, weights: In1) -> None:
    """Four rows at a time, which share the reading of the taps."""
    n = len(starts) - 1
    for first in range(0, height, 4):
        i, k, m = min(first + 1, height - 1), min(first + 2, height - 1), min(first + 3, height - 1)
        for j in range(n):
            a = b = c = d = np.float32(0)
            for tap in range(starts[j], starts[j + 1]):
                column, weight = at(x, sources[tap]), weights[tap]
                a, b = a + weight * element(column, first * width), b + weight * element(column, i * width)
                c, d = c + weight * element(column, k * width), d + weight * element(column, m * width)
            out[first * n + j] = a
            out[i * n + j] = b
            out[k * n + j] = c
            out[m * n + j] = d


@kernel
def _resize(
    out: Out2,
    x: In2,
    work: Work,
    rows: Offsets,
    above: Offsets,
    row_weights: In1,
    height: int,
    columns: Offsets,
    before: Offsets,
    column_weights: In1,
    width: int,
) -> None:
    """Going across is slower, so it is done on the fewer rows."""
    for plane in range(len(x)):
        result, image = at(out, plane * out.shape[1]), at(x, plane * x.shape[1])
        if height < len(rows) - 1:
            _across(work, image, height, width, columns, before, column_weights)
            _down(result, work, len(columns) - 1, rows, above, row_weights)
        else:
            _down(work, image, width, rows, above, row_weights)
            _across(result, work, len(rows) - 1, width, columns, before, column_weights)
