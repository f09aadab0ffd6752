"""With arrays in float16 or bfloat16, a kernel computes as in float32 and rounds its results once."""

import numpy as np
import pytest
from kernel_checks import close, garbage, random
from numpy.testing import assert_allclose, assert_array_equal

from autostrategy import kernels
from autostrategy.kernels import blas, onednn, onednn_convolution, unfolding, winograd
from autostrategy.kernels.attention import Scoring
from autostrategy.kernels.nonlinearities import Activation
from autostrategy.kernels.views import FLOAT32, bfloat16
from autostrategy.kernels.windows import Window

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
needs_onednn = pytest.mark.skipif(onednn.library() is None, reason="this Paddle ships no oneDNN")

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = bfloat16()
STEP = {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8, FLOAT32: 1e-5}


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_casts_are_numpys_for_every_number_and_length(any_threads, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_array_equal(kernels.casts.as_type(every), every.astype(FLOAT32))
    # Ties, their neighbours, and NaNs whose bits would carry.
    lows = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    wide = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).view(FLOAT32)
    assert_array_equal(kernels.casts.as_type(wide, dtype).astype(FLOAT32), wide.astype(dtype).astype(FLOAT32))
    for length in range(35):
        x, room = random(length), np.full(length + 3, 7, dtype)
        kernels.casts.cast(room[1:-2], x)
        assert_array_equal(kernels.casts.as_type(room[: length + 2]), [7, *x.astype(dtype).astype(FLOAT32), 7])


IMAGE, HALVED, SAME, HALVING = (3, 17, 9, 11), (3, 17, 5, 6), Window((1, 1), (1, 1)), Window((2, 2), (1, 1))
HEADS, LABELS, SILU = (2, 2, 37, 11), np.arange(35) % 7, Activation.named("silu")
STATISTICS = random(17), random(17) ** 2 + 1


def products(out, a, b, bias):
    blas.gemm(out, a, b, beta=1.0, bias=bias)


def layer_norm(y, dx, dscale, x, scale, dy):
    kernels.norms.layer_norm(y, *(statistics := garbage(2, len(x))), x, scale, scale, 1e-5)
    kernels.norms.layer_norm_grad(dx, dscale, None, x, scale, *statistics, dy, 1e-5)


def rms_norm(y, dx, dscale, x, scale, dy):
    kernels.norms.rms_norm(y, inverse := garbage(len(x)), x, scale, 1e-5)
    kernels.norms.rms_norm_grad(dx, dscale, x, scale, inverse, dy)


def attention(out, dq, dk, dv, dmask, q, k, v, mask, dout):
    kernels.attention.attention(out, lse := garbage(*q.shape[:3]), q, k, v, Scoring(0.3, mask))
    kernels.attention.attention_grad(dq, dk, dv, dmask, q, k, v, lse, dout, Scoring(0.3, mask))


def cross_entropy(dlogits, logits):
    kernels.loss.cross_entropy(garbage(35), softmax := garbage(*logits.shape), logits, LABELS)
    kernels.loss.cross_entropy_grad(dlogits, softmax, LABELS, random(35))


def head(dw, dbias, x, w, bias):
    kernels.head.head_loss(garbage(35), sums := garbage(2, 35), garbage(*x.shape), x, w, bias, LABELS, False, -100)
    kernels.head.head_weight_grad(dw, dbias, x, w, bias, LABELS, sums, random(35), False, -100)


def batch_norm(y, dx, dresidual, x, residual, dy):
    kernels.batch_norm.statistics(*(statistics := garbage(2, 17)), x)
    given = x, *statistics, *STATISTICS, residual
    kernels.batch_norm.normalize(y, *given, 1e-5, SILU)
    kernels.batch_norm.normalize_grad(dx, None, None, dresidual, *given, dy, 1e-5, SILU, False)


def convolving(module, name, window):
    def run(y, dx, dw, x, w, dy):
        getattr(module, name)(y, x, w, window)
        getattr(module, f"{name}_input_grad")(dx, dy, w, window)
        getattr(module, f"{name}_weight_grad")(dw, x, dy, window, beta=1.0)

    return run


def pooling(y, mean, dx, dmean, x, dy):
    kernels.pooling.max_pool(y, x, (3, 3), HALVING)
    kernels.pooling.max_pool_grad(dx, x, y, dy, (3, 3), HALVING)
    kernels.pooling.average_pool(mean, x, (3, 3), HALVING, True)
    kernels.pooling.average_pool_grad(dmean, dy, (3, 3), HALVING, True)


def lstm(y, dgates, dhidden, given, state, w, dy):
    cells, gates = garbage(*y.shape), garbage(*given.shape)
    kernels.lstm.lstm(y, garbage(*state.shape), cells, gates, given, state, state, w, False)
    kernels.lstm.lstm_grad(dgates, dhidden, garbage(*state.shape), cells, gates, state, w, dy, None, False)


def broadcasting(product, total, turned, a, b):
    kernels.broadcasting.combine(product, a, b, "multiply")
    kernels.broadcasting.reduce(total, a, a)
    kernels.broadcasting.copy(turned, a.T)


