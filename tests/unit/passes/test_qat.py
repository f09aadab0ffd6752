"""`qat` against the same rounding written out in eager Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import ATOL, CONV_TASK, MLP_TASK, RTOL, Task, assert_same_weights, clipped_sgd, merged, tokens
from quantized import assert_matches_reference, inferred, qat, stored
from runs import engine_for, trained

from autostrategy import auto
from autostrategy.checkpoint.compressed import effective_weight
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.models.gpt import GPT

SMALL_GPT = Task(lambda: GPT(32, 16, 2, 1, 8), tokens())


@pytest.mark.parametrize(
    "task, layout, fields, integers",
    [
        (CONV_TASK, {}, {}, {"int8": 108 + 288 + 864 + 60}),
        (MLP_TASK, merged(2), {"channel_wise_abs_max": False, "not_quant_pattern": ["2"]}, {"int8": 84 + 144 + 60}),
        (MLP_TASK, {"fused_passes": {"enable": True}}, {"weight_bits": 4, "activation_bits": 5}, {"uint8": 432 // 2}),
    ],
)
def test_training_and_the_export_match_the_reference(tmp_path, capsys, task, layout, fields, integers):
    engine, plain = assert_matches_reference(task, layout, clipped_sgd, **fields)
    engine.save(tmp_path / "m", training=False)
    ((x, _),) = task.batches([3])
    np.testing.assert_allclose(inferred(tmp_path / "m", x), plain(paddle.to_tensor(x)).numpy(), rtol=RTOL, atol=ATOL)
    sizes = stored(tmp_path / "m")
    assert {dtype: size for dtype, size in sizes.items() if "int" in dtype} == integers
    assert capsys.readouterr().out.split()[-1] == f"{sum(sizes.values()):,}"


def test_a_checkpoint_keeps_the_ranges_and_gives_rounded_weights(tmp_path):
    first, second = (engine_for(MLP_TASK, qat(weight_bits=3, activation_bits=4)) for _ in range(2))
    *early, last = MLP_TASK.batches([8, 8, 8])
    for batch in early:
        first.step(*batch)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert first.step(*last) == second.step(*last)
    assert_same_weights(second.state_dict(), first.state_dict())
    assert len(np.unique(effective_weight(Checkpoint(tmp_path / "saved"), "2.weight")[:, 0])) <= 7


def test_a_tied_table_is_stored_once(tmp_path):
    engine = engine_for(SMALL_GPT, qat())
    ((x, labels),) = SMALL_GPT.batches([4])
    engine.step(x, labels)
    engine.save(tmp_path / "m", training=False)
    assert stored(tmp_path / "m")["int8"] == 32 * 16 + 12 * 16 * 16
    found = SMALL_GPT.loss(paddle.to_tensor(inferred(tmp_path / "m", x)), paddle.to_tensor(labels)).item()
    np.testing.assert_allclose(found, engine.step(x, labels), rtol=RTOL)


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_under_amp_it_stays_near_float32(level):
    low = trained(MLP_TASK, {**qat(weight_bits=6), "amp": {"enable": True, "level": level, "init_loss_scaling": 64}})
    for key, weight in trained(MLP_TASK, qat(weight_bits=6)).items():
        np.testing.assert_allclose(low[key], weight, atol=2e-3)


def test_a_static_script_is_matched_by_parameter_names(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            hidden = nn.Linear(6, 8, weight_attr="skip_quant_w")(paddle.static.data("x", [-1, 6]))
            scores = nn.Linear(8, 3)(hidden)
            trainer = auto.parallelize(scores.square().mean(), paddle.optimizer.SGD(0.1), qat())
        trainer.run(feed={"x": x}, fetch_list=[scores])
        trainer.save(tmp_path / "m", training=False)
        (expected,) = trainer.run(feed={"x": x}, fetch_list=[scores])
    finally:
        paddle.disable_static()
    np.testing.assert_allclose(inferred(tmp_path / "m", x), expected, rtol=RTOL, atol=ATOL)
    assert stored(tmp_path / "m")["int8"] == 24


def test_settings_without_effect_are_reported_and_a_stray_pattern_is_refused():
    (batch,) = MLP_TASK.batches([4])
    report = str(engine_for(MLP_TASK, qat(algo="KL", onnx_format=False, not_quant_pattern=["*"])).dry_run(*batch))
    assert all(f"qat.{field} has no effect" in report for field in ("algo", "onnx_format", "enable"))
    with pytest.raises(auto.StrategyError, match=r"qat.not_quant_pattern: 'haed' matches no layer"):
        engine_for(MLP_TASK, qat(not_quant_pattern=["haed"])).step(*batch)
