"""Each piece of a batch is weighted by its share of the loss's denominator."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from parity import Task, assert_matches, assert_same_weights, eager_step, merged, sgd, weights_of

from autostrategy import auto

CLASS_WEIGHTS = paddle.to_tensor([0.5, 1.0, 2.0, 4.0, 0.1])


def batch(rng, samples):
    labels = rng.integers(1, 5, (samples, 6))
    labels[0, 1:], labels[1 % samples, 4:] = 0, 0
    if samples > 4:
        labels[-2:] = 0  # a piece without a live label
    return rng.normal(size=(samples, 6, 7)).astype("float32"), labels


def each(x, y):
    return F.cross_entropy(x, y, reduction="none").reshape(y.shape)


def live(y):
    return (y > 0).astype("float32")


def nll(x, y):
    if paddle.in_dynamic_mode():  # eager Paddle 3.3 corrupts its heap in this nll_loss, so take the same by another way
        return F.cross_entropy(x, y, weight=CLASS_WEIGHTS, ignore_index=0)
    return F.nll_loss(F.log_softmax(x).reshape([-1, 5]), y.flatten(), CLASS_WEIGHTS, ignore_index=0)


LOSSES = {
    "mean": lambda x, y: each(x, y).mean(),
    "sum": lambda x, y: 0.05 * each(x, y).sum(),
    "ignore_index": lambda x, y: F.cross_entropy(x, y, ignore_index=0),
    "class_weights": lambda x, y: F.cross_entropy(x, y, weight=CLASS_WEIGHTS, ignore_index=0),
    "smoothing": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "nll": nll,
    "nll_sum": lambda x, y: 0.05 * F.nll_loss(F.log_softmax(x).reshape([-1, 5]), y.flatten(), reduction="sum"),
    "mask_total": lambda x, y: (each(x, y) * live(y)).sum() / (live(y).sum() + 1e-8),
    "clipped_total": lambda x, y: (each(x, y) * live(y)).sum() / live(y).sum().clip(min=10),
    "total_inside": lambda x, y: (each(x, y) * live(y) / live(y).sum()).sum(),
    "ratio_of_means": lambda x, y: (each(x, y) * live(y)).mean() / live(y).mean(),
    "per_sample": lambda x, y: ((each(x, y) * live(y)).sum(1) / (live(y).sum(1) + 1)).mean(),
    "by_batch_size": lambda x, y: each(x, y).sum() / x.shape[0],
    "by_numel": lambda x, y: each(x, y).sum() / paddle.numel(y).astype("float32"),
    "picked": lambda x, y: -F.log_softmax(x[:, 0])[paddle.arange(y.shape[0]), y[:, 0]].mean(),
    "mean_then_sum": lambda x, y: each(x, y).mean(0).sum(),
    "batchmean": lambda x, y: F.kl_div(F.log_softmax(x), F.one_hot(y, 5) * 0.5 + 0.1, "batchmean"),
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x, F.one_hot(y, 5)),
    "selected": lambda x, y: paddle.masked_select(each(x, y), y > 0).mean(),
    "indexed": lambda x, y: F.cross_entropy(x[y > 0], y[y > 0]),
    "several_terms": lambda x, y: F.cross_entropy(x, y, ignore_index=0) + 0.01 * (x * x).sum() - 0.1 * x.mean() + 3,
    "stacked": lambda x, y: paddle.stack([each(x, y).mean(), F.cross_entropy(x, y, ignore_index=0)]).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_pieces_add_up_to_the_whole_batch(name, capsys):
    assert_matches(Task(lambda: nn.Linear(7, 5), batch, LOSSES[name]), merged(3), sizes=(7, 2))
    assert "looks across" not in capsys.readouterr().err


def test_a_penalty_on_the_weights_counts_once():
    class Penalised(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias), self.weight.square().sum()

    task = Task(lambda: Penalised(7, 5), batch, lambda x, penalty, y: each(x, y).mean() + 0.1 * penalty)
    assert_matches(task, merged(3), sizes=(7,))


def test_an_unknown_reduction_is_weighted_by_samples_and_said_once(capsys):
    def root_mean(x, y):
        return each(x, y).mean().sqrt()

    task = Task(lambda: nn.Linear(7, 5), batch, root_mean)
    model, plain = task.build(), task.build()
    engine, optimizer = auto.Engine(model, root_mean, sgd(model), strategy=merged(2)), sgd(plain)
    for inputs, labels in task.batches([7, 7]):
        engine.step(inputs, labels)
        by_samples = lambda x, y: (4 * root_mean(x[:4], y[:4]) + 3 * root_mean(x[4:], y[4:])) / 7  # noqa: E731
        eager_step(plain, by_samples, optimizer, inputs, labels)
    assert_same_weights(weights_of(model), weights_of(plain))
    notes = capsys.readouterr().err
    assert notes.count("weighted by their samples") == 1
    assert "test_losses.py" in notes and "sqrt" in notes


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: each(x, y).sum() / (y.shape[0] - 1),
        lambda x, y: (each(x, y).mean(1) * paddle.arange(y.shape[0]).astype("float32")).mean(),
        lambda x, y: (each(x, y) if y.shape[0] > 2 else each(x, y).tanh()).mean(),
        lambda x, y: each(x - x.mean(0), y).mean(),
        lambda x, y: paddle.matmul(x[:, 0], x[:, 1], transpose_y=True).mean(),
    ],
    ids=["less_one", "numbered", "branching", "centred", "pairwise"],
)
def test_a_loss_that_relates_samples_is_reported(loss, capsys):
    model = nn.Linear(7, 5)
    auto.Engine(model, loss, sgd(model), strategy=merged(2)).step(*batch(np.random.default_rng(0), 4))
    assert "looks across the samples" in capsys.readouterr().err


def test_without_avg_the_merged_gradients_are_summed():
    loss = LOSSES["ignore_index"]
    task = Task(lambda: nn.Linear(7, 5), batch, loss)
    model, plain = task.build(), task.build()
    ((inputs, labels),) = task.batches([4])
    strategy = {"gradient_merge": {"enable": True, "k_steps": 2, "avg": False}}
    auto.Engine(model, loss, sgd(model), strategy=strategy).step(inputs, labels)
    eager_step(plain, lambda x, y: loss(x[:2], y[:2]) + loss(x[2:], y[2:]), sgd(plain), inputs, labels)
    assert_same_weights(weights_of(model), weights_of(plain))


def test_a_loss_that_is_not_one_number_is_refused():
    model = nn.Linear(7, 5)
    with pytest.raises(auto.ModelError, match=r"float32\[4, 6\], but must be one float"):
        auto.Engine(model, each, sgd(model)).step(*batch(np.random.default_rng(0), 4))
