"""Arithmetic on arrays that broadcast, sums over any axes, and copies between any layouts.

A kernel gets its loops as a table. Each axis has a row: its length, and the strides of the result and two operands.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from autostrategy.kernels.jit.declare import Offsets, Part, Start, Work, inline, kernel
from autostrategy.kernels.jit.vector import (
    LANES,
    Pointer,
    Vector,
    at,
    element,
    lane_sum,
    load,
    splat,
    store,
    transpose8,
)
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import address, is_float, writable
from autostrategy.kernels.windows import fill

_OPERATIONS = ("", "add", "subtract", "multiply", "divide")
_FIRST, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = range(len(_OPERATIONS))
_ONE = np.ones((), np.float32)
_RUN, _BAND = 512, 64  # the elements and the rows that are summed in one go, so that long sums stay exact

Axis = tuple[int, ...]
Strides = tuple[tuple[int, ...], tuple[int, ...], int]  # an array's shape, strides and itemsize


def combine(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray | None = None,
    operation: str = "",
    factor: float = 1.0,
    shift: float = 0.0,
) -> None:
    """out = operation(a, b) * factor + shift, or without an operation a * factor + shift."""
    arrays = out, a, _ONE if b is None else b
    table = _elementwise(*map(_strides, arrays))
    _combine(
        *_starts(*arrays), table, _OPERATIONS.index(operation), factor, shift, split(out.size, 2 * out.size, LANES)
    )


def reduce(out: np.ndarray, a: np.ndarray, b: np.ndarray | None = None, factor: float = 1.0, beta: float = 0.0) -> None:
    """out = beta * out + factor * the sum of a * b over the axes along which `out` broadcasts to `a`."""
    arrays = out, a, _ONE if b is None else b
    table, kept = _reduction(*map(_strides, arrays))
    parts = split(out.size, a.size, LANES if table[-3] else 1)
    _reduce(*_starts(*arrays), table, kept, a.size // out.size, factor, beta, 2 * _RUN, parts)


def copy(out: np.ndarray, x: np.ndarray) -> None:
    """`x` may be any transpose of a contiguous array."""
    table, is_turned = _copying(_strides(out), _strides(x))
    if is_turned:
        _transpose(*_starts(out, x), table, split(out.size // table[-4], 2 * out.size, 8))
    else:
        combine(out, x)


def _strides(array: np.ndarray) -> Strides:
    return array.shape, array.strides, array.itemsize


def _starts(*arrays: np.ndarray) -> list[Start]:
    writable(arrays[0])
    if any(not is_float(array.dtype) or not array.size for array in arrays):
        raise ValueError(f"expected arrays of floats, got {', '.join(f'{a.dtype}{list(a.shape)}' for a in arrays)}")
    return [(address(array), array.dtype) for array in arrays]


def _axes(shape: tuple[int, ...], *arrays: Strides) -> list[Axis]:
    """As few as can be, and at least one."""
    if np.broadcast_shapes(shape, *(own for own, _, _ in arrays)) != shape:
        raise ValueError(f"expected arrays that broadcast to {shape}, got {[own for own, _, _ in arrays]}")
    columns = [
        [0] * (len(shape) - len(own)) + [stride // itemsize * (size > 1) for size, stride in zip(own, strides)]
        for own, strides, itemsize in arrays
    ]
    axes: list[Axis] = []
    for size, *strides in (axis for axis in zip(shape, *columns) if axis[0] > 1):
        if axes and list(axes[-1][1:]) == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, *strides))
    return axes or [(1, *[1] * len(arrays))]


def _table(axes: Sequence[Axis]) -> np.ndarray:
    """If an array has gaps along the last axis, each of its elements is a row."""
    rows = [*axes, (1, 1, 1, 1)] if any(stride not in (0, 1) for stride in axes[-1][1:]) else axes
    return np.array(rows, np.int64).ravel()


@functools.lru_cache(1024)
def _elementwise(*arrays: Strides) -> np.ndarray:
    return _table(_axes(arrays[0][0], *arrays))


@functools.lru_cache(1024)
def _reduction(*arrays: Strides) -> tuple[np.ndarray, int]:
    """The axes that are kept come first, but for the last. With their number."""
    *outer, last = _table(_axes(arrays[1][0], *arrays)).reshape(-1, 4).tolist()
    kept = [axis for axis in outer if axis[1]]
    return _table([*kept, *(axis for axis in outer if not axis[1]), last]), len(kept)


@functools.lru_cache(1024)
def _copying(out: Strides, x: Strides) -> tuple[np.ndarray, bool]:
    """The axes along which the two are contiguous come last. With whether those differ."""
    *outer, last = _axes(out[0], out, x, x)
    own = [axis for axis in outer if axis[2] == 1][:1] if last[1] == 1 else []
    return np.array([*(axis for axis in outer if axis not in own), *own, last], np.int64).ravel(), bool(own)


@inline
def _offsets(table: Offsets, first: int, stop: int, index: int) -> tuple[int, int, int]:
    """In the three arrays, of the element that has this number along the axes from `first` to `stop`."""
    out = a = b = 0
    for row in range(4 * stop - 4, 4 * first - 4, -4):
        index, own = (index // table[row], index % table[row]) if row > 4 * first else (0, index)
        out, a, b = out + own * table[row + 1], a + own * table[row + 2], b + own * table[row + 3]
    return out, a, b


@inline
def _operand(row: Pointer, step: int, j: int, stop: int) -> Vector:
    return load(row, j, stop) if step else splat(element(row, 0))


@inline
def _applied(operation: int, a: Vector, b: Vector) -> Vector:
    if operation == _FIRST:
        return a
    if operation == _MULTIPLY:
        return a * b
    if operation == _ADD:
        return a + b
    return a - b if operation == _SUBTRACT else a / b


@kernel
def _combine(
    out: Start, a: Start, b: Start, table: Offsets, operation: int, factor: float, shift: float, part: Part
) -> None:
    n, a_step, b_step = table[-4], table[-2], table[-1]
    for row in range(part[0] // n, (part[1] + n - 1) // n):
        i, j, k = _offsets(table, 0, len(table) // 4 - 1, row)
        target, left, right, stop = at(out[0], i), at(a[0], j), at(b[0], k), min(part[1] - row * n, n)
        for column in range(max(part[0] - row * n, 0), stop, LANES):
            value = _applied(operation, _operand(left, a_step, column, stop), _operand(right, b_step, column, stop))
            store(target, column, stop, value * factor + shift if shift else value * factor)


@inline
def _sum_of_rows(a: Pointer, b: Pointer, table: Offsets, kept: int, terms: int) -> float:
    n, total = table[-4], 0.0
    for row in range(terms // n):
        _, j, k = _offsets(table, kept, len(table) // 4 - 1, row)
        for first in range(0, n, _RUN):
            sums, stop = splat(0), min(first + _RUN, n)
            for column in range(first, stop, LANES):
                term = load(at(a, j), column, stop)
                sums += term * load(at(b, k), column, stop) if table[-1] else term
            total += lane_sum(sums) if table[-1] else lane_sum(sums) * element(b, k)
    return total


@inline
def _sum_of_columns(work: Pointer, a: Pointer, b: Pointer, table: Offsets, kept: int, terms: int, n: int) -> None:
    band = at(work, _RUN)
    fill(work, 2 * _RUN, 0)
    for row in range(terms):
        _, j, k = _offsets(table, kept, len(table) // 4 - 1, row)
        for column in range(0, n, LANES):
            sums = load(band, column, _RUN) + load(at(a, j), column, n) * _operand(at(b, k), table[-1], column, n)
            if row % _BAND == _BAND - 1 or row == terms - 1:
                store(work, column, _RUN, load(work, column, _RUN) + sums)
                sums = splat(0)
            store(band, column, _RUN, sums)


@kernel
def _reduce(
    out: Start,
    a: Start,
    b: Start,
    table: Offsets,
    kept: int,
    terms: int,
    factor: float,
    beta: float,
    work: Work,
    part: Part,
) -> None:
    n = table[-4] if table[-3] else 1
    for row in range(part[0] // n, (part[1] + n - 1) // n):
        (i, j, k), stop = _offsets(table, 0, kept, row), min(part[1] - row * n, n)
        for first in range(max(part[0] - row * n, 0), stop, _RUN):
            count, target = min(_RUN, stop - first), at(out[0], i + first)
            if table[-3]:
                _sum_of_columns(work, at(a[0], j + first), at(b[0], k + first * table[-1]), table, kept, terms, count)
            else:
                work[0] = _sum_of_rows(at(a[0], j), at(b[0], k), table, kept, terms)
            for column in range(0, count, LANES):
                total = load(work, column, count) * factor
                store(target, column, count, total + beta * load(target, column, count) if beta else total)


@kernel
def _transpose(out: Start, x: Start, table: Offsets, part: Part) -> None:
    """Threads take rows of the result."""
    height, out_row, width, x_row = table[-8], table[-7], table[-4], table[-2]
    for matrix in range(part[0] // height, (part[1] + height - 1) // height):
        i, j, _ = _offsets(table, 0, len(table) // 4 - 2, matrix)
        target, source, stop = at(out[0], i), at(x[0], j), min(part[1] - matrix * height, height)
        for top in range(max(part[0] - matrix * height, 0), stop, _BAND):
            for left in range(0, width, 8):
                for row in range(top, min(top + _BAND, stop), 8):
                    if row + 8 <= stop and left + 8 <= width:
                        transpose8(at(target, row * out_row + left), out_row, at(source, left * x_row + row), x_row)
                        continue
                    for own in range(row, min(row + 8, stop)):
                        for column in range(left, min(left + 8, width)):
                            target[own * out_row + column] = element(source, column * x_row + own)
