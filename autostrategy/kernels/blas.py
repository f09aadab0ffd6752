"""Matrix products, with sums in float32 whatever the types of their arrays.

oneDNN multiplies bfloat16 where the processor can, and MKL float32 on other processors than AMD's. The rest goes to our
own blocked loops, which widen their operands as they pack them. `benchmarks/products.py` compares them all.
"""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import binding

from autostrategy.kernels import mkl, onednn
from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In1, Out1, Strided2, helper, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, as_wide, at, element, is_narrow, load, prefetch, store
from autostrategy.kernels.row_steps import copy_row
from autostrategy.kernels.threads import scratch, spread
from autostrategy.kernels.tiles import multiply, pack, pack_transposed, padded
from autostrategy.kernels.views import BFLOAT16, FLOAT32, shaped, strided, writable

# Floats in a packed block of the right operand: 256 KiB, which stays in the second-level cache.
_BLOCK = 1 << 16
# Rows of a transposed left operand copied at once: a multiple of the tile's 6, and an odd number of cache
# lines, so that its columns do not compete for the same cache sets.
_STRIP = 240
# A product with at most this many rows spends more time fetching its right operand than multiplying.
_FEW_ROWS = 64
# Rows of a narrow left operand that are widened at once, and floats of a narrow result that are summed at once.
_WIDENED, _SUMS = 24, 4 * _BLOCK
_WORK = 3 * _BLOCK + _SUMS
# oneDNN compiles each shape, which a smaller product would not repay. It also mistakes strides on an axis of length 1.
_LEAST_NATIVE = 16

_NO_BIAS = np.empty(0, np.float32)


def available() -> bool:
    """Whether Paddle's MKL is here. `gemm` works without it."""
    return mkl.library() is not None


@functools.cache
def uses_mkl() -> bool:
    # On AMD our loops match MKL's best on large products, and beat it on skinny ones.
    return not binding.get_host_cpu_name().startswith("znver") and available()


@functools.cache
def is_native(*dtypes: np.dtype) -> bool:
    """Whether the processor multiplies operands of these types without widening them."""
    return set(dtypes) == {BFLOAT16} and onednn.has_bfloat16()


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
    row = _NO_BIAS if bias is None else as_type(shaped(bias, columns))
    by_mkl = uses_mkl() and out.dtype == a.dtype == b.dtype == FLOAT32
    by_onednn = is_native(a.dtype, b.dtype) and out.dtype in (BFLOAT16, FLOAT32)
    if out.size == 0:
        return
    if depth == 0 or (by_mkl and bias is not None):
        start = 0 if bias is None else row
        out[...] = start + beta * out.astype(FLOAT32, copy=False) if beta else start
        if depth == 0:
            return
        beta = 1.0
    own = _turned if trans_b and rows <= _FEW_ROWS and columns >= 8 * rows else _straight

    def part(i: int, j: int, height: int, width: int) -> None:
        corners = _from(c, i, j), _from(left, i, 0), _from(right, 0, j)
        added, sizes = row[j : j + width], (height, width, depth)
        if by_mkl:
            mkl.sgemm(*corners, *sizes, beta)
        elif not (by_onednn and min(sizes) >= _LEAST_NATIVE and onednn.matmul(*corners, added, *sizes, beta)):
            own(*corners, added, scratch(_WORK), *sizes, beta)

    work = rows * columns * depth // 32
    if rows > columns:
        spread(lambda start, stop: part(start, 0, stop - start, columns), rows, work, LANES)
    else:
        spread(lambda start, stop: part(0, start, rows, stop - start), columns, work, LANES)


def _operand(array: np.ndarray, rows: int, columns: int, transposed: bool) -> Strided2:
    if transposed:
        address, stride, one, dtype = _operand(array, columns, rows, False)
        return address, one, stride, dtype
    matrix = strided(array, rows, columns)
    if matrix[1] < columns and rows > 1 and array.size:
        raise ValueError(f"expected a matrix whose rows follow one another, got strides {array.strides}")
    return matrix


def _from(matrix: Strided2, i: int, j: int) -> Strided2:
    address, row_stride, column_stride, dtype = matrix
    return address + dtype.itemsize * (i * row_stride + j * column_stride), row_stride, column_stride, dtype


@helper
def _copy_strip(strip: Pointer, a: Pointer, stride: int, depth: int, height: int) -> None:
    for k in range(depth):
        for i in range(0, height, LANES):
            prefetch(a, (k + 8) * stride + i)
            store(at(strip, k * _STRIP), i, height, load(at(a, k * stride), i, height))


@helper
def _copy_rows(out: Pointer, out_row: int, x: Pointer, x_row: int, rows: int, columns: int) -> None:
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
        _copy_rows(strip, padded(depth), a[0], a[1], height, depth)
        return strip, padded(depth), 1
    return as_wide(a[0]), a[1], 1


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
    block_height = _STRIP if a[2] != 1 else _WIDENED if is_narrow(a[0]) or is_narrow(c) else rows
    panels, strip, sums = at(work, 0), at(work, _BLOCK), at(work, 3 * _BLOCK)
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
                keep, biased = (beta, len(bias) > 0) if k == 0 else (np.float32(1), False)
                for i in range(top, min(top + band, rows), block_height):
                    height, own = min(block_height, rows - i), at(c, i * c_row + j)
                    left = _left((at(a[0], i * a[1] + k * a[2]), a[1], a[2]), strip, height, deep)
                    corner = (as_wide(own), c_row)
                    if is_narrow(c):
                        corner = (at(sums, (i - top) * padded(width) if depth > deep else 0), padded(width))
                        if k == 0 and beta:
                            _copy_rows(corner[0], corner[1], own, c_row, height, width)
                    multiply(corner, left, (panels, deep), (height, width, deep), keep, at(bias, j), biased)
                    if is_narrow(c) and k + deep == depth:
                        _copy_rows(own, c_row, corner[0], corner[1], height, width)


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
    _blocked(c[0], c[1], a, b, bias, work, rows, columns, depth, beta)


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
        left, right = (at(b[0], first * b[2]), b[2], b[1]), (a[0], a[2], a[1])
        _blocked(turned, rows, left, right, bias[:0], work, width, rows, depth, np.float32(0))
        for i in range(rows):
            target = at(c[0], i * c[1] + first)
            for j in range(width):
                total = turned[j * rows + i] + bias[first + j] if len(bias) else turned[j * rows + i]
                target[j] = total + beta * element(target, j) if beta else total
