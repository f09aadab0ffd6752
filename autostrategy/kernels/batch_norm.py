"""Batch norm of [batch, channels, ...] arrays, with the residual and the activation that follow it."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In2, Out1, Out2, Part, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, Vector, at, lane_sum, load, load_or, splat, store
from autostrategy.kernels.nonlinearities import Activation, activated, slope
from autostrategy.kernels.row_steps import mean_square, row_sum
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import planes, rows, shaped

_ABSENT = np.empty((0, 0), np.float32)


def statistics(mean: np.ndarray, variance: np.ndarray, x: np.ndarray) -> None:
    """Each channel's mean and biased variance."""
    arrays = shaped(mean, x.shape[1]), shaped(variance, x.shape[1]), *planes(x)
    _statistics(*arrays, split(x.shape[1], 2 * x.size))


def normalize(
    out: np.ndarray,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    epsilon: float,
    activation: Activation,
) -> None:
    """out = activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)."""
    arrays, terms = _planes(x, out, residual), _terms(x, mean, variance, scale, bias, epsilon)
    _normalize(*arrays, terms, split(len(arrays[0]), 2 * x.size), *activation)


def normalize_grad(
    dx: np.ndarray,
    dscale: np.ndarray | None,
    dbias: np.ndarray | None,
    dresidual: np.ndarray | None,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    dy: np.ndarray,
    epsilon: float,
    activation: Activation,
    frozen: bool,
) -> None:
    """Unless they are `frozen`, the statistics are those of `x`, and `dx` includes the gradient through them."""
    arrays = _planes(x, dx, dx if dresidual is None else dresidual, residual, dy)
    terms = _terms(x, mean, variance, scale, bias, epsilon)
    sums = [np.empty(len(terms), np.float32) if each is None else shaped(each, len(terms)) for each in (dscale, dbias)]
    _normalize_grad(*arrays, *sums, terms, split(len(terms), 4 * x.size), frozen, *activation)


def _planes(x: np.ndarray, *others: np.ndarray | None) -> list[np.ndarray]:
    (x,) = planes(x)
    return [x, *(_ABSENT if other is None else rows(x, other)[1] for other in others)]


def _terms(
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    epsilon: float,
) -> np.ndarray:
    """For each channel its mean, the factor and the shift that follow, and one over its deviation."""
    terms = np.empty((x.shape[1], 4), np.float32)
    with np.errstate(all="ignore"):
        inverse = 1 / np.sqrt(as_type(variance) + np.float32(epsilon))
        terms[:, 0], terms[:, 1] = mean, inverse if scale is None else inverse * as_type(scale)
    terms[:, 2], terms[:, 3] = 0 if bias is None else bias, inverse
    return terms


@kernel
def _statistics(mean: Out1, variance: Out1, x: In2, part: Part) -> None:
    n, samples = x.shape[1], len(x) // len(mean)
    for channel in range(part[0], part[1]):
        # Each plane is read twice while it is in the cache, and the planes are joined in float64.
        centres = squares = 0.0
        for plane in range(channel, len(x), len(mean)):
            centre = row_sum(at(x, plane * n), n) / np.float32(n)
            centres += centre
            squares += np.float64(centre) * centre + mean_square(at(x, plane * n), n, centre)
        spread = squares / samples - (centres / samples) * (centres / samples)
        mean[channel] = centres / samples
        variance[channel] = 0 if spread < 0 else spread


@inline
def _before_activation(centred: Vector, terms: Pointer, residual: In2, start: int, stop: int) -> Vector:
    value = centred * terms[1] + terms[2]
    return value + load(residual, start, stop) if len(residual) else value


@kernel
def _normalize(x: In2, out: Out2, residual: In2, terms: In2, part: Part, number: int, a: float, b: float) -> None:
    n, (start, stop, _) = x.shape[1], part
    for plane in range(start, stop):
        own = at(terms, plane % len(terms) * 4)
        for i in range(plane * n, (plane + 1) * n, LANES):  # the next plane overwrites what reaches into it
            value = _before_activation(load(x, i, stop * n) - own[0], own, residual, i, stop * n)
            store(out, i, stop * n, activated(value, number, a, b))


@inline
def _inner_grad(
    x: In2, residual: In2, dy: In2, terms: Pointer, i: int, end: int, number: int, a: float, b: float
) -> tuple[Vector, Vector]:
    """`x` less its mean, and the gradient before the activation."""
    centred = load_or(x, i, end, terms[0]) - terms[0]
    return centred, load(dy, i, end) * slope(_before_activation(centred, terms, residual, i, end), number, a, b)


@kernel
def _normalize_grad(
    x: In2,
    dx: Out2,
    dinner: Out2,
    residual: In2,
    dy: In2,
    dscale: Out1,
    dbias: Out1,
    terms: In2,
    part: Part,
    frozen: bool,
    number: int,
    a: float,
    b: float,
) -> None:
    """`dinner` is written before `dx`, and may be the same array."""
    n, channels = x.shape[1], len(terms)
    for channel in range(part[0], part[1]):
        own, total, along = at(terms, channel * 4), 0.0, 0.0
        for plane in range(channel, len(x), channels):
            sums = products = splat(0)
            for i in range(plane * n, (plane + 1) * n, LANES):
                centred, grad = _inner_grad(x, residual, dy, own, i, (plane + 1) * n, number, a, b)
                sums += grad
                products += grad * centred
            total += lane_sum(sums)
            along += lane_sum(products)
        dscale[channel], dbias[channel] = along * own[3], total
        share = 0.0 if frozen else channels / x.size
        shift, tilt = np.float32(total * share), np.float32(along * share * own[3] * own[3])
        for plane in range(channel, len(x), channels):
            end = (plane + 1) * n
            for first in range(plane * n, end, LANES):
                i = max(min(first, end - LANES), plane * n)  # a whole vector is faster to store than a part
                centred, grad = _inner_grad(x, residual, dy, own, i, end, number, a, b)
                store(dinner, i, end, grad)
                store(dx, i, end, (grad - shift - centred * tilt) * own[1])
