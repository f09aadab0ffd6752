"""Convolutions with 3 x 3 taps and strides of 1 by Winograd's F(2 x 2, 3 x 3), which needs 16 multiplies for every 36.

A *tile* is 2 x 2 places of the result. It follows from a patch of 4 x 4 of the image. Patches and filters are
transformed into 16 *points* each, and for each point the channels are summed by a matrix product. A vector holds 16
channels of one place, so narrow images waste nothing. Larger tiles would save more. These round at most a few times
worse than a direct sum, and no result depends on a place outside its window.

Threads take rows of tiles, numbered through the whole batch.
"""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.filter_grads import own_sums, summed
from autostrategy.kernels.jit.declare import In1, Out1, Out2, Part, Strided4, Tiling, Work, helper, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, Vector, at, load, splat, store
from autostrategy.kernels.threads import split
from autostrategy.kernels.tiles import pack_transposed, padded, product, unpack_transposed
from autostrategy.kernels.views import FLOAT32, flat, strided, writable
from autostrategy.kernels.windows import Window

_POINTS = 16
# With fewer, the transforms cost more than the products save.
_FEWEST_CHANNELS, _FEWEST_TILES = 16, 32
# Tiles that are transformed at once. They are the rows of forward's products, and the depth of the weight gradient's.
_ROWS, _DEPTH = 48, 128
# The part of the weight gradient whose points are held at once.
_CHANNELS, _FILTERS = 48, 64

Four = tuple[Vector, Vector, Vector, Vector]
# Where the vector for a point, a tile and 16 channels lies: the first, and the distances along those three.
Points = tuple[Pointer, int, int, int]


