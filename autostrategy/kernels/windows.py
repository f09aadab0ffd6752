"""A window that moves over an image's plane, for convolutions and pooling.

A plane's *frame* is a padded copy, taken apart by the remainders of its rows and columns modulo the strides. If the
result is laid out at the frame's pitch, each tap of the window reads one run of the frame, whatever the strides and
however narrow the image.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autostrategy.kernels.jit.declare import Geometry, helper, inline
from autostrategy.kernels.jit.vector import LANES, Pointer, at, element, load, load_or, splat, store

RUN = 4 * LANES  # the floats that a loop over a frame takes at once
SLACK = 2 * RUN  # after a frame, as such a loop may overshoot


class Window(NamedTuple):
    """How a filter moves. The padding after the image follows from the size of the result."""

    strides: tuple[int, int]
    before: tuple[int, int]
    dilations: tuple[int, int] = (1, 1)

    def over(self, image: np.ndarray, result: np.ndarray, taps: Sequence[int]) -> Geometry:
        return (*image.shape[2:], *result.shape[2:], *taps, *self.strides, *self.before, *self.dilations)


class Frame(NamedTuple):
    pitch: int
    phase: int  # the floats of one remainder
    size: int  # of all, with the slack
    offsets: np.ndarray  # at which each tap's run starts


@functools.lru_cache(256)
def frame_for(geometry: Geometry) -> Frame:
    _, _, height, width, *taps, down, right, _, _, row_gap, column_gap = geometry
    rows, row_phases = np.divmod(np.arange(taps[0], dtype=np.int64)[:, None] * row_gap, down)
    columns, column_phases = np.divmod(np.arange(taps[1], dtype=np.int64) * column_gap, right)
    pitch = width + int(columns[-1])
    phase = (height + int(rows[-1, 0])) * pitch
    offsets = (row_phases * right + column_phases) * phase + rows * pitch + columns
    return Frame(pitch, phase, down * right * phase + SLACK, offsets.ravel())


@inline
def reach(size: int, count: int, stride: int, shift: int) -> tuple[int, int]:
    """The range of those i below `count` for which i * stride + shift lies within an axis of `size`."""
    first = min(max(-(shift // stride), 0), count)
    return first, max(min((size - 1 - shift) // stride + 1, count), first)


@inline
def fill(target: Pointer, count: int, value: float) -> None:
    for j in range(0, count, LANES):
        store(target, j, count, splat(value))


@inline
def gather(target: Pointer, room: int, source: Pointer, count: int, step: int, padding: float) -> None:
    """Copy every `step`th float. As a part of a vector is slow to store, `padding` may follow them within `room`."""
    if step == 1:
        for j in range(0, count, LANES):
            store(target, j, room, load_or(source, j, count, padding))
    elif step == 2:  # as a constant, which LLVM vectorises
        for j in range(count):
            target[j] = element(source, 2 * j)
    else:
        for j in range(count):
            target[j] = element(source, step * j)


@inline
def scatter_add(target: Pointer, room: int, source: Pointer, count: int, step: int) -> None:
    """Add to every `step`th float. No other thread may be writing within `room`."""
    if step == 1:
        for j in range(0, count, LANES):
            store(target, j, room, load(target, j, room) + load(source, j, count))
    else:
        for j in range(count):
            target[step * j] = element(target, step * j) + element(source, j)


@helper
def to_frame(frame: Pointer, plane: Pointer, pitch: int, phase: int, geometry: Geometry, padding: float) -> None:
    """The frame's padding must be there already."""
    height, width, _, _, _, _, down, right, above, before, _, _ = geometry
    for i in range(down):
        top, bottom = reach(height, phase // pitch, down, i - above)
        for j in range(right):
            first, stop = reach(width, pitch, right, j - before)
            for row in range(top, bottom):
                source = at(plane, (row * down + i - above) * width + first * right + j - before)
                target = at(frame, (i * right + j) * phase + row * pitch + first)
                gather(target, pitch + LANES, source, stop - first, right, padding)


@helper
def from_frame(plane: Pointer, frame: Pointer, pitch: int, phase: int, geometry: Geometry) -> None:
    """What no window reaches becomes zero."""
    height, width, _, _, _, _, down, right, above, before, _, _ = geometry
    fill(plane, height * width, 0)
    for i in range(down):
        top, bottom = reach(height, phase // pitch, down, i - above)
        for j in range(right):
            first, stop = reach(width, pitch, right, j - before)
            for row in range(top, bottom):
                start = (row * down + i - above) * width + first * right + j - before
                source = at(frame, (i * right + j) * phase + row * pitch + first)
                scatter_add(at(plane, start), height * width - start, source, stop - first, right)


@inline
def to_pitch(wide: Pointer, result: Pointer, pitch: int, geometry: Geometry) -> None:
    """The gaps between the rows must be zero already."""
    height, width = geometry[2], geometry[3]
    for row in range(height):
        gather(at(wide, row * pitch), pitch + LANES, at(result, row * width), width, 1, 0)


@inline
def from_pitch(result: Pointer, wide: Pointer, pitch: int, geometry: Geometry) -> None:
    height, width = geometry[2], geometry[3]
    for row in range(height):
        gather(at(result, row * width), (height - row) * width, at(wide, row * pitch), width, 1, 0)