# A function, the shapes of what it writes, and those of what it reads.
CASES = {
    "product": (products, [(1100, 531)], [(1100, 300), (300, 531), (531,)]),
    "shallow product": (products, [(7, 5001)], [(7, 9), (9, 5001), (5001,)]),
    "weight's product": (lambda c, a, b: blas.gemm(c, a, b, trans_a=True), [(251, 33)], [(300, 251), (300, 33)]),
    "input's product": (lambda c, a, b: blas.gemm(c, a, b, trans_b=True), [(70, 33)], [(70, 300), (33, 300)]),
    "column sum": (lambda out, g: kernels.linear.column_sum(out, g, 1.0), [(19,)], [(3000, 19)]),
    "embedding": (lambda table, g: kernels.linear.add_rows(table, np.arange(900) % 3, g), [(4, 19)], [(900, 19)]),
    "gelu": (kernels.activations.gelu_with_slope, [(51,)] * 2, [(51,)]),
    "swiglu": (kernels.activations.swiglu_grad, [(51,)] * 2, [(51,)] * 3),
    "softmax": (kernels.attention.softmax, [(3, 51)], [(3, 51)]),
    "dropout": (lambda out, x: kernels.dropout.dropout(out, x, 1, 0.3, 1.7), [(51,)], [(51,)]),
    "layer norm": (layer_norm, [(90, 37), (90, 37), (37,)], [(90, 37), (37,), (90, 37)]),
    "rms norm": (rms_norm, [(90, 37), (90, 37), (37,)], [(90, 37), (37,), (90, 37)]),
    "attention": (attention, [*[HEADS] * 4, (37, 37)], [*[HEADS] * 3, (37, 37), HEADS]),
    "cross entropy": (cross_entropy, [(35, 19)], [(35, 19)]),
    "head": (head, [(9, 19), (19,)], [(35, 9), (9, 19), (19,)]),
    "batch norm": (batch_norm, [IMAGE] * 3, [IMAGE] * 3),
    "winograd": (
        convolving(winograd, "convolution", SAME),
        [IMAGE, IMAGE, (17, 17, 3, 3)],
        [IMAGE, (17, 17, 3, 3), IMAGE],
    ),
    "unfolding": (
        convolving(unfolding, "convolution", HALVING),
        [HALVED, IMAGE, (17, 17, 3, 3)],
        [IMAGE, (17, 17, 3, 3), HALVED],
    ),
    "pointwise": (
        convolving(unfolding, "convolution", Window((1, 1), (0, 0))),
        [IMAGE, IMAGE, (17, 17, 1, 1)],
        [IMAGE, (17, 17, 1, 1), IMAGE],
    ),
    "depthwise": (
        convolving(kernels.depthwise, "depthwise", HALVING),
        [HALVED, IMAGE, (17, 1, 3, 3)],
        [IMAGE, (17, 1, 3, 3), HALVED],
    ),
    "pooling": (pooling, [HALVED, HALVED, IMAGE, IMAGE], [IMAGE, HALVED]),
    "lstm": (lstm, [(5, 3, 19), (5, 3, 76), (3, 19)], [(5, 3, 76), (3, 19), (76, 19), (5, 3, 19)]),
    "broadcasting": (broadcasting, [(700, 19), (19,), (19, 700)], [(700, 19), (700, 1)]),
}


def assert_rounded_once(run, reference, written, read, dtype):
    arrays = [random(*shape, seed=seed).astype(dtype) for seed, shape in enumerate([*written, *read])]
    wide = [array.astype(FLOAT32) for array in arrays]
    run(*arrays)
    reference(*wide)
    for found, exact in zip(arrays, wide):
        assert_allclose(found.astype(FLOAT32), exact, rtol=STEP[dtype], atol=2e-6 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, BFLOAT16) for name in CASES), ("product", FLOAT16), ("softmax", FLOAT16)], ids=str
)
def test_results_are_rounded_once(name, dtype, monkeypatch):
    monkeypatch.setattr(kernels.head, "is_native", lambda *_: False)  # where it is, the logits' gradient is rounded too
    run, written, read = CASES[name]
    assert_rounded_once(run, run, written, read, dtype)


# In float32, any processor runs the same calls into the library.
NATIVE = [FLOAT32, *[BFLOAT16] * onednn.has_bfloat16()]


@needs_onednn
@pytest.mark.parametrize("dtype", NATIVE, ids=str)
@pytest.mark.parametrize("window", [SAME, HALVING, Window((2, 1), (0, 2))])
def test_onednn_convolutions(any_threads, window, dtype):
    result = (3, 20, *((size + 2 * before - 3) // stride + 1 for size, stride, before in zip(IMAGE[2:], *window[:2])))
    ways = (convolving(module, "convolution", window) for module in (onednn_convolution, unfolding))
    assert_rounded_once(*ways, [result, IMAGE, (20, 17, 3, 3)], [IMAGE, (20, 17, 3, 3), result], dtype)


@needs_onednn
def test_a_product_that_onednn_lacks_goes_to_our_loops(monkeypatch):
    monkeypatch.setattr(blas, "is_native", lambda *_: True)
    a, b, out = random(40, 50).astype(BFLOAT16), random(50, 60), garbage(40, 60)
    blas.gemm(out, a, b)
    close(out, a.astype(FLOAT32) @ b)
