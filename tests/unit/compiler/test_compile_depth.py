"""Compiling does the same work for each layer, however many there are. benchmarks/compile_time.py times it."""

import cProfile
import pstats

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base.libpaddle import pir
from parity import adamw, sharded
from static_scripts import static_mode

from autostrategy import auto

X = np.ones((16, 4), "float32")
ON = {"enable": True}
EVERYTHING = sharded(3) | {
    "mesh": {"mp": 2, "pp": 2},
    "pipeline": {"accumulate_steps": 2},
    "recompute": ON,
    "amp": ON | {"level": "o2", "dtype": "float16"},
    "fused_passes": ON,
}


class Marked(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = auto.recompute(layer)(x)
        return x


def engine_for(depth, strategy=None, kind=nn.Sequential, wrap=lambda model: model):
    model = kind(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(depth)))
    return auto.Engine(wrap(model), nn.MSELoss(), adamw(model), strategy=strategy)


@pytest.mark.slow
def test_no_function_is_called_more_often_than_the_depth_explains():
    def calls(depth):
        with cProfile.Profile() as profile:
            engine_for(depth, EVERYTHING, wrap=lambda model: lambda x: model(x)).dry_run(X, X, world_size=8)
        return {function: counts[1] for function, counts in pstats.Stats(profile).stats.items()}

    _, shallow, deep = calls(4), calls(8), calls(64)
    assert [function for function, count in deep.items() if count > 16 * shallow.get(function, 0) + 2000] == []


def test_a_parameter_is_declared_without_a_copy_of_all_earlier_ones(monkeypatch):
    sizes, copy = [], paddle.static.Program.set_parameters_from
    monkeypatch.setattr(
        paddle.static.Program, "set_parameters_from", lambda to, of: sizes.append(of.parameters_num()) or copy(to, of)
    )
    engine_for(4).dry_run(X, X)
    assert sizes == [1] * 16


@pytest.mark.parametrize("is_static", [False, True])
def test_a_program_is_listed_as_often_at_any_depth(monkeypatch, is_static):
    def listings(depth):
        engine, before = engine_for(depth, {"recompute": ON}, Marked), len(listed)
        engine.dry_run(X, X)
        return len(listed) - before

    listed, ops = [], pir.Block.ops
    monkeypatch.setattr(pir.Block, "ops", property(lambda block: listed.append(None) or ops.fget(block)))
    if is_static:
        with static_mode(), paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            counts = [listings(depth) for depth in (2, 2, 6)]
    else:
        counts = [listings(depth) for depth in (2, 2, 6)]
    assert counts[1] == counts[2] and (counts[1] > 0) == is_static
