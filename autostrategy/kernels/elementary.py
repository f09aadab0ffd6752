"""Elementary functions of vectors, as polynomials. NaN goes through all of them.

Each polynomial is summed as two halves, since the processor would otherwise wait on one long chain.
"""

from __future__ import annotations

from autostrategy.kernels.jit.declare import inline
from autostrategy.kernels.jit.vector import Vector, absolute, as_exponent, if_less

# Adding this rounds a float to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@inline
def exp(x: Vector) -> Vector:
    """e ** x for x <= 88. Results too small to be normal floats are exactly 0."""
    rounded = x * 1.4426950408889634 + _ROUNDER
    n = rounded - _ROUNDER
    # ln 2 in two parts, the first short enough for its product with n to be exact.
    r = x - n * 0.693359375 + n * 2.1219444005469057e-4
    square = r * r
    p = (0.0013814574 * square + (0.00836874 * r + 0.04166839)) * square + (0.16666521 * r + 0.49999994)
    return if_less(x, -87.3, 0, (p * square + r + 1) * as_exponent(rounded))


@inline
def sigmoid(x: Vector) -> tuple[Vector, Vector]:
    """sigmoid(x) and 1 - sigmoid(x), neither found by subtraction."""
    e = exp(0 - absolute(x))
    large = 1 / (1 + e)
    small = e * large
    return if_less(x, 0, small, large), if_less(x, 0, large, small)


@inline
def normal(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution function and density."""
    bell = exp(x * x * -0.5)
    # The tail divided by the bell is smooth in t, so one polynomial serves every x.
    t = 1 / (1 + 0.3 * absolute(x))
    square = t * t
    even = (((0.0036984812 * square - 0.12645516) * square - 0.03445287) * square + 0.10148394) * square + 0.11963839
    odd = ((0.019235564 * square + 0.17486635) * square + 0.12141756) * square + 0.12056779
    tail = (odd * t + even) * (t * bell)
    return if_less(x, 0, tail, 1 - tail), bell * 0.3989422804014327
