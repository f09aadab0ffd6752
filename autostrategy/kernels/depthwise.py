"""Convolutions in which each channel has a filter of its own, and a single one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import Geometry, In2, Offsets, Out2, Part, Work, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, Vector, at, element, lane_sum, load, splat, store
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import planes, shaped
from autostrategy.kernels.windows import RUN, SLACK, Window, fill, frame_for, from_frame, from_pitch, to_frame, to_pitch


def depthwise(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    _by_planes(_depthwise, out, x, w, window.over(x, out, w.shape[2:]))


def depthwise_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    _by_planes(_input_grad, dx, dy, w, window.over(dx, dy, w.shape[2:]))


def depthwise_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    """dw = beta * dw + the gradient. With beta 0, `dw` is not read."""
    geometry = window.over(x, dy, dw.shape[2:])
    pitch, phase, size, offsets = frame_for(geometry)
    arrays = shaped(dw, x.shape[1], len(offsets)), *planes(x, dy)
    parts = split(len(dw), x.size + dy.size * len(offsets) // 4)
    _weight_grad(
        *arrays, size + phase + SLACK + LANES * len(offsets), parts, beta, pitch, phase, size, offsets, geometry
    )


def _by_planes(
    function: Callable[..., None], out: np.ndarray, x: np.ndarray, w: np.ndarray, geometry: Geometry
) -> None:
    frame = frame_for(geometry)
    filters, (results, images) = as_type(shaped(w, len(w), len(frame.offsets))), planes(out, x)
    parts = split(len(results), (x.size + out.size) * (1 + len(frame.offsets) // 8))
    function(results, images, filters, frame.size + 2 * frame.phase + SLACK, parts, *frame, geometry)


@inline
def _vector(run: Pointer, index: int) -> Vector:
    return load(at(run, index * LANES), 0, LANES)


@inline
def _weighted_runs(
    out: Pointer, length: int, source: Pointer, sign: int, weights: Pointer, offsets: Offsets, low: int, high: int
) -> None:
    """Sum the runs of those taps whose offsets lie from `low` to `high`, each shifted to the side of `sign`."""
    for start in range(0, length, RUN):
        a = b = c = d = splat(0)
        for tap in range(len(offsets)):
            if low <= offsets[tap] < high:
                run, weight = at(source, start + sign * (offsets[tap] - low)), splat(weights[tap])
                a += weight * _vector(run, 0)
                b += weight * _vector(run, 1)
                c += weight * _vector(run, 2)
                d += weight * _vector(run, 3)
        store(at(out, start), 0, RUN, a)
        store(at(out, start), LANES, RUN, b)
        store(at(out, start), 2 * LANES, RUN, c)
        store(at(out, start), 3 * LANES, RUN, d)


@kernel
def _depthwise(
    out: Out2,
    x: In2,
    w: In2,
    work: Work,
    part: Part,
    pitch: int,
    phase: int,
    size: int,
    offsets: Offsets,
    geometry: Geometry,
) -> None:
    frame, wide, length = at(work, 0), at(work, size), (geometry[2] - 1) * pitch + geometry[3]
    fill(frame, size, 0)
    for plane in range(part[0], part[1]):
        to_frame(frame, at(x, plane * x.shape[1]), pitch, phase, geometry, np.float32(0))
        _weighted_runs(wide, length, frame, 1, at(w, plane % len(w) * len(offsets)), offsets, 0, size)
        from_pitch(at(out, plane * out.shape[1]), wide, pitch, geometry)


@kernel
def _input_grad(
    dx: Out2,
    dy: In2,
    w: In2,
    work: Work,
    part: Part,
    pitch: int,
    phase: int,
    size: int,
    offsets: Offsets,
    geometry: Geometry,
) -> None:
    frame, wide = at(work, 0), at(work, size + phase)  # the taps reach back before its start
    fill(at(work, size), 2 * phase + SLACK, 0)
    for plane in range(part[0], part[1]):
        to_pitch(wide, at(dy, plane * dy.shape[1]), pitch, geometry)
        weights = at(w, plane % len(w) * len(offsets))
        for low in range(0, size - SLACK, phase):
            _weighted_runs(at(frame, low), phase, wide, -1, weights, offsets, low, low + phase)
        from_frame(at(dx, plane * dx.shape[1]), frame, pitch, phase, geometry)


@kernel
def _weight_grad(
    dw: Out2,
    x: In2,
    dy: In2,
    work: Work,
    part: Part,
    beta: float,
    pitch: int,
    phase: int,
    size: int,
    offsets: Offsets,
    geometry: Geometry,
) -> None:
    frame, wide, sums = at(work, 0), at(work, size), at(work, size + phase + SLACK)
    length = (geometry[2] - 1) * pitch + geometry[3]
    fill(frame, size + phase + SLACK, 0)
    for channel in range(part[0], part[1]):
        fill(sums, LANES * len(offsets), 0)
        for plane in range(channel, len(x), len(dw)):
            to_frame(frame, at(x, plane * x.shape[1]), pitch, phase, geometry, np.float32(0))
            to_pitch(wide, at(dy, plane * dy.shape[1]), pitch, geometry)
            for tap in range(len(offsets)):
                a = b = c = d = splat(0)
                for place in range(0, length, RUN):
                    run, grads = at(frame, place + offsets[tap]), at(wide, place)
                    a += _vector(run, 0) * _vector(grads, 0)
                    b += _vector(run, 1) * _vector(grads, 1)
                    c += _vector(run, 2) * _vector(grads, 2)
                    d += _vector(run, 3) * _vector(grads, 3)
                store(at(sums, tap * LANES), 0, LANES, _vector(sums, tap) + ((a + b) + (c + d)))
        for tap in range(len(offsets)):
            total = lane_sum(_vector(sums, tap))
            dw[channel, tap] = total + beta * element(dw, channel * len(offsets) + tap) if beta else total
