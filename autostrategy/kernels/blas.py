"""Matrix products: our own blocked loops on AMD and wherever MKL is absent, MKL's elsewhere."""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import binding

from autostrategy.kernels import mkl
from autostrategy.kernels.jit.declare import In1, Out1, Strided2, helper, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, at, load, pointer, prefetch, store
from autostrategy.kernels.threads import scratch, spread
from autostrategy.kernels.tiles import multiply, pack, pack_transposed, padded
from autostrategy.kernels.views import shaped, strided, writable

# Floats in a packed block of the right operand: 256 KiB, which stays in the second-level cache.
_BLOCK = 1 << 16
# Rows of a transposed left operand copied at once: a multiple of the tile's 6, and an odd number of cache
# lines, so that its columns do not compete for the same cache sets.
_STRIP = 240
# A product with at most this many rows spends more time fetching its right operand than multiplying.
_FEW_ROWS = 64
_WORK = 3 * _BLOCK

_NO_BIAS = np.empty(0, np.float32)


def available() -> bool:
    """Whether Paddle's MKL is here. `gemm` works without it."""
    return mkl.library() is not None


@functools.cache
def uses_mkl() -> bool:
    # On AMD our loops match MKL's best on large products, and beat it on skinny ones.
    return not binding.get_host_cpu_name().startswith("znver") and available()


def gemm(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    trans_a: bool = False,
    trans_b: bool = False,
    beta: float = 0.0,
    bias: np.ndarray | None = None,
) -> None:
    """out = a @ b + beta * out + bias, with `a` or `b` transposed first if asked.

    The arrays are 2-D with contiguous rows, and `out` overlaps neither operand. With beta 0, it is not read.
    """
    rows, columns = out.shape
    depth = a.shape[0 if trans_a else 1]
    writable(out)
    c = strided(out, rows, columns)
    left, right = _operand(a, rows, depth, trans_a), _operand(b, depth, columns, trans_b)
    row = _NO_BIAS if bias is None else shaped(bias, columns)
    by_mkl = uses_mkl()
    if out.size == 0:
        return
    if depth == 0 or (by_mkl and bias is not None):
        start = 0 if bias is None else row
        out[...] = start + beta * out if beta else start
        if depth == 0:
            return
        beta = 1.0
    own = _turned if trans_b and rows <= _FEW_ROWS and columns >= 8 * rows else _straight

    def part(i: int, j: int, height: int, width: int) -> None:
        corners = _from(c, i, j), _from(left, i, 0), _from(right, 0, j)
        if by_mkl:
            mkl.sgemm(*corners, height, width, depth, beta)
        else:
            own(*corners, row[j : j + width], scratch(_WORK), height, width, depth, beta)

    work = rows * columns * depth // 32
    if rows > columns:
        spread(lambda start, stop: part(start, 0, stop - start, columns), rows, work, LANES)
    else:
        spread(lambda start, stop: part(0, start, rows, stop - start), columns, work, LANES)


def _operand(array: np.ndarray, rows: int, columns: int, transposed: bool) -> Strided2:
    if transposed:
        address, stride, one = _operand(array, columns, rows, False)
        return address, one, stride
    matrix = strided(array, rows, columns)
    if matrix[1] < columns and rows > 1 and array.size:
        raise ValueError(f"expected a matrix whose rows follow one another, got strides {array.strides}")
    return matrix


def _from(matrix: Strided2, i: int, j: int) -> Strided2:
    address, row_stride, column_stride = matrix
    return address + 4 * (i * row_stride + j * column_stride), row_stride, column_stride


@helper
def _copy_strip(strip: Pointer, a: Pointer, stride: int, depth: int, height: int) -> None:
    for k in range(depth):
        for i in range(0, height, LANES):
            prefetch(a, (k + 8) * stride + i)
            store(at(strip, k * _STRIP), i, height, load(at(a, k * stride), i, height))


@helper
def _blocked(
    c: Pointer,
    c_row: int,
    a: Strided2,
    b: Strided2,
    bias: In1,
    work: Out1,
    rows: int,
    columns: int,
    depth: int,
    beta: float,
) -> None:
    # Whichever operand is walked across its rows does best in shallow blocks.
    block_depth = 128 if a[2] != 1 or rows <= _FEW_ROWS else 1024 if columns <= _FEW_ROWS else 256
    block_width = _BLOCK // padded(min(block_depth, depth)) // LANES * LANES
    block_height = rows if a[2] == 1 else _STRIP
    panels, strip = at(work, 0), at(work, _BLOCK)
    for j in range(0, columns, block_width):
        width = min(block_width, columns - j)
        for k in range(0, depth, block_depth):
            deep = min(block_depth, depth - k)
            block = at(pointer(b[0]), k * b[1] + j * b[2])
            if b[2] == 1:
                pack(panels, block, b[1], deep, width)
            else:
                pack_transposed(panels, block, b[2], deep, width)
            keep, biased = (beta, len(bias) > 0) if k == 0 else (np.float32(1), False)
            for i in range(0, rows, block_height):
                height = min(block_height, rows - i)
                left = (at(pointer(a[0]), i * a[1] + k * a[2]), a[1], a[2])
                if a[2] != 1:
                    _copy_strip(strip, left[0], a[2], deep, height)
                    left = (strip, 1, _STRIP)
                corner = (at(c, i * c_row + j), c_row)
                multiply(corner, left, (panels, deep), (height, width, deep), keep, at(bias, j), biased)


@kernel
def _straight(
    c: Strided2,
    a: Strided2,
    b: Strided2,
    bias: In1,
    work: Out1,
    rows: int,
    columns: int,
    depth: int,
    beta: float,
) -> None:
    _blocked(pointer(c[0]), c[1], a, b, bias, work, rows, columns, depth, beta)


@kernel
def _turned(
    c: Strided2,
    a: Strided2,
    b: Strided2,
    bias: In1,
    work: Out1,
    rows: int,
    columns: int,
    depth: int,
    beta: float,
) -> None:
    """Few rows times a transposed matrix, as the transpose of b.T @ a.T: the large operand is not packed."""
    turned, chunk = at(work, 2 * _BLOCK), _BLOCK // rows
    for first in range(0, columns, chunk):
        width = min(chunk, columns - first)
        left, right = (b[0] + 4 * first * b[2], b[2], b[1]), (a[0], a[2], a[1])
        _blocked(turned, rows, left, right, bias[:0], work, width, rows, depth, np.float32(0))
        for i in range(rows):
            target = at(pointer(c[0]), i * c[1] + first)
            for j in range(width):
                total = turned[j * rows + i] + bias[first + j] if len(bias) else turned[j * rows + i]
                target[j] = total + beta * target[j] if beta else total
