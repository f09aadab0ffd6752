"""Layer norm and RMS norm over the last axis. A scale, a bias or the gradient of either may be None.

The statistics are float32.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In1, In2, Out1, Out2, Part, kernel
from autostrategy.kernels.jit.vector import LANES, at, lane_sum, load, load_or, splat, store
from autostrategy.kernels.row_steps import mean_square, row_sum
from autostrategy.kernels.threads import by_rows, split
from autostrategy.kernels.views import rows, shaped


def layer_norm(
    out: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    x: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
) -> None:
    """As in Paddle, `variance` is each row's biased variance, without `eps`."""
    x, out = rows(x, out)
    count, width = x.shape
    arrays = [out, shaped(mean, count), shaped(variance, count), x]
    by_rows(_layer_norm, arrays, _weights(scale, width, 1), _weights(bias, width, 0), eps)


def layer_norm_grad(
    dx: np.ndarray,
    dscale: np.ndarray | None,
    dbias: np.ndarray | None,
    x: np.ndarray,
    scale: np.ndarray | None,
    mean: np.ndarray,
    variance: np.ndarray,
    dy: np.ndarray,
    eps: float,
) -> None:
    x, dx, dy = rows(x, dx, dy)
    count, width = x.shape
    arrays = [dx, x, shaped(mean, count), shaped(variance, count), dy]
    _with_column_sums(_layer_norm_grad, [dscale, dbias], arrays, _weights(scale, width, 1), eps)


def rms_norm(out: np.ndarray, inv_rms: np.ndarray, x: np.ndarray, scale: np.ndarray | None, eps: float) -> None:
    """out = x * inv_rms * scale, where inv_rms = (mean(x ** 2) + eps) ** -0.5."""
    x, out = rows(x, out)
    by_rows(_rms_norm, [out, shaped(inv_rms, len(x)), x], _weights(scale, x.shape[1], 1), eps)


def rms_norm_grad(
    dx: np.ndarray,
    dscale: np.ndarray | None,
    x: np.ndarray,
    scale: np.ndarray | None,
    inv_rms: np.ndarray,
    dy: np.ndarray,
) -> None:
    x, dx, dy = rows(x, dx, dy)
    arrays = [dx, x, shaped(inv_rms, len(x)), dy]
    _with_column_sums(_rms_norm_grad, [dscale], arrays, _weights(scale, x.shape[1], 1))


def _weights(given: np.ndarray | None, width: int, neutral: float) -> np.ndarray:
    return np.full(width, neutral, np.float32) if given is None else as_type(shaped(given, width))


def _with_column_sums(
    function: Callable[..., None], sums: list[np.ndarray | None], arrays: list[np.ndarray], *shared: object
) -> None:
    """Run a kernel that adds to its first arguments. They have a row for each thread, and those are summed in order."""
    count, width = arrays[0].shape
    parts = split(count, 3 * count * width)
    function(*(partial := np.zeros((len(sums), parts.parts, width), np.float32)), *arrays, *shared, parts)
    with np.errstate(all="ignore"):
        totals = partial.sum(1)
        for target, total in zip(sums, totals):
            if target is not None:
                shaped(target, width)[:] = total


@kernel
def _layer_norm(out: Out2, mean: Out1, variance: Out1, x: In2, scale: In1, bias: In1, eps: float) -> None:
    count, n = x.shape
    for i in range(count):
        row = at(x, i * n)
        centre = row_sum(row, n) / np.float32(n)
        # A second pass, since mean(x ** 2) - mean ** 2 cancels when the mean is large.
        spread = mean_square(row, n, centre)
        mean[i], variance[i] = centre, spread
        inverse = np.float32(1) / np.sqrt(spread + eps)
        for j in range(0, n, LANES):
            unit = (load(row, j, n) - centre) * inverse
            store(at(out, i * n), j, n, unit * load(scale, j, n) + load(bias, j, n))


@kernel
def _layer_norm_grad(
    dscales: Out2,
    dbiases: Out2,
    dx: Out2,
    x: In2,
    mean: In1,
    variance: In1,
    dy: In2,
    scale: In1,
    eps: float,
    part: Part,
) -> None:
    n = x.shape[1]
    dscale, dbias = at(dscales, part[2] * n), at(dbiases, part[2] * n)
    for i in range(part[0], part[1]):
        row, grads = at(x, i * n), at(dy, i * n)
        centre, inverse = mean[i], np.float32(1) / np.sqrt(variance[i] + eps)
        total = along = splat(0)
        for j in range(0, n, LANES):
            unit, g = (load_or(row, j, n, centre) - centre) * inverse, load(grads, j, n)
            store(dscale, j, n, load(dscale, j, n) + g * unit)
            store(dbias, j, n, load(dbias, j, n) + g)
            g *= load(scale, j, n)
            total += g
            along += g * unit
        shift, slope = lane_sum(total) / np.float32(n), lane_sum(along) / np.float32(n)
        for j in range(0, n, LANES):
            unit, g = (load(row, j, n) - centre) * inverse, load(grads, j, n) * load(scale, j, n)
            store(at(dx, i * n), j, n, (g - shift - unit * slope) * inverse)


@kernel
def _rms_norm(out: Out2, inv_rms: Out1, x: In2, scale: In1, eps: float) -> None:
    count, n = x.shape
    for i in range(count):
        row = at(x, i * n)
        inverse = np.float32(1) / np.sqrt(mean_square(row, n, np.float32(0)) + eps)
        inv_rms[i] = inverse
        for j in range(0, n, LANES):
            store(at(out, i * n), j, n, load(row, j, n) * inverse * load(scale, j, n))


@kernel
def _rms_norm_grad(dscales: Out2, dx: Out2, x: In2, inv_rms: In1, dy: In2, scale: In1, part: Part) -> None:
    n = x.shape[1]
    dscale = at(dscales, part[2] * n)
    for i in range(part[0], part[1]):
        row, grads, inverse = at(x, i * n), at(dy, i * n), inv_rms[i]
        along = splat(0)
        for j in range(0, n, LANES):
            product = load(grads, j, n) * (load(row, j, n) * inverse)
            store(dscale, j, n, load(dscale, j, n) + product)
            along += product * load(scale, j, n)
        slope = lane_sum(along) / np.float32(n)
        for j in range(0, n, LANES):
            unit, g = load(row, j, n) * inverse, load(grads, j, n) * load(scale, j, n)
            store(at(dx, i * n), j, n, (g - unit * slope) * inverse)
