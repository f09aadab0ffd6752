"""Activations and their gradients. An output may be the same array as an input."""

from __future__ import annotations

import math

import numpy as np

from autostrategy.kernels.elementary import normal, sigmoid
from autostrategy.kernels.jit.declare import In1, Out1, kernel
from autostrategy.kernels.jit.vector import LANES, if_less, load, store
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import flat

# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x ** 3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def gelu(out: np.ndarray, x: np.ndarray, approximate: bool = False) -> None:
    by_rows(_tanh_gelu if approximate else _gelu, flat(out, x))


def gelu_with_slope(out: np.ndarray, slope: np.ndarray, x: np.ndarray, approximate: bool = False) -> None:
    """The slope costs next to nothing here, and leaves the gradient one `multiply`."""
    by_rows(_tanh_gelu_with_slope if approximate else _gelu_with_slope, flat(out, slope, x))


def multiply(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    by_rows(_multiply, flat(out, a, b))


def relu(out: np.ndarray, x: np.ndarray) -> None:
    by_rows(_relu, flat(out, x))


def relu_grad(dx: np.ndarray, y: np.ndarray, dy: np.ndarray) -> None:
    """`y` is the relu's output."""
    by_rows(_relu_grad, flat(dx, y, dy))


def silu(out: np.ndarray, x: np.ndarray) -> None:
    by_rows(_silu, flat(out, x))


def silu_grad(dx: np.ndarray, x: np.ndarray, dy: np.ndarray) -> None:
    by_rows(_silu_grad, flat(dx, x, dy))


def swiglu(out: np.ndarray, gate: np.ndarray, up: np.ndarray) -> None:
    """out = silu(gate) * up."""
    by_rows(_swiglu, flat(out, gate, up))


def swiglu_grad(dgate: np.ndarray, dup: np.ndarray, gate: np.ndarray, up: np.ndarray, dy: np.ndarray) -> None:
    by_rows(_swiglu_grad, flat(dgate, dup, gate, up, dy))


@kernel
def _gelu(out: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        store(out, i, n, v * normal(v)[0])


@kernel
def _gelu_with_slope(out: Out1, slope: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        below, density = normal(v)
        store(out, i, n, v * below)
        store(slope, i, n, below + v * density)


@kernel
def _tanh_gelu(out: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        store(out, i, n, v * sigmoid(v * (_LINEAR + _CUBIC * v * v))[0])


@kernel
def _tanh_gelu_with_slope(out: Out1, slope: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        # The sigmoid is flat long before the cap, and an overflow here would turn its zero slope into NaN.
        square = if_less(v * v, 1e4, v * v, 1e4)
        s, rest = sigmoid(v * (_LINEAR + _CUBIC * square))
        store(out, i, n, v * s)
        store(slope, i, n, s + v * s * rest * (_LINEAR + 3 * _CUBIC * square))


@kernel
def _multiply(out: Out1, a: In1, b: In1) -> None:
    n = len(a)
    for i in range(0, n, LANES):
        store(out, i, n, load(a, i, n) * load(b, i, n))


@kernel
def _relu(out: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        store(out, i, n, if_less(v, 0, 0, v))


@kernel
def _relu_grad(dx: Out1, y: In1, dy: In1) -> None:
    n = len(y)
    for i in range(0, n, LANES):
        # A product, as in Paddle: a gradient that overflowed stays visible.
        store(dx, i, n, load(dy, i, n) * if_less(0, load(y, i, n), 1, 0))


@kernel
def _silu(out: Out1, x: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        store(out, i, n, v * sigmoid(v)[0])


@kernel
def _silu_grad(dx: Out1, x: In1, dy: In1) -> None:
    n = len(x)
    for i in range(0, n, LANES):
        v = load(x, i, n)
        s, rest = sigmoid(v)
        store(dx, i, n, load(dy, i, n) * (s * (1 + v * rest)))


@kernel
def _swiglu(out: Out1, gate: In1, up: In1) -> None:
    n = len(gate)
    for i in range(0, n, LANES):
        v = load(gate, i, n)
        store(out, i, n, v * sigmoid(v)[0] * load(up, i, n))


@kernel
def _swiglu_grad(dgate: Out1, dup: Out1, gate: In1, up: In1, dy: In1) -> None:
    n = len(gate)
    for i in range(0, n, LANES):
        v, u, g = load(gate, i, n), load(up, i, n), load(dy, i, n)
        s, rest = sigmoid(v)
        store(dgate, i, n, g * u * (s * (1 + v * rest)))
        store(dup, i, n, g * (v * s))
