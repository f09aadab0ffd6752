"""A whole matrix product on one thread: blocks that stay in the cache, around the tiles that stay in registers."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.jit.declare import Strided2, helper
from autostrategy.kernels.jit.vector import LANES, Pointer, as_wide, at, is_narrow, load, prefetch, store
from autostrategy.kernels.row_steps import copy_row
from autostrategy.kernels.tiles import multiply, pack, pack_transposed, padded

# Floats in a packed block of the right operand: 256 KiB, which stays in the second-level cache.
BLOCK = 1 << 16
# Rows of a transposed left operand copied at once: a multiple of the tile's 6, and an odd number of cache
# lines, so that its columns do not compete for the same cache sets.
_STRIP = 240
# A product with at most this many rows spends more time fetching its right operand than multiplying.
FEW_ROWS = 64
# Rows of a narrow left operand that are widened at once, and floats of a narrow result that are summed at once.
_WIDENED, _SUMS = 24, 4 * BLOCK
WORK = 3 * BLOCK + _SUMS


@helper
def _copy_strip(strip: Pointer, a: Pointer, stride: int, depth: int, height: int) -> None:
    for k in range(depth):
        for i in range(0, height, LANES):
            prefetch(a, (k + 8) * stride + i)
            store(at(strip, k * _STRIP), i, height, load(at(a, k * stride), i, height))


@helper
def copy_rows(out: Pointer, out_row: int, x: Pointer, x_row: int, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(0, columns, 2 * LANES):
            prefetch(x, (i + 4) * x_row + j)
        copy_row(at(out, i * out_row), at(x, i * x_row), columns)


@helper
def _left(a: Strided2, strip: Pointer, height: int, depth: int) -> tuple[Pointer, int, int]:
    """In float32, and in `strip` unless it can be read where it lies."""
    if a[2] != 1:
        _copy_strip(strip, a[0], a[2], depth, height)
        return strip, 1, _STRIP
    if is_narrow(a[0]):
        copy_rows(strip, padded(depth), a[0], a[1], height, depth)
        return strip, padded(depth), 1
    return as_wide(a[0]), a[1], 1


@helper
def blocked(
    c: Pointer,
    c_row: int,
    a: Strided2,
    b: Strided2,
    bias: tuple[Pointer, bool],
    work: Pointer,
    rows: int,
    columns: int,
    depth: int,
    beta: float,
) -> None:
    """c = a @ b + beta * c, plus a bias if there is one. `work` has `WORK` floats."""
    # Whichever operand is walked across its rows does best in shallow blocks.
    block_depth = 128 if a[2] != 1 or rows <= FEW_ROWS else 1024 if columns <= FEW_ROWS else 256
    block_width = BLOCK // padded(min(block_depth, depth)) // LANES * LANES
    block_height = _STRIP if a[2] != 1 else _WIDENED if is_narrow(a[0]) or is_narrow(c) else rows
    panels, strip, sums = at(work, 0), at(work, BLOCK), at(work, 3 * BLOCK)
    block_width = min(block_width, 512) if is_narrow(c) else block_width
    band = _SUMS // block_width // _STRIP * _STRIP if is_narrow(c) else rows
    for top in range(0, rows, band):
        for j in range(0, columns, block_width):
            width = min(block_width, columns - j)
            for k in range(0, depth, block_depth):
                deep = min(block_depth, depth - k)
                block = at(b[0], k * b[1] + j * b[2])
                if b[2] == 1:
                    pack(panels, block, b[1], deep, width)
                else:
                    pack_transposed(panels, block, b[2], deep, width)
                keep, biased = (beta, bias[1]) if k == 0 else (np.float32(1), False)
                for i in range(top, min(top + band, rows), block_height):
                    height, own = min(block_height, rows - i), at(c, i * c_row + j)
                    left = _left((at(a[0], i * a[1] + k * a[2]), a[1], a[2]), strip, height, deep)
                    corner = (as_wide(own), c_row)
                    if is_narrow(c):
                        corner = (at(sums, (i - top) * padded(width) if depth > deep else 0), padded(width))
                        if k == 0 and beta:
                            copy_rows(corner[0], corner[1], own, c_row, height, width)
                    multiply(corner, left, (panels, deep), (height, width, deep), keep, at(bias[0], j), biased)
                    if is_narrow(c) and k + deep == depth:
                        copy_rows(own, c_row, corner[0], corner[1], height, width)
