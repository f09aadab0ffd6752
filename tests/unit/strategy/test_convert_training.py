"""Converted configs with Paddle: the code in the notes runs, and the settings take effect."""

import copy
import math

import numpy as np
import paddle
import pytest
import yaml
from foreign_configs import SAMPLES, each_value_replaced, script_from
from paths import FIXTURES

from autostrategy import auto
from autostrategy.errors import StrategyError


def rates(scheduler, steps):
    seen = []
    for _ in range(max(steps) + 1):
        seen.append(scheduler())
        scheduler.step()
    return [seen[step] for step in steps]


def test_deepspeeds_adam_is_paddles_adamw():
    script = script_from(auto.Strategy(SAMPLES / "deepspeed.json"))
    optimizer = script["optimizer"]
    assert type(optimizer) is paddle.optimizer.AdamW
    assert (optimizer.get_lr(), optimizer._beta1, optimizer._weight_decay) == (2e-3, 0.85, 0.05)
    assert script["grad_clip"].clip_norm == 0.5


@pytest.mark.parametrize("kind", ["AdamW", "Lamb", "OneBitAdam", "SGD", "Adagrad", "RMSprop", "Adamax"])
def test_every_optimizer_line_runs(kind):
    params = {"lr": "auto", "betas": [0.8, 0.9], "eps": 1e-6, "momentum": 0.7, "weight_decay": 0.1}
    strategy = auto.Strategy({"optimizer": {"type": kind, "params": params}})
    assert script_from(strategy, lr=0.25)["optimizer"].get_lr() == 0.25


WARM = {"warmup_min_lr": 1, "warmup_max_lr": 3, "warmup_num_steps": 4, "total_num_steps": 8}


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", WARM, {0: 1, 1: 2, 3: 3, 9: 3}),
        ("WarmupDecayLR", WARM | {"warmup_type": "linear"}, {1: 1.5, 4: 3, 6: 2, 9: 1}),
        ("WarmupCosineLR", WARM | {"cos_min_ratio": 0.5}, {1: 1, 5: 1.5, 9: 1}),
        ("OneCycle", {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}, {1: 2, 2: 3, 3: 2, 9: 1}),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, {1: 2, 3: 3}),
    ],
)
def test_deepspeeds_schedules(kind, params, expected):
    config = {"optimizer": {"type": "Adam", "params": {"lr": 2}}, "scheduler": {"type": kind, "params": params}}
    assert rates(script_from(auto.Strategy(config))["scheduler"], expected) == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("neox.yml", {10: 1e-3, 20: 2e-3, 110: 1e-3}),
        ("fleetx.yaml", {0: 0, 9: 2e-3, 90: 5e-4}),
        ("paddlenlp.json", {1: 4e-4, 5: 2e-3, 14: 1.6e-3}),
        ("erniekit.yaml", {5: 2e-3, 15: 1.5e-3, 25: 1e-3}),
        ("trainer_args.yaml", {1: 1e-3, 9: 2e-3, 11: 1.5e-3, 20: 1e-3}),
        ("paddleclas.yaml", {10: 0.2, 20: 0.4, 40: 0.3, 60: 0.2}),
        ("paddleocr.yml", {5: 0.2, 10: 0.4, 30: 0.2}),
        ("paddledetection.yml", {0: 0.2, 2: 0.3, 29: 0.4, 30: 0.2, 50: 0.02}),
    ],
)
def test_the_other_formats_schedules(name, expected):
    script = script_from(auto.Strategy(SAMPLES / name))
    assert script["optimizer"]._learning_rate is script["scheduler"]
    assert rates(script["scheduler"], expected) == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ({"learning_rate": 2, "warmup_epoch": 1}, {0: 2, 50: 2}),
        ({"name": "Linear", "learning_rate": 2, "end_lr": 1, "power": 2}, {0: 2, 30: 1.25, 60: 1}),
        ({"name": "Step", "learning_rate": 2, "step_size": 2, "gamma": 0.5}, {19: 2, 20: 1, 40: 0.5}),
        ({"name": "MultiStepDecay", "learning_rate": 2, "milestones": [1], "warmup_epoch": 1}, {19: 2, 20: 0.2}),
        (
            {"name": "Piecewise", "values": [4, 1], "decay_epochs": [1], "warmup_epoch": 2, "by_epoch": True},
            {9: 0, 10: 2, 19: 2, 20: 4, 30: 1},
        ),
        ({"name": "Piecewise", "values": [4, 1], "decay_epochs": [2], "last_epoch": 0}, {18: 4, 19: 1}),
    ],
)
def test_paddleclas_schedules(rate, expected):
    script = script_from(auto.Strategy({"Arch": {}, "Global": {"epochs": 6}, "Optimizer": {"lr": rate}}))
    assert rates(script["scheduler"], expected) == pytest.approx(list(expected.values()))


@pytest.mark.parametrize("style", ["linear", "cosine", "polynomial", "constant_with_warmup"])
def test_a_warm_up_longer_than_the_run(style):
    config = {"do_train": True, "max_steps": 10, "warmup_steps": 20, "learning_rate": 2, "lr_scheduler_type": style}
    assert rates(script_from(auto.Strategy(config))["scheduler"], [0, 10]) == pytest.approx([0, 1])


def _vision(**optimizer):
    return {"Arch": {}, "Optimizer": {"lr": 0.5, **optimizer}}


