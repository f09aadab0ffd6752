"""The CPU kernel of a reducing nll_loss corrupts the heap at ignored labels, so no program may hold it."""

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from parity import Task, assert_matches, merged

WEIGHTS = paddle.to_tensor([0.5, 1.0, 2.0, 4.0, 0.1])


def batch(rng, samples):
    labels = rng.integers(0, 5, (samples, 400))
    labels[:, ::3] = labels[-1] = -100
    return rng.normal(size=(samples, 400, 7)).astype("float32"), labels


@pytest.mark.parametrize("strategy", [{}, merged(3)], ids=["whole", "merged"])
@pytest.mark.parametrize(
    ("reduction", "weight", "flat"), [("mean", None, True), ("mean", WEIGHTS, False), ("sum", WEIGHTS, True)]
)
def test_many_ignored_labels_give_the_loss_of_the_live_ones(strategy, reduction, weight, flat):
    def loss(x, y):
        x, scale = F.log_softmax(x), 1.0 if reduction == "mean" else 0.001
        if paddle.in_dynamic_mode():
            return scale * F.nll_loss(x[y >= 0], y[y >= 0], weight, reduction=reduction)
        x, y = (x.flatten(0, 1), y.flatten()) if flat else (x.transpose([0, 2, 1]), y)
        return scale * F.nll_loss(x, y, weight, reduction=reduction)

    assert_matches(Task(lambda: nn.Linear(7, 5), batch, loss), strategy, sizes=(3, 3))
