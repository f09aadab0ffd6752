"""Optimizer steps, in place, each in one pass over memory."""

from __future__ import annotations

import functools

import numpy as np

from autostrategy.kernels.jit.declare import Doubles, In1, Out1, Part, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Vector, absolute, at, element, if_less, load, sqrt, store
from autostrategy.kernels.threads import by_rows, split
from autostrategy.kernels.views import flat

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def sum_of_squares(g: np.ndarray) -> float:
    """Summed in float64, so it is finite exactly when every element is."""
    parts = split(g.size, g.size, LANES)
    _sum_of_squares(totals := np.empty(parts.parts), *flat(g), parts)
    return sum(totals.tolist())


def add_into(acc: np.ndarray, x: np.ndarray) -> None:
    """acc += x."""
    by_rows(_add_into, flat(acc, x))


def sgd(param: np.ndarray, grad: np.ndarray, grad_scale: float, lr: float, l2: float) -> None:
    """Paddle's SGD on the gradient `grad * grad_scale + l2 * param`."""
    by_rows(_sgd, flat(param, grad), grad_scale, lr, l2)


def momentum(
    param: np.ndarray,
    grad: np.ndarray,
    velocity: np.ndarray,
    grad_scale: float,
    lr: float,
    mu: float,
    nesterov: bool,
    l2: float,
) -> None:
    """Paddle's Momentum on the gradient `grad * grad_scale + l2 * param`."""
    by_rows(_momentum, flat(param, grad, velocity), grad_scale, lr, mu, bool(nesterov), l2)


def adam(
    param: np.ndarray,
    grad: np.ndarray,
    moment1: np.ndarray,
    moment2: np.ndarray,
    grad_scale: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    beta1_pow: float,
    beta2_pow: float,
    l2: float,
    decay: float,
) -> None:
    """Paddle's Adam on the gradient `grad * grad_scale + l2 * param`, after AdamW's decoupled `decay`.

    On update t, counted from 1, `beta1_pow` is `beta1 ** t`; advancing the powers is left to the caller.
    """
    # Paddle holds the powers in float32, and subtracting them from 1 magnifies that rounding.
    first, second = 1 - float(np.float32(beta1_pow)), (1 - float(np.float32(beta2_pow))) ** 0.5
    arrays = flat(param, grad, moment1, moment2)
    by_rows(_adam, arrays, grad_scale, lr * second / first, beta1, beta2, eps * second, l2, lr * decay)


@inline
def _flush(state: Vector) -> Vector:
    """Without gradients a state decays to a denormal and sticks there, slowing many CPUs on each step."""
    return if_less(absolute(state), _SMALLEST_NORMAL, 0, state)


@functools.partial(kernel, reorder_sums=True)
def _sum_of_squares(out: Doubles, g: In1, part: Part) -> None:
    total, own = np.float64(0), at(g, part[0])
    for i in range(part[1] - part[0]):
        total += np.float64(element(own, i)) * np.float64(element(own, i))
    out[part[2]] = total


@kernel
def _add_into(acc: Out1, x: In1) -> None:
    n = len(acc)
    for i in range(0, n, LANES):
        store(acc, i, n, load(acc, i, n) + load(x, i, n))


@kernel
def _sgd(param: Out1, grad: In1, grad_scale: float, lr: float, l2: float) -> None:
    n = len(param)
    for i in range(0, n, LANES):
        p = load(param, i, n)
        store(param, i, n, p - lr * (load(grad, i, n) * grad_scale + l2 * p))


@kernel
def _momentum(
    param: Out1, grad: In1, velocity: Out1, grad_scale: float, lr: float, mu: float, nesterov: bool, l2: float
) -> None:
    n = len(param)
    for i in range(0, n, LANES):
        p = load(param, i, n)
        g = load(grad, i, n) * grad_scale + l2 * p
        v = _flush(load(velocity, i, n) * mu + g)
        store(velocity, i, n, v)
        store(param, i, n, p - lr * (g + mu * v if nesterov else v))


@kernel
def _adam(
    param: Out1,
    grad: In1,
    moment1: Out1,
    moment2: Out1,
    grad_scale: float,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    l2: float,
    shrink: float,
) -> None:
    n = len(param)
    for i in range(0, n, LANES):
        p = load(param, i, n)
        g = load(grad, i, n) * grad_scale + l2 * p
        m = _flush(beta1 * load(moment1, i, n) + (1 - beta1) * g)
        v = _flush(beta2 * load(moment2, i, n) + (1 - beta2) * g * g)
        store(moment1, i, n, m)
        store(moment2, i, n, v)
        store(param, i, n, p - shrink * p - rate * (m / (sqrt(v) + eps)))