@pytest.mark.parametrize(
    ("config", "weight", "bias"),
    [
        (_vision(name="Momentum", regularizer={"name": "L2", "coeff": 0.25}), 1.75, 1.75),
        (_vision(name="SGD", regularizer={"name": "L1", "coeff": 0.25}), 1.875, 1.875),
        (_vision(name="AdamW", weight_decay=0.25, one_dim_param_no_weight_decay=True), 1.75, 2),
        (_vision(name="AdamW", weight_decay=0.25, no_weight_decay_name="weight it's"), 2, 1.75),
        (_vision(name="SGD", regularizer={"name": "L2", "factor": 1}) | {"Architecture": {}}, 1, 1),
        ({"OptimizerBuilder": {"optimizer": {"type": "SGD"}}}, 1.9999, 1.9999),
        ({"OptimizerBuilder": {"regularizer": False}}, 2, 2),
        ({"OptimizerBuilder": {"regularizer": {"type": "L1"}, "optimizer": {"type": "AdamW"}}}, 1.99, 1.99),
        ({"do_train": True, "learning_rate": 0.5, "weight_decay": 0.25}, 1.75, 2),
    ],
)
def test_the_optimizer_line_has_the_regularizer(config, weight, bias):
    script = script_from(auto.Strategy(config), scheduler=0.5)
    model = script["model"]
    for parameter in model.parameters():
        parameter.set_value(paddle.full_like(parameter, 2))
    (0 * model(paddle.ones([1, 2])).sum()).backward()  # so that only the regularizer moves the weights
    script["optimizer"].step()
    np.testing.assert_allclose(model.weight.numpy(), weight, atol=1e-6)
    np.testing.assert_allclose(model.bias.numpy(), bias, atol=1e-6)


SCRIPTS = {path.name: yaml.safe_load(path.read_text()) for path in sorted(SAMPLES.iterdir())} | {
    kind: {"optimizer": {"type": "Adam", "params": {"lr": 1}}, "scheduler": {"type": kind, "params": params}}
    for kind, params in {
        "WarmupDecayLR": WARM,
        "WarmupCosineLR": WARM | {"warmup_type": "linear"},
        "OneCycle": {"cycle_min_lr": 1, "cycle_first_step_size": 2, "cycle_second_step_size": 2},
        "LRRangeTest": {"lr_range_test_step_size": 2},
    }.items()
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_lines_run_whatever_the_config_holds(name):
    ran = set()
    for other in (0, 4, -3, 1e300, "auto", "exit()", None):
        for config in each_value_replaced(SCRIPTS[name], other):
            try:
                strategy = auto.Strategy(config)
            except StrategyError:
                continue
            lines = tuple(note for note in strategy.notes if "write: " in note or "pass it: " in note)
            if lines not in ran:
                ran.add(lines)
                if scheduler := script_from(strategy).get("scheduler"):
                    assert all(map(math.isfinite, rates(scheduler, range(12)))), lines
    assert len(ran) > 1


def stack(depth, width):
    paddle.seed(0)
    blocks = [[paddle.nn.Linear(width, width), *(paddle.nn.Tanh() for _ in range(5))] for _ in range(depth)]
    return paddle.nn.Sequential(*(paddle.nn.Sequential(*block) for block in blocks))


def engine_for(model, config):
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    return auto.Engine(model, paddle.nn.MSELoss(), optimizer, strategy=auto.Strategy(config))


def test_an_optimizer_block_is_reported_and_the_scripts_optimizer_trains():
    model, (x, y) = stack(2, 4), np.random.default_rng(0).random((2, 6, 4), "float32")
    plain = copy.deepcopy(model)
    paddle.nn.MSELoss()(plain(paddle.to_tensor(x)), paddle.to_tensor(y)).backward()
    engine = engine_for(model, {"optimizer": {"type": "Adam", "params": {"lr": 9}}, "gradient_accumulation_steps": 2})
    assert "optimizer: not applied" in str(engine.dry_run(x, y, world_size=1))
    engine.step(x, y)
    weights = engine.state_dict()
    for name, weight in plain.named_parameters():
        np.testing.assert_allclose(weights[name], (weight - 0.1 * weight.grad).numpy(), atol=1e-6)


def test_an_activation_checkpointing_block_lowers_measured_memory():
    core, x = paddle.base.core, np.ones((4096, 32), "float32")

    def peak(config):
        engine = engine_for(stack(8, 32), {"train_batch_size": len(x)} | config)
        engine.step(x, x)
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        engine.step(x, x)
        return core.host_memory_stat_peak_value("Allocated", 0) - before

    assert peak({"activation_checkpointing": {"partition_activations": False}}) < 0.6 * peak({})


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("paddledetection.yml", {}, (0.9998, "threshold", [])),
        (
            "paddledetection.yml",
            {"ema_decay": 0.99, "ema_decay_type": "exponential", "ema_black_list": ["proj_conv.weight"]},
            (0.99, "exponential", [r"proj_conv\.weight"]),
        ),
        ("paddleclas.yaml", {"EMA": {"decay": 0.9}}, (0.9, "constant", [])),
    ],
)
def test_a_librarys_moving_average_keeps_its_formula(name, more, expected):
    ema = auto.Strategy(yaml.safe_load((FIXTURES / "foreign" / name).read_text()) | more).ema
    assert ema.enable and (ema.decay, ema.decay_type, ema.exclude) == expected
