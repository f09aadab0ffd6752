"""The export of compression training is smaller, and predicts as the engine does."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import ATOL, CONV_TASK, MLP_TASK, RTOL, Task, features, tokens
from paths import ROOT
from quantized import inferred, qat, stored
from runs import engine_for

from autostrategy.cli.export import export
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama

SMALL_GPT = Task(lambda: GPT(32, 16, 2, 2, 8), tokens())
HALF = {"dense_ratio": 0.5}


def technique(params, modules=("*",), related=None, **shared):
    return {
        "shared_parameters": {"enabled": True, "schedule_offset": 0, **shared},
        "different_groups": {"group": {"params": params, "modules": list(modules), "related_modules": related}},
    }


def exported(task, prefix, more=None, **techniques):
    """The engine after two updates, once its export is seen to give the loss of its next."""
    engine = engine_for(task, {"compression_training": techniques, **(more or {})})
    *early, (x, labels) = task.batches([6, 6, 6])
    for batch in early:
        engine.step(*batch)
    engine.save(prefix, training=False)
    engine.save(prefix.with_name("checkpoint"))
    found = task.loss(paddle.to_tensor(inferred(prefix, x)), paddle.to_tensor(labels)).item()
    np.testing.assert_allclose(found, engine.step(x, labels), rtol=RTOL, atol=ATOL)
    return engine


def kept(output):
    return {line.split()[0]: line.split()[2] for line in output.splitlines()}


def test_heads_rows_and_layers_are_gone(tmp_path, capsys):
    exported(
        SMALL_GPT,
        tmp_path / "m",
        head_pruning=technique(HALF, ["attn.out"], num_heads=2),
        row_pruning=technique(HALF, ["mlp.up"]),
        layer_reduction={"enabled": True, "keep_number_layer": 1, "module_name_prefix": "blocks", "teacher_layer": [1]},
    )
    shapes = {name.removeprefix("blocks.1."): shape for name, shape in kept(capsys.readouterr().out).items()}
    assert [shapes[name] for name in ("attn.qkv", "attn.out", "mlp.up", "mlp.down")] == [
        "16x24",
        "8x16",
        "16x32",
        "32x16",
    ]
    assert not any(name.startswith("blocks.") for name in shapes)


def test_a_llama_is_right_in_paddle_inference_which_would_overwrite_the_input_of_its_norms(tmp_path, capsys):
    task = Task(lambda: Llama(32, 16, 4, 2, 1, 24), tokens())
    exported(task, tmp_path / "m", row_pruning=technique(HALF, ["gate"]))
    shapes = kept(capsys.readouterr().out)
    assert [shapes[f"blocks.0.mlp.{name}"] for name in ("gate", "up", "down")] == ["16x12", "16x12", "12x16"]


def test_pruned_heads_do_not_count_in_the_range_of_a_token(tmp_path, capsys):
    def encoder():
        return nn.Sequential(nn.Embedding(32, 16), nn.TransformerEncoderLayer(16, 4, 16, 0), nn.Linear(16, 32))

    exported(
        Task(encoder, tokens()),
        tmp_path / "m",
        head_pruning=technique(HALF, ["out_proj"], [["q_proj", "k_proj", "v_proj"]], num_heads=4),
        activation_quantization=technique({"bits": 4}),
    )
    assert kept(capsys.readouterr().out)["1.self_attn.v_proj"] == "16x8"


def test_channels_of_one_dimensional_and_transposed_convolutions_are_gone(tmp_path, capsys):
    def network():
        layers = nn.Conv1D(3, 8, 3), nn.Tanh(), nn.Conv1DTranspose(8, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 5)
        return nn.Sequential(*layers)

    pruning = technique(HALF, ["0", "2"], [["2"], ["5"]])
    exported(Task(network, features(3, 6)), tmp_path / "m", channel_pruning=pruning)
    shapes = kept(capsys.readouterr().out)
    assert [shapes[name] for name in "025"] == ["4x3x3", "4x2x3", "12x5"]


def test_pruning_and_qat_shrink_together(tmp_path):
    exported(CONV_TASK, tmp_path / "m", qat(), channel_pruning=technique(HALF, ["^3$"]))
    assert stored(tmp_path / "m")["int8"] == 108 + 288 // 2 + 864 // 2 + 60


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize(
    "bits, shared", [(8, {}), (4, {"quantization_type": "asymmetric", "rounding": "stochastic"}), (2, {}), (1, {})]
)
def test_quantized_weights_are_stored_in_their_bits(tmp_path, bits, shared, in_forward):
    shared = {**shared, "quantize_groups": 2, "quantize_weight_in_forward": in_forward}
    rounding = technique({"start_bits": bits, "target_bits": bits}, ["2"], **shared)
    exported(MLP_TASK, tmp_path / "m", weight_quantization=rounding)
    assert stored(tmp_path / "m")["int8" if bits == 8 else "uint8"] == 144 * bits // 8


def test_a_weight_that_is_still_blended_stays_in_float(tmp_path):
    shared = {"quantize_weight_in_forward": True, "fp16_mixed_quantize": {"enabled": True}}
    rounding = technique({"start_bits": 4, "target_bits": 4}, **shared)
    exported(MLP_TASK, tmp_path / "m", weight_quantization=rounding, sparse_pruning=technique(HALF, method="topk"))
    assert list(stored(tmp_path / "m")) == ["float32"]


@pytest.mark.parametrize(
    "calibration, bits, kind", [("dynamic", 4, "asymmetric"), ("dynamic", 2, "symmetric"), ("static", 4, "symmetric")]
)
def test_activations_are_rounded_as_in_training(tmp_path, calibration, bits, kind):
    rounding = technique({"bits": bits}, quantization_type=kind, range_calibration=calibration)
    exported(CONV_TASK, tmp_path / "m", activation_quantization=rounding)


class OneOpLinear(nn.Linear):
    """As a CUDA build of Paddle traces a linear layer."""

    def forward(self, x):
        return paddle._C_ops.linear_v2(x, self.weight, self.bias, False)


def test_the_input_of_a_one_op_linear_layer_is_rounded_too(tmp_path):
    rounding = technique({"bits": 2}, range_calibration="dynamic")
    exported(Task(lambda: OneOpLinear(7, 5), features(7)), tmp_path / "m", activation_quantization=rounding)


def test_a_checkpoint_alone_gives_the_masked_weights_and_the_same_export(tmp_path):
    techniques = {"row_pruning": technique(HALF, ["2"])}
    exported(MLP_TASK, tmp_path / "m", **techniques)
    export(tmp_path / "checkpoint", tmp_path / "plain.pdparams")
    assert paddle.load(str(tmp_path / "plain.pdparams"), return_numpy=True)["2.weight"].any(0).sum() == 6
    engine = engine_for(MLP_TASK, {"compression_training": techniques})
    engine.prepare([paddle.static.InputSpec([None, 7], "float32", "x")], mode="predict")
    engine.load(tmp_path / "checkpoint")
    engine.save(tmp_path / "again", training=False)
    assert (tmp_path / "again.pdiparams").read_bytes() == (tmp_path / "m.pdiparams").read_bytes()


@pytest.mark.slow
def test_digits_in_int8_lose_under_a_point_at_three_tenths_of_the_bytes():
    script = ROOT / "examples" / "compress_digits.py"
    lines = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.splitlines()
    dense, int8, pruned = ([float(word) for word in line.split()[1:]] for line in lines[-3:])
    assert dense[0] > 95 and int8[0] >= dense[0] - 1 and int8[2] <= 0.3
    assert pruned[0] > 94 and pruned[2] <= 0.35
