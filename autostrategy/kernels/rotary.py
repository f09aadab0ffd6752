"""Rotary positions: feature i of the last axis is turned together with feature i + half.

Arrays have four axes, at any strides that leave the last one contiguous. `cos` and `sin` hold a table for each
half, which broadcasts against it.
"""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.jit.declare import Part, Strided4, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, at, load, store
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import strided, writable

Tables = tuple[np.ndarray, np.ndarray]


def rotate(out: np.ndarray, x: np.ndarray, cos: Tables, sin: Tables) -> None:
    """The halves (a, b) become (a * cos[0] - b * sin[0], b * cos[1] + a * sin[1])."""
    _run(out, x, (*cos, *sin), 1.0)


def rotate_grad(dx: np.ndarray, dy: np.ndarray, cos: Tables, sin: Tables) -> None:
    _run(dx, dy, (*cos, *sin[::-1]), -1.0)


def _run(out: np.ndarray, x: np.ndarray, tables: tuple[np.ndarray, ...], sign: float) -> None:
    writable(out)
    batch, middle, inner, width = x.shape
    half = (batch, middle, inner, width // 2)
    arrays = [strided(array, *half[:3], 2 * half[3]) for array in (out, x)]
    arrays += [strided(np.broadcast_to(table, half), *half) for table in tables]
    _rotate(*arrays, split(batch * middle, 2 * x.size), *half[1:], sign)


@inline
def _row(array: Strided4, i: int, j: int, k: int) -> Pointer:
    return at(array[0], i * array[1] + j * array[2] + k * array[3])


@kernel
def _rotate(
    out: Strided4,
    x: Strided4,
    cos0: Strided4,
    cos1: Strided4,
    sin0: Strided4,
    sin1: Strided4,
    part: Part,
    middle: int,
    inner: int,
    n: int,
    sign: float,
) -> None:
    for index in range(part[0], part[1]):
        i, j = index // middle, index % middle
        for k in range(inner):
            source, target = _row(x, i, j, k), _row(out, i, j, k)
            for f in range(0, n, LANES):
                a, b = load(source, f, n), load(at(source, n), f, n)
                c0, c1 = load(_row(cos0, i, j, k), f, n), load(_row(cos1, i, j, k), f, n)
                s0, s1 = load(_row(sin0, i, j, k), f, n), load(_row(sin1, i, j, k), f, n)
                store(target, f, n, a * c0 - b * (sign * s0))
                store(at(target, n), f, n, b * c1 + a * (sign * s1))
