import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from kernel_checks import close, eager, garbage, random
from numpy.testing import assert_allclose, assert_array_equal

from autostrategy.kernels import activations, attention, blas, linear, loss, norms, threads, update
from autostrategy.utils import cache_lock

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the references' inf and NaN

ULP = np.finfo(np.float32).eps
NOT_FINITE = [np.nan, np.inf, -np.inf]


@pytest.mark.usefixtures("any_threads", "any_blas")
class TestProducts:
    @pytest.mark.parametrize("trans_a", [False, True])
    @pytest.mark.parametrize("trans_b", [False, True])
    def test_gemm(self, trans_a, trans_b):
        sizes = [(1, 1, 1), (1, 40, 3), (9, 1, 5), (7, 19, 1), (5, 3, 0), (0, 3, 2), (8, 16, 8)]
        for m, n, k in sizes + [(251, 531, 263), (33, 2100, 530), (600, 20, 600)]:
            a, b, bias, before = random(m, k), random(k, n, seed=1), random(n), random(m, n, seed=2)
            operands = a.T.copy() if trans_a else a, b.T.copy() if trans_b else b, trans_a, trans_b
            product = a.astype(float) @ b
            out = garbage(m, n)
            blas.gemm(out, *operands, 0.0)
            close(out, product, 2e-4)
            out = before.copy()
            blas.gemm(out, *operands, 0.5, bias)
            close(out, product + 0.5 * before + bias, 2e-4)

    def test_gemm_keeps_within_a_slice_of_columns(self):
        whole, a, b = garbage(11, 40), random(11, 30)[:, 2:9], random(7, 50)[:, 5:26]
        blas.gemm(whole[:, 3:24], a, b)
        close(whole[:, 3:24], a @ b)
        assert np.isnan(whole).sum() == 11 * 19

    @pytest.mark.parametrize("bad", NOT_FINITE)
    def test_gemm_passes_on_what_is_not_finite(self, bad):
        out, a, b = garbage(9, 21), random(9, 5), random(5, 21)
        a[2, 3], b[3, 20] = bad, 0
        blas.gemm(out, a, b)
        close(out, (a[:, :, None] * b).sum(axis=1))


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (3, 67, 53)])
def test_column_sum(any_threads, shape):
    g, out = random(*shape), garbage(shape[-1])
    expected = g.reshape(-1, shape[-1]).sum(axis=0, dtype=float)
    linear.column_sum(out, g, 0.0)
    close(out, expected)
    linear.column_sum(out, g, 2.0)
    close(out, 3 * expected, 3e-5)


def normal_gate(x):
    return np.vectorize(math.erfc)(-x / 2**0.5) / 2, np.exp(-x * x / 2) / (2 * np.pi) ** 0.5


def logistic_gate(u, slope=1):
    s, rest = 1 / (1 + np.exp(-u)), 1 / (1 + np.exp(u))
    return s, s * rest * slope


def tanh_gate(x):
    c = (8 / np.pi) ** 0.5
    return logistic_gate(c * (x + 0.044715 * x**3), c * (1 + 3 * 0.044715 * x**2))


def gelu_grad(dx, x, dy, approximate):
    out, slope, alone = garbage(3, *x.shape)
    activations.gelu_with_slope(out, slope, x, approximate)
    activations.gelu(alone, x, approximate)
    close(out, alone, 1e-6)
    activations.multiply(dx, slope, dy)


