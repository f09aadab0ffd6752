"""Any loss gives the one-device update, however the batch is divided, and costs no more than it must."""

import numpy as np
import paddle
import pytest
from batch_losses import CHEAP, GATHERED, LOSSES, OF_LABELS, TASKS, Net, batch, each
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from parity import Task, assert_matches, assert_same_weights, eager_step, merged, sgd, weights_of

from autostrategy import auto

ONE_PASS = {
    *CHEAP,
    "FewRows",
    *OF_LABELS,
    "Mixup",
    "Siamese",
    "BatchMajor",
    "ByFrequency",
    "Experts",
    "HostPerSample",
    "State",
    "Queue",
}
GATHERS = {
    *GATHERED,
    *OF_LABELS,
    "FewRows",
    "NormalizesGradient",
    "Mixup",
    "Attends",
    "TimeMajor",
    "ByFrequency",
    "HostAcross",
    "State",
    "Queue",
}


@pytest.mark.parametrize("name", TASKS)
def test_micro_batches_give_the_update_of_the_whole_batch(name, capsys):
    engine = assert_matches(TASKS[name], merged(3), sizes=(2, 7, 7))
    plan, notes = engine._session.plan, capsys.readouterr().err
    assert ("as one micro-batch" in notes) == (name == "Deep")
    if name != "Deep":
        assert (plan.passes == 1) == (name in ONE_PASS) and (plan.passes == 1 or "needs all micro-batches" in notes)
    is_fed_whole = any(feed.whole for feed in plan.graph.feeds.values())
    assert (is_fed_whole or any(op.kind == "batch_gather" for op in plan.graph.ops)) == (name in GATHERS)
    assert name not in CHEAP or not notes


def traffic(name, strategy):
    model = Net()
    engine = auto.Engine(model, LOSSES[name], sgd(model), strategy=strategy)
    text = engine.dry_run(*batch(np.random.default_rng(0), 16), world_size=4)
    return [line.partition("# ")[2].split("  ")[0] for line in text.splitlines() if "= batch_" in line]


def test_the_dry_run_shows_that_a_mean_over_tokens_sends_scalars_and_a_contrastive_loss_features():
    assert traffic("mean", {}) == []
    assert set(traffic("guarded_mean", merged(2))) == {"f32[]"}
    assert set(traffic("contrastive", {})) == {"f32[16, 5]"}


@pytest.mark.parametrize(
    ("strategy", "ranks", "words"),
    [
        ({}, 1, None),
        ({}, 2, "unless you set sync_batch_norm: true"),
        ({"sync_batch_norm": True}, 2, None),
        (merged(2, sync_batch_norm=True), 2, "drop gradient_merge.k_steps"),
        ({"sync_batch_norm": True}, 1, "sync_batch_norm has no effect"),
    ],
)
def test_one_note_says_where_batch_norm_differs_and_names_the_field(strategy, ranks, words):
    model = nn.Sequential(nn.BatchNorm1D(6), nn.Linear(7, 5), nn.BatchNorm1D(6))
    engine = auto.Engine(model, LOSSES["mean"], sgd(model), strategy=strategy)
    notes = engine.dry_run(*batch(np.random.default_rng(0), 8), world_size=ranks).split("note: ")[1:]
    assert [words in note for note in notes] == [True] * bool(words)


@pytest.mark.parametrize("name", ["dice", "guarded_mean", "HostPerSample", "on_host"])
def test_a_batch_of_many_micro_batches_is_exact(name):
    """With regions, two small traces stand in for the whole batch's."""
    assert_matches(TASKS[name], merged(8), sizes=(19,))


@pytest.mark.parametrize("name", ["FewRows", "Experts"])
def test_an_empty_selection_trains_fused_and_recomputed(name):
    assert_matches(TASKS[name], merged(7, fused_passes={"enable": True}, recompute={"enable": True}), sizes=(7,))


def test_a_dry_run_on_shapes_does_not_settle_that_a_region_keeps_samples_apart():
    task = TASKS["classes_on_host"]
    model, plain = task.build(), task.build()
    engine, ((inputs, labels),) = auto.Engine(model, task.loss, sgd(model), strategy=merged(3)), task.batches([7])
    engine.dry_run(InputSpec(inputs.shape, "float32"), InputSpec(labels.shape, "int64"))
    assert engine.step(inputs, labels) == pytest.approx(eager_step(plain, task.loss, sgd(plain), inputs, labels))


def test_a_penalty_on_the_weights_counts_once():
    class Penalised(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias), self.weight.square().sum()

    task = Task(lambda: Penalised(7, 5), batch, lambda x, penalty, y: each(x, y).mean() + 0.1 * penalty)
    assert_matches(task, merged(3), sizes=(7,))


def test_without_whole_batch_loss_each_micro_batch_is_a_batch_and_all_count_alike():
    task = TASKS["contrastive"]
    model, plain = task.build(), task.build()
    engine = auto.Engine(model, task.loss, sgd(model), strategy=merged(2, whole_batch_loss=False))
    for inputs, labels in task.batches([7, 7]):
        halves = lambda x, y: (task.loss(x[:4], y[:4]) + task.loss(x[4:], y[4:])) / 2  # noqa: E731
        expected = eager_step(plain, halves, sgd(plain), inputs, labels)
        np.testing.assert_allclose(engine.step(inputs, labels), expected, rtol=1e-5)
    assert_same_weights(weights_of(model), weights_of(plain))


@pytest.mark.parametrize("name", ["mean", "ignore_index", "mask_total", "selected", "guarded_mean", "mean_or_sum"])
@pytest.mark.parametrize("strategy", [{}, merged(2)], ids=["whole", "merged"])
def test_evaluate_gives_the_mean_over_all_tokens_at_any_batch_size(name, strategy):
    task = TASKS[name]
    model, (inputs, labels) = task.build(), batch(np.random.default_rng(0), 4)
    expected = task.loss(model(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).item()
    engine = auto.Engine(model, task.loss, strategy=strategy)
    for size in (1, 3, 4):
        found = engine.evaluate(list(zip(inputs, labels)), batch_size=size, verbose=0)["loss"]
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["Attends", "Siamese", "TimeMajor", "HostAcross"])
def test_predict_gives_the_outputs_of_the_whole_batch(name):
    model, (inputs, _) = TASKS[name].build(), batch(np.random.default_rng(0), 7)
    ((found,),) = auto.Engine(model, strategy=merged(3)).predict([(x,) for x in inputs], batch_size=7, verbose=0)
    np.testing.assert_allclose(found, model(paddle.to_tensor(inputs)).numpy(), atol=1e-6)


@pytest.mark.parametrize("name", ["ignore_index", "root", "contrastive"])
def test_without_avg_the_merged_gradients_are_summed(name):
    loss = LOSSES[name]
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
