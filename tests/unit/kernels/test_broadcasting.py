"""Arithmetic, sums and copies against NumPy, on shapes that are drawn at random."""

import numpy as np
import pytest
from kernel_checks import close, garbage, random
from numpy.testing import assert_allclose, assert_array_equal

from autostrategy.kernels import broadcasting

pytestmark = pytest.mark.usefixtures("any_threads")


def shapes(count):
    """Each with two that broadcast to it."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        shape = rng.choice([1, 2, 3, 9, 17], rng.integers(0, 5))
        shape = np.insert(shape, rng.integers(len(shape) + 1), rng.choice([1, 16, 70, 530]))
        if shape.prod() < 300_000:
            parts = (np.where(rng.integers(0, 2, len(shape)), shape, 1)[rng.integers(0, 2) :] for _ in range(2))
            yield tuple(tuple(each.tolist()) for each in (shape, *parts))


def filled(shape, seed=0):
    return np.asarray(random(*shape, seed=seed))


@pytest.mark.parametrize("operation", ["add", "subtract", "multiply", "divide"])
def test_arithmetic_is_numpys_to_the_bit(operation):
    for shape, first, second in shapes(150):
        out, a, b = garbage(*shape), filled(first), filled(second, 1)
        broadcasting.combine(out, a, b, operation)
        assert_array_equal(out, np.broadcast_to(getattr(np, operation)(a, b), shape))
        broadcasting.combine(out, a, factor=2, shift=0.5)
        assert_array_equal(out, np.broadcast_to(2 * a + np.float32(0.5), shape))


def test_sums():
    for shape, kept, other in shapes(300):
        out, a, b = garbage(*kept), filled(shape), filled(other, 1)
        axes = tuple(axis for axis, size in enumerate((1,) * (len(shape) - len(kept)) + kept) if size == 1)
        tolerance = 1e-6 * (a.size / out.size) ** 0.5 + 1e-6
        broadcasting.reduce(out, a)
        close(out, a.sum(axes, float).reshape(kept), tolerance)
        before = out.copy()
        broadcasting.reduce(out, a, b, factor=-0.5, beta=1.0)
        close(out, before - 0.5 * (a * b).sum(axes, float).reshape(kept), tolerance)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (100_000, 20)])
def test_a_long_sum_keeps_its_precision(shape):
    out = garbage(shape[1])
    broadcasting.reduce(out, np.full(shape, 0.1, np.float32))
    assert_allclose(out, 0.1 * shape[0], rtol=1e-5)


def test_transposes_and_slices_are_copied():
    rng = np.random.default_rng(0)
    for shape, _, _ in shapes(300):
        x = filled(shape).transpose(rng.permutation(len(shape)))
        axis = rng.integers(len(shape))
        room = garbage(*(size + 2 * (each == axis) for each, size in enumerate(x.shape)))
        before, out, after = np.split(room, [1, -1], axis)
        broadcasting.copy(out, x)
        assert_array_equal(out, x)
        assert np.isnan([before, after]).all()
        broadcasting.copy(back := garbage(*x.shape), out)
        assert_array_equal(back, x)


def test_shapes_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match="broadcast to"):
        broadcasting.combine(garbage(3), random(2, 3))
