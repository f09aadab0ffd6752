"""The core of a matrix product: tiles of 6 x 16 results that stay in registers, or 6 x 32 with AVX-512.

The left operand is read where it lies, at any strides. The right one is first packed into panels: 16 columns
each, row after row, padded with zeros.
"""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.jit import machine_code
from autostrategy.kernels.jit.declare import helper, inline
from autostrategy.kernels.jit.vector import (
    LANES,
    Pointer,
    Vector,
    at,
    element,
    load,
    prefetch,
    splat,
    store,
    transpose8,
)

# Where one register holds a whole vector, six sums are too few to keep both multipliers busy.
_PAIRS_PANELS = machine_code.has_feature("avx512f")


@inline
def padded(columns: int) -> int:
    return (columns + LANES - 1) // LANES * LANES


@helper
def pack(panels: Pointer, b: Pointer, stride: int, depth: int, columns: int) -> None:
    """Pack the [depth, columns] matrix whose rows lie `stride` apart."""
    # Eight rows at a time: few enough for the prefetcher to follow, and enough to write whole runs.
    for first in range(0, depth, 8):
        for j in range(0, columns, LANES):
            for k in range(first, min(first + 8, depth)):
                prefetch(b, (k + 8) * stride + j)
                store(at(panels, j * depth + k * LANES), 0, LANES, load(at(b, k * stride), j, columns))


@helper
def pack_transposed(panels: Pointer, b: Pointer, stride: int, depth: int, columns: int) -> None:
    """Pack the [depth, columns] matrix whose columns lie `stride` apart."""
    for j in range(0, padded(columns), 8):
        half = at(panels, j // LANES * LANES * depth + j % LANES)
        whole = depth // 8 * 8 if j + 8 <= columns else 0
        for k in range(0, whole, 8):
            transpose8(at(half, k * LANES), LANES, at(b, j * stride + k), stride)
        for k in range(whole, depth):
            for lane in range(8):
                half[k * LANES + lane] = element(b, (j + lane) * stride + k) if j + lane < columns else 0


@helper
def unpack_transposed(b: Pointer, stride: int, panel: Pointer, depth: int, columns: int) -> None:
    """The inverse of `pack_transposed`, for one panel."""
    for j in range(0, columns, 8):
        whole = depth // 8 * 8 if j + 8 <= columns else 0
        for k in range(0, whole, 8):
            transpose8(at(b, j * stride + k), stride, at(panel, k * LANES + j), LANES)
        for k in range(whole, depth):
            for lane in range(j, min(j + 8, columns)):
                b[lane * stride + k] = panel[k * LANES + lane]


@inline
def _finish(c: Pointer, columns: int, total: Vector, beta: float) -> None:
    store(c, 0, columns, total + beta * load(c, 0, columns) if beta else total)


@inline
def _tile(
    c: Pointer,
    c_row: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    panel: Pointer,
    rows: int,
    columns: int,
    depth: int,
    start: Vector,
    beta: float,
) -> None:
    """`rows` is a constant at each call, so the tests on it are compiled away."""
    c0 = c1 = c2 = c3 = c4 = c5 = start
    for row in range(rows):
        prefetch(c, row * c_row + LANES - 1)
    for k in range(depth):
        b, column = load(at(panel, k * LANES), 0, LANES), at(a, k * a_step)
        prefetch(panel, (k + 12) * LANES)
        c0 += b * column[0]
        if rows >= 4:
            c1 += b * column[a_row]
            c2 += b * column[2 * a_row]
            c3 += b * column[3 * a_row]
        if rows == 6:
            c4 += b * column[4 * a_row]
            c5 += b * column[5 * a_row]
    _finish(c, columns, c0, beta)
    if rows >= 4:
        _finish(at(c, c_row), columns, c1, beta)
        _finish(at(c, 2 * c_row), columns, c2, beta)
        _finish(at(c, 3 * c_row), columns, c3, beta)
    if rows == 6:
        _finish(at(c, 4 * c_row), columns, c4, beta)
        _finish(at(c, 5 * c_row), columns, c5, beta)


@inline
def _finish_pair(c: Pointer, columns: int, left: Vector, right: Vector, beta: float) -> None:
    _finish(c, LANES, left, beta)
    _finish(at(c, LANES), columns - LANES, right, beta)


@inline
def _wide_tile(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int, int],
    panels: tuple[Pointer, Pointer],
    columns: int,
    depth: int,
    starts: tuple[Vector, Vector],
    beta: float,
) -> None:
    """Six rows of two panels, of which the first is whole."""
    (c, c_row), (a, a_row, a_step) = out, left
    c0 = c1 = c2 = c3 = c4 = c5 = starts[0]
    d0 = d1 = d2 = d3 = d4 = d5 = starts[1]
    for row in range(6):
        prefetch(c, row * c_row + LANES - 1)
        prefetch(c, row * c_row + 2 * LANES - 1)
    for k in range(depth):
        b, e = load(at(panels[0], k * LANES), 0, LANES), load(at(panels[1], k * LANES), 0, LANES)
        column = at(a, k * a_step)
        c0, d0 = c0 + b * column[0], d0 + e * column[0]
        c1, d1 = c1 + b * column[a_row], d1 + e * column[a_row]
        c2, d2 = c2 + b * column[2 * a_row], d2 + e * column[2 * a_row]
        c3, d3 = c3 + b * column[3 * a_row], d3 + e * column[3 * a_row]
        c4, d4 = c4 + b * column[4 * a_row], d4 + e * column[4 * a_row]
        c5, d5 = c5 + b * column[5 * a_row], d5 + e * column[5 * a_row]
    _finish_pair(c, columns, c0, d0, beta)
    _finish_pair(at(c, c_row), columns, c1, d1, beta)
    _finish_pair(at(c, 2 * c_row), columns, c2, d2, beta)
    _finish_pair(at(c, 3 * c_row), columns, c3, d3, beta)
    _finish_pair(at(c, 4 * c_row), columns, c4, d4, beta)
    _finish_pair(at(c, 5 * c_row), columns, c5, d5, beta)


