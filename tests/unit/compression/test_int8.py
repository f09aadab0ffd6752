"""The int8 programs of a `qat` export compute in integers, and predict as the engine does."""

import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import models
from parity import ATOL, RTOL
from quantized import qat

from autostrategy import auto
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama

RANDOM = np.random.default_rng(0)
IMAGES, ROWS = RANDOM.normal(size=(8, 3, 8, 8)).astype("float32"), RANDOM.normal(size=(8, 4, 16)).astype("float32")
IDS = RANDOM.integers(0, 32, (8, 8))


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


def convolutions():
    """Signed and unsigned inputs, norms with negative and zero factors, groups, and a linear layer over channels."""
    norm = nn.BatchNorm2D(8)
    norm.weight.set_value(np.array([1, -1, 0, 2, -0.5, 1, 1, 3], "float32"))
    norm.bias.set_value(np.linspace(-1, 1, 8, dtype="float32"))
    first = nn.Conv2D(3, 8, 3, padding=1), norm, nn.ReLU6(), nn.Conv2D(8, 8, 3, groups=2), nn.Hardswish()
    second = nn.Conv2D(8, 8, 3, groups=8), nn.Conv2D(8, 8, 2, 2, "SAME"), nn.Silu()
    return nn.Sequential(*first, *second, Calling(lambda x: x.transpose([0, 2, 3, 1])), nn.Linear(8, 4))


def lone_norms():
    """Batch norm that no convolution takes in."""
    return nn.Sequential(nn.BatchNorm2D(3), nn.Conv2D(3, 4, 3), nn.Flatten(), nn.Linear(144, 8), nn.BatchNorm1D(8))


def other_ops():
    def mixed(x):
        y = x.abs() + 1
        unary = paddle.cos, paddle.erf, paddle.exp, paddle.floor, paddle.sign, paddle.tril, F.elu, F.log_softmax
        more = F.mish, F.softplus, F.swish, F.sigmoid, F.hardsigmoid, paddle.ones_like, paddle.Tensor.detach
        parts = [function(x) for function in (*unary, *more)] + [y.log(), y.sqrt(), x / y, x.maximum(-x), x.minimum(-x)]
        parts += [paddle.where(mask, x, y) for mask in (x < 0.1, x <= 0.1, x > 0.1, x >= 0.1, x == y, x != y)]
        reduced = x.sum(-1, keepdim=True) + x.max(-1, keepdim=True) - x.min(-1, keepdim=True)
        return paddle.stack([*parts, x + reduced], 1)[:, :, 1:]

    first = nn.Conv2D(3, 4, 3), nn.Conv2DTranspose(4, 4, 2), nn.PReLU(4), nn.Upsample(scale_factor=2), nn.AvgPool2D(2)
    second = nn.GroupNorm(2, 4), nn.LeakyReLU(0.1), nn.Upsample([4, 4], mode="bilinear"), nn.Pad2D(1), nn.Flatten(2)
    return nn.Sequential(
        *first, *second, nn.Conv1D(4, 4, 3), nn.Dropout(0.25, mode="downscale_in_infer"), Calling(mixed)
    )


def exported(build, x, prefix, strategy=None):
    """The engine's predictions."""
    paddle.seed(0)
    model = build()
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer._momentum = 0.0  # or the first statistics would let the signal die out in a deep model
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    engine = auto.Engine(model, lambda output, _: output.mean(), optimizer, strategy=strategy or qat())
    for _ in range(2):
        engine.step(x, np.zeros(len(x), "int64"))
    engine.save(prefix, training=False)
    ((predicted,),) = engine.predict(paddle.io.TensorDataset([paddle.to_tensor(x)]), batch_size=len(x))
    return predicted


def in_paddle(prefix, x):
    config = paddle.inference.Config(f"{prefix}.onednn.pdmodel", f"{prefix}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    parts = [predictor.run([paddle.to_tensor(part)])[0].numpy() for part in (x[:3], x[3:6], x[6:])]
    return np.concatenate(parts)


def in_onnx(prefix, x):
    paddle2onnx, onnxruntime = pytest.importorskip("paddle2onnx"), pytest.importorskip("onnxruntime")
    model = paddle2onnx.export(f"{prefix}.qdq.pdmodel", f"{prefix}.pdiparams", opset_version=13, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.optimized_model_filepath = 1, 3, f"{prefix}.onnx"
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_same_samples(found, expected):
    """An activation on the border of two levels may round either way, which moves its own sample and no other."""
    assert np.ptp(expected, axis=0).max() > 100 * ATOL
    is_same = np.isclose(found, expected, RTOL, ATOL * max(np.abs(expected).max(), 1)).reshape(len(found), -1).all(1)
    assert is_same.mean() >= 0.5, np.abs(found - expected).reshape(len(found), -1).max(1)


CASES = {
    "mlp": (mlp, ROWS[:, 0]),
    "convolutions": (convolutions, IMAGES),
    "lone norms": (lone_norms, IMAGES),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), 2), ROWS),
    "gpt": (lambda: GPT(32, 16, 2, 1, 8), IDS),
    "llama": (lambda: Llama(32, 16, 4, 2, 1, 24), IDS),
    "resnet": (lambda: models.resnet18(num_classes=10), IMAGES),
    "mobilenet": (lambda: models.mobilenet_v2(scale=0.25, num_classes=10), IMAGES),
}


