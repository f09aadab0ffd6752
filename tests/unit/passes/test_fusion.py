"""Each fusion, forward and backward, against the unfused graph and eager Paddle."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from formulas import FUSED, HEADS, Formula, attend, kinds, weighted, written_layer_norm
from numpy.testing import assert_allclose
from parity import eager_step, weights_of
from rounding import STEP, amp

from autostrategy import auto, kernels
from autostrategy.models.attention import causal_attention
from autostrategy.models.llama import rotate
from autostrategy_passes.fusion import base, head


def by_head(x, heads):
    return x.reshape([2, 5, heads, -1]).transpose(HEADS)


def sectioned(x):
    q, k, v = (by_head(part, 2) for part in paddle.split(x, [8, 8, 12], -1))
    return paddle.matmul(F.softmax(q @ k.transpose([0, 1, 3, 2]) / 3), v)


def indexed(x):
    qkv = x.reshape([2, 5, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
    return causal_attention(qkv[0], qkv[1], qkv[2])


def grouped(repeat):
    def function(x, wk, wv):
        k, v = (repeat((x @ w).reshape([2, 5, 2, 4])).transpose(HEADS) for w in (wk, wv))
        return causal_attention(by_head(x, 4), k, v)

    return function


def swapped_rotary(x):
    angles = paddle.arange(40, dtype="float32").reshape([1, 5, 1, 8])
    return x * paddle.cos(angles) + paddle.concat([-x[..., 4:], x[..., :4]], -1) * paddle.sin(angles)


def norm_by_var(x):
    return (x - x.mean(-1, keepdim=True)) * paddle.rsqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)


def rms(x, axis=-1):
    return x * paddle.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-6)


def shared_product(x, w, bias):
    product = x @ w
    return (product + bias) * product


def convolving(options):
    return lambda x, w, bias: F.conv2d(x, w, bias, **options)


def labels():
    return (paddle.arange(6) % 4).reshape([2, 3])


X, IMAGE = (2, 3, 19), (3, 2, 7, 6)
# A function, the shapes of its input and weights, the ops that it must have, and those that must be gone.
CASES = {
    "linear": (F.linear, [X, (19, 7), (7,)], "linear linear_input_grad linear_weight_grad bias_grad", "matmul"),
    "transposed": (lambda x, w: paddle.matmul(x, w, transpose_y=True), [X, (7, 19)], "linear", "matmul"),
    "weight used twice": (lambda x, w: x + (x @ w) @ w, [X, (19, 19)], "linear_add", "matmul"),
    "product of weights": (lambda x, a, b: x @ (a @ b), [X, (19, 2), (2, 5)], "linear", "matmul"),
    "product used twice": (shared_product, [X, (19, 7), (7,)], "linear bias_add", "matmul add_grad"),
    "broadcasts": (lambda x, a, b, c: x + a + b + c, [X, (3, 1), (2, 1, 19), (1,)], "bias_grad", "add_grad"),
    "both broadcast": (lambda x, a: x + a, [(2, 3, 1), (4,)], "bias_grad", "add_grad"),
    "gelu": (F.gelu, [X], "fused_gelu fused_gelu_grad", "gelu"),
    "tanh gelu": (lambda x: F.gelu(x, approximate=True), [X], "fused_gelu", "gelu"),
    "silu": (lambda x: F.silu(x) - x * F.sigmoid(x) * 3, [X], "fused_silu", "silu sigmoid"),
    "relu": (F.relu, [X], "fused_relu fused_relu_grad", "relu"),
    "swiglu": (lambda x, up: up * F.silu(x), [X, X], "fused_swiglu", "silu"),
    "swiglu op": (F.swiglu, [X, X], "fused_swiglu", "swiglu"),
    "broadcast gate": (lambda x, up: up * F.silu(x), [X, (19,)], "fused_silu", "fused_swiglu"),
    "softmax": (F.softmax, [X], "fused_softmax", "softmax"),
    "softmax of columns": (lambda x: F.softmax(x, 1), [X], "softmax", "fused_softmax"),
    "cross entropy": (
        lambda x: F.cross_entropy(x, labels(), ignore_index=1, reduction="none"),
        [X],
        "fused_cross_entropy",
        "cross_entropy_with_softmax",
    ),
    "layer norm": (lambda x, w, b: F.layer_norm(x, 19, w, b), [X, (19,), (19,)], "fused_layer_norm", "layer_norm"),
    "norm of two axes": (lambda x: x + F.layer_norm(x, [3, 19]), [X], "fused_layer_norm_add", "layer_norm"),
    "written layer norm": (written_layer_norm, [X, (19,), (19,)], "fused_layer_norm", "mean divide"),
    "norm by var": (norm_by_var, [X], "fused_layer_norm", "mean rsqrt"),
    "rms norm": (lambda x, w: w * rms(x), [X, (19,)], "fused_rms_norm", "mean rsqrt"),
    "rms of columns": (lambda x: rms(x, 1), [X], "rsqrt", "fused_rms_norm"),
    "sectioned qkv": (sectioned, [(2, 5, 28)], "attention", "split transpose reshape view matmul"),
    "indexed qkv": (indexed, [(2, 5, 24)], "attention constant", "slice transpose triu"),
    "one tensor as qkv": (lambda x: attend(x, x, x), [(2, 2, 5, 4)], "attention", "matmul"),
    "overlapping qkv": (lambda x: attend(x[..., :4], x[..., 2:6], x[..., 8:]), [(2, 2, 5, 12)], "attention", "matmul"),
    "cross attention": (attend, [(2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3)], "attention", "matmul"),
    "learnt mask": (lambda x, m: attend(x, x, x, m), [(2, 2, 5, 4), (5, 5)], "attention", "softmax"),
    "interleaved heads": (
        grouped(lambda x: x.repeat_interleave(2, 2)),
        [(2, 5, 16), (16, 8), (16, 8)],
        "attention",
        "repeat_interleave transpose",
    ),
    "tiled heads": (
        grouped(lambda x: x.unsqueeze(3).tile([1, 1, 1, 2, 1]).reshape([2, 5, 4, 4])),
        [(2, 5, 16), (16, 8), (16, 8)],
        "attention",
        "tile transpose",
    ),
    "alternating heads": (
        grouped(lambda x: x.unsqueeze(2).tile([1, 1, 2, 1, 1]).reshape([2, 5, 4, 4])),
        [(2, 5, 16), (16, 8), (16, 8)],
        "attention tile",
        "matmul",
    ),
    "Paddle's attention": (
        lambda x: F.scaled_dot_product_attention(x, x * 2, -x, is_causal=True),
        [(2, 5, 2, 4)],
        "attention",
        "matmul transpose triu",
    ),
    "rotary": (lambda x: rotate(by_head(x, 2)), [(2, 5, 12)], "rotary rotary_grad", "concat transpose cos"),
    "swapped rotary": (swapped_rotary, [(2, 5, 2, 8)], "rotary", "concat slice"),
    "views": (lambda x: x.flatten(1).unsqueeze(0).transpose([1, 0, 2]), [X], "view", "flatten transpose"),
    "idle cast": (lambda x: paddle.cast(x.sin(), "float32").cos(), [X], "sin", "cast"),
    "repeated work": (lambda x: paddle.sin(x) * paddle.sin(x), [X], "sin", ""),
    "embedding": (
        lambda x, table: x * F.embedding(labels(), table, padding_idx=2) + F.embedding(labels(), table),
        [X, (5, 19)],
        "embedding_rows_grad",
        "embedding_grad",
    ),
    "grouped convolution": (convolving({"groups": 2}), [IMAGE, (6, 1, 3, 3), (6,)], "convolution", "conv2d"),
    "depthwise": (convolving({"groups": 2, "padding": "SAME"}), [IMAGE, (2, 1, 4, 3), (2,)], "depthwise", "conv2d"),
    "transposed convolution": (
        lambda x, w: F.conv2d_transpose(x, w, stride=2, padding=1, output_padding=1),
        [IMAGE, (2, 3, 3, 2)],
        "convolution_transpose convolution convolution_weight_grad",
        "conv2d_transpose",
    ),
    "transposed depthwise": (
        lambda x, w: F.conv2d_transpose(x, w, stride=2, dilation=2, groups=2),
        [IMAGE, (2, 1, 3, 2)],
        "depthwise_transpose",
        "depthwise_conv2d_transpose",
    ),
    "pooling": (
        lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, "SAME"),
        [IMAGE],
        "max_pool average_pool_grad",
        "pool2d",
    ),
    "squeeze and excite": (
        lambda x, scale: scale * x * F.hardsigmoid(F.adaptive_avg_pool2d(x, 1) + x.mean([-1, 2], keepdim=True)),
        [IMAGE, (2, 1, 1)],
        "gate gate_grad plane_mean fused_activation",
        "pool2d mean hardsigmoid",
    ),
    "piecewise": (
        lambda x: F.hardswish(4 * x) + F.relu6(4 * x) - F.leaky_relu(x, 0.2) * F.hardtanh(x, -0.5),
        [X],
        "fused_activation",
        "hardswish relu6 leaky_relu hardtanh",
    ),
    "head": (
        lambda x, w, b: F.cross_entropy(
            F.linear(x, w, b)[:, :-1].flatten(0, 1), 7 * labels().flatten(), ignore_index=7, reduction="none"
        ),
        [(2, 4, 19), (19, 37), (37,)],
        "head_loss head_weight_and_bias_grad",
        "linear fused_cross_entropy",
    ),
    "tied head": (
        lambda x, w: F.cross_entropy(paddle.matmul(x, w, transpose_y=True), 12 * labels(), reduction="none"),
        [X, (37, 19)],
        "head_loss head_weight_grad",
        "linear fused_cross_entropy",
    ),
    "head of some classes": (
        lambda x, w: F.cross_entropy((x @ w)[..., 1:], labels(), reduction="none"),
        [X, (19, 37)],
        "fused_cross_entropy",
        "head_loss",
    ),
}
for name, options in {
    "plain": {},
    "strided": {"stride": [2, 3], "padding": [1, 2]},
    "dilated": {"dilation": [2, 1], "padding": [0, 3, 2, 1]},
    "same": {"stride": 2, "padding": "SAME"},
    "valid": {"padding": "VALID"},
    "mostly padding": {"stride": 9, "padding": 4},
}.items():
    CASES[f"{name} convolution"] = (
        convolving(options),
        [IMAGE, (4, 2, 3, 2), (4,)],
        "convolution convolution_input_grad convolution_weight_grad",
        "conv2d add_grad",
    )

# These are fused only where they are large.
LARGE = {
    "arithmetic": (
        lambda x, a, b: (x * a - b) / (a * a + 1) - (b - x) * x + x / (x.square() + 2),
        [X, (3, 1), (19,)],
        "fused_add fused_subtract fused_multiply fused_divide fused_scale fused_sum",
        "add subtract multiply divide scale square subtract_grad multiply_grad divide_grad square_grad",
    ),
    "numerator that broadcasts": (lambda x, a: a / (x**2 + 1), [X, (19,)], "divide_grad", "divide pow pow_grad"),
    "sums": (
        lambda x: x.mean(1, keepdim=True) * x.sum([0, -1]).unsqueeze(1) + x.mean(),
        [X],
        "fused_sum fused_sum_grad",
        "mean sum mean_grad sum_grad",
    ),
    "copies": (
        lambda x, a: paddle.concat([*x.transpose([2, 0, 1]).split([4, 15])[::-1], a]).split(2, 1)[1],
        [X, (5, 2, 3)],
        "fused_transpose fused_concat fused_split",
        "transpose transpose_grad split split_with_num concat concat_grad",
    ),
}
CASES |= LARGE


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(head, "_FEWEST_LOGITS", 200)
    monkeypatch.setattr(kernels.head, "_MOST_LOGITS", 100)
    monkeypatch.setattr(kernels.head, "_FEWEST_CLASSES", 16)


class Trial:
    """One formula as eager Paddle, as an unfused graph and as a fused one."""

    def __init__(self, case, **settings):
        function, shapes, self.present, self.absent = case
        self.models = [Formula(function, shapes) for _ in range(3)]
        self.optimizer, *others = (paddle.optimizer.SGD(1.0, parameters=model.parameters()) for model in self.models)
        self.unfused, self.fused = (
            auto.Engine(model, weighted, optimizer, strategy=strategy)
            for model, optimizer, strategy in zip(self.models[1:], others, (settings, FUSED | settings))
        )
        rng = np.random.default_rng(2)
        self.x = rng.normal(size=shapes[0]).astype("float32")
        self.y = rng.normal(size=self.models[0](paddle.to_tensor(self.x)).shape).astype("float32")

    def compare(self, x):
        loss = eager_step(self.models[0], weighted, self.optimizer, x, self.y)
        for engine in (self.unfused, self.fused):
            assert_allclose(engine.step(x, self.y), loss, rtol=2e-5, atol=2e-5 * np.abs(x).max())
            for key, expected in weights_of(self.models[0]).items():
                assert_allclose(engine.state_dict()[key], expected, atol=1e-5 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("name", CASES)
def test_a_fusion_changes_the_program_and_not_the_result(name, monkeypatch):
    if name in LARGE:
        monkeypatch.setattr(base, "FEWEST_ELEMENTS", 1)
    trial = Trial(CASES[name])
    trial.compare(trial.x)
    found = kinds(trial.fused)
    assert [kind for kind in trial.present.split() if not found[kind]] == []
    assert [kind for kind in trial.absent.split() if found[kind]] == []
    assert found["sin"] <= 1


@pytest.mark.parametrize("level", ["o1", "o2"])
@pytest.mark.parametrize("name", CASES)
def test_a_fusion_stays_under_amp(name, level, monkeypatch):
    if name in LARGE:
        monkeypatch.setattr(base, "FEWEST_ELEMENTS", 1)
    trial = Trial(CASES[name], **amp("bfloat16", level, use_promote=level == "o1"))
    before, engines = weights_of(trial.models[0]), (trial.fused, trial.unfused)
    eager_step(trial.models[0], weighted, trial.optimizer, trial.x, trial.y)
    for engine in engines:
        engine.step(trial.x, trial.y)
    assert [kind for kind in trial.present.split() if not kinds(trial.fused)[kind]] == []
    for key, exact in weights_of(trial.models[0]).items():
        fused, unfused = (np.linalg.norm(engine.state_dict()[key] - exact) for engine in engines)
        assert fused <= max(2 * STEP["bfloat16"] * np.linalg.norm(exact - before[key]), 1.5 * unfused), key


def test_a_models_own_rounding_is_kept():
    def formula(x, w, bias):
        return F.silu((x @ w).astype("bfloat16").astype("float32") + bias)

    trial = Trial((formula, CASES["linear"][1], "", ""))
    trial.compare(trial.x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resizing(mode):
    rng = np.random.default_rng(0)
    for number in range(12):
        size = (
            {"size": rng.integers(1, 40, 2).tolist()}
            if number % 2
            else {"scale_factor": rng.uniform(0.6, 3, 2).tolist()}
        )
        options = {"align_corners": mode != "nearest" and number % 3 == 0, "align_mode": number // 6, **size}
        resize = partial(F.interpolate, mode=mode, **options)
        trial = Trial((resize, [(2, 3, *rng.integers(2, 22, 2).tolist())], "", ""))
        trial.compare(trial.x)
        assert kinds(trial.fused)["resize"] == kinds(trial.fused)["resize_grad"] == 1


KERNELS = [
    "linear",
    "gelu",
    "relu",
    "swiglu",
    "softmax",
    "cross entropy",
    "layer norm",
    "rms norm",
    "cross attention",
    "rotary",
    "plain convolution",
    "tied head",
]


@pytest.mark.parametrize("name", KERNELS)
def test_large_values_give_the_same_result(name):
    trial = Trial(CASES[name])
    # Below -88 the gradient of Paddle's own silu is NaN; test_kernels.py takes ours further.
    trial.compare(trial.x * np.float32(25 if name == "swiglu" else 1e4))


def overflows(engine, x, y):
    try:
        return not np.isfinite(engine.step(x, y))
    except FloatingPointError:
        return True


@pytest.mark.parametrize("name", KERNELS)
def test_no_overflow_is_hidden(name):
    trial = Trial(CASES[name])
    for bad in (np.nan, np.inf):
        y = trial.y.copy()
        y.flat[0] = bad
        with pytest.raises(FloatingPointError, match="not finite"):
            trial.fused.step(trial.x, y)
    for bad in (np.nan, np.inf):
        x = trial.x.copy()
        x.flat[0] = bad
        assert overflows(trial.fused, x, trial.y)