@helper
def multiply(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int, int],
    right: tuple[Pointer, int],
    sizes: tuple[int, int, int],
    beta: float,
    bias: Pointer,
    biased: bool,
) -> None:
    """out = left @ right + beta * out, plus the row `bias` if `biased`. With beta 0, `out` is not read.

    `out` comes with its row stride, `left` with both strides, and `right` with the depth to which it was
    packed, which may exceed the one in `sizes`: rows, columns, depth.
    """
    (c, c_row), (a, a_row, a_step), (panels, packed_depth) = out, left, right
    rows, columns, depth = sizes
    i = 0
    while i < rows:
        rest = rows - i
        # Four rows still fill the pipeline and one does not, so 8 goes as 4 + 4.
        height = 6 if rest >= 6 and rest != 8 else 4 if rest >= 4 else 1
        strip = at(a, i * a_row)
        for j in range(0, columns, LANES):
            corner, panel = at(c, i * c_row + j), at(panels, j * packed_depth)
            start = load(bias, j, columns) if biased else splat(0)
            if a_step == 1 and j < depth:
                # Each tile fetches a slice of the next strip, which would otherwise start cold.
                for row in range(height, height + 6):
                    prefetch(strip, row * a_row + j)
            if _PAIRS_PANELS and height == 6 and (j % (2 * LANES) or j + LANES < columns):
                if j % (2 * LANES) == 0:
                    pair, other = (
                        (panel, at(panel, LANES * packed_depth)),
                        load(bias, j + LANES, columns) if biased else start,
                    )
                    _wide_tile((corner, c_row), (strip, a_row, a_step), pair, columns - j, depth, (start, other), beta)
            elif height == 6:
                _tile(corner, c_row, strip, a_row, a_step, panel, 6, columns - j, depth, start, beta)
            elif height == 4:
                _tile(corner, c_row, strip, a_row, a_step, panel, 4, columns - j, depth, start, beta)
            else:
                _tile(corner, c_row, strip, a_row, a_step, panel, 1, columns - j, depth, start, beta)
        i += height


@inline
def product(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int, int],
    right: tuple[Pointer, int],
    sizes: tuple[int, int, int],
    beta: float,
) -> None:
    """`multiply` without a bias."""
    multiply(out, left, right, sizes, np.float32(beta), out[0], np.bool_(False))
