"""A parameter's hooks see its whole gradient once per update, as in eager Paddle."""

import copy

import numpy as np
import pytest
from parity import (
    HOOKED_TASK,
    MLP_TASK,
    assert_matches,
    assert_same_weights,
    eager_step,
    merged,
    sgd,
    sharded,
    weights_of,
)

from autostrategy import auto

LOSS, (BATCH,) = MLP_TASK.loss, MLP_TASK.batches([8])


@pytest.mark.parametrize("strategy", [{}, merged(2), sharded(3), {"fused_passes": {"enable": True}}], ids=str)
def test_hooks_change_the_update_as_on_one_device(strategy):
    assert_matches(HOOKED_TASK, strategy)


def test_a_hook_can_come_and_go_between_updates():
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    engine, optimizer = auto.Engine(model, LOSS, sgd(model)), sgd(plain)

    def step():
        engine.step(*BATCH)
        eager_step(plain, LOSS, optimizer, *BATCH)
        assert_same_weights(engine.state_dict(), weights_of(plain))

    step()
    assert "gradient_hooks" not in engine.dry_run(*BATCH)
    handles = [each[2].weight.register_hook(lambda grad: -5 * grad) for each in (model, plain)]
    step()
    assert "gradient_hooks(weight=2.weight)" in engine.dry_run(*BATCH)
    for handle in handles:
        handle.remove()
    step()


def test_a_copy_of_a_trained_model_has_hooks_of_its_own():
    model = MLP_TASK.build()
    auto.Engine(model, LOSS, sgd(model)).step(*BATCH)
    twin = copy.deepcopy(model)
    twin[0].bias.register_hook(lambda grad: 0 * grad)
    auto.Engine(twin, LOSS, sgd(twin)).step(*BATCH)
    np.testing.assert_array_equal(twin[0].bias.numpy(), model[0].bias.numpy())


@pytest.mark.parametrize(("scale", "calls"), [(128, 1), (2**30, 0)])
def test_a_hook_sees_neither_the_loss_scale_nor_an_overflow(scale, calls):
    model, plain, seen = MLP_TASK.build(), MLP_TASK.build(), []
    for each in (model, plain):
        each[6].weight.register_hook(lambda grad: seen.append(grad.numpy()))
    eager_step(plain, LOSS, sgd(plain), *BATCH)
    amp = {"enable": True, "level": "o2", "init_loss_scaling": scale}
    auto.Engine(model, LOSS, sgd(model), strategy={"amp": amp}).step(*BATCH)
    assert len(seen) == 1 + calls
    np.testing.assert_allclose(seen[-1], seen[0], atol=2e-3)  # float16 rounding
