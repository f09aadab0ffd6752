"""Convolutions as products with the image's unfolded patches, which have a row for each channel and tap.

The rows of the result are numbered through the whole batch. A product takes a *band* of them: a part of a large image,
or several small images. The number of groups follows from the filters' shape.
"""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.blocked import WORK, blocked, copy_rows
from autostrategy.kernels.casts import as_type, summing
from autostrategy.kernels.filter_grads import own_sums, summed
from autostrategy.kernels.jit.declare import (
    Bands,
    Geometry,
    Out1,
    Out2,
    Part,
    Strided2,
    Strided4,
    Work,
    helper,
    inline,
    kernel,
)
from autostrategy.kernels.jit.vector import LANES, Pointer, as_wide, at, is_narrow
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import shaped, strided, writable
from autostrategy.kernels.windows import Window, fill, gather, reach, scatter_add

_MOST_UNFOLDED = 1 << 17  # floats at once, which stay in the cache
_COLUMNS = 256  # a product with fewer would spend its time on fetching the filters


def convolution(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    filters = as_type(shaped(w, len(w), w[0].size))
    _convolve(out, x, strided(filters, *filters.shape), w.shape, window)


def _convolve(out: np.ndarray, x: np.ndarray, filters: Strided2, shape: tuple[int, ...], window: Window) -> None:
    writable(out)
    (image, result, *settings), rows, work = _plan(x, shape, out, window)
    _convolution(image, result, filters, *settings, split(rows, work))


def convolution_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    filters = as_type(shaped(w, len(w), w[0].size))
    if _is_pointwise(dx, w.shape, dy, window) and w.shape[1] == dx.shape[1]:
        address, stride, one, dtype = strided(filters, *filters.shape)
        return _convolve(dx, dy, (address, one, stride, dtype), (w.shape[1], len(w), 1, 1), window)
    writable(dx)
    with summing(dx) as sums:  # as the taps meet in the image
        (image, result, *settings), rows, work = _plan(sums, w.shape, dy, window)
        _input_grad(image, result, strided(filters, *filters.shape), *settings, split(rows, work, rows // len(dx)))


def convolution_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    """dw = beta * dw + the gradient. With beta 0, `dw` is not read."""
    given, rows, work = _plan(x, dw.shape, dy, window)
    by_filters = dw.shape[1] == x.shape[1] and len(dw) > dy[:, 0].size
    summed(_weight_grad, dw, beta, by_filters, rows, work, *given)


def _is_pointwise(x: np.ndarray, shape: tuple[int, ...], y: np.ndarray, window: Window) -> bool:
    return shape[2:] == (1, 1) and x.shape[2:] == y.shape[2:] and window[:2] == ((1, 1), (0, 0))


def _plan(
    x: np.ndarray, shape: tuple[int, ...], y: np.ndarray, window: Window
) -> tuple[tuple[Strided4, Strided4, Geometry, Bands, int], int, int]:
    """What the kernels take, the rows of the result, and the work."""
    (filters, own, *taps), (samples, channels), (height, width) = shape, x.shape[:2], y.shape[2:]
    depth, is_pointwise = own * taps[0] * taps[1], _is_pointwise(x, shape, y, window)
    images = strided(shaped(x, *x.shape), *x.shape), strided(shaped(y, *y.shape), samples, filters, height, width)
    geometry = window.over(x, y, taps)
    if is_pointwise:  # each place is a row, so that bands can be whole vectors wide
        height, width, geometry = height * width, 1, (height * width, 1, height * width, 1, *geometry[4:])
    groups = channels // own
    rows = max(max(_MOST_UNFOLDED // (groups * depth + filters), _COLUMNS) // width, 1)
    is_joined = 2 * height * width <= _COLUMNS
    if not is_joined:
        unit = LANES if is_pointwise else 1
        rows = -(-height // (-(-height // rows) * unit)) * unit
    rows = min(rows, samples * height)
    floats = WORK + (groups * depth + filters) * (rows * width + 2 * LANES)
    bands = channels, filters, groups, rows, is_joined, is_pointwise
    return (*images, geometry, bands, floats), samples * height, x.size + y.size + y.size * depth // 32


@inline
def _band(first: int, stop: int, geometry: Geometry, bands: Bands) -> tuple[int, int, int]:
    """The first row of the band that starts there, the one after its last, and the pitch of its matrices."""
    end = min(first + bands[3], stop if bands[4] else min(stop, (first // geometry[2] + 1) * geometry[2]))
    return first, end, ((end - first) * geometry[3] + LANES - 1) // LANES * LANES | LANES  # odd lines, for the cache


@inline
def _segment(sample: int, band: tuple[int, int, int], geometry: Geometry) -> tuple[int, int, int]:
    """A sample's first row in the band, the number of them, and the column at which they start."""
    top = max(band[0] - sample * geometry[2], 0)
    rows = min(band[1] - sample * geometry[2], geometry[2]) - top
    return top, rows, (sample * geometry[2] + top - band[0]) * geometry[3]


@inline
def _lies_whole(image: Strided4, band: tuple[int, int, int], geometry: Geometry) -> bool:
    return not is_narrow(image[0]) and band[0] // geometry[2] == (band[1] - 1) // geometry[2]


@inline
def _matrix(image: Strided4, room: Pointer, band: tuple[int, int, int], geometry: Geometry) -> tuple[Pointer, int]:
    """A band with a row for each channel: where it lies, or else in `room`."""
    if _lies_whole(image, band, geometry):
        return as_wide(at(image[0], band[0] // geometry[2] * image[1] + band[0] % geometry[2] * geometry[3])), image[2]
    return room, band[2]


@helper
def _exchange(
    image: Strided4, room: Pointer, channels: int, band: tuple[int, int, int], geometry: Geometry, is_read: bool
) -> None:
    """Copy between the image and `_matrix`."""
    for sample in range(
        band[0] // geometry[2], 0 if _lies_whole(image, band, geometry) else (band[1] - 1) // geometry[2] + 1
    ):
        top, rows, column = _segment(sample, band, geometry)
        own = at(image[0], sample * image[1] + top * geometry[3])
        if is_read:
            copy_rows(at(room, column), band[2], own, image[2], channels, rows * geometry[3])
        else:
            copy_rows(own, image[2], at(room, column), band[2], channels, rows * geometry[3])


@helper
def _patches(
    x: Strided4, room: Pointer, band: tuple[int, int, int], geometry: Geometry, bands: Bands
) -> tuple[Pointer, int]:
    if bands[5]:
        _exchange(x, room, bands[0], band, geometry, np.bool_(True))
        return _matrix(x, room, band, geometry)
    height, width, rows_each, columns, tall, wide, down, right, above, before, row_gap, column_gap = geometry
    for tap in range(tall * wide):
        i, j = tap // wide * row_gap - above, tap % wide * column_gap - before
        (low, high), (first, stop) = reach(height, rows_each, down, i), reach(width, columns, right, j)
        for channel in range(bands[0]):
            own = at(room, (channel * tall * wide + tap) * band[2])
            if high - low < rows_each or stop - first < columns:
                fill(own, band[2], 0)
            sample, row = band[0] // rows_each, band[0] % rows_each
            for start in range(first, first + (band[1] - band[0]) * columns, columns):
                if low <= row < high:
                    source = at(x[0], sample * x[1] + channel * x[2] + (row * down + i) * width + first * right + j)
                    gather(at(own, start), band[2] - start, source, stop - first, right, 0)
                sample, row = (sample + 1, 0) if row + 1 == rows_each else (sample, row + 1)
    return room, band[2]


@helper
def _fold(
    x: Strided4, patches: Pointer, channels: int, end: int, band: tuple[int, int, int], geometry: Geometry
) -> None:
    """Add the patches to the image, of which this thread has the first `end` floats."""
    height, width, rows_each, columns, tall, wide, down, right, above, before, row_gap, column_gap = geometry
    for channel in range(channels):
        for tap in range(tall * wide):
            i, j = tap // wide * row_gap - above, tap % wide * column_gap - before
            (low, high), (first, stop) = reach(height, rows_each, down, i), reach(width, columns, right, j)
            own = at(patches, (channel * tall * wide + tap) * band[2])
            sample, row = band[0] // rows_each, band[0] % rows_each
            for start in range(first, first + (band[1] - band[0]) * columns, columns):
                if low <= row < high:
                    place = sample * x[1] + channel * x[2] + (row * down + i) * width + first * right + j
                    scatter_add(at(x[0], place), end - place, at(own, start), stop - first, right)
                sample, row = (sample + 1, 0) if row + 1 == rows_each else (sample, row + 1)


@inline
def _sizes(work: Pointer, geometry: Geometry, bands: Bands) -> tuple[int, int, Pointer, Pointer]:
    """A group's filters and the rows of its patches, and room for a band of the patches and of the result."""
    depth = bands[0] * geometry[4] * geometry[5]
    after = at(work, WORK + depth * ((bands[3] * geometry[3] + 2 * LANES) // LANES * LANES))
    return bands[1] // bands[2], depth // bands[2], at(work, WORK), after


@inline
def _product(
    c: tuple[Pointer, int], a: Strided2, b: Strided2, work: Pointer, sizes: tuple[int, int, int], beta: float
) -> None:
    blocked(c[0], c[1], a, b, (work, np.bool_(False)), work, sizes[0], sizes[1], sizes[2], np.float32(beta))


@kernel
def _convolution(
    x: Strided4, y: Strided4, w: Strided2, geometry: Geometry, bands: Bands, work: Work, part: Part
) -> None:
    (filters, depth, unfolded, results), first, one = _sizes(work, geometry, bands), part[0], x[4]
    while first < part[1]:
        band = _band(first, part[1], geometry, bands)
        patches, out = _patches(x, unfolded, band, geometry, bands), _matrix(y, results, band, geometry)
        for group in range(bands[2]):
            left, right = (
                (at(w[0], group * filters * w[1]), w[1], w[2]),
                (at(patches[0], group * depth * patches[1]), patches[1], one),
            )
            sizes = (filters, (band[1] - first) * geometry[3], depth)
            _product((at(out[0], group * filters * out[1]), out[1]), left, right, work, sizes, 0)
        _exchange(y, results, bands[1], band, geometry, np.bool_(False))
        first = band[1]


@kernel
def _input_grad(
    dx: Strided4, dy: Strided4, w: Strided2, geometry: Geometry, bands: Bands, work: Work, part: Part
) -> None:
    """Threads take whole samples."""
    (filters, depth, unfolded, results), first, one = _sizes(work, geometry, bands), part[0], dx[4]
    cleared, end = first // geometry[2] * dx[1], part[1] // geometry[2] * dx[1]
    while first < part[1]:
        band = _band(first, part[1], geometry, bands)
        _exchange(dy, results, bands[1], band, geometry, np.bool_(True))
        grads, reached = _matrix(dy, results, band, geometry), ((band[1] - 1) // geometry[2] + 1) * dx[1]
        for group in range(bands[2]):
            left, right = (
                (at(w[0], group * filters * w[1]), w[2], w[1]),
                (at(grads[0], group * filters * grads[1]), grads[1], one),
            )
            sizes = (depth, (band[1] - first) * geometry[3], filters)
            _product((at(unfolded, group * depth * band[2]), band[2]), left, right, work, sizes, 0)
        fill(at(dx[0], cleared), reached - cleared, 0)
        _fold(dx, unfolded, bands[0], end, band, geometry)
        first, cleared = band[1], reached


@kernel
def _weight_grad(
    dw: Out1,
    others: Out2,
    x: Strided4,
    dy: Strided4,
    geometry: Geometry,
    bands: Bands,
    work: Work,
    beta: float,
    rows: int,
    by_filters: bool,
    part: Part,
) -> None:
    total, beta, (low, high), (first, stop) = own_sums(dw, others, beta, bands[1], rows, by_filters, part)
    (_, depth, unfolded, results), filters, one = _sizes(work, geometry, bands), (high - low) // bands[2], x[4]
    dy = (at(dy[0], low * dy[2]), dy[1], dy[2], dy[3], dy[4])
    while first < stop:
        band = _band(first, stop, geometry, bands)
        _exchange(dy, results, high - low, band, geometry, np.bool_(True))
        patches, grads = _patches(x, unfolded, band, geometry, bands), _matrix(dy, results, band, geometry)
        for group in range(bands[2]):
            left, right = (
                (at(grads[0], group * filters * grads[1]), grads[1], one),
                (at(patches[0], group * depth * patches[1]), one, patches[1]),
            )
            sizes = (filters, depth, (band[1] - first) * geometry[3])
            _product((at(total, (low + group * filters) * depth), depth), left, right, work, sizes, beta)
        first, beta = band[1], np.float32(1)  # type: ignore[assignment]
