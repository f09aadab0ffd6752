"""Maxima and means over the windows of [batch, channels, height, width] images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from autostrategy.kernels.broadcasting import combine, reduce
from autostrategy.kernels.casts import as_type, summing
from autostrategy.kernels.depthwise import depthwise, depthwise_input_grad
from autostrategy.kernels.jit.declare import Geometry, In2, Offsets, Out2, Work, kernel
from autostrategy.kernels.jit.vector import LANES, at, if_less, load, splat, store
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import planes, shaped
from autostrategy.kernels.windows import SLACK, Window, fill, frame_for, from_frame, from_pitch, to_frame, to_pitch

_LOWEST = float(np.finfo(np.float32).min)  # as in Paddle, the maximum of nothing but -inf


def max_pool(out: np.ndarray, x: np.ndarray, taps: tuple[int, int], window: Window) -> None:
    _framed(_max_pool, planes(out, x), window.over(x, out, taps))


def max_pool_grad(
    dx: np.ndarray, x: np.ndarray, y: np.ndarray, dy: np.ndarray, taps: tuple[int, int], window: Window
) -> None:
    """Of equal maxima, the first in its window gets the gradient."""
    _framed(_max_pool_grad, planes(dx, x, y, dy), window.over(x, y, taps))


def _framed(function: Callable[..., None], arrays: list[np.ndarray], geometry: Geometry) -> None:
    frame = frame_for(geometry)
    by_rows(function, arrays, 2 * (frame.size + frame.phase + SLACK), *frame, geometry)


def average_pool(out: np.ndarray, x: np.ndarray, taps: tuple[int, int], window: Window, exclusive: bool) -> None:
    """If it is `exclusive`, padding does not count."""
    with summing(out) as sums:
        depthwise(sums, x, np.ones((1, 1, *taps), np.float32), window)
        sums *= _shares(x, out, taps, window, exclusive)


def average_pool_grad(dx: np.ndarray, dy: np.ndarray, taps: tuple[int, int], window: Window, exclusive: bool) -> None:
    shared = as_type(dy) * _shares(dx, dy, taps, window, exclusive)
    depthwise_input_grad(dx, shared, np.ones((1, 1, *taps), np.float32), window)


def _shares(x: np.ndarray, y: np.ndarray, taps: tuple[int, int], window: Window, exclusive: bool) -> np.ndarray:
    counts = []
    for size, count, length, stride, before in zip(x.shape[2:], y.shape[2:], taps, *window[:2]):
        starts, margin = np.arange(count) * stride - before, 0 if exclusive else before
        counts.append(np.minimum(starts + length, size + margin) - np.maximum(starts, -margin))
    return (1 / np.outer(*counts)).astype(np.float32)


def plane_mean(out: np.ndarray, x: np.ndarray) -> None:
    reduce(shaped(out, *x.shape[:2], 1, 1), x, factor=out.size / x.size)


def plane_mean_grad(dx: np.ndarray, dy: np.ndarray) -> None:
    combine(dx, shaped(dy, *dx.shape[:2], 1, 1), factor=dy.size / dx.size)


@kernel
def _max_pool(
    out: Out2, x: In2, work: Work, pitch: int, phase: int, size: int, offsets: Offsets, geometry: Geometry
) -> None:
    frame, wide = at(work, 0), at(work, size)
    fill(frame, size, -np.inf)
    for plane in range(len(x)):
        to_frame(frame, at(x, plane * x.shape[1]), pitch, phase, geometry, np.float32(-np.inf))
        for start in range(0, geometry[2] * pitch, LANES):
            top = splat(_LOWEST)
            for tap in range(len(offsets)):
                value = load(at(frame, start + offsets[tap]), 0, LANES)
                top = if_less(top, value, value, if_less(value, np.inf, top, value))  # keeps a NaN
            store(at(wide, start), 0, LANES, top)
        from_pitch(at(out, plane * out.shape[1]), wide, pitch, geometry)


@kernel
def _max_pool_grad(
    dx: Out2,
    x: In2,
    y: In2,
    dy: In2,
    work: Work,
    pitch: int,
    phase: int,
    size: int,
    offsets: Offsets,
    geometry: Geometry,
) -> None:
    frame, grads, tops, left = at(work, 0), at(work, size), at(work, 2 * size), at(work, 2 * size + phase + SLACK)
    fill(frame, size, -np.inf)
    fill(tops, 2 * (phase + SLACK), 0)
    for plane in range(len(x)):
        to_frame(frame, at(x, plane * x.shape[1]), pitch, phase, geometry, np.float32(-np.inf))
        to_pitch(tops, at(y, plane * y.shape[1]), pitch, geometry)
        to_pitch(left, at(dy, plane * y.shape[1]), pitch, geometry)
        fill(grads, size, 0)
        for tap in range(len(offsets)):
            for start in range(0, geometry[2] * pitch, LANES):
                value, top = load(at(frame, start + offsets[tap]), 0, LANES), load(at(tops, start), 0, LANES)
                grad, target = load(at(left, start), 0, LANES), at(grads, start + offsets[tap])
                store(target, 0, LANES, load(target, 0, LANES) + if_less(value, top, 0, grad))
                store(at(left, start), 0, LANES, if_less(value, top, grad, 0))
        from_frame(at(dx, plane * dx.shape[1]), grads, pitch, phase, geometry)