def suits(x: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window) -> bool:
    if w.shape[1:] != (x.shape[1], 3, 3) or window.strides != (1, 1) or window.dilations != (1, 1):
        return False
    tiles = len(y) * -(-y.shape[2] // 2) * -(-y.shape[3] // 2)
    return min(w.shape[:2]) >= _FEWEST_CHANNELS and tiles >= _FEWEST_TILES and min(y.shape[2:]) > 1


def convolution(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    _convolve(out, x, w, window.before, False)


def convolution_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    """It is a convolution with the taps reversed, and channels and filters exchanged."""
    _convolve(dx, dy, w, (2 - window.before[0], 2 - window.before[1]), True)


def _whole(count: int) -> int:
    return -(-count // LANES) * LANES


def _tiling(x: np.ndarray, y: np.ndarray, before: tuple[int, int], tiles: int) -> tuple[Tiling, int, int]:
    """With the rows of tiles in the batch, and the floats of scratch memory that the points and a band take."""
    down, across = -(-y.shape[2] // 2), -(-y.shape[3] // 2)
    rows, widths = -(-tiles // across), _whole(x.shape[1]) + _whole(y.shape[1]) + 2 * LANES
    band = (2 * rows + 2) * max(x.shape[3], y.shape[3]) * LANES
    tiling = (*x.shape[1:], *y.shape[1:], *before, down, across, rows)
    return tiling, len(y) * down, _POINTS * ((rows * across + 1) * widths) + band


def _convolve(out: np.ndarray, x: np.ndarray, w: np.ndarray, before: tuple[int, int], is_reversed: bool) -> None:
    writable(out)
    (taps,), channels, filters = flat(w), x.shape[1], out.shape[1]
    block = np.empty(_POINTS * (channels * _whole(filters) + LANES) + LANES, FLOAT32)
    points = block[-block.ctypes.data % 64 // 4 :]
    _filter_points(
        points, taps, 9 * LANES * channels, channels, filters, is_reversed, split(filters, 4 * w.size, LANES)
    )
    tiling, rows, floats = _tiling(x, out, before, _ROWS)
    images = strided(out, len(x), *out.shape[1:]), strided(x, *x.shape)
    _convolution(*images, points, floats, tiling, split(rows, x.size + out.size * (1 + channels // 8)))


def convolution_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    """dw = beta * dw + the gradient. With beta 0, `dw` is not read."""
    tiling, rows, floats = _tiling(x, dy, window.before, _DEPTH)
    floats += _POINTS * (_CHANNELS * _FILTERS + LANES) + 9 * _CHANNELS * 2 * LANES
    images, work = (strided(x, *x.shape), strided(dy, *dy.shape)), x.size + dy.size * (1 + x.shape[1] // 8)
    summed(_weight_grad, dw, beta, dw.size > 4 * x.size, rows, work, *images, floats, tiling)


@inline
def _vector(base: Pointer, offset: int) -> Vector:
    return load(at(base, offset), 0, LANES)


@inline
def _put(base: Pointer, step: int, four: Four) -> None:
    store(base, 0, LANES, four[0])
    store(at(base, step), 0, LANES, four[1])
    store(at(base, 2 * step), 0, LANES, four[2])
    store(at(base, 3 * step), 0, LANES, four[3])


@inline
def _get(base: Pointer, step: int) -> Four:
    return _vector(base, 0), _vector(base, step), _vector(base, 2 * step), _vector(base, 3 * step)


# The transforms along one axis. The gradient uses the transposes of those for results and for taps.


@inline
def _of_patch(a: Vector, b: Vector, c: Vector, d: Vector) -> Four:
    return a - c, b + c, c - b, b - d


@inline
def _of_taps(a: Vector, b: Vector, c: Vector) -> Four:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


@inline
def _to_taps(points: Four) -> tuple[Vector, Vector, Vector]:
    a, b, c, d = points
    return a + (b + c) * 0.5, (b - c) * 0.5, d + (b + c) * 0.5


@inline
def _of_results(a: Vector, b: Vector) -> Four:
    return a, a + b, a - b, 0 - b


@inline
def _to_results(points: Four) -> tuple[Vector, Vector]:
    a, b, c, d = points
    return a + b + c, b - c - d


@inline
def _place(band: Pointer, rows: int, width: int, i: int, j: int) -> Vector:
    return _vector(band, (i * width + j) * LANES) if 0 <= i < rows and 0 <= j < width else splat(0)


@inline
def _set_place(band: Pointer, rows: int, width: int, i: int, j: int, value: Vector) -> None:
    if i < rows and j < width:
        store(at(band, (i * width + j) * LANES), 0, LANES, value)


@inline
def _patch_column(band: Pointer, rows: int, width: int, i: int, j: int) -> Four:
    a, b = _place(band, rows, width, i, j), _place(band, rows, width, i + 1, j)
    return _of_patch(a, b, _place(band, rows, width, i + 2, j), _place(band, rows, width, i + 3, j))


@helper
def _patch_points(out: Pointer, step: int, band: Pointer, rows: int, width: int, i: int, j: int) -> None:
    a, b = _patch_column(band, rows, width, i, j), _patch_column(band, rows, width, i, j + 1)
    c, d = _patch_column(band, rows, width, i, j + 2), _patch_column(band, rows, width, i, j + 3)
    _put(out, step, _of_patch(a[0], b[0], c[0], d[0]))
    _put(at(out, 4 * step), step, _of_patch(a[1], b[1], c[1], d[1]))
    _put(at(out, 8 * step), step, _of_patch(a[2], b[2], c[2], d[2]))
    _put(at(out, 12 * step), step, _of_patch(a[3], b[3], c[3], d[3]))


@helper
def _result_points(out: Pointer, step: int, band: Pointer, rows: int, width: int, i: int, j: int) -> None:
    a = _of_results(_place(band, rows, width, i, j), _place(band, rows, width, i + 1, j))
    b = _of_results(_place(band, rows, width, i, j + 1), _place(band, rows, width, i + 1, j + 1))
    _put(out, step, _of_results(a[0], b[0]))
    _put(at(out, 4 * step), step, _of_results(a[1], b[1]))
    _put(at(out, 8 * step), step, _of_results(a[2], b[2]))
    _put(at(out, 12 * step), step, _of_results(a[3], b[3]))


@helper
def _transform(
    out: Points,
    image: Strided4,
    shape: tuple[int, int, int],
    band: Pointer,
    tiling: Tiling,
    first: int,
    stop: int,
    is_patch: bool,
) -> None:
    """The points of the patches, or of the results, in these rows of tiles."""
    (channels, height, width), down, across = shape, tiling[8], tiling[9]
    above, before, overlap = (tiling[6], tiling[7], 2) if is_patch else (0, 0, 0)
    for sample in range(first // down, (stop - 1) // down + 1):
        low, high = max(first - sample * down, 0), min(stop - sample * down, down)
        top = max(2 * low - above, 0)
        rows = max(min(2 * high + overlap - above, height) - top, 0)
        for channel in range(0, channels, LANES):
            source = at(image[0], sample * image[1] + channel * image[2] + top * width)
            pack_transposed(band, source, image[2], rows * width, min(LANES, channels - channel))
            for row in range(low, high):
                for column in range(across):
                    tile = (sample * down + row - first) * across + column
                    target, i = at(out[0], tile * out[2] + channel // LANES * out[3]), 2 * row - above - top
                    if is_patch:
                        _patch_points(target, out[1], band, rows, width, i, 2 * column - before)
                    else:
                        _result_points(target, out[1], band, rows, width, i, 2 * column)


@helper
def _write_results(y: Strided4, points: Points, band: Pointer, tiling: Tiling, first: int, stop: int) -> None:
    filters, height, width, down, across, step = tiling[3], tiling[4], tiling[5], tiling[8], tiling[9], points[1]
    for sample in range(first // down, (stop - 1) // down + 1):
        low, high = max(first - sample * down, 0), min(stop - sample * down, down)
        rows = min(2 * high, height) - 2 * low
        for channel in range(0, filters, LANES):
            for row in range(low, high):
                for column in range(across):
                    own = at(points[0], ((sample * down + row - first) * across + column) * points[2] + channel)
                    a, b = _to_results(_get(own, 4 * step)), _to_results(_get(at(own, step), 4 * step))
                    c = _to_results(_get(at(own, 2 * step), 4 * step))
                    d = _to_results(_get(at(own, 3 * step), 4 * step))
                    upper, lower = _to_results((a[0], b[0], c[0], d[0])), _to_results((a[1], b[1], c[1], d[1]))
                    i, j = 2 * (row - low), 2 * column
                    _set_place(band, rows, width, i, j, upper[0])
                    _set_place(band, rows, width, i, j + 1, upper[1])
                    _set_place(band, rows, width, i + 1, j, lower[0])
                    _set_place(band, rows, width, i + 1, j + 1, lower[1])
            target = at(y[0], sample * y[1] + channel * y[2] + 2 * low * width)
            unpack_transposed(target, y[2], band, rows * width, min(LANES, filters - channel))


@inline
def _by_tile(start: Pointer, channels: int, tiles: int) -> Points:
    """A matrix for each point, with a row for each tile. The gaps keep them from competing for cache sets."""
    row = padded(channels) + LANES
    return start, tiles * row + LANES, row, LANES


@inline
def _after(points: Points) -> Pointer:
    return at(points[0], _POINTS * points[1])


@inline
def _tap_column(taps: Pointer, step: int) -> Four:
    return _of_taps(_vector(taps, 0), _vector(taps, 3 * step), _vector(taps, 6 * step))


@kernel
def _filter_points(
    points: Out1, w: In1, work: Work, channels: int, filters: int, is_reversed: bool, part: Part
) -> None:
    """For each point, a packed matrix of channels by filters."""
    step, panel, (start, stop, _) = channels * padded(filters) + LANES, work, part
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        if not is_reversed:
            pack_transposed(panel, at(w, first * channels * 9), channels * 9, channels * 9, count)
        for channel in range(channels):
            taps, gap = at(panel, channel * 9 * LANES), LANES
            if is_reversed:
                pack_transposed(panel, at(w, (channel * filters + first) * 9), 9, 9, count)
                taps, gap = at(panel, 8 * LANES), -LANES
            a, b, c = _tap_column(taps, gap), _tap_column(at(taps, gap), gap), _tap_column(at(taps, 2 * gap), gap)
            out = at(points, first * channels + channel * LANES)
            _put(out, step, _of_taps(a[0], b[0], c[0]))
            _put(at(out, 4 * step), step, _of_taps(a[1], b[1], c[1]))
            _put(at(out, 8 * step), step, _of_taps(a[2], b[2], c[2]))
            _put(at(out, 12 * step), step, _of_taps(a[3], b[3], c[3]))


@kernel
def _convolution(y: Strided4, x: Strided4, taps: In1, work: Work, tiling: Tiling, part: Part) -> None:
    channels, filters, across, rows, (start, stop, _) = tiling[0], tiling[3], tiling[9], tiling[10], part
    patches = _by_tile(at(work, 0), channels, rows * across)
    results = _by_tile(_after(patches), filters, rows * across)
    for first in range(start, stop, rows):
        end = min(first + rows, stop)
        _transform(patches, x, tiling[:3], _after(results), tiling, first, end, np.bool_(True))
        for point in range(_POINTS):
            left = (at(patches[0], point * patches[1]), patches[2], 1)
            panels = at(taps, point * (channels * padded(filters) + LANES))
            for j in range(0, filters, _FILTERS):
                sizes = ((end - first) * across, min(_FILTERS, padded(filters) - j), channels)
                out = (at(results[0], point * results[1] + j), results[2])
                product(out, left, (at(panels, j * channels), channels), sizes, 0)
        _write_results(y, results, _after(results), tiling, first, end)


@inline
def _put_taps(taps: Pointer, points: Four) -> None:
    a, b, c = _to_taps(points)
    store(taps, 0, LANES, a)
    store(at(taps, LANES), 0, LANES, b)
    store(at(taps, 2 * LANES), 0, LANES, c)


@helper
def _add_taps(dw: Pointer, stride: int, points: Points, channels: int, filters: int, beta: float) -> None:
    """From the points of a few channels and filters, where a channel has the place of a tile."""
    panel, step, n = _after(points), points[1], 9 * channels
    turned = at(panel, n * LANES)
    for first in range(0, filters, LANES):
        for channel in range(channels):
            own, taps = at(points[0], channel * points[2] + first), at(panel, channel * 9 * LANES)
            a, b = _to_taps(_get(own, 4 * step)), _to_taps(_get(at(own, step), 4 * step))
            c, d = _to_taps(_get(at(own, 2 * step), 4 * step)), _to_taps(_get(at(own, 3 * step), 4 * step))
            _put_taps(taps, (a[0], b[0], c[0], d[0]))
            _put_taps(at(taps, 3 * LANES), (a[1], b[1], c[1], d[1]))
            _put_taps(at(taps, 6 * LANES), (a[2], b[2], c[2], d[2]))
        unpack_transposed(turned, n, panel, n, LANES)
        for lane in range(min(LANES, filters - first)):
            row, found = at(dw, (first + lane) * stride), at(turned, lane * n)
            for j in range(0, n, LANES):
                store(row, j, n, load(found, j, n) + beta * load(row, j, n) if beta else load(found, j, n))


@kernel
def _weight_grad(
    dw: Out1,
    others: Out2,
    x: Strided4,
    dy: Strided4,
    work: Work,
    tiling: Tiling,
    beta: float,
    count: int,
    by_filters: bool,
    part: Part,
) -> None:
    total, beta, (low, high), (start, stop) = own_sums(dw, others, beta, tiling[3], count, by_filters, part)
    channels, filters, across, rows = tiling[0], high - low, tiling[9], tiling[10]
    total, dy = at(total, low * channels * 9), (at(dy[0], low * dy[2]), dy[1], dy[2], dy[3], dy[4])
    depth = rows * across
    sums = (at(work, 0), _CHANNELS * _FILTERS + LANES, _FILTERS, LANES)
    patches = _by_tile(at(_after(sums), 9 * _CHANNELS * 2 * LANES), channels, depth)
    grads = (_after(patches), depth * padded(filters) + LANES, LANES, depth * LANES)  # packed
    for first in range(start, stop, rows):
        end = min(first + rows, stop)
        _transform(patches, x, tiling[:3], _after(grads), tiling, first, end, np.bool_(True))
        _transform(grads, dy, (filters, tiling[4], tiling[5]), _after(grads), tiling, first, end, np.bool_(False))
        for i in range(0, channels, _CHANNELS):
            for j in range(0, filters, _FILTERS):
                height, width = min(_CHANNELS, channels - i), min(_FILTERS, filters - j)
                for point in range(_POINTS):
                    left = (at(patches[0], point * patches[1] + i), 1, patches[2])
                    right = (at(grads[0], point * grads[1] + j * depth), depth)
                    sizes = (height, padded(width), (end - first) * across)
                    product((at(sums[0], point * sums[1]), _FILTERS), left, right, sizes, 0)
                kept = beta if first == start else np.float32(1)
                _add_taps(at(total, (j * channels + i) * 9), channels * 9, sums, height, width, kept)
