"""Batches as the libraries pass them train to eager Paddle's weights, whole and in micro-batches."""

import numpy as np
import pytest

from tests.support.nests import CASES, eager

MERGE = {"gradient_merge": {"enable": True, "k_steps": 3}}


@pytest.mark.parametrize("strategy", [None, MERGE], ids=["whole", "merged"])
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_eager_paddles(name, strategy):
    case = CASES[name]
    losses, weights = eager(case)
    engine = case.engine(strategy)
    np.testing.assert_allclose([engine.step(*batch) for batch in case.batches()], losses, rtol=1e-5)
    for key, array in engine.state_dict().items():
        np.testing.assert_allclose(array, weights[key], atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_dry_run_says_when_a_batch_stays_whole(name):
    case = CASES[name]
    text = case.engine(None).dry_run(*case.batches()[0], world_size=2)
    assert ("the batch is not divided" in " ".join(text.split())) == case.stays_whole
