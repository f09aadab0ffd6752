"""Convolutions of [batch, channels, height, width] images, as products with their unfolded patches.

Threads take samples. A product takes a band of a large image, or several small images at once. The number of groups
follows from the filters' shape. Large convolutions with 3 x 3 taps go to `winograd`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from autostrategy.kernels import winograd
from autostrategy.kernels.blas import gemm, is_native
from autostrategy.kernels.casts import summing
from autostrategy.kernels.jit.declare import Geometry, In2, Out2, Strided4, kernel
from autostrategy.kernels.jit.vector import at
from autostrategy.kernels.threads import spread
from autostrategy.kernels.update import add_into
from autostrategy.kernels.views import FLOAT32, strided, writable
from autostrategy.kernels.windows import Window, fill, gather, reach, scatter_add

_MOST_UNFOLDED = 1 << 18  # floats at once, which stay in the cache
_COLUMNS = 512  # a product with fewer would spend its time on fetching the filters


class _Unfolding:
    """The patches of `x` under filters like `w`: a row for each channel and tap, and a column for each place of `y`."""

    def __init__(self, x: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window) -> None:
        self._x, self._y, self._geometry = x, y, window.over(x, y, w.shape[2:])
        self._groups, self.depth = x.shape[1] // w.shape[1], x.shape[1] * w[0, 0].size
        self.is_pointwise = w[0, 0].size == 1 and x.shape[2:] == y.shape[2:] and window[:2] == ((1, 1), (0, 0))
        self.work = x.size + y.size + y.size * w[0].size // 32

    def parts(self, start: int, stop: int) -> Iterator[tuple[slice, slice, slice]]:
        """Indices into `y`, for these samples."""
        height, width = self._y.shape[2:]
        samples = max(_COLUMNS // (height * width), 1)
        bands = max(height * width // max(_MOST_UNFOLDED // self.depth, _COLUMNS), 1)
        rows = -(-height // bands)
        for first in range(start, stop, samples):
            for top in range(0, height, rows):
                yield slice(first, min(first + samples, stop)), slice(None), slice(top, min(top + rows, height))

    def patches(self, part: tuple[slice, slice, slice], factor: np.ndarray) -> np.ndarray:
        """In the type that multiplies fastest with `factor`."""
        if self.is_pointwise:
            return _by_channel(self._x[part])
        patches = self._room(part, factor.dtype if is_native(self._x.dtype, factor.dtype) else FLOAT32)
        _unfold(patches, *self._place(part))
        return patches

    @contextmanager
    def folding(self, part: tuple[slice, slice, slice]) -> Iterator[np.ndarray]:
        """Room for the patches of a gradient, which then go to `x`. A sample's bands must come in order."""
        if self.is_pointwise:
            with _filling(self._x[part]) as patches:
                yield patches
            return
        yield (patches := self._room(part, FLOAT32))
        if part[2].start == 0:
            self._x[part[0]] = 0
        _fold(patches, *self._place(part))

    def by_group(self, *matrices: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        return zip(*(matrix.reshape(self._groups, len(matrix) // self._groups, -1) for matrix in matrices))

    def _room(self, part: tuple[slice, slice, slice], dtype: np.dtype) -> np.ndarray:
        return np.empty((self.depth, self._y[part].size // self._y.shape[1]), dtype)

    def _place(self, part: tuple[slice, slice, slice]) -> tuple[Strided4, int, int, int, Geometry]:
        images, rows = self._x[part[0]], part[2]
        return strided(images, *images.shape), len(images), rows.start, rows.stop - rows.start, self._geometry


def convolution(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    if not is_native(x.dtype, w.dtype) and winograd.suits(x, w, out, window):
        return winograd.convolution(out, x, w, window)
    unfolding = _Unfolding(x, w, out, window)

    def task(start: int, stop: int) -> None:
        for part in unfolding.parts(start, stop):
            with _filling(out[part]) as result:
                for own, filters, patches in unfolding.by_group(result, w, unfolding.patches(part, w)):
                    gemm(own, filters, patches)

    spread(task, len(x), unfolding.work)


def convolution_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    if not is_native(dy.dtype, w.dtype) and winograd.suits(dx, w, dy, window):
        return winograd.convolution_input_grad(dx, dy, w, window)
    writable(dx)
    unfolding = _Unfolding(dx, w, dy, window)
    if dx.dtype != FLOAT32 and not unfolding.is_pointwise:  # the taps are summed in the image
        with summing(dx) as sums:
            return convolution_input_grad(sums, dy, w, window)

    def task(start: int, stop: int) -> None:
        for part in unfolding.parts(start, stop):
            with unfolding.folding(part) as patches:
                for own, filters, grads in unfolding.by_group(patches, w, _by_channel(dy[part])):
                    gemm(own, filters, grads, trans_a=True)

    spread(task, len(dx), unfolding.work)


def convolution_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    """dw = beta * dw + the gradient. With beta 0, `dw` is not read."""
    if not is_native(x.dtype, dy.dtype) and winograd.suits(x, dw, dy, window):
        return winograd.convolution_weight_grad(dw, x, dy, window, beta)
    unfolding = _Unfolding(x, dw, dy, window)

    def task(start: int, stop: int) -> np.ndarray:
        total, kept = (np.empty_like(sums), 0.0) if start else (sums, beta)
        for part in unfolding.parts(start, stop):
            for own, grads, patches in unfolding.by_group(total, _by_channel(dy[part]), unfolding.patches(part, dy)):
                gemm(own, grads, patches, trans_b=True, beta=kept)
            kept = 1.0
        return total

    with summing(dw, bool(beta)) as sums:
        for other in spread(task, len(x), unfolding.work)[1:]:
            add_into(sums, other)


def _by_channel(images: np.ndarray) -> np.ndarray:
    """A row for each channel. For one sample it is a view."""
    turned = images[0] if len(images) == 1 else np.ascontiguousarray(images.swapaxes(0, 1))
    return turned.reshape(len(turned), -1)


@contextmanager
def _filling(images: np.ndarray) -> Iterator[np.ndarray]:
    """A matrix with a row for each channel, whose contents end up in `images`."""
    if len(images) == 1:
        yield _by_channel(images)
        return
    turned = np.empty(images.swapaxes(0, 1).shape, images.dtype)
    yield turned.reshape(len(turned), -1)
    images[...] = turned.swapaxes(0, 1)


@kernel
def _unfold(patches: Out2, x: Strided4, samples: int, top: int, rows: int, geometry: Geometry) -> None:
    height, width, _, columns, tall, wide, down, right, above, before, row_gap, column_gap = geometry
    for k in range(len(patches)):
        channel, i, j = k // (tall * wide), k // wide % tall * row_gap - above, k % wide * column_gap - before
        low, high = reach(height, rows, down, top * down + i)
        first, stop = reach(width, columns, right, j)
        if high - low < rows or stop - first < columns:
            fill(at(patches, k * patches.shape[1]), patches.shape[1], 0)
        for sample in range(samples):
            plane = at(x[0], sample * x[1] + channel * x[2] + first * right + j)
            for row in range(low, high):
                start = ((k * samples + sample) * rows + row) * columns + first
                source = at(plane, ((top + row) * down + i) * width)
                gather(at(patches, start), patches.size - start, source, stop - first, right, 0)


@kernel
def _fold(patches: In2, x: Strided4, samples: int, top: int, rows: int, geometry: Geometry) -> None:
    height, width, _, columns, tall, wide, down, right, above, before, row_gap, column_gap = geometry
    floats = (samples - 1) * x[1] + len(patches) // (tall * wide) * height * width
    for k in range(len(patches)):
        channel, i, j = k // (tall * wide), k // wide % tall * row_gap - above, k % wide * column_gap - before
        low, high = reach(height, rows, down, top * down + i)
        first, stop = reach(width, columns, right, j)
        for row in range(low, high):
            for sample in range(samples):  # innermost, as a load waits for a store that it overlaps
                start = sample * x[1] + channel * x[2] + ((top + row) * down + i) * width + first * right + j
                source = at(patches, ((k * samples + sample) * rows + row) * columns + first)
                scatter_add(at(x[0], start), floats - start, source, stop - first, right)
