"""Matrix products, with sums in float32 whatever the types of their arrays.

oneDNN multiplies bfloat16 where the processor can, and MKL float32 on other processors than AMD's. The rest goes to our
own blocked loops, which widen their operands as they pack them. `benchmarks/products.py` compares them all.
"""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import binding

from autostrategy.kernels import mkl, onednn
from autostrategy.kernels.blocked import BLOCK, FEW_ROWS, WORK, blocked
from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In1, Part, Sizes, Strided2, Work, inline, kernel
from autostrategy.kernels.jit.vector import LANES, at, element
from autostrategy.kernels.threads import split, spread
from autostrategy.kernels.views import FLOAT32, is_bfloat16, shaped, strided, writable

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
    return all(map(is_bfloat16, dtypes)) and onednn.has_bfloat16()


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
    by_onednn = is_native(a.dtype, b.dtype) and onednn.takes(out.dtype) and min(rows, columns, depth) >= _LEAST_NATIVE
    if out.size == 0:
        return
    if depth == 0 or (by_mkl and bias is not None):
        start = 0 if bias is None else row
        out[...] = start + beta * out.astype(FLOAT32, copy=False) if beta else start
        if depth == 0:
            return
        beta = 1.0
    own = _turned if trans_b and rows <= FEW_ROWS and columns >= 8 * rows else _straight

    by_rows, work = rows > columns, rows * columns * depth // 32
    parts = split(max(rows, columns), work, LANES)
    if not (by_mkl or by_onednn):
        return own(c, left, right, row, WORK, (rows, columns, depth), beta, by_rows, parts)

    def task(start: int, stop: int) -> None:
        i, j, height, width = (start, 0, stop - start, columns) if by_rows else (0, start, rows, stop - start)
        corners, added = (_from(c, i, j), _from(left, i, 0), _from(right, 0, j)), row[j : j + width]
        if by_mkl:
            mkl.sgemm(*corners, height, width, depth, beta)
        elif not onednn.matmul(*corners, added, height, width, depth, beta):
            own(*corners, added, WORK, (height, width, depth), beta, True, split(height, 0))

    spread(task, parts)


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


@inline
def _own(
    c: Strided2, a: Strided2, b: Strided2, sizes: Sizes, by_rows: bool, part: Part
) -> tuple[Strided2, Strided2, Strided2, int, int, int]:
    """A thread's part of the three matrices, its rows, and its first column and the number of them."""
    i, rows = (part[0], part[1] - part[0]) if by_rows else (0, sizes[0])
    j, columns = (0, sizes[1]) if by_rows else (part[0], part[1] - part[0])
    left, right = (at(a[0], i * a[1]), a[1], a[2]), (at(b[0], j * b[2]), b[1], b[2])
    return (at(c[0], i * c[1] + j), c[1], c[2]), left, right, rows, j, columns


@kernel
def _straight(
    c: Strided2, a: Strided2, b: Strided2, bias: In1, work: Work, sizes: Sizes, beta: float, by_rows: bool, part: Part
) -> None:
    c, a, b, rows, j, columns = _own(c, a, b, sizes, by_rows, part)
    blocked(c[0], c[1], a, b, (at(bias, j), len(bias) > 0), work, rows, columns, sizes[2], beta)


@kernel
def _turned(
    c: Strided2, a: Strided2, b: Strided2, bias: In1, work: Work, sizes: Sizes, beta: float, by_rows: bool, part: Part
) -> None:
    """Few rows times a transposed matrix, as the transpose of b.T @ a.T: the large operand is not packed."""
    c, a, b, rows, start, columns = _own(c, a, b, sizes, by_rows, part)
    turned, chunk = at(work, 2 * BLOCK), BLOCK // rows
    for first in range(0, columns, chunk):
        width = min(chunk, columns - first)
        left, right = (at(b[0], first * b[2]), b[2], b[1]), (a[0], a[2], a[1])
        blocked(turned, rows, left, right, (work, np.bool_(False)), work, width, rows, sizes[2], np.float32(0))
        for i in range(rows):
            target = at(c[0], i * c[1] + first)
            for j in range(width):
                total = turned[j * rows + i] + bias[start + first + j] if len(bias) else turned[j * rows + i]
                target[j] = total + beta * element(target, j) if beta else total
