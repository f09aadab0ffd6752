"""Sizes that depend on the data are priced as if every row were chosen."""

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import sgd

from autostrategy import auto
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun

CHOICES = {
    "nonzero": lambda x: paddle.gather(x, paddle.nonzero(x[:, 0]).flatten()),
    "mask": lambda x: x[x[:, 0] != 0],
    "masked_select": lambda x: paddle.masked_select(x, (x[:, :1] != 0).expand(x.shape)).reshape([-1, 64]),
}


class Expert(nn.Sequential):
    def __init__(self, choose):
        super().__init__(nn.Linear(64, 1024), nn.Silu(), nn.Linear(1024, 64))
        self.choose = choose

    def forward(self, x):
        return super().forward(self.choose(x)).square().mean()


def dry_run(choose):
    model = Expert(choose)
    return DryRun(auto.Engine(model, None, sgd(model))._session, Batch.of(np.ones((65536, 64), "float32")), 1, 0, "gpu")


@pytest.mark.parametrize("name", CHOICES)
def test_an_expert_that_may_get_every_row_costs_what_a_dense_one_does(name):
    routed, dense = dry_run(CHOICES[name]), dry_run(lambda x: x)
    assert routed.seconds == pytest.approx(dense.seconds, rel=0.25)
    # Backward keeps a tensor of an open size where a fixed shape would do, so it needs more.
    assert 1 <= routed.figures()[0].activation_bytes / dense.figures()[0].activation_bytes < 2
    assert "depends on the data" in routed.notes[0] and not dense.notes