@pytest.mark.parametrize("name", CASES)
def test_both_programs_give_the_engines_predictions(tmp_path, name):
    build, x = CASES[name]
    expected = exported(build, x, tmp_path / "m")
    assert_same_samples(in_paddle(tmp_path / "m", x), expected)
    assert_same_samples(in_onnx(tmp_path / "m", x), expected)
    assert b"MatMulIntegerToFloat" in (tmp_path / "m.onnx").read_bytes()


def test_the_ops_around_the_layers_keep_their_meaning(tmp_path):
    expected = exported(other_ops, IMAGES, tmp_path / "m")
    assert_same_samples(in_paddle(tmp_path / "m", IMAGES), expected)


PRUNING = {
    "shared_parameters": {"enabled": True, "schedule_offset": 0},
    "different_groups": {"group": {"params": {"dense_ratio": 0.5}, "modules": ["0"]}},
}


@pytest.mark.parametrize(
    "strategy",
    [
        qat(channel_wise_abs_max=False, not_quant_pattern=["2"]),
        qat(weight_bits=6, activation_bits=4),
        qat() | {"compression_training": {"row_pruning": PRUNING}},
    ],
    ids=["one scale", "fewer bits", "pruned"],
)
def test_other_settings_and_inputs_beyond_the_range(tmp_path, strategy):
    exported(mlp, ROWS, tmp_path / "m", strategy)
    expected = paddle.jit.load(str(tmp_path / "m"))(paddle.to_tensor(5 * ROWS)).numpy()
    assert_same_samples(in_paddle(tmp_path / "m", 5 * ROWS), expected)
    assert_same_samples(in_onnx(tmp_path / "m", 5 * ROWS), expected)


def test_onednn_multiplies_integers_and_does_not_saturate_without_vnni(tmp_path):
    def extreme():
        layers = nn.Conv2D(3, 8, 3), nn.ReLU(), nn.Conv2D(8, 8, 3), nn.Flatten(), nn.Linear(128, 4)
        for layer in layers[::2]:
            weight = np.random.default_rng(1).uniform(0.08, 0.1, layer.weight.shape).astype("float32")
            weight[0, 0] = -0.1  # or so few levels would be packed
            layer.weight.set_value(weight)
        return nn.Sequential(*layers)

    x = np.ones_like(IMAGES) * np.linspace(-1, 1, 8, dtype="float32").reshape(8, 1, 1, 1)
    expected = exported(extreme, x, tmp_path / "m")
    np.save(tmp_path / "x", x)
    script = (
        "import numpy as np, paddle\n"
        "predictor = paddle.inference.create_predictor(paddle.inference.Config('m.onednn.pdmodel', 'm.pdiparams'))\n"
        "np.save('y', predictor.run([paddle.to_tensor(np.load('x.npy'))])[0].numpy())"
    )
    settings = os.environ | {"ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    log = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, capture_output=True, check=True)
    products = [line for line in log.stdout.splitlines() if b",convolution," in line or b",inner_product," in line]
    assert len(products) == 3 and all(b"src:u8" in line and b"wei:s8" in line for line in products)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=RTOL, atol=ATOL)


def test_an_export_without_int8_programs_removes_the_earlier_ones(tmp_path, caplog):
    def files():
        return sorted(path.name for path in tmp_path.iterdir())

    for build, strategy in (mlp, qat(activation_bits=12)), (lambda: mlp().append(Calling(paddle.atan)), qat()):
        exported(mlp, ROWS, tmp_path / "m")
        assert files() == ["m.json", "m.onednn.pdmodel", "m.pdiparams", "m.qdq.pdmodel"]
        exported(build, ROWS, tmp_path / "m", strategy)
        assert files() == ["m.json", "m.pdiparams"]
    assert "the int8 programs cannot hold the op atan" in caplog.text


@pytest.mark.parametrize(
    ("layer", "setting"),
    [
        (lambda: nn.Upsample(scale_factor=1.5), "a scale that is no whole number"),
        (lambda: nn.Upsample([7, 12]), "a size that is no multiple"),
        (lambda: nn.Upsample([7, 12], mode="bilinear", align_corners=True), "align_corners"),
        (lambda: nn.AvgPool2D(4, ceil_mode=True, exclusive=False), "ceil_mode"),
        (lambda: nn.AdaptiveAvgPool2D(4), "a size that does not divide"),
        (lambda: nn.Conv2D(6, 2, 3, data_format="NHWC"), "its channels last"),
        (lambda: nn.Conv2D(4, 2, 3, padding="SAME", dilation=2), "dilated SAME padding"),
        (lambda: nn.Softplus(2), "a beta"),
    ],
)
def test_a_setting_that_a_runtime_misreads_gets_a_note_and_no_program(tmp_path, caplog, layer, setting):
    exported(lambda: nn.Sequential(nn.Conv2D(3, 4, 3), layer()), IMAGES, tmp_path / "m")
    assert f"with {setting}" in caplog.text and not list(tmp_path.glob("*.pdmodel"))


def test_the_float_program_keeps_its_rounding_from_onednn(tmp_path):
    exported(lambda: mlp().append(Calling(paddle.round)), ROWS, tmp_path / "m")
    model = paddle.jit.load(str(tmp_path / "m"))
    ops = model.program().global_block().ops
    assert [op.result(0).dtype for op in ops if op.name() == "pd_op.round"] == 4 * [paddle.float64]
