"""Branches, Python state and host code in a model give eager Paddle's result."""

import paddle
import pytest
from formulas import FUSED
from paddle import nn
from parity import MLP_TASK, Task, adamw, assert_matches, features, merged, sgd, sharded
from python_models import MODELS, assert_trains_as_eager, regions

from autostrategy import auto


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_in_eager_paddle_with_the_fewest_regions(name):
    model = MODELS[name]
    engine = assert_trains_as_eager(model, {"fused_passes": {"enable": True}}, model.updates)
    assert len(regions(engine)) == model.regions


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.divisible])
def test_it_does_in_micro_batches_with_recompute_and_gathered_weights(name):
    assert_trains_as_eager(MODELS[name], merged(3, recompute={"enable": True}, **sharded(3)), updates=4)


class PartlyEmpty(nn.Linear):
    def __init__(self):
        super().__init__(7, 5)
        self.empty = self.create_parameter([0, 4], default_initializer=nn.initializer.Constant(0))

    def forward(self, x):
        return super().forward(x) + self.empty.sum()


@pytest.mark.parametrize("strategy", [{}, FUSED], ids=["plain", "fused"])
def test_a_weight_may_be_empty(strategy):
    assert_matches(Task(PartlyEmpty, features(7)), strategy, adamw)


def test_an_interrupt_that_paddle_wraps_while_tracing_is_not_taken_for_a_break():
    calls = []

    class Interrupted(nn.Linear):
        def forward(self, x):
            if not paddle.in_dynamic_mode():
                raise SystemError("returned a result with an exception set") from KeyboardInterrupt()
            calls.append(x)
            return super().forward(x)

    model = Interrupted(7, 5)
    with pytest.raises(KeyboardInterrupt):
        auto.Engine(model, MLP_TASK.loss, sgd(model)).step(*MLP_TASK.batches([2])[0])
    assert not calls