# Each activation is x * gate(x): its kernels, their last arguments, the gate with its slope, and Paddle's op.
ACTIVATIONS = {
    "gelu": (activations.gelu, gelu_grad, [False], normal_gate, F.gelu),
    "tanh gelu": (activations.gelu, gelu_grad, [True], tanh_gate, F.gelu),
    "silu": (activations.silu, activations.silu_grad, [], logistic_gate, F.silu),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
class TestActivations:
    def test_against_paddle_in_place(self, any_threads, name):
        forward, backward, options, _, op = ACTIVATIONS[name]
        x, dy = 3 * random(7, 53), random(7, 53, seed=1)
        expected = eager(lambda x: op(x, *options), [x], dy)
        backward(dy, x, dy, *options)
        forward(x, x, *options)
        close([x, dy], expected)

    def test_within_a_few_ulp_everywhere(self, name):
        forward, backward, options, gate, _ = ACTIVATIONS[name]
        large = np.geomspace(1e-30, 3e38, 500)
        x = np.concatenate([np.linspace(-20, 20, 20001), large, -large, NOT_FINITE]).astype(np.float32)
        out, dx, exact = np.zeros_like(x), np.zeros_like(x), x.astype(float)
        forward(out, x, *options)
        backward(dx, x, np.ones_like(x), *options)
        value, slope = gate(exact)
        assert_allclose(out, exact * value, rtol=4 * ULP, atol=ULP / 4)
        assert_allclose(dx, value + exact * slope, rtol=4 * ULP, atol=2 * ULP)


def test_swiglu(any_threads):
    gate, up, dy = 4 * random(5, 43), random(5, 43, seed=1), random(5, 43, seed=2)
    gate[0, :3] = [np.nan, 1e30, -1e30]
    out, dgate, dup = garbage(3, 5, 43)
    activations.swiglu(out, gate, up)
    activations.swiglu_grad(dgate, dup, gate, up, dy)
    s, slope = logistic_gate(gate.astype(float))
    close([out, dgate, dup], [gate * s * up, dy * up * (s + gate * slope), dy * gate * s])


def run_layer_norm(x, scale, bias, dy):
    (out, dx), (mean, variance) = garbage(2, *x.shape), garbage(2, len(x))
    dscale, dbias = (None, None) if scale is None else garbage(2, x.shape[1])
    norms.layer_norm(out, mean, variance, x, scale, bias, 1e-5)
    norms.layer_norm_grad(dx, dscale, dbias, x, scale, mean, variance, dy, 1e-5)
    return out, dx, dscale, dbias, mean, variance


def run_rms_norm(x, scale, dy):
    (out, dx), inv_rms, dscale = garbage(2, *x.shape), garbage(len(x)), garbage(x.shape[1])
    norms.rms_norm(out, inv_rms, x, scale, 1e-6)
    norms.rms_norm_grad(dx, dscale, x, scale, inv_rms, dy)
    return out, dx, dscale, inv_rms


@pytest.mark.usefixtures("any_threads")
class TestNorms:
    @pytest.mark.parametrize("shape", [(1, 3), (13, 37), (9, 256)])
    def test_layer_norm(self, shape):
        x, dy, (scale, bias) = random(*shape) + 1, random(*shape, seed=1), random(2, shape[1])
        expected = eager(lambda *args: F.layer_norm(args[0], shape[1], *args[1:]), [x, scale, bias], dy)
        for pair in zip(run_layer_norm(x, scale, bias, dy), [*expected, x.mean(1), x.var(1)], strict=True):
            close(*pair)

    def test_layer_norm_without_weights_far_from_zero(self):
        x, dy = random(4, 37) + 1000, random(4, 37, seed=1)
        expected = eager(lambda x: F.layer_norm(x, 37), [x.astype(float)], dy.astype(float))
        close(run_layer_norm(x, None, None, dy)[:2], expected, 3e-4)

    @pytest.mark.parametrize("shape", [(1, 3), (13, 37), (9, 256)])
    def test_rms_norm(self, shape):
        x, dy, scale = random(*shape) + 1, random(*shape, seed=1), random(shape[1])
        expected = eager(lambda x, w: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt() * w, [x, scale], dy)
        for pair in zip(run_rms_norm(x, scale, dy), [*expected, (x * x).mean(1) ** -0.5], strict=True):
            close(*pair)

    @pytest.mark.parametrize("bad", NOT_FINITE)
    @pytest.mark.parametrize("where", ["x", "dy"])
    def test_a_bad_value_spoils_its_own_row_and_the_scale_gradient(self, bad, where):
        x, dy, scale = random(5, 21), random(5, 21, seed=1), random(21)
        {"x": x, "dy": dy}[where][3, 20] = bad
        for _, dx, dscale, *_ in run_layer_norm(x, scale, scale, dy), run_rms_norm(x, scale, dy):
            assert_array_equal(np.isfinite(dx).all(axis=1), np.arange(5) != 3)
            assert not np.isfinite(dscale).all()


def exact_softmax(x):
    e = np.exp(x.astype(float) - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("width", [1, 16, 45])
def test_softmax(any_threads, width):
    x, dy, (y, dx) = 5 * random(2, 7, width), random(2, 7, width, seed=1), garbage(2, 2, 7, width)
    attention.softmax(y, x)
    attention.softmax_grad(dx, y, dy)
    close([y, dx], eager(F.softmax, [x], dy))


def test_softmax_of_extreme_rows():
    x, y = random(7, 19), garbage(7, 19)
    x[:5, 17] = [*NOT_FINITE, 3e38, -3e38]
    x[5], x[6] = -np.inf, np.linspace(-80, 0, 19)
    attention.softmax(y, x)
    assert_allclose(y, exact_softmax(x), rtol=4 * ULP)
    assert y[2, 17] == 0


def causal(queries, keys, removed=-np.inf):
    return np.triu(np.full((queries, keys), removed, np.float32), 1 + max(keys - queries, 0))


def check_attention(q, k, v, mask, dout, outputs=None):
    out, dq, dk, dv = outputs or [garbage(*each.shape) for each in (dout, q, k, v)]
    lse = garbage(*q.shape[:3])
    dmask = None if mask is None else garbage(*mask.shape)
    attention.attention(out, lse, q, k, v, attention.Scoring(0.25, mask))
    attention.attention_grad(dq, dk, dv, dmask, q, k, v, lse, dout, attention.Scoring(0.25, mask))
    # Scores stay in float32, as in the unfused graph, where a large mask rounds them away.
    scores = q @ k.swapaxes(2, 3) * 0.25 + (0 if mask is None else mask)
    p, dp = exact_softmax(scores), dout @ v.swapaxes(2, 3)
    ds = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) * 0.25
    expected = p @ v, ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dout
    for actual, exact in zip([out, dq, dk, dv], expected):
        finite = np.isfinite(exact)
        assert_array_equal(np.isfinite(actual), finite)
        close(actual[finite], exact[finite], 2e-5)
    if mask is not None and np.isfinite(ds).all():
        shared = tuple(axis for axis, size in enumerate((1,) * (4 - mask.ndim) + mask.shape) if size == 1)
        close(dmask, 4 * ds.sum(shared).reshape(mask.shape), 1e-4)
    return lse, scores


def attention_inputs(queries, keys, dim=12, v_dim=12):
    shapes = [(queries, dim), (keys, dim), (keys, v_dim), (queries, v_dim)]
    return [random(2, 3, *shape, seed=seed) for seed, shape in enumerate(shapes)]


MASKS = {
    "none": lambda queries, keys: None,
    "causal": causal,
    "finite causal": lambda queries, keys: causal(queries, keys, -1e4),
    "padding": lambda queries, keys: causal(keys, keys)[[keys // 3, -1]].reshape(2, 1, 1, keys),
    "per head": lambda queries, keys: random(1, 3, queries, keys) + causal(queries, keys)[::-1],
    "window": lambda queries, keys: causal(queries, keys) + np.tril(np.full((queries, keys), -1e4, "f"), -20),
    "left padding": lambda queries, keys: causal(keys, keys, -3e38)[keys // 3, ::-1].copy(),
    "all far below": lambda queries, keys: np.full((1, 1, 1, keys), -1e9, np.float32),
}


@pytest.mark.usefixtures("any_threads")
class TestAttention:
    @pytest.mark.parametrize("mask", MASKS)
    def test_against_the_formula(self, mask):
        for sizes in [(1, 1, 1, 1), (5, 70, 7, 19), (71, 33, 24, 8), (128, 128, 64, 64)]:
            q, k, v, dout = attention_inputs(*sizes)
            lse, scores = check_attention(q, k, v, MASKS[mask](*sizes[:2]), dout)
            close(lse, np.logaddexp.reduce(scores.astype(float), axis=-1))

    def test_on_views_of_a_fused_projection(self):
        qkv, dqkv = (each.swapaxes(1, 2) for each in (random(2, 41, 3, 60), garbage(2, 41, 3, 60)))
        dout, out = (each.swapaxes(1, 2) for each in (random(2, 41, 3, 20), garbage(2, 41, 3, 20)))
        check_attention(*np.split(qkv, 3, -1), causal(41, 41), dout, [out, *np.split(dqkv, 3, -1)])

    @pytest.mark.parametrize("bad", NOT_FINITE)
    @pytest.mark.parametrize("where", ["q", "k", "v", "dout", "mask"])
    def test_a_mask_hides_no_bad_value(self, where, bad):
        q, k, v, dout = attention_inputs(70, 70)
        mask = causal(70, 70)
        spots = {"q": q[1, 2, 0], "k": k[1, 2, 69], "v": v[1, 2, 69], "dout": dout[1, 2, 0], "mask": mask[0]}
        spots[where][-1] = bad
        check_attention(q, k, v, mask, dout)

    def test_a_key_is_not_skipped_if_its_product_outweighs_the_mask(self):
        q, k, v, dout = attention_inputs(70, 70)
        q[0, 0, 0], k[0, 0, 69] = 1, 40
        check_attention(q, k, v, causal(70, 70, -115), dout)

    def test_a_query_that_sees_no_key_gives_nan(self):
        q, k, v, dout = attention_inputs(70, 70)
        mask = causal(70, 70)
        mask[:32] = -np.inf
        check_attention(q, k, v, mask, dout)


def run_cross_entropy(logits, labels, dloss, ignore_index):
    value, (softmax, dlogits) = garbage(*labels.shape), garbage(2, *logits.shape)
    loss.cross_entropy(value, softmax, logits, labels, ignore_index)
    loss.cross_entropy_grad(dlogits, softmax, labels, dloss, ignore_index)
    return value, dlogits


class TestCrossEntropy:
    @pytest.mark.parametrize("ignore_index", [-100, 2])
    @pytest.mark.parametrize("spread", [3, 300])
    def test_against_paddle(self, any_threads, ignore_index, spread):
        logits, dloss = spread * random(3, 7, 37), random(3, 7, 1)
        labels = np.random.default_rng(0).integers(37, size=(3, 7, 1))
        labels[0, :2], logits[0, 0, 5], logits[1, 0, labels[1, 0] - 1] = ignore_index, np.nan, -np.inf

        def reference(x):
            return paddle._C_ops.cross_entropy_with_softmax(
                x, paddle.to_tensor(labels), False, True, True, ignore_index, -1
            )[1]

        for pair in zip(run_cross_entropy(logits, labels, dloss, ignore_index), eager(reference, [logits], dloss)):
            close(*pair)

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_a_bad_logit_spoils_its_row(self, bad):
        logits = random(2, 19)
        logits[1, 18] = bad
        value, dlogits = run_cross_entropy(logits, np.array([0, 0]), random(2), -100)
        assert_array_equal(np.isnan(value), [False, True])
        assert_array_equal(np.isnan(dlogits).all(axis=1), [False, True])

    @pytest.mark.parametrize("label", [-1, 5])
    def test_a_label_out_of_range_raises(self, label):
        with pytest.raises(ValueError, match=f"label {label} is out of range for 5 classes"):
            run_cross_entropy(random(2, 5), np.array([0, label]), random(2), -100)


def follow_paddle(make_optimizer, step):
    """Compare ten steps on gradients from far below epsilon to far above, given at 4 times their size."""
    ours, sizes = random(203), np.geomspace(1e-12, 10, 203, dtype=np.float32)
    theirs = paddle.create_parameter([203], "float32", default_initializer=paddle.nn.initializer.Assign(ours))
    optimizer = make_optimizer([theirs])
    for count in range(1, 11):
        grad = random(203, seed=count) * sizes
        theirs.grad = paddle.to_tensor(grad)
        optimizer.step()
        step(ours, 4 * grad, count)
    close(ours, theirs.numpy(), 1e-6)


@pytest.mark.usefixtures("any_threads")
class TestUpdates:
    @pytest.mark.parametrize(("l2", "decay"), [(0.0, 0.0), (0.1, 0.0), (0.0, 0.1)])
    def test_adam(self, l2, decay):
        kind, moments = paddle.optimizer.AdamW if decay else paddle.optimizer.Adam, np.zeros((2, 203), "f")
        follow_paddle(
            lambda params: kind(0.01, parameters=params, weight_decay=l2 or decay or None),
            lambda p, g, t: update.adam(p, g, *moments, 0.25, 0.01, 0.9, 0.999, 1e-8, 0.9**t, 0.999**t, l2, decay),
        )

    @pytest.mark.parametrize("nesterov", [False, True])
    def test_momentum(self, nesterov):
        velocity = np.zeros(203, np.float32)
        follow_paddle(
            lambda params: paddle.optimizer.Momentum(0.01, 0.9, params, nesterov, weight_decay=0.1),
            lambda p, g, _: update.momentum(p, g, velocity, 0.25, 0.01, 0.9, nesterov, 0.1),
        )

    def test_sgd(self):
        follow_paddle(
            lambda params: paddle.optimizer.SGD(0.01, params, weight_decay=0.1),
            lambda p, g, _: update.sgd(p, g, 0.25, 0.01, 0.1),
        )

    def test_adam_flushes_denormals_but_not_nan(self):
        param, grad, moments = np.ones(2, "f"), np.array([0, np.nan], "f"), np.full((2, 2), 1e-39, "f")
        update.adam(param, grad, *moments, 1, 0.01, 0.9, 0.999, 1e-8, 0.9, 0.999, 0, 0)
        assert_array_equal([param, *moments], [[1, np.nan], [0, np.nan], [0, np.nan]])

    def test_add_into_touches_only_its_slice(self):
        acc, x = np.ones(50, np.float32), random(37)
        update.add_into(acc[3:40], x)
        assert_array_equal(acc, 1 + np.pad(x, (3, 10)))

    @pytest.mark.parametrize("value", [0.1, 1e30, 1e-30])
    def test_sum_of_squares_keeps_its_precision(self, value):
        g = np.full(3_000_001, value, np.float32)
        assert_allclose(update.sum_of_squares(g), len(g) * float(g[0]) ** 2, rtol=1e-9)

    @pytest.mark.parametrize("bad", NOT_FINITE)
    def test_sum_of_squares_shows_a_bad_value(self, bad):
        assert not math.isfinite(update.sum_of_squares(np.insert(random(100), 41, bad)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: update.add_into(random(4), random(5)), "4 elements"),
        (lambda: update.add_into(random(8)[::2], random(4)), "C-contiguous"),
        (lambda: update.add_into(random(4), np.zeros(4)), "float64"),
        (lambda: blas.gemm(random(2, 3), random(2, 4), random(5, 3)), r"shape \(4, 3\)"),
        (lambda: blas.gemm(random(2, 3), random(4, 2).T, random(4, 3)), "last axis is contiguous"),
        (lambda: blas.gemm(np.broadcast_to(random(3), (1, 3)), random(1, 4), random(4, 3)), "read-only"),
        (lambda: update.add_into(np.frombuffer(bytes(16), np.float32), random(4)), "read-only"),
        (lambda: threads.set_threads(0), "at least 1"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_read_only_inputs_are_accepted():
    acc = np.ones(3, np.float32)
    update.add_into(acc, np.frombuffer(acc.tobytes(), np.float32))
    assert_array_equal(acc, 2)


def compiles_in_a_new_process(cache):
    code = "import sys, numpy as n, autostrategy.kernels.update as u; x = n.ones(1, 'f'); u.add_into(x, x); "
    code += "print(x, 'numba' in sys.modules)"
    env = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True, timeout=90)
    assert done.stdout.startswith("[2.] ")
    assert not done.stderr
    return done.stdout.endswith("True\n")


@pytest.mark.slow
def test_float32_kernels_do_not_import_ml_dtypes():
    code = "import sys, numpy as n, autostrategy_passes.fusion, autostrategy.kernels.blas as b; "
    code += "x = n.ones((2, 2), 'f'); b.gemm(x.copy(), x, x); sys.exit('ml_dtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=120)


@pytest.mark.slow
def test_a_second_process_runs_without_numba_unless_the_cache_is_damaged(tmp_path):
    assert compiles_in_a_new_process(tmp_path)
    assert not compiles_in_a_new_process(tmp_path)
    (stored,) = tmp_path.glob("*/*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert compiles_in_a_new_process(tmp_path)


@pytest.mark.slow
def test_a_process_that_is_stopped_while_it_compiles_blocks_no_other(tmp_path):
    # numba is imported only to compile, so this process stops with the lock in its hands.
    code = "import os, signal, sys, numpy as n, autostrategy.kernels.update as u; x = n.ones(1, 'f'); "
    code += (
        "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'numba' and os.kill(os.getpid(), signal.SIGSTOP)); "
    )
    code += "u.add_into(x, x)"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}) as holder:
        try:
            assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
            assert compiles_in_a_new_process(tmp_path)
            assert not compiles_in_a_new_process(tmp_path)
        finally:
            holder.kill()


def test_a_holder_that_still_runs_is_waited_for_up_to_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_lock, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(cache_lock, "_PATIENCE_SECONDS", 1)

    def enter(timeout):
        with cache_lock.cache_lock([tmp_path / "lock"], timeout):
            return True

    with ThreadPoolExecutor(2) as pool:
        with cache_lock.cache_lock([tmp_path / "lock"], 60):
            patient, hasty = pool.submit(enter, 60), pool.submit(enter, 2)
            assert hasty.result(30) and not patient.done()
        assert patient.result(30)


@pytest.mark.slow
def test_kernels_run_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()
    assert compiles_in_a_new_process(tmp_path / "file" / "cache")


_OTHER_TILES = """
import numpy as np
from autostrategy.kernels import blas, tiles
tiles._PAIRS_PANELS, blas.uses_mkl = not tiles._PAIRS_PANELS, lambda: False
for columns in (1, 16, 17, 32, 33, 48, 50, 531):
    shapes = (23, 300), (300, columns), (columns,), (23, columns + 3)
    a, b, bias, before = (np.random.rand(*shape).astype("f") for shape in shapes)
    out = before.copy()
    blas.gemm(out[:, :columns], a, b, beta=0.5, bias=bias)
    before[:, :columns] = a @ b + before[:, :columns] / 2 + bias
    np.testing.assert_allclose(out, before, rtol=1e-5)
"""


@pytest.mark.slow
def test_the_tiles_of_the_other_vector_width(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", _OTHER_TILES], env=environment, check=True, timeout=300)
