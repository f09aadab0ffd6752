"""Rounding eager tensors to a few levels, and picking the highest of some scores."""

import math
from typing import NamedTuple

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor


class Grid(NamedTuple):
    """How a tensor is rounded. Its groups are equal runs of its elements, read with `axis` outermost."""

    bits: int
    symmetric: bool = True
    groups: int = 1
    axis: int = 0  # 1 for a linear layer's [in, out] weight


class Levels(NamedTuple):
    """The rounded tensor is (codes + zero) * step. All are floats, with one row for each group."""

    codes: Tensor  # whole numbers: signed on a symmetric grid, else from 0
    step: Tensor
    zero: Tensor


def grouped(x: Tensor, grid: Grid) -> Tensor:
    return (paddle.moveaxis(x, grid.axis, 0).contiguous() if grid.axis else x).reshape([grid.groups, -1])


def ungrouped(rows: Tensor, shape: list[int], grid: Grid) -> Tensor:
    moved = rows.reshape([shape[grid.axis], *shape[: grid.axis], *shape[grid.axis + 1 :]])
    return paddle.moveaxis(moved, 0, grid.axis).contiguous() if grid.axis else moved


def levels(x: Tensor, grid: Grid, span: tuple[float, float] | None = None, seed: int | None = None) -> Levels:
    """`span` stands for each group's own minimum and maximum. With a `seed`, rounding is stochastic."""
    rows = grouped(x if x.dtype == paddle.float64 else tensors.cast(x, "float32"), grid)
    if grid.symmetric and grid.bits <= 2 and span is None:
        return _signs(rows, grid.bits)
    if span is None:
        low, high = rows.min(1, keepdim=True), rows.max(1, keepdim=True)
    else:
        low, high = (paddle.full([1, 1], end, rows.dtype) for end in span)
    count, largest = 2.0**grid.bits, paddle.maximum(low.abs(), high.abs())
    step = (2 * largest if grid.symmetric else high - low) / count
    step = paddle.where(step > 0, step, largest)  # a group of equal values stays as it is
    divisor = paddle.where(step > 0, step, paddle.ones_like(step))
    zero = paddle.zeros_like(step) if grid.symmetric else (low / divisor).round()
    scaled = (rows - zero * step) / divisor
    if seed is not None:
        noise = np.random.default_rng(seed).random(rows.shape, "float32") - np.float32(0.5)
        scaled = scaled + tensors.from_numpy(noise).astype(rows.dtype)
    first = -count / 2 if grid.symmetric else 0.0
    return Levels(scaled.round().clip(first, first + count - 1), step, zero)


def _signs(rows: Tensor, bits: int) -> Levels:
    """One bit keeps the sign. Two also have a level for what is near zero."""
    sizes = rows.abs()
    step, codes = sizes.mean(1, keepdim=True), rows.sign()
    if bits == 2:
        large = (sizes > 0.7 * step).astype(rows.dtype)
        step = (sizes * large).sum(1, keepdim=True) / large.sum(1, keepdim=True).clip(min=1)
        codes = codes * large
    return Levels(codes, step, paddle.zeros_like(step))


def fake_quantize(x: Tensor, grid: Grid, span: tuple[float, float] | None = None, seed: int | None = None) -> Tensor:
    """`x` on its levels, in its own shape and type."""
    if 0 in x.shape:
        return x.clone()
    codes, step, zero = levels(x, grid, span, seed)
    rows = codes * step if grid.symmetric else codes * step + zero * step
    return tensors.cast(ungrouped(rows, list(x.shape), grid), tensors.dtype_name(x.dtype))


def highest(scores: np.ndarray, ratio: float) -> np.ndarray:
    """True for that share of the scores, rounded up. Of equal scores the first win, so that all ranks agree."""
    flat = scores.ravel()
    count = min(max(math.ceil(ratio * flat.size - 1e-9), 1), flat.size)
    bar = np.partition(flat, flat.size - count)[flat.size - count]
    kept = flat > bar
    kept[np.flatnonzero(flat == bar)[: count - kept.sum()]] = True
    return kept.reshape(scores.shape)
