"""Branches, Python state and host code in a model give eager Paddle's result."""

import pytest
from parity import merged, sharded
from python_models import MODELS, assert_trains_as_eager, regions


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_in_eager_paddle_with_the_fewest_regions(name):
    model = MODELS[name]
    engine = assert_trains_as_eager(model, {"fused_passes": {"enable": True}}, model.updates)
    assert len(regions(engine)) == model.regions


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.divisible])
def test_it_does_in_micro_batches_with_recompute_and_gathered_weights(name):
    assert_trains_as_eager(MODELS[name], merged(3, recompute={"enable": True}, **sharded(3)), updates=4)
