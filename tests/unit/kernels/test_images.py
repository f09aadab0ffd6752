"""The kernels for images, against Paddle's ops, on windows and sizes that are drawn at random."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from kernel_checks import close, eager, garbage, random

from autostrategy.kernels import batch_norm, convolution, depthwise, nonlinearities, pooling, unfolding, winograd
from autostrategy.kernels.nonlinearities import Activation
from autostrategy.kernels.windows import Window

pytestmark = pytest.mark.usefixtures("any_threads")


def geometries(count):
    """Images, taps, paddings on all four sides, and windows."""
    rng = np.random.default_rng(0)
    while count:
        image, taps, strides, dilations = (tuple(rng.integers(1, most, 2).tolist()) for most in (40, 6, 4, 3))
        padding = rng.integers(0, 4, (2, 2)) * rng.integers(0, 2)
        if all(np.array(image) + padding.sum(1) > (np.array(taps) - 1) * dilations):
            count -= 1
            yield image, taps, padding.ravel().tolist(), Window(strides, tuple(padding[:, 0].tolist()), dilations)
    for image in (1, 1), (7, 7), (30, 31):
        yield image, (1, 1), [0] * 4, Window((1, 1), (0, 0))


def guarded(*shape):
    """An output, and the floats after it, which must stay NaN."""
    room = garbage(np.prod(shape) + 64)
    return room[:-64].reshape(shape), room[-64:]


@pytest.mark.parametrize(
    ("module", "groups", "filters"), [(convolution, 1, 5), (convolution, 1, 50), (convolution, 2, 6), (depthwise, 4, 4)]
)
def test_convolutions(module, groups, filters, monkeypatch):
    monkeypatch.setattr(unfolding, "_MOST_UNFOLDED", 1)
    monkeypatch.setattr(unfolding, "_COLUMNS", 100)
    name = module.__name__.rpartition(".")[2]
    forward, input_grad, weight_grad = (getattr(module, name + end) for end in ("", "_input_grad", "_weight_grad"))
    for image, taps, padding, window in geometries(60):
        x, w = random(5, 4, *image), random(filters, 4 // groups, *taps)
        options = {"stride": window.strides, "padding": padding, "dilation": window.dilations, "groups": groups}
        dy = random(*F.conv2d(paddle.to_tensor(x), paddle.to_tensor(w), **options).shape)
        (y, after_y), (dx, after_dx), dw = guarded(*dy.shape), guarded(*x.shape), garbage(*w.shape)
        forward(y, x, w, window)
        input_grad(dx, dy, w, window)
        weight_grad(dw, x, dy, window)
        weight_grad(dw, x, dy, window, beta=1.0)
        expected = eager(lambda x, w, options=options: F.conv2d(x, w, **options), [x, w], dy)
        for found, exact in zip((y, dx, dw / 2), expected):
            close(found, exact, 2e-6 * max(np.abs(exact).max(), 1))
        assert np.isnan([after_y, after_dx]).all()


@pytest.mark.parametrize("kind", ["max", "exclusive", "inclusive"])
def test_pooling(kind):
    for number, (image, taps, padding, window) in enumerate(geometries(60)):
        before = tuple(min(own, length // 2) for own, length in zip(padding[::2], taps))
        if any(size + 2 * own < length for size, own, length in zip(image, before, taps)):
            continue
        window, x = Window(window.strides, before), random(2, 3, *image).round()  # with many equal maxima
        options = {"kernel_size": taps, "stride": window.strides, "padding": before}
        options["ceil_mode"] = (
            bool(number % 2) and all(np.array(taps) >= window.strides) and (kind == "max" or not any(before))
        )
        options |= {} if kind == "max" else {"exclusive": kind == "exclusive"}

        def pool(x, options=options):
            return (F.max_pool2d if kind == "max" else F.avg_pool2d)(x, **options)

        dy = random(*pool(paddle.to_tensor(x)).shape)
        y, dx = garbage(*dy.shape), garbage(*x.shape)
        if kind == "max":
            pooling.max_pool(y, x, taps, window)
            pooling.max_pool_grad(dx, x, y, dy, taps, window)
        else:
            pooling.average_pool(y, x, taps, window, kind == "exclusive")
            pooling.average_pool_grad(dx, dy, taps, window, kind == "exclusive")
        for pair in zip((y, dx), eager(pool, [x], dy)):
            close(*pair)


def test_a_maximum_hides_no_nan():
    x, y = random(1, 1, 2, 2), garbage(1, 1, 1, 1)
    for place in range(4):
        y.fill(0)
        pooling.max_pool(
            y, np.where(np.arange(4).reshape(x.shape) == place, np.float32("nan"), x), (2, 2), Window((2, 2), (0, 0))
        )
        assert np.isnan(y).all()


ACTIVATIONS = {
    ("",): lambda x: x + 0,
    ("relu",): F.relu,
    ("hardtanh", 0, 6): F.relu6,
    ("hardtanh", -1, 3): lambda x: F.hardtanh(x, -1, 3),
    ("hardswish",): F.hardswish,
    ("leaky_relu", 0.1): lambda x: F.leaky_relu(x, 0.1),
    ("silu",): F.silu,
    ("hardsigmoid", 0.25, 0.5): lambda x: F.hardsigmoid(x, 0.25, 0.5),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_at_their_kinks_too(activation):
    x = np.arange(-8, 8.1, 0.25, np.float32)
    dy, (y, dx) = random(len(x)), garbage(2, len(x))
    nonlinearities.activate(y, x, Activation.named(*activation))
    nonlinearities.activate_grad(dx, x, dy, Activation.named(*activation))
    for pair in zip((y, dx), eager(ACTIVATIONS[activation], [x], dy)):
        close(*pair)
    nonlinearities.activate(y, garbage(len(x)), Activation.named(*activation))
    assert np.isnan(y).all()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("plane", [(2,), (7, 7), (8, 4)])
def test_batch_norm(plane, frozen):
    x, residual, dy = (random(3, 5, *plane, seed=seed) for seed in range(3))
    scale, bias, mean, variance = random(4, 5)
    x, variance = x + 100, np.abs(variance) + 1  # a mean at which float32 sums of squares would cancel
    if not frozen:
        batch_norm.statistics(mean, variance, x)
    for activation, function in ACTIVATIONS.items():

        def reference(x, scale, bias, residual, function=function):
            state = (paddle.to_tensor(each, "float64") for each in (mean, variance))
            return function(
                F.batch_norm(x, *state, scale, bias, not frozen, data_format="NCHW"[: x.ndim] if x.ndim == 4 else "NCL")
                + residual
            )

        found = [garbage(*each.shape) for each in (x, x, scale, bias, x)]
        given, settings = (x, mean, variance, scale, bias, residual), (1e-5, Activation.named(*activation))
        batch_norm.normalize(found[0], *given, *settings)
        batch_norm.normalize_grad(*found[1:], *given, dy, *settings, frozen)
        exact = eager(reference, [each.astype(float) for each in (x, scale, bias, residual)], dy.astype(float))
        for pair in zip(found, exact):
            close(*pair, 2e-4)


@pytest.mark.parametrize("sizes", [(3, 16, 16, 9, 8), (2, 53, 70, 7, 13), (40, 17, 100, 2, 3), (1, 24, 19, 37, 131)])
def test_winograd(sizes):
    samples, channels, filters, *image = sizes
    for padding in [1, 1, 1, 1], [2, 0, 0, 3], [3, 3, 4, 2]:
        x, w, window = random(samples, channels, *image), random(filters, channels, 3, 3), Window((1, 1), padding[::2])
        dy = random(samples, filters, image[0] + sum(padding[:2]) - 2, image[1] + sum(padding[2:]) - 2, seed=1)
        assert winograd.suits(x, w, dy, window)
        (y, after_y), (dx, after_dx), (dw, after_dw) = guarded(*dy.shape), guarded(*x.shape), guarded(*w.shape)
        convolution.convolution(y, x, w, window)
        convolution.convolution_input_grad(dx, dy, w, window)
        convolution.convolution_weight_grad(dw, x, dy, window)
        convolution.convolution_weight_grad(dw, x, dy, window, beta=1.0)
        expected = eager(partial(F.conv2d, padding=padding), [x, w], dy)
        for found, exact in zip((y, dx, dw / 2), expected):
            close(found, exact, 2e-6 * np.abs(exact).max())
        assert np.isnan([after_y, after_dx, after_dw]).all()


def test_winograd_keeps_a_value_within_its_windows():
    x, w, y = np.zeros((1, 16, 12, 12), "f"), random(16, 16, 3, 3), garbage(1, 16, 12, 12)
    x[0, 3, 2, 2], x[0, 5, 7, 8] = 1e30, np.nan
    winograd.convolution(y, x, w, Window((1, 1), (1, 1)))
    assert np.isnan(y[..., 6:9, 7:10]).all()
    y[..., 1:4, 1:4] = y[..., 6:9, 7:10] = 0
    assert not y.any()
